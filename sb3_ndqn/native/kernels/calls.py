"""Calls by address. A pass reaches its layers so, and each kind is compiled only for a model that has it."""

# mypy: ignore-errors
import numba
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from sb3_ndqn.native.records import LAYER

_LAYER, _REAL = numba.from_dtype(LAYER), types.float64
_PASS = types.void(_LAYER, types.intp)
_LOSS = types.UniTuple(_REAL, 2)(_LAYER, _LAYER, types.intp, types.intp, _REAL, _REAL, _REAL, _REAL)
_SIGNATURES = {"forward": _PASS, "backward": _PASS, "finish": _PASS, "loss": _LOSS}


def address_of(function: numba.core.dispatcher.Dispatcher, role: str) -> int:
    """Compile an entry point for one of a layer's roles, and return where its code lies."""
    signature = _SIGNATURES[role]
    function.compile(signature)
    compiled = function.overloads[signature.args]
    return compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name)


def _caller(signature):
    @intrinsic
    def call(_, address, arguments):
        """Call the code at the address with a tuple of arguments, and pass on any exception."""

        def build(context, builder, _, values):
            convention, kinds = context.call_conv, (signature.return_type, signature.args)
            function = builder.inttoptr(values[0], convention.get_function_type(*kinds).as_pointer())
            given = zip(cgutils.unpack_tuple(builder, values[1]), arguments, signature.args, strict=True)
            converted = [context.cast(builder, *each) for each in given]
            status, result = convention.call_function(builder, function, *kinds, converted)
            with cgutils.if_unlikely(builder, status.is_error):
                convention.return_status_propagate(builder, status)
            return result

        return signature.return_type(types.int64, arguments), build

    return call


call_pass, call_loss = _caller(_PASS), _caller(_LOSS)
