"""The steps of an LSTM of size H, over runs of consecutive rows. [rows, 4 * H] -> [rows, H].

x is what the features give to the gates, and becomes the gates themselves. `times` has each row's step within its run,
and `places` lists the rows by that, so that all runs take a step together while the weights are in the cache.
`other` and `cells_before` have each row's state before its step, which Python sets for the first row of each run.
"""

import numpy as np

from sb3_ndqn.native.kernels.compiling import entry_point, kernel
from sb3_ndqn.native.kernels.exponential import sigmoid, tanh
from sb3_ndqn.native.kernels.rows import Floats, clear, combine, copy_floats, nonzero_bits, padded, transpose
from sb3_ndqn.native.kernels.simd import floats, integers
from sb3_ndqn.native.records import LANES, TILE

_ONE = np.float32(1)


@entry_point
def lstm_forward(layer: np.record, end: int) -> None:
    size, gates, pitch = layer.outputs, layer.inputs, padded(layer.outputs)
    times, order, start = integers(layer.times), integers(layer.places)[: end - 1], 0
    transpose(floats(layer.weight), 0, size, gates, size, floats(layer.packed), 0, _packed_pitch(gates))
    while start < len(order):
        rows = order[start : start + _count_alike(times, order, start, 1)]
        _add_products(floats(layer.other), size, rows, floats(layer.packed), floats(layer.x), gates, 0)
        for row in rows:
            _step(layer, row)
            if row + 1 < end and times[row + 1] > 0:
                copy_floats(floats(layer.y), row * pitch, size, floats(layer.other), (row + 1) * pitch)
                copy_floats(floats(layer.cells), row * pitch, size, floats(layer.cells_before), (row + 1) * pitch)
        start += len(rows)


@entry_point
def lstm_backward(layer: np.record, end: int) -> None:
    """Set the gradient of the gates. A linear layer from `other` to them then finds that of the weights."""
    size, gates, packed = layer.outputs, layer.inputs, floats(layer.packed_back)
    times, order, stop = integers(layer.times), integers(layer.places)[: end - 1], end - 1
    for gate in range(gates):
        copy_floats(floats(layer.weight), gate * size, size, packed, gate * _packed_pitch(size))
    clear(floats(layer.d_cells), 0, end * padded(size))
    while stop > 0:
        rows = order[stop - _count_alike(times, order, stop - 1, -1) : stop]
        for row in rows:
            _step_back(layer, row)
        if times[rows[0]] > 0:
            _add_products(floats(layer.dx), gates, rows, packed, floats(layer.dy), size, -1)
        stop -= len(rows)


@kernel
def _step(layer: np.record, row: int) -> None:
    size, at = layer.outputs, row * padded(layer.outputs)
    gates, bias = floats(layer.x)[row * padded(layer.inputs) :], floats(layer.bias)
    taken, kept, news, shown = gates, gates[size:], gates[2 * size :], gates[3 * size :]
    before, cells, hidden = floats(layer.cells_before)[at:], floats(layer.cells)[at:], floats(layer.y)[at:]
    squashed = floats(layer.squashed)[at:]
    for k in range(4 * size):
        gates[k] += bias[k]
    for k in range(2 * size):
        gates[k] = sigmoid(gates[k])
    for k in range(size):
        news[k] = tanh(news[k])
    for k in range(size):
        shown[k] = sigmoid(shown[k])
    for k in range(size):
        cells[k] = kept[k] * before[k] + taken[k] * news[k]
    for k in range(size):
        squashed[k] = tanh(cells[k])
    for k in range(size):
        hidden[k] = shown[k] * squashed[k]


@kernel
def _step_back(layer: np.record, row: int) -> None:
    size, pitch, at = layer.outputs, padded(layer.outputs), row * padded(layer.inputs)
    gates, d_gates = floats(layer.x)[at:], floats(layer.dx)[at:]
    taken, kept, news, shown = gates, gates[size:], gates[2 * size :], gates[3 * size :]
    d_taken, d_kept, d_news, d_shown = d_gates, d_gates[size:], d_gates[2 * size :], d_gates[3 * size :]
    before, squashed = floats(layer.cells_before)[row * pitch :], floats(layer.squashed)[row * pitch :]
    d_hidden, d_cells = floats(layer.dy)[row * pitch :], floats(layer.d_cells)[row * pitch :]
    d_before = floats(layer.d_cells)[(row - 1) * pitch :]
    for k in range(size):
        d_shown[k] = d_hidden[k] * squashed[k] * shown[k] * (_ONE - shown[k])
    for k in range(size):
        d_cells[k] += d_hidden[k] * shown[k] * (_ONE - squashed[k] * squashed[k])
    for k in range(size):
        d_taken[k] = d_cells[k] * news[k] * taken[k] * (_ONE - taken[k])
    for k in range(size):
        d_kept[k] = d_cells[k] * before[k] * kept[k] * (_ONE - kept[k])
    for k in range(size):
        d_news[k] = d_cells[k] * taken[k] * (_ONE - news[k] * news[k])
    for k in range(size if integers(layer.times)[row] > 0 else 0):
        d_before[k] = d_cells[k] * kept[k]


@kernel
def _add_products(x: Floats, inputs: int, rows: np.ndarray, matrix: Floats, y: Floats, outputs: int, to: int) -> None:
    """y[row + to] += x[row] times the matrix, for each of the rows."""
    width, pitch = padded(outputs), _packed_pitch(outputs)
    for start in range(0, inputs, TILE):
        for block in range(0, width, TILE):
            for row in rows:
                at, first = row * padded(inputs) + start, start * pitch + block
                bits = nonzero_bits(x, at, min(TILE, inputs - start))
                combine(y, (row + to) * width + block, x, at, bits, matrix, first, pitch, min(TILE, width - block))


@kernel
def _count_alike(times: np.ndarray, order: np.ndarray, first: int, direction: int) -> int:
    """Count the rows in `order`, from the first one on, that have its time."""
    index = first
    while 0 <= index < len(order) and times[order[index]] == times[order[first]]:
        index += direction
    return abs(index - first)


@kernel
def _packed_pitch(width: int) -> int:
    return padded(width) + LANES  # rows a power of two apart would evict each other from the cache
