"""The dueling layer. `places` has the bounds of the groups of advantages: one for each atom and branch."""

import numpy as np

from sb3_ndqn.native.kernels.compiling import entry_point
from sb3_ndqn.native.kernels.rows import padded
from sb3_ndqn.native.kernels.simd import floats, integers


@entry_point
def dueling_forward(layer: np.record, end: int) -> None:
    """Add the value to each advantage's lead over the mean of its group. [atoms, A], [atoms] -> [atoms, A]."""
    bounds, pitch = integers(layer.places), padded(layer.outputs)
    advantages, values, q_values = floats(layer.x), floats(layer.other), floats(layer.y)
    for group in range(len(bounds) - 1):
        size, atom = bounds[group + 1] - bounds[group], group // layer.spread
        share = np.float32(1 / size)
        for row in range(1, end):
            at, summed = row * pitch + bounds[group], np.float32(0)
            for k in range(size):
                summed += advantages[np.uint64(at + k)]
            shift = values[np.uint64(row * layer.other_pitch + atom)] - share * summed
            for k in range(size):
                q_values[np.uint64(at + k)] = advantages[np.uint64(at + k)] + shift


@entry_point
def dueling_backward(layer: np.record, end: int) -> None:
    bounds, pitch = integers(layer.places), padded(layer.outputs)
    d_advantages, d_values, d_q = floats(layer.dx), floats(layer.d_other), floats(layer.dy)
    for group in range(len(bounds) - 1):
        size, atom = bounds[group + 1] - bounds[group], group // layer.spread
        share = np.float32(1 / size)
        for row in range(1, end):
            at, summed = row * pitch + bounds[group], np.float32(0)
            for k in range(size):
                summed += d_q[np.uint64(at + k)]
            d_values[np.uint64(row * layer.other_pitch + atom)] += summed
            for k in range(size):
                d_advantages[np.uint64(at + k)] = d_q[np.uint64(at + k)] - share * summed
