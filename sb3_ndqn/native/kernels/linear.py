"""Fully connected layers, on the rows from `first` up to `end`.

They work on tiles of 64 inputs by 64 outputs, copied to scratch memory that stays in the cache. Going forward they skip
the inputs that are 0, and going back the outputs without a gradient. No copy outlives the call, so a user's change to
the weights is always seen.
"""

import numpy as np

from sb3_ndqn.native.kernels.compiling import kernel
from sb3_ndqn.native.kernels.rows import Floats, clear, combine, copy_floats, nonzero_bits, padded, transpose
from sb3_ndqn.native.kernels.simd import floats, load, prefetch, store, total, where_positive, zeros
from sb3_ndqn.native.records import LANES, TILE

_FEW_ROWS = 3  # for so few, transposing the weights costs more than it saves
_ROWS_AHEAD = 6


@kernel
def linear_forward(layer: np.record, first: int, end: int) -> None:
    y, bias, width = floats(layer.y), floats(layer.bias), padded(layer.outputs)
    clear(y, first * width, (end - first) * width)
    if end - first <= _FEW_ROWS:
        _multiply_rows(layer, first, end)
    else:
        _multiply_tiles(layer, first, end)
    for row in range(first, end):
        if layer.relative and row > 0:
            for at in range(0, width, LANES):
                sums = load(y, row * width + at, zeros(LANES))
                store(y, row * width + at, sums + load(y, at, sums))
        else:
            for output in range(layer.outputs):
                y[np.uint64(row * width + output)] += bias[output]
    if layer.has_relu:
        for at in range(first * width, end * width, LANES):
            sums = load(y, at, zeros(LANES))
            store(y, at, where_positive(sums, sums))


@kernel
def bias_gradient(layer: np.record, end: int) -> None:
    """It comes before the other gradients, as the background's row of a relative layer also gets the sum."""
    dy, d_bias, width = floats(layer.dy), floats(layer.d_bias), padded(layer.outputs)
    for at in range(0, width, LANES):
        sums = zeros(LANES)
        for row in range(1, end):
            sums = sums + load(dy, row * width + at, sums)
        store(dy, at, sums)
    for output in range(layer.outputs):
        d_bias[output] = dy[output]


@kernel
def input_gradient(layer: np.record, first: int, end: int) -> None:
    """Add to dx, except where a whole tile of inputs is 0. The ReLU before would stop that gradient."""
    x, dx, dy, tile = floats(layer.x), floats(layer.dx), floats(layer.dy), floats(layer.scratch)
    weight, inputs, x_pitch, width = floats(layer.weight), layer.inputs, padded(layer.inputs), padded(layer.outputs)
    for block in range(0, layer.outputs, TILE):
        outputs = min(TILE, layer.outputs - block)
        for start in range(0, inputs, TILE):
            count = min(TILE, inputs - start)
            if count < TILE:
                clear(tile, 0, outputs * TILE)
            for k in range(outputs):
                copy_floats(weight, (block + k) * inputs + start, count, tile, k * TILE)
            for row in range(first, end):
                _fetch_next_tile(layer, block, start, row - first, end - first)
                to, at = row * x_pitch + start, row * width + block
                if nonzero_bits(x, to, count):
                    combine(dx, to, dy, at, nonzero_bits(dy, at, outputs), tile, 0, TILE, padded(count))


@kernel
def weight_gradient(layer: np.record, first: int, end: int) -> None:
    x, d_weight, scratch = floats(layer.x), floats(layer.d_weight), floats(layer.scratch)
    inputs, x_pitch, width, rows = layer.inputs, padded(layer.inputs), padded(layer.outputs), end - first
    # Scratch holds a row of sums, then a tile's inputs in all the rows, then each output's gradient in all the rows.
    columns, pitch, used = (1 + rows) * TILE, padded(rows), floats(layer.other)
    clear(scratch, columns, layer.outputs * pitch)
    transpose(floats(layer.dy), first * width, width, rows, layer.outputs, scratch, columns, pitch)
    for start in range(0, inputs, TILE):
        count = min(TILE, inputs - start)
        clear(used, 0, pitch)
        for row in range(rows):
            at = (first + row) * x_pitch + start
            used[row] = nonzero_bits(x, at, count) != 0
            copy_floats(x, at, padded(count), scratch, (1 + row) * TILE)
        for output in range(layer.outputs):
            _fetch_row(d_weight, (output + _ROWS_AHEAD) * inputs + start)
            clear(scratch, 0, TILE)
            for row in range(0, rows, TILE):
                at, size = columns + output * pitch + row, min(TILE, rows - row)
                bits = nonzero_bits(scratch, at, size) & nonzero_bits(used, row, size)
                combine(scratch, 0, scratch, at, bits, scratch, (1 + row) * TILE, TILE, padded(count))
            copy_floats(scratch, 0, count, d_weight, output * inputs + start)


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
                result += x[np.uint64(row * x_pitch + k)] * weight[np.uint64(output * inputs + k)]
            y[row * width + output] = result


@kernel
def _multiply_tiles(layer: np.record, first: int, end: int) -> None:
    x, y, tile, weight = floats(layer.x), floats(layer.y), floats(layer.scratch), floats(layer.weight)
    inputs, x_pitch, width = layer.inputs, padded(layer.inputs), padded(layer.outputs)
    for block in range(0, layer.outputs, TILE):
        outputs = min(TILE, layer.outputs - block)
        if outputs < TILE:
            clear(tile, 0, TILE * TILE)
        for start in range(0, inputs, TILE):
            count = min(TILE, inputs - start)
            transpose(weight, block * inputs + start, inputs, outputs, count, tile, 0, TILE)
            for row in range(first, end):
                _fetch_next_tile(layer, block, start, row - first, end - first)
                at = row * x_pitch + start
                bits = nonzero_bits(x, at, count)
                if bits:
                    combine(y, row * width + block, x, at, bits, tile, 0, TILE, padded(outputs))


@kernel
def _fetch_next_tile(layer: np.record, block: int, start: int, share: int, shares: int) -> None:
    """One share of it, so that memory works while we do. A tile has more rows than the CPU follows by itself."""
    for output in range(block + share, block + TILE, shares):
        _fetch_row(floats(layer.weight), output * layer.inputs + start + TILE)


@kernel
def _fetch_row(matrix: Floats, start: int) -> None:
    for at in range(0, TILE, LANES):
        prefetch(matrix, start + at)
