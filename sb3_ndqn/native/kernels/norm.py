"""LayerNorm with the ReLU that follows it."""

import numpy as np

from sb3_ndqn.native.kernels.compiling import kernel
from sb3_ndqn.native.kernels.rows import padded
from sb3_ndqn.native.kernels.simd import floats


@kernel
def norm_forward(layer: np.record, end: int) -> None:
    gain, bias, size, width = floats(layer.weight), floats(layer.bias), layer.outputs, padded(layer.outputs)
    for row in range(1, end):
        at = row * width
        x, y, normal = floats(layer.x)[at:], floats(layer.y)[at:], floats(layer.other)[at:]
        mean = variance = np.float32(0)
        for k in range(size):
            mean += x[k]
        mean /= np.float32(size)
        for k in range(size):
            variance += (x[k] - mean) * (x[k] - mean)
        inverse = floats(layer.d_other)[row] = np.float32(1 / np.sqrt(variance / size + layer.eps))
        for k in range(size):
            normal[k] = (x[k] - mean) * inverse
            value = normal[k] * gain[k] + bias[k]
            y[k] = np.float32(0) if value <= 0 else value


@kernel
def norm_backward(layer: np.record, end: int) -> None:
    gain, d_gain, d_bias, size = floats(layer.weight), floats(layer.d_weight), floats(layer.d_bias), layer.outputs
    for k in range(size):
        d_gain[k] = d_bias[k] = 0
    for row in range(1, end):
        at = row * padded(size)
        dx, dy, normal = floats(layer.dx)[at:], floats(layer.dy)[at:], floats(layer.other)[at:]
        mean = along = np.float32(0)
        for k in range(size):
            d_gain[k] += dy[k] * normal[k]
            d_bias[k] += dy[k]
        for k in range(size):
            mean += dy[k] * gain[k]
            along += dy[k] * gain[k] * normal[k]
        mean, along, inverse = mean / np.float32(size), along / np.float32(size), floats(layer.d_other)[row]
        for k in range(size):
            dx[k] = (dy[k] * gain[k] - mean - normal[k] * along) * inverse
