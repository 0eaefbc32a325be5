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

from sb3_ndqn.encoding.arrays import array_from, generator_from, plain_dtype
from sb3_ndqn.encoding.gym_spaces import GYM_ATTRIBUTES, from_gym
from sb3_ndqn.encoding.references import Pickled, Reference

Route = tuple[Any, ...] | None  # from the pickle's value to a part of it, or None if no keys and indices lead there
_PRIMITIVES = (type(None), bool, int, float, str, bytes, bytearray)
_VALUES_PER_BYTE = 100  # a pickle can repeat a part at no cost, and so stand for endless data
_BAD_ARGUMENTS = (TypeError, ValueError, LookupError, AttributeError, AssertionError, OverflowError, RuntimeError)
# What may be raised on bytes that are no pickle, or on one that needs its real classes.
_UNREADABLE = (pickle.UnpicklingError, EOFError, MemoryError, *_BAD_ARGUMENTS)
_DTYPES = {"Float": th.float32, "Double": th.float64, "Half": th.float16, "BFloat16": th.bfloat16, "Bool": th.bool}
_DTYPES |= {"Long": th.int64, "Int": th.int32, "Short": th.int16, "Char": th.int8, "Byte": th.uint8}


def read_pickle(content: bytes, name: str = "a pickle") -> Any:
    """Read the value in a pickle. Each `Reference` in it keeps the pickle, for a reader who trusts it."""
    try:
        return _Reader(len(content), content).value(_Unpickler(io.BytesIO(content)).load(), ())
    except _UNREADABLE:
        return Reference("pickle", name, pickled=Pickled(content))


def read_large_pickle(file: IO[bytes], storage: Callable[[Any], object] | None = None) -> Any:
    """Read the value in a pickle of which no copy should be kept.

    :param storage: For a file of `torch.save`, the function from the id of a storage to its numbers
    :raises pickle.UnpicklingError: If it cannot be read
    """
    unpickler: Any = _Unpickler(file)
    if storage is not None:
        unpickler.persistent_load = storage
    try:
        calls = unpickler.load()
        return _Reader(file.tell(), None).value(calls, None)
    except _UNREADABLE as error:
        raise pickle.UnpicklingError(str(error)) from error


def storage_from(content: bytes, kind: Any) -> th.Tensor:
    """Make the flat tensor of a storage's bytes. `kind` is what the unpickler noted for the storage's class."""
    dtype = _DTYPES[kind.path.removeprefix("torch:").removesuffix("Storage")]
    return th.frombuffer(bytearray(content), dtype=dtype) if content else th.empty(0, dtype=dtype)


class _Call:
    """Stands for whatever a pickle names, as a subclass, and for the result of calling that, as an instance."""

    path: ClassVar[str]
    has_code: ClassVar[bool] = False  # it is a class that cloudpickle saved whole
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
        call.arguments, call.items, call.pairs = (*arguments, *keywords.items()), [], []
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


