"""Two small tasks that random actions all but never solve."""

from typing import Annotated

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sb3_ndqn.aliases import Info
from sb3_ndqn.config.values import Range, Whole, check


def _forward_actions(mapping_seed: int, *shape: int) -> np.ndarray:
    """Draw the action that leads on at each place, so that liking one action solves nothing."""
    return np.random.RandomState(check(Whole, "mapping_seed", mapping_seed)).randint(2, size=shape)


class DeepSea(gym.Env):
    """A diver sinks one row per step, moving left or right. Going right costs a little, and always doing so earns 1.

    The observation is the cell's number. A random episode finds the treasure once in 2 ** `size`.
    """

    def __init__(self, size: int = 20, mapping_seed: int = 0, render_mode: str | None = None) -> None:
        self.size = check(Annotated[int, Range(2, 200)], "size", size)
        self.observation_space = spaces.Discrete(self.size**2 + 1)
        self.action_space = spaces.Discrete(2)
        self._right = _forward_actions(mapping_seed, self.size, self.size)

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[int, Info]:
        super().reset(seed=seed)
        self._row = self._column = 0
        return 0, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, Info]:
        right = bool(action == self._right[self._row, self._column])
        self._row, self._column = self._row + 1, max(self._column + (1 if right else -1), 0)
        found, ended = self._column == self.size, self._row == self.size
        cell = min(self._row * self.size + self._column, self.size**2)
        return cell, found - right * 0.01 / self.size, ended, False, {"is_success": found} if ended else {}


class SparseChain(gym.Env):
    """A walk along `length` links, one forward or back per step. Reaching the end within twice as many steps earns 1.

    The observation is the position.
    """

    def __init__(self, length: int = 40, mapping_seed: int = 0, render_mode: str | None = None) -> None:
        self.length = check(Annotated[int, Range(2, 10_000)], "length", length)
        self.observation_space = spaces.Discrete(self.length + 1)
        self.action_space = spaces.Discrete(2)
        self._forward = _forward_actions(mapping_seed, self.length)

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[int, Info]:
        super().reset(seed=seed)
        self._position = self._steps = 0
        return 0, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, Info]:
        self._position = max(self._position + (1 if action == self._forward[self._position] else -1), 0)
        self._steps += 1
        found, late = self._position == self.length, self._steps == 2 * self.length
        return self._position, float(found), found, late and not found, {"is_success": found} if found or late else {}


gym.register("ndqn/DeepSea-v0", f"{__name__}:DeepSea")
gym.register("ndqn/SparseChain-v0", f"{__name__}:SparseChain")
