"""Fully connected layers, on the rows up to `end`.

They work on tiles of 64 inputs by 64 outputs, copied to scratch memory that stays in the cache. Going forward they skip
the inputs that are 0, and going back the outputs without a gradient. No copy outlives the call, so a user's change to
the weights is always seen. A `block` is the first of 64 outputs, and a `band` the first of BAND inputs.
"""

import numpy as np

from sb3_ndqn.native.kernels.compiling import kernel
from sb3_ndqn.native.kernels.products import add_products
from sb3_ndqn.native.kernels.rows import Floats, clear, combine, copy_floats, nonzero_bits, padded, transpose
from sb3_ndqn.native.kernels.simd import (
    bit_count,
    floats,
    load,
    nonzero_lanes,
    prefetch,
    store,
    total,
    where_positive,
    zeros,
)
from sb3_ndqn.native.records import LANES, TILE

BAND = 2 * TILE
_FEW_ROWS = 3  # for so few, transposing the weights costs more than it saves
_FEW_OUTPUTS = 8  # for so few, most of a vector of outputs would be padding
_ROWS_AHEAD = 6
_STRIP, _MANY_OUTPUTS = 2 * LANES, 8 * TILE  # the weights that a dense gradient takes at a time


@kernel
def linear_forward(layer: np.record, end: int, block: int, scratch: Floats) -> None:
    y, bias, width, first = floats(layer.y), floats(layer.bias), padded(layer.outputs), _first_row(layer)
    outputs = min(TILE, layer.outputs - block)
    for row in range(first, end):
        clear(y, row * width + block, padded(outputs))
    if end - first <= _FEW_ROWS or outputs <= _FEW_OUTPUTS:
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
    if not _has_dense_gradient(layer):
        transpose(dy, first * width, width, end - first, layer.outputs, floats(layer.other), 0, padded(end - first))


@kernel
def input_gradient(layer: np.record, end: int, band: int, tile: Floats) -> None:
    """Add to dx, except where a whole tile of inputs is 0 and the ReLU before would stop that gradient."""
    if _has_dense_gradient(layer):
        _dense_gradient(layer, end, band, tile, False)
        return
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
                if layer.unrectified or nonzero_bits(x, to, count):
                    combine(dx, to, dy, at, nonzero_bits(dy, at, outputs), tile, 0, TILE, padded(count))


@kernel
def weight_gradient(layer: np.record, end: int, band: int, scratch: Floats) -> None:
    if _has_dense_gradient(layer):
        _dense_gradient(layer, end, band, scratch, True)
        return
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
def _has_dense_gradient(layer: np.record) -> bool:
    """Say whether dy has too few zeros to be worth skipping, as before a LayerNorm. Its row 1 stands for all."""
    dy, width, count = floats(layer.dy), padded(layer.outputs), 0
    for at in range(width, 2 * width, LANES):
        count += bit_count(nonzero_lanes(load(dy, at, zeros(LANES))))
    return 4 * count > 3 * width and layer.inputs % LANES == 0


@kernel
def _dense_gradient(layer: np.record, end: int, band: int, scratch: Floats, to_weights: bool) -> None:
    """Set the band's d_weight, or add to its dx. Each strip of inputs leaves out the rows in which it is all 0."""
    x, dy, inputs, width = floats(layer.x), floats(layer.dy), layer.inputs, padded(layer.outputs)
    places = scratch.view(np.int32)
    x_rows, dy_rows = places[2 * _MANY_OUTPUTS :], places[2 * _MANY_OUTPUTS + end :]
    for block in range(0, layer.outputs, _MANY_OUTPUTS):
        outputs = min(_MANY_OUTPUTS, layer.outputs - block)
        columns, weight_rows = places[:outputs], places[outputs : 2 * outputs]
        for k in range(outputs):
            columns[k], weight_rows[k] = block + k, k * inputs
        for start in range(band, min(band + BAND, inputs), _STRIP):
            count, live = min(_STRIP, inputs - start), 0
            for row in range(_first_row(layer), end):
                x_rows[live], dy_rows[live] = row * inputs + start, row * width
                live += layer.unrectified or nonzero_bits(x, row * inputs + start, count) != 0
            weights = (floats(layer.d_weight) if to_weights else floats(layer.weight))[block * inputs + start :]
            if to_weights:
                for lane in range(0, count, LANES):
                    for at in weight_rows:
                        store(weights, at + lane, zeros(LANES))
                add_products(weights, weight_rows, dy, columns, dy_rows[:live], x, x_rows[:live], count)
            else:
                add_products(floats(layer.dx), x_rows[:live], dy, dy_rows[:live], columns, weights, weight_rows, count)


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
    live = tile[TILE * TILE :].view(np.int64)  # pairs of a row and its bits
    for start in range(0, inputs, TILE):
        count, rows = min(TILE, inputs - start), 0
        for row in range(first, end):  # ahead of the sums, whose branches would keep these reads from overlapping
            bits = nonzero_bits(x, row * x_pitch + start, count)
            live[np.uint64(2 * rows)], live[np.uint64(2 * rows + 1)] = row, bits
            rows += bits != 0
        transpose(weight, block * inputs + start, inputs, outputs, count, tile, 0, TILE)
        for index in range(rows):
            if start + TILE < inputs:
                _fetch_tile(layer, block, start + TILE, index, rows)
            row, bits = live[2 * index], live[2 * index + 1]
            combine(y, row * width + block, x, row * x_pitch + start, bits, tile, 0, TILE, padded(outputs))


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
