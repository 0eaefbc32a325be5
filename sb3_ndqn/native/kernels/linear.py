"""Fully connected layers, on the rows from `first` up to `end`.

Torch keeps a row of weights per output, and skipping the inputs that are 0 needs one per input. So the weights are
transposed a tile of 64 inputs at a time, into scratch memory that stays in the cache. Nothing outlives the call, so a
user's change to the weights is always seen.
"""

import numpy as np

from sb3_ndqn.native.kernels.compiling import kernel
from sb3_ndqn.native.kernels.rows import Floats, clear, combine, nonzero_bits, padded, project, transpose
from sb3_ndqn.native.kernels.simd import floats, load, store, total, where_positive, zeros
from sb3_ndqn.native.records import LANES, TILE

_FEW_ROWS = 3  # for so few, transposing costs more than it saves


@kernel
def linear_forward(layer: np.record, first: int, end: int) -> None:
    y, bias, width = floats(layer.y), floats(layer.bias), padded(layer.outputs)
    clear(y, first * width, (end - first) * width)
    if end - first <= _FEW_ROWS:
        _multiply_rows(layer, first, end)
    else:
        _multiply_tiles(layer, first, end)
    for row in range(first, end):
        offset = y if layer.relative and row > 0 else bias
        for output in range(layer.outputs):
            y[np.uint64(row * width + output)] += offset[output]
    if layer.has_relu:
        for at in range(first * width, end * width, LANES):
            sums = load(y, at, zeros(LANES))
            store(y, at, where_positive(sums, sums))


@kernel
def linear_backward(layer: np.record, first: int, end: int, first_tile: int, tile_step: int) -> None:
    """From dy, set the weights' gradient and add to dx, for every `tile_step`-th tile of inputs.

    An input of 0 gets no gradient, which is all that the ReLU before it would do.
    """
    x, dx, dy, scratch = floats(layer.x), floats(layer.dx), floats(layer.dy), floats(layer.scratch)
    inputs, x_pitch, width = layer.inputs, padded(layer.inputs), padded(layer.outputs)
    pitch = width + LANES
    for start in range(first_tile * TILE, inputs, tile_step * TILE):
        count = min(TILE, inputs - start)
        if len(dx):
            _transpose_tile(layer, start, count)
            for block in range(0, width, TILE):
                for row in range(first, end):
                    at, size = row * x_pitch + start, min(TILE, width - block)
                    project(dy, row * width + block, dx, at, nonzero_bits(x, at, count), scratch, block, pitch, size)
        clear(scratch, 0, count * pitch)
        for row in range(first, end, TILE):
            _add_tile_gradient(layer, start, count, row, min(TILE, end - row))
        transpose(scratch, 0, pitch, count, layer.outputs, floats(layer.d_weight), start, inputs)


@kernel
def bias_backward(layer: np.record, end: int) -> None:
    """It comes before `linear_backward`, as the background's row of a relative layer also gets the sum."""
    dy, d_bias, width = floats(layer.dy), floats(layer.d_bias), padded(layer.outputs)
    for at in range(0, width, LANES):
        sums = zeros(LANES)
        for row in range(1, end):
            sums = sums + load(dy, row * width + at, sums)
        store(dy, at, sums)
    for output in range(layer.outputs):
        d_bias[output] = dy[output]


@kernel
def _multiply_rows(layer: np.record, first: int, end: int) -> None:
    x, y, weight, inputs = floats(layer.x), floats(layer.y), floats(layer.weight), layer.inputs
    x_pitch, width, whole = padded(inputs), padded(layer.outputs), inputs & ~31
    for output in range(layer.outputs):
        for row in range(first, end):
            sums = zeros(32)
            for k in range(0, whole, 32):
                sums = sums + load(x, row * x_pitch + k, sums) * load(weight, output * inputs + k, sums)
            result = total(sums)
            for k in range(whole, inputs):
                result += x[row * x_pitch + k] * weight[output * inputs + k]
            y[row * width + output] = result


@kernel
def _multiply_tiles(layer: np.record, first: int, end: int) -> None:
    x, y, scratch = floats(layer.x), floats(layer.y), floats(layer.scratch)
    x_pitch, width = padded(layer.inputs), padded(layer.outputs)
    for start in range(0, layer.inputs, TILE):
        count = min(TILE, layer.inputs - start)
        _transpose_tile(layer, start, count)
        for block in range(0, width, TILE):
            for row in range(first, end):
                at, size = row * x_pitch + start, min(TILE, width - block)
                bits = nonzero_bits(x, at, count)
                if bits:
                    combine(y, row * width + block, x, at, bits, scratch, block, width + LANES, size)


@kernel
def _transpose_tile(layer: np.record, start: int, count: int) -> None:
    scratch, pitch = floats(layer.scratch), padded(layer.outputs) + LANES  # a power of two would crowd the cache's sets
    if layer.outputs % LANES:
        clear(scratch, 0, count * pitch)
    transpose(floats(layer.weight), start, layer.inputs, layer.outputs, count, scratch, 0, pitch)


@kernel
def _add_tile_gradient(layer: np.record, start: int, count: int, row: int, rows: int) -> None:
    scratch: Floats = floats(layer.scratch)
    x_pitch, width = padded(layer.inputs), padded(layer.outputs)
    pitch = width + LANES
    columns = TILE * pitch  # where the tile's inputs go, each with its values in all the rows
    if rows % LANES:
        clear(scratch, columns, count * TILE)
    transpose(floats(layer.x), row * x_pitch + start, x_pitch, rows, count, scratch, columns, TILE)
    for block in range(0, width, TILE):
        for k in range(count):
            at, size = columns + k * TILE, min(TILE, width - block)
            bits = nonzero_bits(scratch, at, rows)
            if bits:
                combine(
                    scratch, k * pitch + block, scratch, at, bits, floats(layer.dy), row * width + block, width, size
                )
