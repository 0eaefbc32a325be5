"""From observations to slots in a table of fixed size, through several shifted grids and a hash."""

from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import DTypeLike
from stable_baselines3.common.preprocessing import is_image_space

from sb3_ndqn.spaces.images import newest_frames
from sb3_ndqn.spaces.observations import Observation, by_key

TILINGS = 8
_SLOT_BITS = 19
_UNBOUNDED_SPAN = 8.0  # taken as the range of a number that has none
_IMAGE_SIDE, _IMAGE_CELL = 10, 32.0  # coarse enough for frames to repeat
_MIXER = np.uint64(0x9E3779B97F4A7C15)


class Tilings:
    """Whole numbers have a cell each. The range of a float is cut into `bins`, at other places in each tiling."""

    def __init__(self, space: spaces.Space, bins: int) -> None:
        self._spaces = by_key(space)
        self._images = {key for key, part in self._spaces.items() if is_image_space(part)}
        self._widths = np.concatenate([_cell_widths(part, bins) for part in self._spaces.values()])
        shape = (TILINGS, len(self._widths))
        frozen = np.random.RandomState(0)  # NumPy never changes this stream, so saved tables keep their meaning
        self._shifts = (frozen.random_sample(shape).argsort(axis=0) + 0.5) / TILINGS
        self._multipliers = frozen.randint(0, 2**64, shape, np.uint64) | np.uint64(1)
        self._salts = frozen.randint(0, 2**64, TILINGS, np.uint64)

    def slots(self, obs: Observation, actions: int = 1) -> np.ndarray:
        """A slot per tiling, for each of a batch of observations and each action. -> [B, actions, TILINGS]."""
        parts = by_key(obs)
        numbers = np.concatenate([self._numbers(key, parts[key]) for key in self._spaces], axis=1)
        cells = np.floor((numbers / self._widths)[:, None] + self._shifts).clip(-(2**62), 2**62).astype(np.int64)
        codes = (cells.view(np.uint64) * self._multipliers).sum(axis=2) + self._salts
        first = (((codes ^ (codes >> np.uint64(32))) * _MIXER) >> np.uint64(64 - _SLOT_BITS)).astype(np.int64)
        return (first[:, None] + np.arange(actions)[:, None]) % 2**_SLOT_BITS + (np.arange(TILINGS) << _SLOT_BITS)

    def _numbers(self, key: str, batch: np.ndarray) -> np.ndarray:
        if key in self._images:
            batch = newest_frames(batch, self._spaces[key], _IMAGE_SIDE)
        return np.reshape(batch, (len(batch), -1))


def _cell_widths(space: Any, bins: int) -> np.ndarray:
    if is_image_space(space):
        return np.full(_IMAGE_SIDE**2, _IMAGE_CELL)
    if space.dtype.kind != "f":
        return np.ones(space.shape).ravel()
    span = (space.high.astype(np.float64) - space.low).ravel()
    return np.where((span > 0) & (span < 1e30), span, _UNBOUNDED_SPAN) / bins  # envs also write no bound as 3.4e38


def new_table(dtype: DTypeLike) -> np.ndarray:
    return np.zeros(TILINGS << _SLOT_BITS, dtype)


def packed(table: np.ndarray) -> dict[str, np.ndarray]:
    slots = np.flatnonzero(table)
    return {"slots": slots.astype(np.int32), "values": table[slots]}


def unpacked(state: dict[str, np.ndarray]) -> np.ndarray:
    table = new_table(state["values"].dtype)
    table[state["slots"]] = state["values"]
    return table
