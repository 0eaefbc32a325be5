"""Reading a pickle without running it.

The unpickler imports nothing and calls nothing that the pickle names. It only notes each call. The calls that are known
to make plain data, such as NumPy's for an array, are then redone by this module, and any other becomes a `Reference`.
"""

import io
import pickle
from collections import OrderedDict, deque
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, ClassVar

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_ndqn.encoding.arrays import array_from, generator_from, plain_dtype
from sb3_ndqn.encoding.references import Pickled, Reference

Route = tuple[Any, ...] | None  # from the pickle's value to a part of it, or None if no keys and indices lead there
_VALUES_PER_BYTE = 100  # a pickle can repeat a part at no cost, and so stand for endless data
_BAD_ARGUMENTS = (TypeError, ValueError, LookupError, AttributeError, AssertionError, OverflowError, RuntimeError)
# Bytes that are no pickle raise these, and so does a pickle that needs its real classes.
_UNREADABLE = (pickle.UnpicklingError, EOFError, MemoryError, *_BAD_ARGUMENTS)
_DTYPES = {"Float": th.float32, "Double": th.float64, "Half": th.float16, "BFloat16": th.bfloat16, "Bool": th.bool}
_DTYPES |= {"Long": th.int64, "Int": th.int32, "Short": th.int16, "Char": th.int8, "Byte": th.uint8}
# SB3 before 2.0 pickled the spaces of OpenAI Gym. These attributes are the arguments of Gymnasium's space of that name.
_GYM_ARGUMENTS = {
    "Box": ("low", "high", "dtype"),
    "Discrete": ("n", "start"),
    "MultiDiscrete": ("nvec",),
    "MultiBinary": ("n",),
    "Dict": ("spaces",),
}


def read_pickle(content: bytes, name: str = "a pickle") -> Any:
    """Read the value in a pickle. Each `Reference` in the value keeps the pickle, for a user who trusts it."""
    try:
        return _Reader(len(content), content).value(_Unpickler(io.BytesIO(content)).load(), ())
    except _UNREADABLE:
        return Reference("pickle", name, pickled=Pickled(content))


def read_large_pickle(file: IO[bytes], read_storage: Callable[[str], bytes] | None = None) -> Any:
    """Read the value in a pickle of which no copy should be kept, or raise an UnpicklingError.

    :param read_storage: For a file of `torch.save`, the function from the key of a storage to its bytes
    """
    try:
        calls = _Unpickler(file).load()
        return _Reader(file.tell(), read_storage=read_storage).value(calls, None)
    except _UNREADABLE as error:
        raise pickle.UnpicklingError(str(error)) from error


class _Call:
    """A subclass stands for a name in a pickle, and its instance for the result of calling what has that name."""

    path: ClassVar[str]
    has_code: ClassVar[bool] = False  # whether cloudpickle saved the class whole
    arguments: tuple[Any, ...]
    items: list[Any]
    pairs: list[tuple[Any, Any]]
    state: Any = None
    runs_init = False  # if not, the pickle only asked for a blank instance

    def __new__(cls, *arguments: Any, **keywords: Any) -> Any:
        match cls.path.split(":"), arguments:
            case [_, "_make_skeleton_class"], [_, str(name), _, dict(namespace), *_]:
                return _stand_in(namespace.get("__module__", "__main__"), name, has_code=True)
            case [_, "_make_skeleton_enum"], [_, str(name), _, _, module, *_]:
                return _stand_in(module, name, has_code=True)
            case [_, "_rehydrate_skeleton_class"], [skeleton, _]:
                return skeleton
        call = super().__new__(cls)
        call.arguments = (*arguments, *keywords.items())
        call.items, call.pairs = [], []
        return call

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        self.runs_init = True

    def __call__(self, *arguments: Any) -> "_Call":
        return _stand_in(self.path, "()")(*arguments)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.pairs.append((key, value))

    def extend(self, items: list[Any]) -> None:
        self.items += items


def _stand_in(module: str, name: str, has_code: bool = False) -> type[_Call]:
    return type("_Call", (_Call,), {"path": f"{module}:{name}", "has_code": has_code})


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _stand_in("builtins" if module == "__builtin__" else module, name)

    def persistent_load(self, description: Any) -> _Call:
        return _stand_in("torch", "Storage")(*description)


