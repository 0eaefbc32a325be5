"""Noticing a game whose observations do not say whose turn it is."""

import pickle
import warnings
from collections.abc import Hashable

import numpy as np

from sb3_ndqn.envs.games.pettingzoo_games import Game
from sb3_ndqn.spaces.masks import NAMES

_MOVES_WATCHED = 2000
_MOVES_BEFORE_WARNING = 200  # the first positions may look the same from both sides by symmetry


class SeatWatch:
    """Warns if both players always see the same, and one move in one position works out differently for each.

    Neither alone is a fault: both see the same heap in Nim, and a move may have a random result.
    """

    def __init__(self, game: Game) -> None:
        self._game = game
        self._moves = 0
        self._results: dict[Hashable, dict[Hashable, set[Hashable]]] = {}  # by position and move, and then by player

    def step(self, action: object) -> None:
        """Make this move in the game."""
        game, player = self._game, self._game.agent_selection
        views = {digest(game.observe(each)) for each in game.agents} if self._moves < _MOVES_WATCHED else set()
        game.step(action)
        self._moves = self._moves + 1 if len(views) == 1 else _MOVES_WATCHED
        if len(views) != 1 or player not in game.agents:
            return
        results = self._results.setdefault((views.pop(), digest(action)), {})
        results.setdefault(player, set()).add((digest(game.observe(player)), float(game.rewards.get(player, 0))))
        if self._moves >= _MOVES_BEFORE_WARNING and len(results) == 2 and set.isdisjoint(*results.values()):
            self._moves = _MOVES_WATCHED
            warnings.warn(
                "Both players of this game see the same observation, and it does not seem to say whose turn it is, so "
                "the model cannot tell which side it plays. Pass show_seat=True to the env, or make "
                "observe(agent) show the game from that player's side.",
                stacklevel=1,
            )


def digest(value: object) -> int:
    """Hash all of a value but its action mask, which is blank for the player who waits."""
    if isinstance(value, dict | tuple):
        parts = [part for key, part in value.items() if key not in NAMES] if isinstance(value, dict) else value
        return hash(tuple(map(digest, parts)))
    return hash(pickle.dumps(np.asarray(value).tolist()))
