"""The weights of a noisy layer whose rows share their noise. `other` has its inputs' noise, and then its outputs'."""

import numpy as np

from sb3_ndqn.native.kernels.compiling import entry_point
from sb3_ndqn.native.kernels.simd import floats


@entry_point
def noisy_forward(layer: np.record, end: int) -> None:
    """Add sigma times the outer product of the two noises to the mean weights. [outputs, inputs]."""
    inputs, noise = layer.inputs, floats(layer.other)[layer.other_pitch :]
    for output in range(layer.outputs):
        at, after = output * inputs, noise[inputs + output]
        weight, sigma = floats(layer.weight)[at:], floats(layer.weight_sigma)[at:]
        noisy = floats(layer.noisy_weight)[at:]
        for k in range(inputs):
            noisy[k] = weight[k] + sigma[k] * (noise[k] * after)
        floats(layer.noisy_bias)[output] = floats(layer.bias)[output] + floats(layer.bias_sigma)[output] * after


@entry_point
def noisy_finish(layer: np.record, end: int) -> None:
    """Set the sigmas' gradients from those of the noisy weights, which are also the means'."""
    inputs, noise = layer.inputs, floats(layer.other)[layer.other_pitch :]
    for output in range(layer.outputs):
        at, after = output * inputs, noise[inputs + output]
        d_weight, d_sigma = floats(layer.d_weight)[at:], floats(layer.d_weight_sigma)[at:]
        for k in range(inputs):
            d_sigma[k] = d_weight[k] * (noise[k] * after)
        floats(layer.d_bias_sigma)[output] = floats(layer.d_bias)[output] * after
