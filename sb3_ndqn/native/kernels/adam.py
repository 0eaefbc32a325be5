"""Clipping, Adam and the target sync, on torch's own tensors."""

import numpy as np

from sb3_ndqn.native.kernels.compiling import entry_point, kernel
from sb3_ndqn.native.kernels.simd import floats, load, total, zeros
from sb3_ndqn.native.records import AdamSettings

_VANISHING = np.float32(1e-30)  # a dead unit's moments would decay to subnormal numbers, which are slow
_RUN = 4096  # squares that are added in float32


@kernel
def gradient_norm(parameters: np.ndarray) -> float:
    summed = 0.0
    for parameter in parameters:
        gradient = floats(parameter.gradient)
        whole = len(gradient) & ~31
        for start in range(0, whole, _RUN):
            squares = zeros(32)
            for at in range(start, min(start + _RUN, whole), 32):
                squares = squares + load(gradient, at, squares) * load(gradient, at, squares)
            summed += total(squares)
        for at in range(whole, len(gradient)):
            summed += gradient[at] * gradient[at]
    return np.sqrt(summed)


@entry_point
def begin_step(parameters: np.ndarray, max_norm: float) -> None:
    """Scale the gradients down to a total norm of at most `max_norm`, and count the step."""
    scale = np.float32(max_norm / (gradient_norm(parameters) + 1e-6))
    for parameter in parameters:
        floats(parameter.step)[0] += 1
        if scale < 1:
            gradient = floats(parameter.gradient)
            for at in range(len(gradient)):
                gradient[at] *= scale


@entry_point
def adam_step(parameters: np.ndarray, adam: AdamSettings, share: int, shares: int) -> None:
    """Move one of `shares` equal parts of each parameter."""
    new_mean, new_square, eps = np.float32(1 - adam.beta1), np.float32(1 - adam.beta2), np.float32(adam.eps)
    old_square, l2, kept = np.float32(adam.beta2), np.float32(adam.l2), np.float32(1 - adam.rate * adam.decay)
    for parameter in parameters:
        step, count = float(floats(parameter.step)[0]), len(floats(parameter.value))
        size, root = np.float32(adam.rate / (1 - adam.beta1**step)), np.float32((1 - adam.beta2**step) ** -0.5)
        own = slice(count * share // shares, count * (share + 1) // shares)
        values, gradients = floats(parameter.value)[own], floats(parameter.gradient)[own]
        means, squares = floats(parameter.mean)[own], floats(parameter.square)[own]
        for at in range(len(values)):
            gradient = gradients[at] + l2 * values[at]
            mean = means[at] + new_mean * (gradient - means[at])
            square = old_square * squares[at] + new_square * gradient * gradient
            values[at] = kept * values[at] - size * mean / (np.sqrt(square) * root + eps)
            means[at] = np.float32(0) if abs(mean) < _VANISHING else mean
            squares[at] = np.float32(0) if square < _VANISHING else square


@entry_point
def move_toward(targets: np.ndarray, sources: np.ndarray, share: float) -> None:
    """Move each span of `targets` that share of the way to its span in `sources`."""
    for index in range(len(targets)):
        target, source = floats(targets[index]), floats(sources[index])
        for at in range(len(target)):
            target[at] = source[at] if share == 1 else target[at] + np.float32(share) * (source[at] - target[at])
