"""One seat of a PettingZoo game as a Gymnasium env, which makes the other seat's moves itself."""

import inspect
from collections.abc import Callable, Hashable
from copy import deepcopy
from typing import Any, NamedTuple, TypedDict

import gymnasium as gym
import numpy as np
from stable_baselines3.common.type_aliases import PolicyPredictor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_ndqn.acting.predictor import State
from sb3_ndqn.aliases import Info, StateDict
from sb3_ndqn.envs.games.pettingzoo_games import Game, dump_game, load_game
from sb3_ndqn.envs.games.view import GameView
from sb3_ndqn.envs.vec_envs import members_have, members_of
from sb3_ndqn.spaces.masks import FINAL_KEY, KEY, METHOD, with_changed_masks

_MAX_MOVES_IN_A_ROW = 10_000


class Match(TypedDict):
    """The game under way, as plain data for snapshots."""

    seat: int  # the learner's
    moves: int
    scores: list[float]  # by seat
    paid: float  # how much of its score the learner has had as rewards
    opponent: int | None  # in the league
    memory: State  # the opponent's
    last_observation: object  # the learner's


class League(NamedTuple):
    """What the SelfPlay callback lends an env for the length of `learn`."""

    draw: Callable[[np.random.Generator], tuple[int, bool]]  # an opponent, and whether the game opens at random
    # From the opponent's observation and its flags, if there is a mask, to its action. None asks for a random one.
    move: Callable[[Match, Any, np.ndarray | None, np.random.Generator], Any]
    record: Callable[[int | None, int], None]  # the opponent, and the outcome


