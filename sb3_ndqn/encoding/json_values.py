"""Python's values as JSON, with their types kept. docs/formats.md lists the nodes."""

import base64
import copyreg
import sys
from collections import OrderedDict, deque
from enum import Enum
from functools import reduce
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import torch as th
from gymnasium import spaces

from sb3_ndqn.encoding.arrays import PLAIN_KINDS, array_from, generator_from, plain_dtype, tensor_from
from sb3_ndqn.encoding.gate import SCHEDULES
from sb3_ndqn.encoding.pickles import read_pickle
from sb3_ndqn.encoding.references import Pickled, Reference

_PRIMITIVES = (type(None), bool, int, float, str)
_COLLECTIONS: dict[str, type] = {":tuple:": tuple, ":set:": set, ":frozenset:": frozenset}
_TAG_OF = {kind: tag for tag, kind in _COLLECTIONS.items()}
_FORMS: dict[str, Any] = {f":{form}:": form for form in ("import", "enum", "enum_name", "named_tuple", "object")}
_PICKLE, _TYPE, _ROUTE = ":serialized:", ":type:", ":route:"  # the first two are SB3's


class _NeedsPickle(Exception):
    """A value cannot be written as plain data."""


def to_json(value: object) -> Any:
    """Turn a value into what `json.dumps` takes. Only the parts that have no plain form are pickled."""
    try:
        return _encoded(value, False)
    except RecursionError:  # it holds itself
        return _as_pickle(value)


def from_json(node: Any) -> Any:
    """Undo `to_json`, or SB3's own encoding. Whatever needs code comes back as a `Reference`."""
    if isinstance(node, list):
        return [from_json(item) for item in node]
    if not isinstance(node, dict):
        return node
    if _PICKLE in node:
        return _from_pickle(node)
    if len(node) == 1 and _is_tag(tag := next(iter(node))):
        return _from_tag(tag, from_json(node[tag]))
    return {key: from_json(item) for key, item in node.items()}


def _encoded(value: Any, is_in_object: bool) -> Any:
    """An object within a user's object may be shared or lead back to it, so the outer one is then pickled whole."""
    try:
        return _plain(value, is_in_object)
    except _NeedsPickle:
        if is_in_object:
            raise
        return _as_pickle(value)


def _plain(value: Any, is_in_object: bool) -> Any:
    def each(items: Any) -> list[Any]:
        return [_encoded(item, is_in_object) for item in items]

    kind = type(value)
    if kind.__module__.startswith("sb3_ndqn.") and isinstance(value, dict | np.ndarray):  # it only brings masks
        return _plain(dict(value) if isinstance(value, dict) else np.asarray(value), is_in_object)
    if kind in _PRIMITIVES:
        return value
    if kind is list:
        return each(value)
    if kind is dict and all(type(key) is str and not _is_tag(key) for key in value):
        return dict(zip(value, each(value.values()), strict=True))
    if kind in (dict, OrderedDict):
        return {":dict:" if kind is dict else ":ordered_dict:": [each(pair) for pair in value.items()]}
    if kind in _TAG_OF:
        return {_TAG_OF[kind]: each(value)}
    if kind is deque:
        return {":deque:": [each(value), value.maxlen]}
    if kind is bytes:
        return {":bytes:": _text(value)}
    if isinstance(value, Path):
        return {":path:": str(value)}
    if kind.__module__.partition(".")[0] in ("numpy", "torch") and (node := _of_library(value)) is not None:
        return node
    reference = value if kind is Reference else _reference_to(value, is_in_object)
    if reference.pickled is not None:
        content, route = reference.pickled
        return {_TYPE: repr(reference), _PICKLE: _text(content), _ROUTE: each(route)}
    is_users_object = reference.form == "object" and not _is_known(value)
    return {f":{reference.form}:": [reference.path, _encoded(reference.content, is_in_object or is_users_object)]}