class _Reader:
    """Turns the noted calls into values."""

    def __init__(self, size: int, content: bytes | None) -> None:
        self._values_left = _VALUES_PER_BYTE * size
        self._content = content
        self._references = 0
        self._pickles = 0  # those references that nothing but their pickle can build

    def value(self, node: Any, route: Route) -> Any:
        self._values_left -= 1
        if self._values_left < 0:
            raise pickle.UnpicklingError("it stands for far more data than it holds")
        if isinstance(node, _PRIMITIVES):
            return node
        if isinstance(node, type) and issubclass(node, _Call):
            return self._reference("import", node.path, None, route if node.has_code else None)
        try:
            return self._result(node, route) if isinstance(node, _Call) else self._container(node, route)
        except RecursionError:
            raise
        except _BAD_ARGUMENTS:
            return self._reference("pickle", _name_of(node), None, route)

    def _reference(self, form: Any, path: str, content: Any, route: Route) -> Reference:
        self._references += 1
        self._pickles += form == "pickle"
        pickled = None if route is None or self._content is None else Pickled(self._content, route)
        return Reference(form, path, content, pickled)

    def _plain(self, node: Any) -> Any:
        """For a place where no reference can stand."""
        before, value = self._references, self.value(node, None)
        if self._references > before:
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
                before = self._pickles
                mapping[self.value(key, None)] = self.value(item, None)
                if self._pickles > before:
                    raise ValueError("no route leads past a class, so only the pickle of the whole dict can build it")
            else:
                mapping[self._plain(key)] = self.value(item, _further(route, self._plain(key)))
        return mapping

    def _result(self, call: _Call, route: Route) -> Any:
        module, _, name = call.path.rpartition(":")
        arguments = call.arguments
        match module.partition(".")[0], name:
            case "numpy", "dtype" | "scalar" | "_frombuffer" | "_reconstruct" | "__generator_ctor":
                return self._of_numpy(name, call)
            case "_codecs", "encode" if arguments[1:] == ("latin1",):  # protocol 2, which torch uses, has no bytes
                return str.encode(arguments[0], "latin1")
            case "builtins", "bytes" if not arguments:
                return b""
            case "torch", "_rebuild_tensor_v2":
                return self._tensor(*arguments[:4]).requires_grad_(arguments[4] is True)
            case "torch", "device":
                return th.device(*self._plain(arguments))
            case "collections", "OrderedDict":
                return self._ordered(call, route)
            case "collections", "UserDict":
                return self.value(call.state["data"], route)
            case "collections", "deque":
                return deque(self.value(call.items, route), *self._plain(arguments[1:]))
            case "pathlib", "PosixPath" | "WindowsPath":
                return Path(*self._plain(arguments))
            case "sb3_ndqn", "DictWithMasks" | "_DictWithMasks":
                return self._mapping(call.pairs, route)
            case "gym", _ if module.startswith("gym.spaces."):
                return from_gym(
                    name, self._plain({key: call.state[key] for key in GYM_ATTRIBUTES if key in call.state})
                )
        return self._of_class(call, route)

    def _ordered(self, call: _Call, route: Route) -> OrderedDict[Any, Any]:
        ordered = OrderedDict(self._mapping(call.pairs, route))
        if call.state:  # torch hangs the versions of a network's layers on its state dict
            vars(ordered)["_metadata"] = self._plain(call.state["_metadata"])
        return ordered

    def _of_class(self, call: _Call, route: Route) -> Reference:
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

    def _of_numpy(self, name: str, call: _Call) -> Any:
        if name == "dtype":
            return plain_dtype(call.state[1] + call.arguments[0])
        if name == "scalar":
            dtype, content = self._plain(call.arguments)
            return array_from(content, dtype, ())[()]
        if name == "_frombuffer":
            return array_from(*self._plain(call.arguments))
        if name == "__generator_ctor":
            state = call.state or call.arguments[0].state  # NumPy 2 keeps it with the bit generator, beside its seed
            return generator_from(self._plain(state[0] if isinstance(state, tuple) else state))
        if not call.arguments[0].path.startswith(("numpy:ndarray", "sb3_ndqn.")):  # ours only bring masks
            raise TypeError("it is of a subclass")
        _, shape, dtype, is_by_column, content = call.state
        if isinstance(content, list):  # of objects, as HER's infos are
            return np.fromiter(self._plain(content), object, len(content)).reshape(self._plain(shape))
        return array_from(self._plain(content), self._plain(dtype), self._plain(shape), "F" if is_by_column else "C")

    def _tensor(self, storage: Any, *place: Any) -> th.Tensor:
        if isinstance(storage, _Call) and storage.path == "torch.storage:_load_from_bytes":
            storage = _numbers_in(storage.arguments[0])
        offset, shape, strides = self._plain(place)
        return th.as_strided(storage, shape, strides, offset)


def _numbers_in(saved_storage: bytes) -> th.Tensor:
    """Read a storage in torch's first format, which torch 2.16 only loads by running it.

    It has five pickles, of which the fourth describes the storage. An 8-byte count and the numbers follow them.
    """
    file, headers = io.BytesIO(saved_storage), []
    for _ in range(5):
        unpickler: Any = _Unpickler(file)
        unpickler.persistent_load = tuple
        try:
            headers.append(unpickler.load())
        except (pickle.UnpicklingError, EOFError) as error:
            raise ValueError("it is no storage") from error
    _, kind, *_ = headers[3]
    return storage_from(file.read()[8:], kind)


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
