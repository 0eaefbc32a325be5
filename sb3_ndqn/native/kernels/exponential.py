"""The exponential and its relatives, in plain arithmetic, so that LLVM can run a loop of them on vectors."""

import numpy as np

from sb3_ndqn.native.kernels.compiling import kernel

_ONE, _TWO = np.float32(1), np.float32(2)
_LIMIT = np.float32(60)  # products of smaller results would be subnormal numbers, which are slow
_PER_DOUBLING = np.float32(1 / np.log(2))
_ROUNDER = np.float32(1.5 * 2**23)  # a sum with it has the nearest whole number in its lowest bits
_LOG_2 = np.float32(355 / 512)  # so short that its multiples are exact
_REST_OF_LOG_2 = np.float32(np.log(2) - 355 / 512)
_SERIES = tuple(np.float32(1 / factorial) for factorial in (720, 120, 24, 6, 2))


@kernel
def exp(x: np.float32) -> np.float32:
    """Split x into whole doublings, which make a float's exponent, and a rest, for which Taylor's series is short."""
    x = -_LIMIT if x < -_LIMIT else _LIMIT if x > _LIMIT else x  # NaN stays
    rounded = np.float32(x * _PER_DOUBLING + _ROUNDER)
    doublings = rounded - _ROUNDER
    rest = x - doublings * _LOG_2 - doublings * _REST_OF_LOG_2
    sixth, fifth, fourth, third, second = _SERIES
    tail = (((sixth * rest + fifth) * rest + fourth) * rest + third) * rest + second
    power = np.int32((rounded.view(np.int32) + 127) << 23).view(np.float32)
    return ((tail * rest + _ONE) * rest + _ONE) * power


@kernel
def sigmoid(x: np.float32) -> np.float32:
    return _ONE / (_ONE + exp(-x))


@kernel
def tanh(x: np.float32) -> np.float32:
    return _TWO * sigmoid(_TWO * x) - _ONE
