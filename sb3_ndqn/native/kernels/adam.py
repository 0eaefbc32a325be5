"""Clipping and Adam, on torch's own tensors. A large tensor comes in several pieces."""

import numpy as np

from sb3_ndqn.native.kernels.compiling import kernel
from sb3_ndqn.native.kernels.rows import Floats, nonzero_bits
from sb3_ndqn.native.kernels.simd import floats, load, total, zeros
from sb3_ndqn.native.records import TILE, AdamSettings

_RUN = 256
_VANISHING = np.float32(1e-30)  # a dead unit's moments would decay to subnormal numbers, which are slow


@kernel
def begin_step(piece: np.record) -> None:
    """Add up the squares of the piece's gradient, and count the step."""
    gradient, squares = floats(piece.gradient), zeros(32)
    whole = len(gradient) & ~31
    for at in range(0, whole, 32):
        squares = squares + load(gradient, at, squares) * load(gradient, at, squares)
    piece.squared_norm = total(squares)
    for at in range(whole, len(gradient)):
        piece.squared_norm += gradient[at] * gradient[at]
    if piece.is_first:
        floats(piece.step)[0] += 1


@kernel
def clipping_scale(pieces: np.ndarray, max_norm: float) -> float:
    """Return the factor that makes the gradients' total norm `max_norm`. It applies only if it is below 1."""
    summed = 0.0
    for piece in pieces:
        summed += piece.squared_norm
    return max_norm / (np.sqrt(summed) + 1e-6)


@kernel
def adam_step(piece: np.record, adam: AdamSettings, scale: float) -> None:
    values, gradients = floats(piece.value), floats(piece.gradient)
    means, squares, step = floats(piece.mean), floats(piece.square), float(floats(piece.step)[0])
    new_mean, new_square, eps = np.float32(1 - adam.beta1), np.float32(1 - adam.beta2), np.float32(adam.eps)
    old_square, l2, kept = np.float32(adam.beta2), np.float32(adam.l2), np.float32(1 - adam.rate * adam.decay)
    size, root = np.float32(adam.rate / (1 - adam.beta1**step)), np.float32((1 - adam.beta2**step) ** -0.5)
    if scale < 1:
        for at in range(len(gradients)):
            gradients[at] *= np.float32(scale)
    for start in range(0, len(values), _RUN):
        stop = min(start + _RUN, len(values))
        if l2 == 0 and kept == 1 and eps > 0 and _is_idle(gradients, means, start):
            for at in range(np.uint64(start), np.uint64(stop)):
                square = old_square * squares[at]
                squares[at] = np.float32(0) if square < _VANISHING else square
            continue
        for at in range(np.uint64(start), np.uint64(stop)):
            gradient = gradients[at] + l2 * values[at]
            mean = means[at] + new_mean * (gradient - means[at])
            square = old_square * squares[at] + new_square * gradient * gradient
            values[at] = kept * values[at] - size * mean / (np.sqrt(square) * root + eps)
            means[at] = np.float32(0) if abs(mean) < _VANISHING else mean
            squares[at] = np.float32(0) if square < _VANISHING else square


@kernel
def _is_idle(gradients: Floats, means: Floats, start: int) -> bool:
    """Say whether a whole run of weights has neither gradient nor momentum, as those of a unit that died long ago."""
    if start + _RUN > len(means):
        return False
    for at in range(start, start + _RUN, TILE):
        if nonzero_bits(means, at, TILE) or nonzero_bits(gradients, at, TILE):
            return False
    return True
