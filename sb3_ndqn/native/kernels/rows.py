"""The few operations that all layers are made of.

Most numbers that a layer reads after a ReLU are 0. So `combine` takes a word of `bits`, which marks up to 64 rows of a
`matrix`, and skips the others. Row k starts at `first + k * pitch`, and `width` is a multiple of 16.
"""

import numpy as np

from sb3_ndqn.native import records
from sb3_ndqn.native.kernels.compiling import kernel
from sb3_ndqn.native.kernels.simd import (
    Vector,
    load,
    lowest_bit,
    nonzero_lanes,
    splat_from,
    store,
    total,
    transpose_8x8,
    where_positive,
    zeros,
)
from sb3_ndqn.native.records import LANES, TILE

Floats = np.ndarray
padded = kernel(records.padded)


@kernel
def nonzero_bits(x: Floats, at: int, count: int) -> int:
    """A bit for each of up to 64 floats that is not 0. It reads on to a multiple of 16."""
    if count == TILE:
        return nonzero_lanes(load(x, at, zeros(TILE)))
    bits = 0
    for start in range(0, count, LANES):
        bits |= nonzero_lanes(load(x, at + start, zeros(LANES))) << start
    return bits


@kernel
def clear(y: Floats, at: int, width: int) -> None:
    if width == TILE:  # LLVM turns the loop into a call of memset
        store(y, at, zeros(TILE))
    else:
        for start in range(at, at + width, LANES):
            store(y, start, zeros(LANES))


@kernel
def copy_floats(source: Floats, at: int, count: int, target: Floats, to: int) -> None:
    if count == TILE:
        store(target, to, load(source, at, zeros(TILE)))
    else:
        for k in range(count):
            target[np.uint64(to + k)] = source[np.uint64(at + k)]


@kernel
def row_sum(row: Floats, width: int) -> np.float32:
    """Add up a row together with its padding, which is 0."""
    sums = zeros(LANES)
    for at in range(0, width, LANES):
        sums = sums + load(row, at, sums)
    return total(sums)


@kernel
def dot(row: Floats, other: Floats, width: int) -> np.float32:
    sums = zeros(LANES)
    for at in range(0, width, LANES):
        sums = sums + load(row, at, sums) * load(other, at, sums)
    return total(sums)


@kernel
def relu(y: Floats, start: int, stop: int) -> None:
    for at in range(start, stop, LANES):
        store(y, at, where_positive(load(y, at, zeros(LANES)), load(y, at, zeros(LANES))))


@kernel
def relu_gradient(y: Floats, dy: Floats, count: int) -> None:
    for at in range(0, count, LANES):
        store(dy, at, where_positive(load(y, at, zeros(LANES)), load(dy, at, zeros(LANES))))


@kernel
def _combine(
    y: Floats, to: int, x: Floats, at: int, bits: int, matrix: Floats, first: int, pitch: int, like: Vector
) -> None:
    sums = like  # of zeros, so that the loop need not wait for y
    while bits:
        k = lowest_bit(bits)
        sums = sums + splat_from(x, at + k, like) * load(matrix, first + k * pitch, like)
        bits &= bits - 1
    store(y, to, load(y, to, like) + sums)


@kernel
def combine(
    y: Floats, to: int, x: Floats, at: int, bits: int, matrix: Floats, first: int, pitch: int, width: int
) -> None:
    """y += x[k] * row k, summed over the marked k."""
    while width >= 64:
        _combine(y, to, x, at, bits, matrix, first, pitch, zeros(64))
        to, first, width = to + 64, first + 64, width - 64
    if width & 32:
        _combine(y, to, x, at, bits, matrix, first, pitch, zeros(32))
    if width & 16:
        _combine(y, to + width - 16, x, at, bits, matrix, first + width - 16, pitch, zeros(16))


@kernel
def transpose(
    source: Floats, start: int, pitch: int, rows: int, columns: int, target: Floats, to: int, to_pitch: int
) -> None:
    """Copy `rows` x `columns` floats, so that each column of the source becomes a row of the target."""
    whole_rows, whole_columns = rows & ~7, columns & ~7
    for row in range(0, whole_rows, 8):
        for column in range(0, whole_columns, 8):
            transpose_8x8(source, start + row * pitch + column, pitch, target, to + column * to_pitch + row, to_pitch)
    for row in range(rows):
        for column in range(whole_columns if row < whole_rows else 0, columns):
            target[np.uint64(to + column * to_pitch + row)] = source[np.uint64(start + row * pitch + column)]
