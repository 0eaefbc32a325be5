"""Dense products of matrices whose rows and columns lie wherever lists of places say.

A convolution and its two gradients are all such products, whether of every site or of a few.
"""

# mypy: ignore-errors
import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen
from numba.extending import intrinsic

from sb3_ndqn.native.kernels.compiling import kernel
from sb3_ndqn.native.kernels.rows import Floats
from sb3_ndqn.native.kernels.simd import broadcast, pointer_to, prefetch, zeros
from sb3_ndqn.native.records import LANES

Places = np.ndarray  # int32
_FEATURES = codegen.get_host_cpu_features() if numba.config.CPU_FEATURES is None else numba.config.CPU_FEATURES
# The sums of a block take 12 of the 16 registers of AVX2, 12 of AVX-512's 32, and 24 of Arm's 32.
_BLOCK_ROWS, BLOCK_LANES = 6, 2 * LANES if "+avx512f" in _FEATURES else LANES
_TERMS = 80  # the rows of the matrix that stay in the nearest cache together


@kernel
def multiply(
    y: Floats,
    y_rows: Places,
    x: Floats,
    x_rows: Places,
    x_columns: Places,
    matrix: Floats,
    rows: Places,
    width: int,
    adds: bool,
) -> None:
    """Sum x[x_rows[i] + x_columns[j]] times the matrix's row at rows[j] over j, into y's row at y_rows[i].

    Unless it `adds`, it overwrites that row. Rows are `width` long, which is a multiple of 16. Those of y must differ.
    """
    start, wide = 0, width - width % BLOCK_LANES
    for rounds_left in range(max((len(rows) + _TERMS - 1) // _TERMS, 1), 0, -1):
        end = start + (len(rows) - start) // rounds_left
        operands = y, y_rows, x, x_rows, x_columns[start:end], matrix, rows[start:end]
        for first in range(0, len(y_rows), _BLOCK_ROWS):
            if not adds:  # the CPU would fetch these rows one at a time, and only once it writes to them
                for row in y_rows[first + 2 * _BLOCK_ROWS : first + 3 * _BLOCK_ROWS]:
                    for lane in range(0, width, LANES):
                        prefetch(y, row + lane)
            for lane in range(0, wide, BLOCK_LANES):
                _multiply_block(operands, first, lane, adds, zeros(BLOCK_LANES))
            if wide < width:
                _multiply_block(operands, first, wide, adds, zeros(LANES))
        start, adds = end, True


@intrinsic
def _multiply_block(_, operands, first, lane, adds, like):
    """Do `multiply` for one block of y, in registers. Past the end of y's rows, the last one is repeated."""

    def build(context, builder, signature, values):
        y, y_rows, x, x_rows, x_columns, matrix, rows = zip(
            operands, cgutils.unpack_tuple(builder, values[0]), strict=True
        )
        first, lane, adds, vector = *values[1:4], values[4].type

        def length(array):
            return context.make_array(array[0])(context, builder, array[1]).nitems

        def number(array, index, element, start=None):
            address = pointer_to(context, builder, *array, index, ir.VectorType(element, 1), start)
            return builder.load(builder.bitcast(address, element.as_pointer()))

        def place(array, index):
            return builder.sext(number(array, index, ir.IntType(32)), index.type)

        last = builder.sub(length(y_rows), first.type(1))
        block = [builder.add(first, first.type(row)) for row in range(_BLOCK_ROWS)]
        block = [builder.select(builder.icmp_signed("<", row, last), row, last) for row in block]
        starts = [place(x_rows, row) for row in block]
        sums = [cgutils.alloca_once_value(builder, vector(None)) for _ in block]
        with cgutils.for_range(builder, length(rows)) as term:
            column, row = place(x_columns, term.index), place(rows, term.index)
            factors = builder.load(pointer_to(context, builder, *matrix, row, vector, lane), align=4)
            for start, summed in zip(starts, sums, strict=True):
                value = broadcast(builder, number(x, column, vector.element, start), vector)
                product = builder.fmul(value, factors, flags=["contract"])
                builder.store(builder.fadd(builder.load(summed), product, flags=["contract"]), summed)
        targets = [pointer_to(context, builder, *y, place(y_rows, row), vector, lane) for row in block]
        with builder.if_then(adds):  # all are read before any is written, as a row may be repeated
            for target, summed in zip(targets, sums, strict=True):
                builder.store(builder.fadd(builder.load(summed), builder.load(target, align=4)), summed)
        for target, summed in zip(targets, sums, strict=True):
            builder.store(builder.load(summed), target, align=4)

    return types.void(operands, types.intp, types.intp, types.boolean, like), build
