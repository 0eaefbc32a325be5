"""From the streams' outputs to Q-values, and from those to the loss and its gradient."""

import numpy as np

from sb3_ndqn.native.kernels.compiling import kernel
from sb3_ndqn.native.kernels.rows import padded
from sb3_ndqn.native.kernels.simd import floats
from sb3_ndqn.native.records import LANES


@kernel
def dueling_forward(layer: np.record, end: int) -> None:
    advantages, value, q_values = floats(layer.x), floats(layer.other), floats(layer.y)
    for row in range(1, end):
        at, mean = row * padded(layer.outputs), np.float32(0)
        for k in range(at, at + layer.outputs):
            mean += advantages[k]
        shift = value[row * LANES] - mean / np.float32(layer.outputs)
        for k in range(at, at + layer.outputs):
            q_values[k] = advantages[k] + shift


@kernel
def dueling_backward(layer: np.record, end: int) -> None:
    d_advantages, d_value, d_q = floats(layer.dx), floats(layer.d_other), floats(layer.dy)
    for row in range(1, end):
        at, summed = row * padded(layer.outputs), np.float32(0)
        for k in range(at, at + layer.outputs):
            summed += d_q[k]
        d_value[row * LANES] = summed
        for k in range(at, at + layer.outputs):
            d_advantages[k] = d_q[k] - summed / np.float32(layer.outputs)


@kernel
def best_action(q_values: np.ndarray, at: int, actions: int, illegal: np.ndarray, row: int) -> int:
    """The first of the best legal ones. `illegal` is [rows, actions], or empty."""
    best = -1
    for action in range(actions):
        if not (len(illegal) and illegal[row, action]) and (best < 0 or q_values[at + action] > q_values[at + best]):
            best = action
    return max(best, 0)


@kernel
def td_loss(error: float, huber_delta: float) -> tuple[float, float]:
    """The loss and its slope. A `huber_delta` of 0 stands for the squared error."""
    if huber_delta == 0:
        return error * error, 2 * error
    if abs(error) > huber_delta:
        return huber_delta * (abs(error) - huber_delta / 2), huber_delta * np.sign(error)
    return error * error / 2, error
