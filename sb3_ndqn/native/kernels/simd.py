"""Vectors of floats as Numba values, as Numba does not keep a row of sums in registers by itself.

LLVM splits a vector into the registers that the CPU has. Arrays are flat, and indices are checked only under
NUMBA_BOUNDSCHECK=1. Each function here is called without its first parameter, which is Numba's.
"""

# mypy: ignore-errors
import operator

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

_FLOAT, _INT, _LONG = ir.FloatType(), ir.IntType(32), ir.IntType(64)


class Vector(types.Type):
    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        super().__init__(f"float32x{lanes}")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: object, kind: Vector) -> None:
        super().__init__(manager, kind, ir.VectorType(_FLOAT, kind.lanes))


def pointer_to(context, builder, kind, array, index, vector, start=None):
    """Point to a vector at `start + index`. The two are added in turn, so that the first sum can leave a loop."""
    array, start = context.make_array(kind)(context, builder, array), start or _LONG(0)
    if numba.config.BOUNDSCHECK:
        for lane in (0, vector.count - 1):
            cgutils.do_boundscheck(context, builder, builder.add(builder.add(start, index), _LONG(lane)), array.nitems)
    return builder.bitcast(builder.gep(builder.gep(array.data, [start]), [index]), vector.as_pointer())


def shuffle(builder, first, second, order):
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(_INT, len(order)), list(order)))


def broadcast(builder, scalar, vector):
    first = builder.insert_element(ir.Constant(vector, ir.Undefined), scalar, _INT(0))
    return shuffle(builder, first, first, [0] * vector.count)


def _bits(builder, flags):
    packed = builder.bitcast(flags, ir.IntType(flags.type.count))
    return packed if flags.type.count == 64 else builder.zext(packed, _LONG)


@intrinsic(prefer_literal=True)
def zeros(_, lanes):
    """A vector of a constant number of lanes. Other functions take their width from such a value."""
    return Vector(lanes.literal_value)(lanes), lambda *_: ir.Constant(ir.VectorType(_FLOAT, lanes.literal_value), None)


@intrinsic
def load(_, array, index, like):
    def build(context, builder, signature, values):
        return builder.load(pointer_to(context, builder, array, *values[:2], values[2].type), align=4)

    return like(array, types.intp, like), build


@intrinsic
def store(_, array, index, vector):
    def build(context, builder, signature, values):
        builder.store(values[2], pointer_to(context, builder, array, *values[:2], values[2].type), align=4)

    return types.void(array, types.intp, vector), build


@intrinsic
def splat(_, scalar, like):
    return like(types.float32, like), lambda _, builder, __, values: broadcast(builder, values[0], values[1].type)


@intrinsic
def splat_from(_, array, index, like):
    """`splat(array[index])`, without Python's treatment of negative indices."""

    def build(context, builder, signature, values):
        scalar = builder.load(pointer_to(context, builder, array, *values[:2], ir.VectorType(_FLOAT, 1)), align=4)
        return broadcast(builder, builder.extract_element(scalar, _INT(0)), values[2].type)

    return like(array, types.intp, like), build


@intrinsic
def where_positive(_, test, vector):
    """`vector` where `test` is above 0 or NaN, and 0 elsewhere. So `where_positive(x, x)` is ReLU."""

    def build(context, builder, signature, values):
        zero = ir.Constant(values[0].type, None)
        return builder.select(builder.fcmp_unordered(">", values[0], zero), values[1], zero)

    return vector(test, vector), build


@intrinsic
def clamp(_, vector, low, high):
    def build(context, builder, signature, values):
        raised = builder.select(builder.fcmp_ordered(">", values[1], values[0]), values[1], values[0])
        return builder.select(builder.fcmp_ordered("<", values[2], raised), values[2], raised)

    return vector(vector, vector, vector), build


