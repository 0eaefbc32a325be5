"""How often a state was seen, as in "Unifying Count-Based Exploration and Intrinsic Motivation" (2016)."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_ndqn.acting.cts import LEVELS, FrameDensity
from sb3_ndqn.acting.tilings import Tilings, new_table, packed, unpacked
from sb3_ndqn.aliases import StateDict
from sb3_ndqn.spaces.images import newest_frames
from sb3_ndqn.spaces.observations import Observation

_SIDE = 42


def pseudo_count(log_before: float, log_after: float) -> float:
    """Return p (1 - p') / (p' - p), from the logs of a state's probability before and after the model learnt it."""
    gain = log_after - log_before
    return math.expm1(log_after) * math.exp(-gain) / math.expm1(-gain) if gain > 0 else math.inf


class PseudoCounts(FrameDensity):
    """Counts images by how much a density model learns from each."""

    def __init__(self, space: spaces.Space) -> None:
        super().__init__(_SIDE, _SIDE)
        self._space = space

    def visit(self, obs: Any) -> np.ndarray:
        """Count each of a batch in turn. Returns how often each had been seen before."""
        frames = newest_frames(obs, self._space, _SIDE) // (256 // LEVELS)
        return np.array([pseudo_count(*self.update(frame)) for frame in frames])


class HashedCounts:
    """A state's count is the least among its slots, so it is wrong only if they all collide with other states'."""

    def __init__(self, space: spaces.Space, bins: int) -> None:
        self._tilings = Tilings(space, bins)
        self._table = new_table(np.uint32)

    def visit(self, obs: Observation) -> np.ndarray:
        counts = []
        for slots in self._tilings.slots(obs)[:, 0]:
            counts.append(self._table[slots].min())
            self._table[slots] += 1
        return np.array(counts)

    def state_dict(self) -> StateDict:
        return packed(self._table)

    def load_state_dict(self, state: StateDict) -> None:
        self._table = unpacked(state)
