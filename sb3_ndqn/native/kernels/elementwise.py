"""Layers without weights that copy, combine or rearrange activations. Going back, each adds to the gradients.

R is a layer's rows for each observation, and W their width.
"""

import numpy as np

from sb3_ndqn.native.kernels.compiling import entry_point, kernel
from sb3_ndqn.native.kernels.rows import Floats, padded
from sb3_ndqn.native.kernels.simd import floats, integers, load, splat, store, zeros
from sb3_ndqn.native.records import LANES


@entry_point
def copy_forward(layer: np.record, end: int) -> None:
    """Copy x, with the background added if its rows are differences from that. [R, W] -> [R, W]."""
    x, y, width = floats(layer.x), floats(layer.y), padded(layer.outputs)
    for at in range(width, end * width, width):
        for k in range(0, width, LANES):
            own = load(x, at + k, zeros(LANES))
            store(y, at + k, own + load(x, k, own) if layer.relative else own)


@entry_point
def copy_backward(layer: np.record, end: int) -> None:
    """Pass on the layer's `share` of the gradient."""
    dx, dy, width = floats(layer.dx), floats(layer.dy), padded(layer.outputs)
    for at in range(width, end * width, width):
        _add_share(dy, at, layer.share, dx, at, width)
        if layer.relative:
            _add_share(dy, at, layer.share, dx, 0, width)


@entry_point
def add_forward(layer: np.record, end: int) -> None:
    """[R, W], [R or 1, W] -> [R, W]."""
    x, other, y, width = floats(layer.x), floats(layer.other), floats(layer.y), padded(layer.outputs)
    for row in range(1, end):
        at, other_at = row * width, _other_at(layer, row)
        for k in range(0, width, LANES):
            store(y, at + k, load(x, at + k, zeros(LANES)) + load(other, other_at + k, zeros(LANES)))


@entry_point
def add_backward(layer: np.record, end: int) -> None:
    dx, d_other, dy, width = floats(layer.dx), floats(layer.d_other), floats(layer.dy), padded(layer.outputs)
    for row in range(1, end):
        if len(dx):
            _add_share(dy, row * width, 1.0, dx, row * width, width)
        if len(d_other):
            _add_share(dy, row * width, 1.0, d_other, _other_at(layer, row), width)


@entry_point
def multiply_forward(layer: np.record, end: int) -> None:
    """[R, W], [R or 1, W] -> [R, W]."""
    x, other, y, width = floats(layer.x), floats(layer.other), floats(layer.y), padded(layer.outputs)
    for row in range(1, end):
        at, other_at = row * width, _other_at(layer, row)
        for k in range(0, width, LANES):
            store(y, at + k, load(x, at + k, zeros(LANES)) * load(other, other_at + k, zeros(LANES)))


@entry_point
def multiply_backward(layer: np.record, end: int) -> None:
    dx, d_other, dy, width = floats(layer.dx), floats(layer.d_other), floats(layer.dy), padded(layer.outputs)
    for row in range(1, end):
        at, other_at = row * width, _other_at(layer, row)
        if len(dx):
            _add_products(dy, at, floats(layer.other), other_at, dx, at, width)
        if len(d_other):
            _add_products(dy, at, floats(layer.x), at, d_other, other_at, width)


@entry_point
def arrange_forward(layer: np.record, end: int) -> None:
    """Copy numbers within each observation's rows. `places` has pairs of a place in x and one in y."""
    places = integers(layer.places)
    for observation in range((end - 1) // layer.repeats):
        at, to = _block_starts(layer, observation)
        x, y = floats(layer.x)[at:], floats(layer.y)[to:]
        for pair in range(len(places) // 2):
            y[np.uint32(places[2 * pair + 1])] = x[np.uint32(places[2 * pair])]


@entry_point
def arrange_backward(layer: np.record, end: int) -> None:
    places = integers(layer.places)
    for observation in range((end - 1) // layer.repeats):
        at, to = _block_starts(layer, observation)
        dx, dy = floats(layer.dx)[at:], floats(layer.dy)[to:]
        for pair in range(len(places) // 2):
            dx[np.uint32(places[2 * pair])] += dy[np.uint32(places[2 * pair + 1])]


@kernel
def _other_at(layer: np.record, row: int) -> int:
    return (1 + (row - 1) // layer.spread) * layer.other_pitch


@kernel
def _block_starts(layer: np.record, observation: int) -> tuple[int, int]:
    at = (1 + observation * layer.x_repeats) * padded(layer.inputs)
    return at, (1 + observation * layer.repeats) * padded(layer.outputs)


@kernel
def _add_share(source: Floats, at: int, share: float, sums: Floats, to: int, width: int) -> None:
    factor = splat(share, zeros(LANES))
    for k in range(0, width, LANES):
        store(sums, to + k, load(sums, to + k, factor) + factor * load(source, at + k, factor))


@kernel
def _add_products(first: Floats, at: int, second: Floats, second_at: int, sums: Floats, to: int, width: int) -> None:
    like = zeros(LANES)
    for k in range(0, width, LANES):
        store(sums, to + k, load(sums, to + k, like) + load(first, at + k, like) * load(second, second_at + k, like))