@intrinsic
def total(_, vector):
    def build(context, builder, signature, values):
        (sums,) = values
        while (half := sums.type.count // 2) > 0:
            sums = builder.fadd(*(shuffle(builder, sums, sums, range(start, start + half)) for start in (0, half)))
        return builder.extract_element(sums, _INT(0))

    return types.float32(vector), build


@intrinsic
def nonzero_lanes(_, vector):
    """A bit for each lane that is not 0."""

    def build(context, builder, signature, values):
        return _bits(builder, builder.fcmp_unordered("!=", values[0], ir.Constant(values[0].type, None)))

    return types.int64(vector), build


@intrinsic
def differing_bytes(_, first, first_index, second, second_index):
    """A bit for each of 64 bytes that differs between two arrays."""

    def build(context, builder, signature, values):
        pairs, vector = ((first, *values[:2]), (second, *values[2:])), ir.VectorType(ir.IntType(8), 64)
        loaded = [builder.load(pointer_to(context, builder, *pair, vector), align=1) for pair in pairs]
        return _bits(builder, builder.icmp_unsigned("!=", *loaded))

    return types.int64(first, types.intp, second, types.intp), build


@intrinsic
def lowest_bit(_, bits):
    """The position of the lowest bit that is set. There must be one."""
    return types.int64(bits), lambda _, builder, __, values: builder.cttz(values[0], ir.IntType(1)(1))


@intrinsic
def bit_count(_, bits):
    return types.int64(bits), lambda _, builder, __, values: builder.ctpop(values[0])


@intrinsic
def prefetch(_, array, index):
    """A hint to the cache, which may point anywhere."""

    def build(context, builder, signature, values):
        address = builder.gep(context.make_array(array)(context, builder, values[0]).data, [values[1]])
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INT, _INT, _INT])
        hint = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(hint, [builder.bitcast(address, cgutils.voidptr_t), _INT(0), _INT(2), _INT(1)])

    return types.void(array, types.intp), build


@intrinsic
def fetch_and_add(_, array, index, amount):
    """Add atomically. A thread that reads the result also sees all that this thread wrote before."""

    def build(context, builder, signature, values):
        address = builder.gep(context.make_array(array)(context, builder, values[0]).data, [values[1]])
        return builder.atomic_rmw("add", address, values[2], "acq_rel")

    return types.int64(array, types.intp, types.int64), build


@intrinsic
def read_shared(_, array, index):
    def build(context, builder, signature, values):
        address = builder.gep(context.make_array(array)(context, builder, values[0]).data, [values[1]])
        return builder.load_atomic(address, "acquire", 8)

    return types.int64(array, types.intp), build


@intrinsic
def transpose_8x8(_, source, start, pitch, target, target_start, target_pitch):
    def build(context, builder, signature, values):
        def pointer(kind, array, first, step, row, column, lanes):
            index = builder.add(builder.add(first, _LONG(column)), builder.mul(step, _LONG(row)))
            return pointer_to(context, builder, kind, array, index, ir.VectorType(_FLOAT, lanes))

        def in_halves(pairs, *orders):  # CPUs shuffle fastest within each half of a register
            return [shuffle(builder, *pair, [*order, *(k + 4 for k in order)]) for pair in pairs for order in orders]

        for column in (0, 4):
            halves = [builder.load(pointer(source, *values[:3], row, column, 4), align=4) for row in range(8)]
            a, b, c, d = (shuffle(builder, halves[row], halves[row + 4], range(8)) for row in range(4))
            a, b, c, d = in_halves([(a, b), (c, d)], (0, 8, 1, 9), (2, 10, 3, 11))
            for row, result in enumerate(in_halves([(a, c), (b, d)], (0, 1, 8, 9), (2, 3, 10, 11))):
                builder.store(result, pointer(target, *values[3:], column + row, 0, 8), align=4)

    return types.void(source, types.intp, types.intp, target, types.intp, types.intp), build


def _array_at(dtype):
    @intrinsic
    def view(_, span):
        """The flat array at a span: an address and a length."""
        kind = types.Array(dtype, 1, "C")

        def build(context, builder, signature, values):
            pair = context.make_array(span)(context, builder, values[0]).data
            address, length = (builder.load(builder.gep(pair, [_LONG(index)])) for index in (0, 1))
            array, size = context.make_array(kind)(context, builder), _LONG(dtype.bitwidth // 8)
            data = builder.inttoptr(address, array.data.type)
            context.populate_array(array, data=data, shape=[length], strides=[size], itemsize=size, meminfo=None)
            return array._getvalue()

        return kind(span), build

    return view


floats, integers = _array_at(types.float32), _array_at(types.int32)


def _define(operation, instruction):
    type_callable(operation)(lambda _: lambda a, b: a if isinstance(a, Vector) and a == b else None)
    lower_builtin(operation, Vector, Vector)(
        lambda _, builder, __, values: getattr(builder, instruction)(*values, flags=["contract"])
    )


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
