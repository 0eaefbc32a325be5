"""Training against past copies of the model, and rating it by the results."""

from collections import deque
from typing import Annotated, Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecFrameStack, VecNormalize

from sb3_ndqn.aliases import StateDict
from sb3_ndqn.callbacks.self_play_pool import FrozenPlayer, Member, current_weights, most_crowded
from sb3_ndqn.config.values import Count, Fraction, Range, check
from sb3_ndqn.envs.adapters.plain_spaces import PlainSpaces
from sb3_ndqn.envs.games.self_play import League, Match, SelfPlayEnv, self_play_envs
from sb3_ndqn.envs.vec_envs import layers_of
from sb3_ndqn.ndqn import NDQN
from sb3_ndqn.persistence.hooks import RunHooks

_POINTS_AT_STAKE = 8  # Elo's K
_RECENT_GAMES = 100


class SelfPlay(RunHooks):
    """Gives each `SelfPlayEnv` of the model opponents from a pool of its past weights, and logs its Elo `rating`.

    :param steps: The env steps between two copies of the weights
    :param pool_size: The most copies to keep. The first stays, and the others thin out as they age.
    :param newest: The share of games against the newest copy. The others are against an older one, drawn evenly.
    :param random_moves: The chance that an opponent's move is a random legal one
    :param random_openings: The share of games that start with random moves by both players, up to half as many as the
        last game had. A recurrent model gets none, as it must see a game from the start.
    """

    model: NDQN

    def __init__(
        self,
        steps: int = 1000,
        pool_size: int = 20,
        newest: float = 0.8,
        random_moves: float = 0.05,
        random_openings: float = 0.8,
    ) -> None:
        super().__init__()
        self._steps = check(Count, "steps", steps)
        self._pool_size = check(Annotated[int, Range(1, 1000)], "pool_size", pool_size)
        self._newest = check(Fraction, "newest", newest)
        self._random_moves = check(Fraction, "random_moves", random_moves)
        self._random_openings = check(Fraction, "random_openings", random_openings)
        self.rating = 0.0
        # What exploring costs the learner against its own weights, less what random moves cost an opponent.
        self._handicap = 0.0
        self._pool: dict[int, Member] = {}  # by `n_calls` when each joined, oldest first
        self._outcomes: deque[int] = deque(maxlen=_RECENT_GAMES)
        self._players: dict[int, FrozenPlayer] = {}

    def state_dict(self) -> StateDict:
        """Return the pool, the ratings and the latest outcomes."""
        return {"pool": self._pool, "rating": self.rating, "handicap": self._handicap, "outcomes": list(self._outcomes)}

    def load_state_dict(self, state: StateDict) -> None:
        """Go on with the pool of a snapshot."""
        self._pool = state["pool"]
        self._players = {}
        self.rating = state["rating"]
        self._handicap = state["handicap"]
        self._outcomes = deque(state["outcomes"], _RECENT_GAMES)

    def _init_callback(self) -> None:
        envs = _envs_to_serve(self.training_env)
        self._players = {}
        if not self._pool:
            self._add_copy()
        for env in envs:
            env.league = League(self._draw, self._move, self._record)
            self.model.training_run.until_learn_ends.callback(setattr, env, "league", None)
        self._log()

    def _on_rollout_start(self) -> None:
        if (self.n_calls - max(self._pool)) * self.model.n_envs >= self._steps:
            self._add_copy()

    def _on_step(self) -> bool:
        if self.locals["dones"].any():
            self._log()
        return True

    def _add_copy(self) -> None:
        self._pool[self.n_calls] = Member(weights=current_weights(self.model), rating=self.rating)
        while len(self._pool) > self._pool_size:
            del self._pool[most_crowded(list(self._pool))]
        self._players = {key: player for key, player in self._players.items() if key in self._pool}

    def _draw(self, rng: np.random.Generator) -> tuple[int, bool]:
        *older, newest = self._pool
        opponent = newest if not older or rng.random() < self._newest else older[rng.integers(len(older))]
        return opponent, rng.random() < self._random_openings and not getattr(self.model, "recurrent", False)

    def _move(self, match: Match, observation: Any, mask: np.ndarray | None, rng: np.random.Generator) -> Any:
        # The game may have begun before `learn` did, or its opponent may have left the pool since.
        key = max(self._pool) if match["opponent"] is None or match["opponent"] not in self._pool else match["opponent"]
        if key not in self._players:
            self._players[key] = FrozenPlayer(self.model, self._pool[key]["weights"])
        action, match["memory"] = self._players[key].move(observation, mask, match["memory"])
        return None if rng.random() < self._random_moves else action

    def _record(self, opponent: int | None, outcome: int) -> None:
        self._outcomes.append(outcome)
        if opponent is None or opponent not in self._pool:
            return
        lead = self.rating - self._handicap - self._pool[opponent]["rating"]
        points = _POINTS_AT_STAKE * ((outcome + 1) / 2 - 1 / (1 + 10 ** (-lead / 400)))
        # The newest copy is about as strong as the model, so results against it measure the handicap. Taken for skill,
        # they would move the rating the same way with each new copy, without end.
        if opponent == max(self._pool):
            self._handicap -= points
        else:
            self.rating += points

    def _log(self) -> None:
        self.logger.record("self_play/rating", self.rating)
        self.logger.record("self_play/pool_size", len(self._pool))
        for name, outcome in (("win_rate", 1), ("loss_rate", -1)) if self._outcomes else ():
            self.logger.record(f"self_play/{name}", self._outcomes.count(outcome) / len(self._outcomes))


def _envs_to_serve(env: VecEnv) -> list[SelfPlayEnv]:
    if not isinstance(base := env.unwrapped, DummyVecEnv):
        raise ValueError(
            f"SelfPlay cannot reach the envs in a {type(base).__name__}, as its opponents live in this process. "
            "Put the SelfPlayEnvs in a DummyVecEnv."
        )
    if not (envs := self_play_envs(env)):
        raise ValueError(
            "SelfPlay needs the model's env to be a SelfPlayEnv that has no opponent of its own. "
            "Train on sb3_ndqn.envs.SelfPlayEnv(aec_env), or leave out the callback."
        )
    layers = [layer for member in base.envs if member.unwrapped in envs for layer in layers_of(member)]
    for layer in (*layers, *layers_of(env)):
        if _changes_play(layer):
            raise ValueError(
                f"{type(layer).__name__} changes the model's observations or actions, and would not change those of "
                "its copies in the other seat. Drop it, or make that change in the PettingZoo game, for both players."
            )
    return envs


def _changes_play(layer: Any) -> bool:
    if isinstance(layer, PlainSpaces):  # the copies convert observations in the same way
        return False
    if isinstance(layer, VecNormalize):
        return layer.norm_obs
    if isinstance(layer, gym.Wrapper) and layer.observation_space != layer.env.observation_space:
        return True
    return isinstance(layer, gym.ObservationWrapper | gym.ActionWrapper | VecFrameStack)
