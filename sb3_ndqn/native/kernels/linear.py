"""Fully connected layers, on the rows up to `end`.

Going forward they work on tiles of 64 inputs by 64 outputs, transposed into scratch memory that stays in the cache, and
skip the inputs that are 0. Going back they skip the outputs that have no gradient in any row. No copy outlives the
call, so a user's change to the weights is always seen. A `block` is the first of 64 outputs, and a `band` the first of
BAND inputs.
"""

import numpy as np

from sb3_ndqn.native.kernels.compiling import kernel
from sb3_ndqn.native.kernels.products import BLOCK_LANES, multiply
from sb3_ndqn.native.kernels.rows import Floats, clear, combine, copy_floats, nonzero_bits, padded, transpose
from sb3_ndqn.native.kernels.simd import (
    bit_count,
    floats,
    integers,
    load,
    nonzero_lanes,
    prefetch,
    store,
    total,
    where_positive,
    zeros,
)
from sb3_ndqn.native.records import LANES, STRIP, TILE

BAND = 2 * TILE
_FEW_ROWS = 3  # for so few, transposing the weights costs more than it saves
_FEW_OUTPUTS = 8  # for so few, most of a vector of outputs would be padding
_ROW_COST = 8  # of starting to pick out a row's inputs, in inputs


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
    has_relu = layer.has_relu
    for row in range(first, end):
        for k in range(0, outputs, LANES):
            at = row * width + block + k
            sums = load(y, at, zeros(LANES)) + load(scratch, k, zeros(LANES))
            store(y, at, where_positive(sums, sums) if has_relu else sums)
            if row == 0:  # which the other rows are differences from
                store(scratch, k, sums)


@kernel
def begin_backward(layer: np.record, end: int) -> None:
    """Set the bias's gradient, which is also that of the background's row, and list the outputs that have any."""
    dy, d_bias, lists = floats(layer.dy), floats(layer.d_bias), integers(layer.other)
    inputs, outputs, width, live = layer.inputs, layer.outputs, padded(layer.outputs), 0
    for at in range(0, width, LANES):
        sums, bits = zeros(LANES), 0
        for row in range(1, end):
            gradient = load(dy, row * width + at, sums)
            sums, bits = sums + gradient, bits | nonzero_lanes(gradient)
        store(dy, at, sums)
        for output in range(at, min(at + LANES, outputs)):
            d_bias[output] = dy[output]
            is_live = bits >> (output - at) & 1
            rank = live if is_live else outputs - 1 - (output - live)
            lists[rank], lists[width + rank], lists[2 * width + output] = output, output * inputs, output * STRIP
            live += is_live
    layer.live = live


@kernel
def input_gradient(layer: np.record, end: int, band: int, scratch: Floats) -> None:
    """Add to dx, except where a whole strip of inputs is 0 and the ReLU before would stop that gradient."""
    for start in range(band, min(band + BAND, layer.inputs), STRIP):
        _strip_gradient(layer, end, start, scratch, False)


@kernel
def weight_gradient(layer: np.record, end: int, band: int, scratch: Floats) -> None:
    d_weight, stop = floats(layer.d_weight), min(band + BAND, layer.inputs)
    for start in range(band, stop, STRIP):
        _strip_gradient(layer, end, start, scratch, True)
    for row in integers(layer.other)[padded(layer.outputs) :][layer.live : layer.outputs]:
        for at in range(row + band, row + stop):
            d_weight[np.uint64(at)] = 0


@kernel
def _strip_gradient(layer: np.record, end: int, start: int, scratch: Floats, to_weights: bool) -> None:
    """Set a strip of d_weight, or add to one of dx. The rows in which the strip's inputs are all 0 are left out."""
    x, dy, x_pitch, width = floats(layer.x), floats(layer.dy), padded(layer.inputs), padded(layer.outputs)
    count, places, live = min(STRIP, layer.inputs - start), scratch.view(np.int32), 0
    for row in range(_first_row(layer), end):
        places[np.uint64(live)], places[np.uint64(end + live)] = row * x_pitch + start, row * width
        live += layer.unrectified or nonzero_bits(x, row * x_pitch + start, count) != 0
    x_rows, dy_rows, lists = places[:live], places[end : end + live], integers(layer.other)
    columns, rows = lists[: layer.live], lists[width : width + layer.live]
    own = (floats(layer.d_weight) if to_weights else floats(layer.weight))[start:]
    is_ragged = count % LANES != 0  # so that whole vectors fit only a padded copy
    weights = floats(layer.other)[3 * width :] if is_ragged else own
    weight_rows = lists[2 * width : 2 * width + layer.live] if is_ragged else rows
    if to_weights:
        multiply(weights, weight_rows, dy, columns, dy_rows, x, x_rows, padded(count), False)
    for k in range(len(rows) if is_ragged else 0):
        if to_weights:
            copy_floats(weights, k * STRIP, count, own, rows[k])
        else:
            clear(weights, k * STRIP, STRIP)
            copy_floats(own, rows[k], count, weights, k * STRIP)
    if not to_weights:
        multiply(floats(layer.dx), x_rows, dy, dy_rows, columns, weights, weight_rows, padded(count), True)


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
    marks, places = tile[TILE * TILE :].view(np.int64), tile[TILE * TILE + 2 * end :].view(np.int32)
    x_rows, y_rows, columns, tile_rows = places[2 * TILE :], places[2 * TILE + end :], places, places[TILE:]
    for start in range(0, inputs, TILE):
        count, rows, used, nonzero = min(TILE, inputs - start), 0, 0, 0
        for row in range(first, end):  # ahead of the sums, whose branches would keep these reads from overlapping
            at, slot = row * x_pitch + start, np.uint64(rows)
            bits = nonzero_bits(x, at, count)
            marks[slot], x_rows[slot], y_rows[slot] = bits, at, row * width + block
            rows, used, nonzero = rows + (bits != 0), used | bits, nonzero + bit_count(bits)
        transpose(weight, block * inputs + start, inputs, outputs, count, tile, 0, TILE)
        if rows * bit_count(used) * LANES < (nonzero + rows * _ROW_COST) * BLOCK_LANES:  # too few zeros to pick out
            terms = 0
            for k in range(count):
                columns[terms], tile_rows[terms] = k, k * TILE
                terms += used >> k & 1
            multiply(
                y, y_rows[:rows], x, x_rows[:rows], columns[:terms], tile, tile_rows[:terms], padded(outputs), True
            )
            continue
        for index in range(rows):
            if start + TILE < inputs:
                _fetch_tile(layer, block, start + TILE, index, rows)
            combine(y, y_rows[index], x, x_rows[index], marks[index], tile, 0, TILE, padded(outputs))


@kernel
def _fetch_tile(layer: np.record, block: int, start: int, share: int, shares: int) -> None:
    """Prefetch one share of a tile of weights, which has more rows than the CPU would follow by itself."""
    output = block + share
    while output < min(block + TILE, layer.outputs):
        for at in range(0, TILE, LANES):
            prefetch(floats(layer.weight), output * layer.inputs + start + at)
        output += shares