class SelfPlayEnv(gym.Env):
    """A PettingZoo game of two players in turns, seen from one seat. A step is a move and the opponent's replies.

    The info of a step is the game's own for that player, with the "seat", 0 or 1. That of a game's last step also has
    the "outcome": 1 if the player's rewards sum to more than the opponent's, -1 if to less, and otherwise 0.

    :param aec_env: The game, as an `AECEnv`
    :param opponent: A model, a function from an observation and the mask of legal actions to an action, or "random".
        If there is none, the `SelfPlay` callback supplies opponents, and `learn` refuses to go without it.
        Outside `learn`, they make random legal moves.
    :param seat: Where the learner sits: one of the game's `possible_agents`, or its place in them. By default it is
        drawn for each game.
    :param show_seat: Whether to add the key "seat" to observations. One that is not a dict goes under "observation".
    """

    opponent_changes = True  # so falling scores are no sign of trouble

    def __init__(
        self,
        aec_env: Game,
        opponent: PolicyPredictor | Callable[[Any, np.ndarray], Any] | str | None = None,
        seat: Hashable | None = None,
        show_seat: bool = False,
    ) -> None:
        self.game = aec_env
        self._view = view = GameView(aec_env, show_seat, plays_both_seats=seat is None)
        self.observation_space = view.observation_space
        self.action_space = view.action_space
        self.league: League | None = None
        self.needs_opponents = opponent is None
        self._opponent: Any = _checked_opponent(opponent)
        self._seat = None if seat is None else _place_of(seat, view.players)
        self.metadata = {"render_modes": []} | getattr(aec_env, "metadata", {})
        self.render_mode = getattr(aec_env, "render_mode", None)
        self._match = _new_match(0, None)
        if view.has_mask_info:  # having this method is what tells a model that there are masks
            setattr(self, METHOD, self._learners_mask)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Info]:
        """Start a game, and play the opponent's moves up to the learner's first.

        If those end the game, the episode has one step, which ignores its action and pays the result.
        """
        super().reset(seed=seed)
        rng = self.np_random
        seat = int(rng.integers(2)) if self._seat is None else self._seat
        opponent, opens_at_random = (None, False) if self.league is None else self.league.draw(rng)
        opening = int(rng.integers(1, max(self._match["moves"] // 2, 1) + 1)) if opens_at_random else 0
        while not self._start(_new_match(seat, opponent), opening, options):
            opening //= 2
        self._reply()
        observation, info = self._learners_view()
        if self._view.is_out(self._learner):
            return with_changed_masks(observation, np.ones_like), with_changed_masks(info, np.ones_like)
        return observation, info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, Info]:
        """Make the learner's move and the opponent's replies. The reward is all that the learner earned in them."""
        match, player = self._match, self._learner
        if not self._view.is_out(player):
            self._move(action)
            self._reply()
        observation, info = self._learners_view()
        own, others = match["scores"][match["seat"]], match["scores"][1 - match["seat"]]
        reward = own - match["paid"]
        match["paid"] = own
        if not self._view.is_out(player):
            return observation, reward, False, False, info
        if self._view.has_mask_info:
            info[FINAL_KEY] = info[KEY]
        info["outcome"] = (own > others) - (own < others)
        if self.league is not None:
            self.league.record(match["opponent"], info["outcome"])
        terminated = bool(self.game.terminations.get(player, True))
        return observation, reward, terminated, not terminated, info

    def render(self) -> Any:
        return self.game.render()

    def close(self) -> None:
        self.game.close()

    def state_dict(self) -> StateDict:
        """Return the game under way, for a snapshot. Raises a TypeError if the game cannot be saved."""
        return {"match": deepcopy(self._match), "game": dump_game(self.game)}

    def load_state_dict(self, state: StateDict) -> None:
        load_game(self.game, state["game"])
        self._match = deepcopy(state["match"])

    @property
    def _learner(self) -> Hashable:
        return self._view.players[self._match["seat"]]

    def _start(self, match: Match, opening: int, options: dict[str, Any] | None) -> bool:
        """Begin with that many random moves. Returns whether the game outlasted them."""
        self._match = match
        # Many games make a new generator at each reset, so each needs a seed for the run to repeat.
        self.game.reset(seed=int(self.np_random.integers(2**31)), options=options)
        for _ in range(opening):
            self._move(self._view.random_action(self._view.turn(self.game.agent_selection)[2], self.np_random))
            if any(map(self._view.is_out, self._view.players)):
                return False
        match["paid"] = match["scores"][match["seat"]]
        return True

    def _move(self, action: Any) -> None:
        match = self._match
        match["moves"] += 1
        for seat, reward in enumerate(self._view.move(action)):
            match["scores"][seat] += reward

    def _reply(self) -> None:
        learner = self._learner
        for _ in range(_MAX_MOVES_IN_A_ROW):
            if (player := self.game.agent_selection) == learner or self._view.is_out(learner):
                return
            if self._view.is_out(player):
                self.game.step(None)  # PettingZoo's way to retire a player
            else:
                self._move(self._opponents_action(player))
        raise ValueError(
            f"The opponent has moved {_MAX_MOVES_IN_A_ROW:,} times in a row. "
            "Check that the game's step changes agent_selection, or truncate a game that goes nowhere."
        )

    def _opponents_action(self, player: Hashable) -> Any:
        observation, mask, legal = self._view.turn(player)
        if hasattr(self._opponent, "predict"):
            action = self._predict(observation, mask)
        elif callable(self._opponent):
            action = self._opponent(observation, legal.copy())
        else:
            league = self.league if self.needs_opponents else None
            if league is None or (action := league.move(self._match, observation, mask, self.np_random)) is None:
                return self._view.random_action(legal, self.np_random)
        if (index := self._view.actions.index_of(action)) is None or not legal[index]:
            raise ValueError(f"The opponent chose {action!r} for {player}, which is not a legal action there.")
        return action

    def _predict(self, observation: Any, mask: np.ndarray | None) -> Any:
        predict, memory = self._opponent.predict, self._match["memory"]
        masks = {METHOD: mask} if mask is not None and METHOD in inspect.signature(predict).parameters else {}
        starts = np.array([memory is None])
        action, self._match["memory"] = predict(observation, memory, starts, deterministic=True, **masks)
        return action

    def _learners_view(self) -> tuple[Any, Info]:
        match, player = self._match, self._learner
        observation = deepcopy(self.game.observe(player))  # a game may hand out the board that it goes on to change
        if observation is None:  # which a game may give a player who is out
            latest = match["last_observation"]
            observation = self._view.first_observation if latest is None else latest
        match["last_observation"] = observation
        return self._view.seen_by(player, observation)

    def _learners_mask(self) -> np.ndarray:
        return self._view.info_mask(self._learner)


def self_play_envs(env: VecEnv | None) -> list[SelfPlayEnv]:
    """List the SelfPlayEnvs in this process that have no opponent of their own."""
    members = [member.unwrapped for member in members_of(env)]
    return [each for each in members if isinstance(each, SelfPlayEnv) and each.needs_opponents]


def require_league(env: VecEnv) -> None:
    """Refuse to train on a SelfPlayEnv that has no opponent, and to which no callback has lent any."""
    is_elsewhere = not isinstance(env.unwrapped, DummyVecEnv) and members_have(env, "needs_opponents")
    if any(env.get_attr("needs_opponents") if is_elsewhere else (each.league is None for each in self_play_envs(env))):
        raise ValueError(
            "This SelfPlayEnv has no opponent. For self-play, give `learn` the callback sb3_ndqn.callbacks.SelfPlay(), "
            'and any vector env as a DummyVecEnv. To play against random moves, give the env opponent="random".'
        )


def _new_match(seat: int, opponent: int | None) -> Match:
    return Match(seat=seat, moves=0, scores=[0.0, 0.0], paid=0.0, opponent=opponent, memory=None, last_observation=None)


def _place_of(seat: object, players: list[Hashable]) -> int:
    choices = players if any(isinstance(player, int) for player in players) else [*players, 0, 1]
    if seat not in choices:
        raise ValueError(f"seat must be one of {choices}. Got {seat!r}.")
    return choices.index(seat) % 2


def _checked_opponent(opponent: Any) -> object:
    try:
        if not (opponent is None or hasattr(opponent, "predict") or opponent == "random"):
            inspect.signature(opponent).bind("observation", "mask")
    except TypeError:
        raise ValueError(
            'opponent must be a model, "random", or a function of two arguments: the observation, and the mask of '
            f"legal actions. Got {opponent!r}."
        ) from None
    return opponent
