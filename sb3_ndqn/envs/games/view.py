"""A PettingZoo game of two players in turns, as a model sees it from either seat."""

from collections.abc import Hashable
from copy import deepcopy
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_ndqn.config.values import Flag, check
from sb3_ndqn.envs.games.padding import padded_mask
from sb3_ndqn.envs.games.pettingzoo_games import Game, require_two_in_turns
from sb3_ndqn.envs.games.seats import SeatWatch
from sb3_ndqn.spaces.actions import Actions
from sb3_ndqn.spaces.fitting import UnsupportedEnvError
from sb3_ndqn.spaces.masks import KEY, mask_in

SEAT = "seat"


class GameView:
    """Makes a game's moves, and reads each player's observation and mask.

    :param show_seat: Whether observations get the key "seat"
    :param plays_both_seats: Whether one model sits in either seat, and so must be able to tell them apart
    """

    def __init__(self, game: Game, show_seat: object, plays_both_seats: bool) -> None:
        require_two_in_turns(game)
        self.game = game
        self.players = list(game.possible_agents)
        self.action_space = deepcopy(game.action_space(self.players[0]))
        self.actions = Actions(self.action_space)
        self._shows_seat = check(Flag, "show_seat", show_seat)
        space = deepcopy(game.observation_space(self.players[0]))
        self.observation_space = _with_seat_space(space) if self._shows_seat else space
        self._step = SeatWatch(game).step if plays_both_seats and not self._shows_seat else game.step

        game.reset()  # only a game under way shows where its masks are
        self.first_observation = deepcopy(game.observe(game.agent_selection))
        if isinstance(self.first_observation, dict) != isinstance(space, spaces.Dict):
            raise UnsupportedEnvError(
                f"The game's observations do not fit its observation_space, {space}. "
                f'For a dict with "observation" and "{KEY}", declare a Dict space with both keys.'
            )
        self.has_mask_key = isinstance(space, spaces.Dict) and mask_in(self.first_observation) is not None
        first_info = game.infos.get(game.agent_selection, {})
        self.has_mask_info = not self.has_mask_key and mask_in(first_info) is not None

    def is_out(self, player: Hashable) -> bool:
        return bool(self.game.terminations.get(player, True) or self.game.truncations.get(player, True))

    def move(self, action: Any) -> list[float]:
        """Make the move of the player whose turn it is, and return what it paid to each seat."""
        self._step(int(action) if isinstance(self.action_space, spaces.Discrete) else action)
        rewards = self.game.rewards
        return [float(rewards.get(player, 0)) for player in self.players]

    def turn(self, player: Hashable) -> tuple[Any, np.ndarray | None, np.ndarray]:
        """Return the observation, the mask and the legal actions of the player who is to move."""
        observation = self.game.observe(player)
        mask = self.mask(player, observation)
        legal = np.ones(self.actions.count, bool) if mask is None else self.actions.masks(mask, 1)[0]
        if not legal.any():
            raise ValueError(
                f"It is the turn of {player}, whose action mask allows no action. "
                "End the game there, give the turn to the other player, or add an action that passes."
            )
        return self.shown(observation, player), mask, legal

    def random_action(self, legal: np.ndarray, rng: np.random.Generator) -> Any:
        indices = np.flatnonzero(legal)
        return self.actions.decode(self.actions.from_index(indices[rng.integers(len(indices))]))

    def mask(self, player: Hashable, observation: Any) -> np.ndarray | None:
        """Return the player's flags as the game gives them: for each action, or for each choice of each part."""
        mask = mask_in(observation if self.has_mask_key else self.game.infos.get(player, {}))
        has_masks = self.has_mask_key or self.has_mask_info
        if (mask is not None) != has_masks and not self.is_out(player):
            raise ValueError(
                f"Some of the game's infos have an {KEY}, and some have none. Give it to the player whose turn it is, "
                "after reset and after every move."
            )
        return None if mask is None else padded_mask(self.game, player, mask)

    def info_mask(self, player: Hashable) -> np.ndarray:
        """Return the mask in a player's info. One who is out may be asked for an action, and is allowed any."""
        mask = None if self.is_out(player) else self.mask(player, None)
        return np.ones(self.actions.count, bool) if mask is None else mask

    def seen_by(self, player: Hashable, observation: Any) -> tuple[Any, dict[str, Any]]:
        """Return what a Gymnasium env gives for this observation of the player's, and its info."""
        info = self.game.infos.get(player, {}) | {SEAT: self.players.index(player)}
        if not self.has_mask_key and (mask := self.mask(player, observation)) is not None:
            info[KEY] = mask.astype(np.int8)
        elif self.has_mask_info:  # a player who is out has none, and so no value is backed up
            info[KEY] = np.zeros(self.actions.count, np.int8)
        return self.shown(observation, player), info

    def shown(self, observation: Any, player: Hashable) -> Any:
        if not self._shows_seat:
            return observation
        parts = observation if isinstance(observation, dict) else {"observation": observation}
        return parts | {SEAT: self.players.index(player)}


def _with_seat_space(space: spaces.Space) -> spaces.Dict:
    parts = space.spaces if isinstance(space, spaces.Dict) else {"observation": space}
    if SEAT in parts:
        raise ValueError(f"The game's observations have the key {SEAT!r} already. Leave out show_seat.")
    return spaces.Dict({**parts, SEAT: spaces.Discrete(2)})
