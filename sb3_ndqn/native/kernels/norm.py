"""LayerNorm with the ReLU that follows it."""

import numpy as np

from sb3_ndqn.native.kernels.compiling import kernel
from sb3_ndqn.native.kernels.rows import Floats, padded
from sb3_ndqn.native.kernels.simd import floats, load, total, zeros
from sb3_ndqn.native.records import LANES


@kernel
def norm_forward(layer: np.record, end: int) -> None:
    gain, bias, size, width = floats(layer.weight), floats(layer.bias), layer.outputs, padded(layer.outputs)
    for row in range(1, end):
        at = row * width
        x, y, normal = floats(layer.x)[at:], floats(layer.y)[at:], floats(layer.other)[at:]
        mean = _sum(x, width) / np.float32(size)
        for k in range(size):
            normal[k] = x[k] - mean
        inverse = floats(layer.d_other)[row] = np.float32(1 / np.sqrt(_dot(normal, normal, width) / size + layer.eps))
        for k in range(size):
            normal[k] *= inverse
        for k in range(size):
            value = normal[k] * gain[k] + bias[k]
            y[k] = np.float32(0) if value <= 0 else value


@kernel
def norm_backward(layer: np.record, end: int) -> None:
    gain, d_gain, d_bias, size = floats(layer.weight), floats(layer.d_weight), floats(layer.d_bias), layer.outputs
    for k in range(size):
        d_gain[k] = d_bias[k] = 0
    for row in range(1, end):
        at, width = row * padded(size), padded(size)
        dx, dy, normal = floats(layer.dx)[at:], floats(layer.dy)[at:], floats(layer.other)[at:]
        for k in range(size):
            d_gain[k] += dy[k] * normal[k]
        for k in range(size):
            d_bias[k] += dy[k]
        for k in range(size):
            dx[k] = dy[k] * gain[k]
        mean, along = _sum(dx, width) / np.float32(size), _dot(dx, normal, width) / np.float32(size)
        inverse = floats(layer.d_other)[row]
        for k in range(size):
            dx[k] = (dx[k] - mean - normal[k] * along) * inverse


@kernel
def _sum(row: Floats, width: int) -> np.float32:
    """Add up a row together with its padding, which is 0."""
    sums = zeros(LANES)
    for at in range(0, width, LANES):
        sums = sums + load(row, at, sums)
    return total(sums)


@kernel
def _dot(row: Floats, other: Floats, width: int) -> np.float32:
    sums = zeros(LANES)
    for at in range(0, width, LANES):
        sums = sums + load(row, at, sums) * load(other, at, sums)
    return total(sums)
