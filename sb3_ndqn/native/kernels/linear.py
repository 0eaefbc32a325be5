"""Fully connected layers, on the rows up to `end`.

They work on tiles of 64 inputs by 64 outputs, copied to scratch memory that stays in the cache. Going forward they skip
the inputs that are 0, and going back the outputs without a gradient. No copy outlives the call, so a user's change to
the weights is always seen. A `block` is the first of 64 outputs, and a `band` the first of BAND inputs.
"""

import numpy as np

from sb3_ndqn.native.kernels.compiling import kernel
from sb3_ndqn.native.kernels.rows import Floats, clear, combine, copy_floats, nonzero_bits, padded, transpose
from sb3_ndqn.native.kernels.simd import floats, load, prefetch, store, total, where_positive, zeros
from sb3_ndqn.native.records import LANES, TILE

BAND = 2 * TILE
_FEW_ROWS = 3  # for so few, transposing the weights costs more than it saves
_ROWS_AHEAD = 6


@kernel
def linear_forward(layer: np.record, end: int, block: int, scratch: Floats) -> None:
    y, bias, width, first = floats(layer.y), floats(layer.bias), padded(layer.outputs), _first_row(layer)
    outputs = min(TILE, layer.outputs - block)
    for row in range(first, end):
        clear(y, row * width + block, padded(outputs))
    if end - first <= _FEW_ROWS:
        _multiply_rows(layer, end, block, outputs)
    else:
        _multiply_tiles(layer, end, block, outputs, scratch)
    clear(scratch, 0, TILE)
    copy_floats(bias, block, outputs, scratch, 0)
    for row in range(first, end):
        for k in range(0, outputs, LANES):
            at = row * width + block + k
            sums = load(y, at, zeros(LANES)) + load(scratch, k, zeros(LANES))
            store(y, at, where_positive(sums, sums) if layer.has_relu else sums)
            if row == 0:  # which the other rows are differences from
                store(scratch, k, sums)


@kernel
def begin_backward(layer: np.record, end: int) -> None:
    """Set the bias's gradient, which is also that of the background's row, and put a transposed dy in `other`."""
    dy, d_bias, width, first = floats(layer.dy), floats(layer.d_bias), padded(layer.outputs), _first_row(layer)
    for at in range(0, width, LANES):
        sums = zeros(LANES)
        for row in range(1, end):
            sums = sums + load(dy, row * width + at, sums)
        store(dy, at, sums)
    for output in range(layer.outputs):
        d_bias[output] = dy[output]
    transpose(dy, first * width, width, end - first, layer.outputs, floats(layer.other), 0, padded(end - first))


@kernel
def input_gradient(layer: np.record, end: int, band: int, tile: Floats) -> None:
    """Add to dx, except where a whole tile of inputs is 0. The ReLU before would stop that gradient."""
    x, dx, dy, weight = floats(layer.x), floats(layer.dx), floats(layer.dy), floats(layer.weight)
    inputs, x_pitch, width, first = layer.inputs, padded(layer.inputs), padded(layer.outputs), _first_row(layer)
    for block in range(0, layer.outputs, TILE):
        outputs = min(TILE, layer.outputs - block)
        for start in range(band, min(band + BAND, inputs), TILE):
            count = min(TILE, inputs - start)
            if count < TILE:
                clear(tile, 0, outputs * TILE)
            for k in range(outputs):
                copy_floats(weight, (block + k) * inputs + start, count, tile, k * TILE)
            for row in range(first, end):
                _fetch_tile(layer, block + TILE, start, row - first, end - first)
                to, at = row * x_pitch + start, row * width + block
                if nonzero_bits(x, to, count):
                    combine(dx, to, dy, at, nonzero_bits(dy, at, outputs), tile, 0, TILE, padded(count))


@kernel
def weight_gradient(layer: np.record, end: int, band: int, scratch: Floats) -> None:
    x, d_weight, columns, first = floats(layer.x), floats(layer.d_weight), floats(layer.other), _first_row(layer)
    inputs, x_pitch, rows = layer.inputs, padded(layer.inputs), end - first
    # Scratch holds a row of sums, then a tile's inputs in each row, then a flag for each row that has any.
    used, pitch = (1 + rows) * TILE, padded(rows)
    for start in range(band, min(band + BAND, inputs), TILE):
        count = min(TILE, inputs - start)
        clear(scratch, used, pitch)
        for row in range(rows):
            at = (first + row) * x_pitch + start
            scratch[used + row] = nonzero_bits(x, at, count) != 0
            copy_floats(x, at, padded(count), scratch, (1 + row) * TILE)
        for output in range(layer.outputs):
            _fetch_row(d_weight, (output + _ROWS_AHEAD) * inputs + start)
            clear(scratch, 0, TILE)
            for row in range(0, rows, TILE):
                at, size = output * pitch + row, min(TILE, rows - row)
                bits = nonzero_bits(columns, at, size) & nonzero_bits(scratch, used + row, size)
                combine(scratch, 0, columns, at, bits, scratch, (1 + row) * TILE, TILE, padded(count))
            copy_floats(scratch, 0, count, d_weight, output * inputs + start)


@kernel
def _first_row(layer: np.record) -> int:
    return 1 - layer.relative


@kernel
def _multiply_rows(layer: np.record, end: int, block: int, outputs: int) -> None:
    x, y, weight, inputs = floats(layer.x), floats(layer.y), floats(layer.weight), layer.inputs
    x_pitch, width, whole = padded(inputs), padded(layer.outputs), inputs & ~31
    for output in range(block, block + outputs):
        for row in range(_first_row(layer), end):
            sums = zeros(32)
            for k in range(0, whole, 32):
                prefetch(weight, (output + 1) * inputs + k + row % 2 * LANES)
                sums = sums + load(x, row * x_pitch + k, sums) * load(weight, output * inputs + k, sums)
            result = total(sums)
            for k in range(whole, inputs):
                result += x[np.uint64(row * x_pitch + k)] * weight[np.uint64(output * inputs + k)]
            y[row * width + output] = result


@kernel
def _multiply_tiles(layer: np.record, end: int, block: int, outputs: int, tile: Floats) -> None:
    x, y, weight, first = floats(layer.x), floats(layer.y), floats(layer.weight), _first_row(layer)
    inputs, x_pitch, width = layer.inputs, padded(layer.inputs), padded(layer.outputs)
    if outputs < TILE:
        clear(tile, 0, TILE * TILE)
    for start in range(0, inputs, TILE):
        count = min(TILE, inputs - start)
        transpose(weight, block * inputs + start, inputs, outputs, count, tile, 0, TILE)
        for row in range(first, end):
            if start + TILE < inputs:
                _fetch_tile(layer, block, start + TILE, row - first, end - first)
            at = row * x_pitch + start
            bits = nonzero_bits(x, at, count)
            if bits:
                combine(y, row * width + block, x, at, bits, tile, 0, TILE, padded(outputs))


@kernel
def _fetch_tile(layer: np.record, block: int, start: int, share: int, shares: int) -> None:
    """Prefetch one share of a tile of weights, which has more rows than the CPU would follow by itself."""
    output = block + share
    while output < min(block + TILE, layer.outputs):
        _fetch_row(floats(layer.weight), output * layer.inputs + start)
        output += shares


@kernel
def _fetch_row(matrix: Floats, start: int) -> None:
    for at in range(0, TILE, LANES):
        prefetch(matrix, start + at)