def _of_library(value: Any) -> Any:
    """NumPy's and torch's values. It is None for others of theirs."""
    if (type(value) is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in PLAIN_KINDS:
        array = [value.dtype.str, list(value.shape), _text(value.tobytes())]
        return {":scalar:" if isinstance(value, np.generic) else ":array:": array} if value.itemsize else None
    if isinstance(value, np.dtype) and value.kind in PLAIN_KINDS:
        return {":dtype:": value.str}
    if type(value) is np.random.Generator and type(value.bit_generator) is np.random.PCG64:
        return {":generator:": value.bit_generator.state}
    is_dense_tensor = type(value) is th.Tensor and value.layout == th.strided
    if is_dense_tensor and not value.requires_grad and value.dtype != th.bfloat16:  # which NumPy lacks
        return {":tensor:": [_of_library(value.numpy(force=True)), str(value.device)]}
    if type(value) is th.device:
        return {":device:": str(value)}
    return {":import:": [str(value).replace(".", ":"), None]} if type(value) is th.dtype else None


def _reference_to(value: Any, is_in_object: bool) -> Reference:
    if isinstance(value, Enum):
        return Reference("enum", _import_path(type(value)), value.value)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return Reference("named_tuple", _import_path(type(value)), list(value))
    if hasattr(value, "__qualname__"):
        return Reference("import", _import_path(value))
    if is_in_object and not _is_known(value):
        raise _NeedsPickle
    try:
        make, arguments, state, *rest = value.__reduce_ex__(4)
    except (TypeError, ValueError) as error:
        raise _NeedsPickle from error
    is_blank_with_attributes = make is copyreg.__newobj__ and len(arguments) == 1 and not any(rest)  # type: ignore[attr-defined]
    if not is_blank_with_attributes or not isinstance(state, dict | None):
        raise _NeedsPickle
    return Reference("object", _import_path(arguments[0]), state or {})


def _is_known(value: object) -> bool:
    kind = type(value)
    return isinstance(value, spaces.Space | Reference) or f"{kind.__module__}:{kind.__qualname__}" in SCHEDULES


def _import_path(code: Any) -> str:
    """`__main__` is none, as it is another module in each program."""
    module, name = getattr(code, "__module__", None) or "", code.__qualname__
    found = reduce(lambda owner, part: getattr(owner, part, None), name.split("."), sys.modules.get(module))
    if found is not code or module in ("__main__", "__mp_main__"):
        raise _NeedsPickle
    return f"{module}:{name}"


def _as_pickle(value: object) -> dict[str, str]:
    return {_TYPE: str(type(value)), _PICKLE: _text(cloudpickle.dumps(value))}


def _from_pickle(node: dict[str, Any]) -> Any:
    content, route = base64.b64decode(node[_PICKLE]), from_json(node.get(_ROUTE, []))
    value = read_pickle(content, name := f"a pickle of {node.get(_TYPE)}")
    try:
        return reduce(lambda owner, key: (owner.content if isinstance(owner, Reference) else owner)[key], route, value)
    except (TypeError, LookupError):
        return Reference("pickle", name, pickled=Pickled(content, tuple(route)))


def _from_tag(tag: str, content: Any) -> Any:
    if tag in _COLLECTIONS:
        return _COLLECTIONS[tag](content)
    match tag, content:
        case _, [str(path), inner] if tag in _FORMS:
            return Reference(_FORMS[tag], path, inner)
        case ":dict:", _:
            return dict(content)
        case ":ordered_dict:", _:
            return OrderedDict(content)
        case ":deque:", [items, limit]:
            return deque(items, limit)
        case ":bytes:", _:
            return base64.b64decode(content)
        case ":path:", _:
            return Path(content)
        case ":array:", [dtype, shape, text]:
            return array_from(base64.b64decode(text), dtype, shape)
        case ":scalar:", [dtype, shape, text]:
            return array_from(base64.b64decode(text), dtype, shape)[()]
        case ":dtype:", _:
            return plain_dtype(content)
        case ":generator:", _:
            return generator_from(content)
        case ":tensor:", [array, device]:
            return tensor_from(array, device)
        case ":device:", _:
            return th.device(content)
    raise ValueError(f"{tag} is no kind of value")


def _is_tag(key: str) -> bool:
    return key.startswith(":") and key.endswith(":")


def _text(content: bytes) -> str:
    return base64.b64encode(content).decode()
