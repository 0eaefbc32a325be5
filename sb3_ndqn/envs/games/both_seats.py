"""A PettingZoo game as a Gymnasium env in which the model makes the moves of both players."""

from copy import deepcopy
from typing import Any

import gymnasium as gym
import numpy as np

from sb3_ndqn.aliases import Info, StateDict
from sb3_ndqn.envs.games.amendments import TURN_PASSES
from sb3_ndqn.envs.games.pettingzoo_games import Game, dump_game, load_game
from sb3_ndqn.envs.games.seats import digest
from sb3_ndqn.envs.games.view import GameView
from sb3_ndqn.spaces.fitting import UnsupportedEnvError
from sb3_ndqn.spaces.masks import FINAL_KEY, KEY, METHOD

_TRIAL_GAMES, _TRIAL_MOVES = 8, 30


class BothSeatsEnv(gym.Env):
    """A PettingZoo game of two players in turns. A step is one move, and leads to the view of whoever moves next.

    NDQN values a move at its reward, less the value of the other player's best answer. That is right for games in
    which one's gain is the other's loss, and nothing is hidden. The reward is half the mover's lead in that move.

    :param aec_env: The game, as an `AECEnv`
    :param show_seat: Whether to add the key "seat" to observations. One that is not a dict goes under "observation".
    """

    passes_turns = True
    opponent_changes = True  # so scores say nothing of the model

    def __init__(self, aec_env: Game, show_seat: bool = False) -> None:
        self.game = aec_env
        self._view = GameView(aec_env, show_seat, plays_both_seats=True)
        self.observation_space = self._view.observation_space
        self.action_space = self._view.action_space
        self.metadata = {"render_modes": []} | getattr(aec_env, "metadata", {})
        self.render_mode = getattr(aec_env, "render_mode", None)
        if self._view.has_mask_info:  # having this method is what tells a model that there are masks
            setattr(self, METHOD, self._movers_mask)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Info]:
        super().reset(seed=seed)
        self.game.reset(seed=int(self.np_random.integers(2**31)), options=options)
        return self._movers_view()

    def step(self, action: Any) -> tuple[Any, float, bool, bool, Info]:
        """Make one move. The info says under "turn_passes" whether the other player moves next."""
        view, mover = self._view, self.game.agent_selection
        seat = view.players.index(mover)
        rewards = view.move(action)
        observation, info = self._movers_view()
        info[TURN_PASSES] = self.game.agent_selection != mover
        terminations = self.game.terminations
        terminated = any(terminations.get(player, True) for player in view.players)
        truncated = not terminated and any(self.game.truncations.values())
        if truncated and view.has_mask_info:
            info[FINAL_KEY] = info[KEY]
        return observation, (rewards[seat] - rewards[1 - seat]) / 2, terminated, truncated, info

    def render(self) -> Any:
        return self.game.render()

    def close(self) -> None:
        self.game.close()

    def state_dict(self) -> StateDict:
        """Return the game under way, for a snapshot. Raises a TypeError if the game cannot be saved."""
        return {"game": dump_game(self.game)}

    def load_state_dict(self, state: StateDict) -> None:
        load_game(self.game, state["game"])

    def _movers_view(self) -> tuple[Any, Info]:
        player = self.game.agent_selection
        observation = self.game.observe(player)
        if observation is None:  # which a game may give a player who is out
            observation = self._view.first_observation
        return self._view.seen_by(player, deepcopy(observation))  # as a game may go on to change its board

    def _movers_mask(self) -> np.ndarray:
        return self._view.info_mask(self.game.agent_selection)


def require_no_chance(game: Game) -> None:
    """Refuse a game whose course depends on its seed, as it may hide what it draws from one of the players."""
    view = GameView(game, show_seat=False, plays_both_seats=False)
    if len({_course(view, seed) for seed in range(_TRIAL_GAMES)}) > 1:
        raise UnsupportedEnvError(
            "This game has chance in it, and NDQN cannot tell whether both players see the outcome. If they do, as "
            "with dice, pass sb3_ndqn.envs.BothSeatsEnv(game). If not, as with cards, pass "
            "sb3_ndqn.envs.SelfPlayEnv(game), and give `learn` the callback sb3_ndqn.callbacks.SelfPlay()."
        )


def _course(view: GameView, seed: int) -> tuple[int, ...]:
    """Describe the observations of a game whose moves do not depend on the seed."""
    view.game.reset(seed=seed)
    rng, seen = np.random.default_rng(0), list[int]()
    while len(seen) < _TRIAL_MOVES and not any(map(view.is_out, view.players)):
        observation, _, legal = view.turn(view.game.agent_selection)
        seen.append(digest(observation))
        view.move(view.random_action(legal, rng))
    return tuple(seen)
