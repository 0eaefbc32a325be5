"""LayerNorm."""

import numpy as np

from sb3_ndqn.native.kernels.compiling import entry_point
from sb3_ndqn.native.kernels.rows import dot, padded, row_sum
from sb3_ndqn.native.kernels.simd import floats


@entry_point
def norm_forward(layer: np.record, end: int) -> None:
    gain, bias, size, width = floats(layer.weight), floats(layer.bias), layer.outputs, padded(layer.outputs)
    for row in range(1, end):
        at = row * width
        x, y, normal = floats(layer.x)[at:], floats(layer.y)[at:], floats(layer.other)[at:]
        mean = row_sum(x, width) / np.float32(size)
        for k in range(size):
            normal[k] = x[k] - mean
        inverse = floats(layer.d_other)[row] = np.float32(1 / np.sqrt(dot(normal, normal, width) / size + layer.eps))
        for k in range(size):
            normal[k] *= inverse
        for k in range(size):
            y[k] = normal[k] * gain[k] + bias[k]


@entry_point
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
        mean, along = row_sum(dx, width) / np.float32(size), dot(dx, normal, width) / np.float32(size)
        inverse = floats(layer.d_other)[row]
        for k in range(size):
            dx[k] = (dx[k] - mean - normal[k] * along) * inverse
