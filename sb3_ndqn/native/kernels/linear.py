"""Fully connected layers, on the rows up to `end`.

Going forward they skip the inputs that are 0. For many rows they work on tiles of 64 inputs by 64 outputs, transposed
into scratch memory that stays in the cache. Going back they skip the outputs that have no gradient in any row. No copy
outlives the call, so a user's change to the weights is always seen. A `block` is the first of 64 outputs, and a `band`
the first of BAND inputs.
"""

import numpy as np

from sb3_ndqn.native.kernels.compiling import kernel
from sb3_ndqn.native.kernels.dots import DOT_OUTPUTS, DOT_ROWS, add_dots
from sb3_ndqn.native.kernels.products import BLOCK_LANES, multiply
from sb3_ndqn.native.kernels.rows import Floats, clear, combine, copy_floats, nonzero_bits, padded, transpose
from sb3_ndqn.native.kernels.simd import (
    bit_count,
    floats,
    integers,
    load,
    lowest_bit,
    nonzero_lanes,
    prefetch,
    store,
    where_positive,
    zeros,
)
from sb3_ndqn.native.records import LANES, STRIP, TILE

BAND = 2 * TILE
_LONG_ROW = 24  # inputs for each row of a batch. With more, transposing the weights costs more than it saves.
_SPAN = 32 * LANES  # the inputs whose weights, for two sets of DOT_OUTPUTS, stay in the nearest cache
_FEW_OUTPUTS = 8  # for so few, most of a vector of outputs would be padding
_ROW_COST = 8  # of starting to pick out a row's inputs, in inputs


