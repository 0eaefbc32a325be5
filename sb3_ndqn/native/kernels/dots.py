"""Dot products of rows of inputs with rows of weights. They read the weights as torch lays them out, with no copy."""

# mypy: ignore-errors
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from sb3_ndqn.native.kernels.products import BLOCK_LANES
from sb3_ndqn.native.kernels.simd import broadcast, pointer_to, shuffle
from sb3_ndqn.native.records import LANES

DOT_ROWS, DOT_OUTPUTS = 3, 4  # their sums and the rows' inputs take 15 registers
_WIDTH = BLOCK_LANES // 2


@intrinsic
def add_dots(_, y, x, weights, bits):
    """Add the product of x's row i and the weights' row j to y[i, j], for DOT_ROWS rows and DOT_OUTPUTS outputs.

    A matrix is a tuple of its array, its start, its pitch and its number of rows, which may be fewer. Each of the
    `bits` marks LANES inputs that count.
    """

    def build(context, builder, signature, values):
        vector, four = (ir.VectorType(ir.FloatType(), lanes) for lanes in (_WIDTH, DOT_OUTPUTS))
        number = values[3].type

        def pointers(index, rows, column, kind):  # past the last row, that one is repeated
            array, start, pitch, count = cgutils.unpack_tuple(builder, values[index])
            last = builder.sub(count, number(1))
            rows = [builder.select(builder.icmp_signed("<", row, last), row, last) for row in map(number, range(rows))]
            starts = [builder.add(start, builder.mul(row, pitch)) for row in rows]
            return [pointer_to(context, builder, signature.args[index][0], array, column, kind, at) for at in starts]

        sums = [[cgutils.alloca_once_value(builder, vector(None)) for _ in range(DOT_OUTPUTS)] for _ in range(DOT_ROWS)]
        left = cgutils.alloca_once_value(builder, values[3])
        with cgutils.for_range(builder, builder.ctpop(values[3])):
            marks = builder.load(left)
            builder.store(builder.and_(marks, builder.sub(marks, number(1))), left)
            first = builder.mul(builder.cttz(marks, cgutils.true_bit), number(LANES))
            for lane in range(0, LANES, _WIDTH):
                column = builder.add(first, number(lane))
                inputs = [builder.load(each, align=4) for each in pointers(1, DOT_ROWS, column, vector)]
                for output, place in enumerate(pointers(2, DOT_OUTPUTS, column, vector)):
                    factors = builder.load(place, align=4)
                    for own, row in zip(inputs, sums, strict=True):
                        product = builder.fmul(own, factors, flags=["contract"])
                        builder.store(builder.fadd(builder.load(row[output]), product, flags=["contract"]), row[output])
        outputs, order = builder.extract_value(values[2], 3), ir.VectorType(number, DOT_OUTPUTS)
        is_real = builder.icmp_signed("<", order(list(range(DOT_OUTPUTS))), broadcast(builder, outputs, order))
        targets, results = pointers(0, DOT_ROWS, number(0), four), []
        for target, row in zip(targets, sums, strict=True):  # all are read before any is written, as a row may repeat
            totals = builder.select(is_real, _totals(builder, [builder.load(each) for each in row]), four(None))
            results.append(builder.fadd(builder.load(target, align=4), totals))
        for target, result in zip(targets, results, strict=True):
            builder.store(result, target, align=4)

    return types.void(y, x, weights, types.int64), build


def _totals(builder, vectors):
    """Return a vector of the totals of four vectors."""

    def fold(first, second, *orders):
        return builder.fadd(*(shuffle(builder, first, second, order) for order in orders))

    while (half := vectors[0].type.count // 2) >= 4:
        vectors = [fold(each, each, range(half), range(half, 2 * half)) for each in vectors]
    pairs = (0, 2, 4, 6), (1, 3, 5, 7)
    return fold(fold(*vectors[:2], *pairs), fold(*vectors[2:], *pairs), *pairs)