class _Reader:
    """Turns the noted calls into values."""

    def __init__(self, size: int, content: bytes | None = None, read_storage: Any = None) -> None:
        self._values_left = _VALUES_PER_BYTE * size
        self._content = content
        self._read_storage = read_storage
        self._forms: list[str] = []  # of the references that were made so far

    def value(self, node: Any, route: Route) -> Any:
        self._values_left -= 1
        if self._values_left < 0:
            raise pickle.UnpicklingError("it stands for far more data than it holds")
        if node is None or isinstance(node, int | float | str | bytes | bytearray):
            return node
        if isinstance(node, type) and issubclass(node, _Call):
            return self._reference("import", node.path, None, route if node.has_code else None)
        try:
            return self._result(node, route) if isinstance(node, _Call) else self._container(node, route)
        except RecursionError:
            raise
        except _BAD_ARGUMENTS:
            return self._reference("pickle", _name_of(node), None, route)

    def _reference(self, form: str, path: str, content: Any, route: Route) -> Reference:
        self._forms.append(form)
        pickled = None if route is None or self._content is None else Pickled(self._content, route)
        return Reference(form, path, content, pickled)

    def _plain(self, node: Any) -> Any:
        """Read a value for a place where no reference can stand."""
        before = len(self._forms)
        value = self.value(node, None)
        if len(self._forms) > before:
            raise ValueError("it is not plain data")
        return value

    def _container(self, node: Any, route: Route) -> Any:
        if isinstance(node, dict):
            return self._mapping(node.items(), route)
        if isinstance(node, set | frozenset):
            return type(node)(self._plain(list(node)))
        if isinstance(node, list | tuple):
            return type(node)(self.value(item, _further(route, index)) for index, item in enumerate(node))
        raise TypeError("it is not plain data")

    def _mapping(self, pairs: Any, route: Route) -> dict[Any, Any]:
        mapping = {}
        for key, item in pairs:
            if isinstance(key, type):  # as a wrapper's class is the key to its arguments
                before = len(self._forms)
                mapping[self.value(key, None)] = self.value(item, None)
                if "pickle" in self._forms[before:]:
                    raise ValueError("no route leads past a class, so only the pickle of the whole dict can build it")
            else:
                mapping[self._plain(key)] = self.value(item, _further(route, self._plain(key)))
        return mapping

    def _result(self, call: _Call, route: Route) -> Any:
        module, _, name = call.path.rpartition(":")
        arguments = call.arguments
        match module.partition(".")[0], name:
            case "numpy", "dtype":
                return plain_dtype(call.state[1] + arguments[0])
            case "numpy", "scalar":
                dtype, content = self._plain(arguments)
                return array_from(content, dtype, ())[()]
            case "numpy", "_frombuffer":
                return array_from(*self._plain(arguments))
            case "numpy", "_reconstruct" if arguments[0].path.startswith(("numpy:ndarray", "sb3_ndqn.")):
                return self._array(*call.state)
            case "numpy", "__generator_ctor":
                state = call.state or arguments[0].state  # NumPy 2 keeps it with the bit generator, beside its seed
                return generator_from(self._plain(state[0] if isinstance(state, tuple) else state))
            case "_codecs", "encode" if arguments[1:] == ("latin1",):  # protocol 2, which torch uses, has no bytes
                return str.encode(arguments[0], "latin1")
            case "builtins", "bytes" if not arguments:
                return b""
            case "torch", "_rebuild_tensor_v2":
                offset, shape, strides, requires_grad = self._plain(arguments[1:5])
                return th.as_strided(self._storage(arguments[0]), shape, strides, offset).requires_grad_(requires_grad)
            case "torch", "device":
                return th.device(*self._plain(arguments))
            case "collections", "OrderedDict":
                ordered = OrderedDict(self._mapping(call.pairs, route))
                if call.state:  # torch hangs the versions of a network's layers on its state dict
                    vars(ordered)["_metadata"] = self._plain(call.state["_metadata"])
                return ordered
            case "collections", "UserDict":
                return self.value(call.state["data"], route)
            case "collections", "deque":
                return deque(self.value(call.items, route), *self._plain(arguments[1:]))
            case "pathlib", "PosixPath" | "WindowsPath":
                return Path(*self._plain(arguments))
            case "sb3_ndqn", "DictWithMasks" | "_DictWithMasks":
                return self._mapping(call.pairs, route)
            case "gym", _ if module.startswith("gym.spaces."):
                given = {key: self._plain(call.state[key]) for key in _GYM_ARGUMENTS[name] if key in call.state}
                return getattr(spaces, name)(**given)
        return self._instance(call, route)

    def _instance(self, call: _Call, route: Route) -> Reference:
        match call:
            case _Call(path="builtins:getattr", arguments=[type(path=path), str(member)]):  # type: ignore[misc]
                return self._reference("enum_name", path, member, route)
            case _Call(runs_init=True, arguments=[value], state=None, items=[], pairs=[]):
                return self._reference("enum", call.path, self._plain(value), route)
            case _Call(runs_init=False, arguments=[_, *_], state=None, items=[], pairs=[]):
                return self._reference("named_tuple", call.path, self.value(call.arguments, route), route)
            case _Call(runs_init=False, arguments=[], state=dict() | None, items=[], pairs=[]):
                return self._reference("object", call.path, self.value(call.state or {}, None), route)
        raise ValueError("only its code can build it")

    def _array(self, _version: int, shape: Any, dtype: Any, is_by_column: bool, content: Any) -> np.ndarray:
        if isinstance(content, list):  # of objects, as HER's infos are
            return np.fromiter(self._plain(content), object, len(content)).reshape(self._plain(shape))
        return array_from(*self._plain([content, dtype, shape, "F" if is_by_column else "C"]))

    def _storage(self, call: _Call) -> th.Tensor:
        """Read the numbers of a tensor, which torch's own loader cannot do without running a pickle."""
        if call.path == "torch.storage:_load_from_bytes":
            # Of five pickles, the fourth describes the storage. An 8-byte count and the numbers follow them.
            file = io.BytesIO(call.arguments[0])
            call = [_Unpickler(file).load() for _ in range(5)][3]
            content = file.read()[8:]
        else:
            content = self._read_storage(call.arguments[2])
        dtype = _DTYPES[call.arguments[1].path.removeprefix("torch:").removesuffix("Storage")]
        return th.frombuffer(bytearray(content), dtype=dtype) if content else th.empty(0, dtype=dtype)


def _further(route: Route, key: Any) -> Route:
    return None if route is None else (*route, key)


def _name_of(node: Any) -> str:
    if not isinstance(node, _Call):
        return f"a {type(node).__name__} of objects"
    if not node.path.endswith((":_make_function", ":_fill_function", ":_make_skel_func")):
        return node.path
    # The first two texts in a code object are its file and its name.
    words = [word for word in getattr(node.arguments[0], "arguments", ()) if isinstance(word, str)]
    return f"the function {words[1]}" if len(words) > 1 else "a function"