@kernel
def linear_forward(layer: np.record, end: int, begin: int, stop: int, scratch: Floats) -> None:
    """Fill the outputs from the block `begin` up to `stop`. How the blocks are split among calls changes no result."""
    y, bias, width, first = floats(layer.y), floats(layer.bias), padded(layer.outputs), _first_row(layer)
    for row in range(first, end):
        clear(y, row * width + begin, padded(stop - begin))
    if end - first <= max(DOT_ROWS, layer.inputs // _LONG_ROW) or layer.outputs <= _FEW_OUTPUTS:
        _multiply_rows(layer, end, begin, stop, scratch.view(np.int64))
    else:
        _multiply_tiles(layer, end, begin, stop, scratch)
    has_relu = layer.has_relu
    for block in range(begin, stop, TILE):
        outputs = min(TILE, stop - block)
        clear(scratch, 0, TILE)
        copy_floats(bias, block, outputs, scratch, 0)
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
    """Set a band of d_weight. Also clear a share of the rows without a gradient, each whole, as that is quicker."""
    d_weight, inputs = floats(layer.d_weight), layer.inputs
    for start in range(band, min(band + BAND, inputs), STRIP):
        _strip_gradient(layer, end, start, scratch, True)
    idle = integers(layer.other)[padded(layer.outputs) :][layer.live : layer.outputs]
    for row in idle[len(idle) * band // inputs : len(idle) * (band + BAND) // inputs]:
        for at in range(row, row + inputs):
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
def _multiply_rows(layer: np.record, end: int, begin: int, stop: int, marks: np.ndarray) -> None:
    """Add the products to y without a copy of the weights. The groups of rows share the prefetching of the next."""
    x, y, weight, first = floats(layer.x), floats(layer.y), floats(layer.weight), _first_row(layer)
    inputs, x_pitch, width = layer.inputs, padded(layer.inputs), padded(layer.outputs)
    whole, groups = inputs - inputs % LANES, (end - first + DOT_ROWS - 1) // DOT_ROWS
    for start in range(0, whole, _SPAN):
        used = _mark_vectors(x[first * x_pitch + start :], x_pitch, end - first, min(_SPAN, whole - start), marks)
        for output in range(begin, stop, DOT_OUTPUTS):
            weights = weight, output * inputs + start, inputs, stop - output
            for group in range(groups):
                row, later = first + group * DOT_ROWS, group
                while later < DOT_OUTPUTS and inputs > _SPAN:  # a smaller layer is in the cache already
                    _fetch_vectors(weight, (output + DOT_OUTPUTS + later) * inputs + start, used)
                    later += groups
                sums, rows = (y, row * width + output, width, end - row), (x, row * x_pitch + start, x_pitch, end - row)
                add_dots(sums, rows, weights, marks[group])
    for row in range(first, end if whole < inputs else 0):
        for output in range(begin, stop):
            result = y[row * width + output]
            for k in range(whole, inputs):
                result += x[np.uint64(row * x_pitch + k)] * weight[np.uint64(output * inputs + k)]
            y[row * width + output] = result


@kernel
def _mark_vectors(x: Floats, pitch: int, rows: int, count: int, marks: np.ndarray) -> int:
    """Give each DOT_ROWS rows a mark, with a bit for each LANES inputs that are not all 0. Return the marks' union."""
    used, bits = 0, 0
    for row in range(rows):
        bits = bits if row % DOT_ROWS else 0
        for vector in range(count // LANES):
            bits |= (nonzero_lanes(load(x, row * pitch + vector * LANES, zeros(LANES))) != 0) << vector
        marks[row // DOT_ROWS], used = bits, used | bits
    return used


@kernel
def _fetch_vectors(numbers: Floats, start: int, bits: int) -> None:
    while bits:
        prefetch(numbers, start + lowest_bit(bits) * LANES)
        bits &= bits - 1


@kernel
def _multiply_tiles(layer: np.record, end: int, begin: int, stop: int, tile: Floats) -> None:
    x, y, weight, first = floats(layer.x), floats(layer.y), floats(layer.weight), _first_row(layer)
    inputs, x_pitch, width = layer.inputs, padded(layer.inputs), padded(layer.outputs)
    marks, places = tile[TILE * TILE :].view(np.int64), tile[TILE * TILE + 2 * end :].view(np.int32)
    x_rows, y_rows, columns, tile_rows = places[2 * TILE :], places[2 * TILE + end :], places, places[TILE:]
    for start in range(0, inputs, TILE):
        count, rows, used, nonzero = min(TILE, inputs - start), 0, 0, 0
        for row in range(first, end):  # ahead of the sums, whose branches would keep these reads from overlapping
            at, slot = row * x_pitch + start, np.uint64(rows)
            bits = nonzero_bits(x, at, count)
            marks[slot], x_rows[slot], y_rows[slot] = bits, at, row * width
            rows, used, nonzero = rows + (bits != 0), used | bits, nonzero + bit_count(bits)
        is_dense = rows * bit_count(used) * LANES < (nonzero + rows * _ROW_COST) * BLOCK_LANES  # too few zeros to skip
        terms = 0
        for k in range(count if is_dense else 0):
            columns[terms], tile_rows[terms] = k, k * TILE
            terms += used >> k & 1
        for block in range(begin, stop if rows else begin, TILE):
            outputs, sums = min(TILE, stop - block), y[block:]
            lanes = padded(outputs)
            next_block, next_start = (block + TILE, start) if block + TILE < stop else (begin, start + TILE)
            if outputs < lanes:
                clear(tile, 0, TILE * TILE)
            transpose(weight, block * inputs + start, inputs, outputs, count, tile, 0, TILE)
            if is_dense:
                _fetch_tile(layer, next_block, next_start, 0, 1)
                multiply(sums, y_rows[:rows], x, x_rows[:rows], columns[:terms], tile, tile_rows[:terms], lanes, True)
                continue
            for index in range(rows):
                _fetch_tile(layer, next_block, next_start, index, rows)
                combine(sums, y_rows[index], x, x_rows[index], marks[index], tile, 0, TILE, lanes)


@kernel
def _fetch_tile(layer: np.record, block: int, start: int, share: int, shares: int) -> None:
    """Prefetch one share of a tile of weights, which has more rows than the CPU would follow by itself."""
    output = block + share
    while output < min(block + TILE, layer.outputs) and start < layer.inputs:
        for at in range(0, TILE, LANES):
            prefetch(floats(layer.weight), output * layer.inputs + start + at)
        output += shares
