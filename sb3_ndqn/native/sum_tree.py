"""The tree of priorities on the kernels. Over a batch's few cells, NumPy's calls cost far more than their work."""

import numpy as np

from sb3_ndqn.native.team import kernels
from sb3_ndqn.replay.samplers import FAN_OUT, SumTree


class CompiledSumTree(SumTree):
    def set(self, indices: np.ndarray, weights: np.ndarray | float) -> None:
        given = np.array(weights, np.float64, ndmin=1)
        fits = len(given) in (1, len(indices))
        if not (fits and kernels("sum_tree").set_leaves(self._sums, self._starts, FAN_OUT, indices, given)):
            super().set(indices, weights)  # which says what is wrong

    def find(self, shares: np.ndarray) -> np.ndarray:
        leaves = np.empty(len(shares), np.int64)
        kernels("sum_tree").find_leaves(self._sums, self._starts, FAN_OUT, shares, leaves)
        return leaves
