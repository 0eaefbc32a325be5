"""The two operations of replay/samplers.py's SumTree, with the same bits as there.

`sums` holds the levels end to end, from the leaves up, and `starts` where each begins and the last ends.
"""

import numpy as np

from sb3_ndqn.native.kernels.compiling import entry_point, kernel


@entry_point
def set_leaves(sums: np.ndarray, starts: np.ndarray, fan_out: int, indices: np.ndarray, weights: np.ndarray) -> bool:
    """Set the leaves to a weight each, or all to one. Return False, and stop, at an index that is no leaf's."""
    for at, index in enumerate(indices):
        if not 0 <= index < starts[1]:
            return False
        sums[index] = weights[at % len(weights)]
    for level in range(len(starts) - 2):
        latest, leaves_per_node = -1, fan_out ** (level + 1)
        for index in indices:
            node = index // leaves_per_node
            if node != latest:
                sums[starts[level + 1] + node] = _total(sums, starts[level] + node * fan_out, fan_out)
            latest = node
    return True


@entry_point
def find_leaves(sums: np.ndarray, starts: np.ndarray, fan_out: int, shares: np.ndarray, leaves: np.ndarray) -> None:
    for at, share in enumerate(shares):
        mass, node = share * _total(sums, starts[-2], fan_out), 0
        for level in range(len(starts) - 2, -1, -1):
            first = starts[level] + node * fan_out
            mass = min(mass, np.nextafter(_total(sums, first, fan_out), 0.0))
            node, passed = node * fan_out, 0.0
            for child in range(fan_out):
                if passed + sums[first + child] > mass:
                    node, mass = node + child, mass - passed
                    break
                passed += sums[first + child]
        leaves[at] = node


@kernel
def _total(sums: np.ndarray, first: int, count: int) -> float:
    total = 0.0
    for at in range(first, first + count):
        total += sums[at]
    return total
