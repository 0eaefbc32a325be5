"""Python's values as JSON, with their types kept. docs/formats.md lists the nodes."""

import pkgutil
import sys
from base64 import b64decode, b64encode
from collections import OrderedDict, deque
from collections.abc import Callable
from contextlib import suppress
from enum import Enum
from functools import reduce
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import torch as th
from gymnasium import spaces

from sb3_ndqn.encoding.arrays import array_from, generator_from, plain_dtype
from sb3_ndqn.encoding.gate import PROGRAMS, SCHEDULES
from sb3_ndqn.encoding.pickles import read_pickle
from sb3_ndqn.encoding.references import Pickled, Reference

_PICKLE, _TYPE, _ROUTE = ":serialized:", ":type:", ":route:"  # the first two are SB3's
_REFERENCE_TAGS = (":import:", ":enum:", ":enum_name:", ":named_tuple:", ":object:")


def _pairs(mapping: dict[Any, Any]) -> list[list[Any]]:
    return [list(pair) for pair in mapping.items()]


def _array_parts(array: np.ndarray) -> list[Any]:
    return [plain_dtype(array.dtype).str, list(array.shape), b64encode(array.tobytes()).decode()]


def _array(parts: list[Any]) -> np.ndarray:
    dtype, shape, text = parts
    return array_from(b64decode(text), dtype, shape)


def _generator_state(generator: np.random.Generator) -> Any:
    return generator_from(generator.bit_generator.state).bit_generator.state  # which refuses other kinds than PCG64


def _tensor_parts(tensor: th.Tensor) -> list[Any]:
    if tensor.requires_grad:
        raise ValueError("an array cannot require a gradient")
    return [tensor.numpy(force=True), str(tensor.device)]


def _tensor(parts: list[Any]) -> th.Tensor:
    array, device = parts
    return th.from_numpy(array).to(device if th.cuda.is_available() else "cpu")


# Each tag has its type, the function that takes such a value apart, and the function that puts it together again.
_PLAIN_FORMS: dict[str, tuple[type, Callable[[Any], Any], Callable[[Any], Any]]] = {
    ":tuple:": (tuple, list, tuple),
    ":set:": (set, list, set),
    ":frozenset:": (frozenset, list, frozenset),
    ":dict:": (dict, _pairs, dict),
    ":ordered_dict:": (OrderedDict, _pairs, OrderedDict),
    ":deque:": (deque, lambda items: [list(items), items.maxlen], lambda parts: deque(*parts)),
    ":bytes:": (bytes, lambda content: b64encode(content).decode(), b64decode),
    ":path:": (Path, str, Path),
    ":array:": (np.ndarray, _array_parts, _array),
    ":scalar:": (np.generic, lambda scalar: _array_parts(np.asarray(scalar)), lambda parts: _array(parts)[()]),
    ":dtype:": (np.dtype, lambda dtype: plain_dtype(dtype).str, plain_dtype),
    ":generator:": (np.random.Generator, _generator_state, generator_from),
    ":tensor:": (th.Tensor, _tensor_parts, _tensor),
    ":device:": (th.device, str, th.device),
}
_ABSTRACT = (Path, np.generic, np.dtype)  # of the other types, a subclass would not come back as itself


def to_json(value: object) -> Any:
    """Turn a value into what `json.dumps` takes. Only the parts that have no plain form are pickled."""
    try:
        return _node(value)
    except RecursionError:  # the value holds itself
        return _pickle_node(value)


def from_json(node: Any) -> Any:
    """Undo `to_json`, or SB3's own encoding. Whatever needs code comes back as a `Reference`."""
    if isinstance(node, list):
        return [from_json(item) for item in node]
    if not isinstance(node, dict):
        return node
    if _PICKLE in node:
        return _from_pickle(node)
    if len(node) != 1 or not _is_tag(tag := next(iter(node))):
        return {key: from_json(item) for key, item in node.items()}
    if tag in _REFERENCE_TAGS:
        path, content = from_json(node[tag])
        return Reference(tag.strip(":"), str(path), content)
    _, _, put_together = _PLAIN_FORMS[tag]
    return put_together(from_json(node[tag]))


def _node(value: Any) -> Any:
    kind = type(value)
    if kind.__module__.startswith("sb3_ndqn.") and isinstance(value, dict | np.ndarray):  # an observation with masks
        return _node(dict(value) if isinstance(value, dict) else np.asarray(value))
    if kind in (type(None), bool, int, float, str):
        return value
    if kind is list:
        return [_node(item) for item in value]
    if kind is dict and all(type(key) is str and not _is_tag(key) for key in value):
        return {key: _node(item) for key, item in value.items()}
    with suppress(TypeError, ValueError, AttributeError, ImportError):  # each says that the value has no plain form
        for tag, (plain_kind, take_apart, _) in _PLAIN_FORMS.items():
            if kind is plain_kind or (plain_kind in _ABSTRACT and isinstance(value, plain_kind)):
                return {tag: _node(take_apart(value))}
        return _reference_node(value if kind is Reference else _reference_to(value))
    return _pickle_node(value)


def _reference_to(value: Any) -> Reference:
    kind = type(value)
    if isinstance(value, Enum):
        return Reference("enum", _import_path(kind), value.value)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return Reference("named_tuple", _import_path(kind), list(value))
    if isinstance(value, spaces.Space) or f"{kind.__module__}:{kind.__qualname__}" in SCHEDULES:
        return Reference("object", _import_path(kind), dict(value.__getstate__() or {}))
    return Reference("import", str(value).replace(".", ":") if kind is th.dtype else _import_path(value))


def _import_path(code: Any) -> str:
    path = f"{code.__module__}:{code.__qualname__}"
    if code.__module__ in PROGRAMS or code.__module__ not in sys.modules or pkgutil.resolve_name(path) is not code:
        raise ValueError(f"another program could not import {path}")
    return path


def _reference_node(reference: Reference) -> dict[str, Any]:
    if reference.pickled is None:
        return {f":{reference.form}:": [reference.path, _node(reference.content)]}
    content, route = reference.pickled
    return {_TYPE: repr(reference), _PICKLE: b64encode(content).decode(), _ROUTE: _node(list(route))}


def _pickle_node(value: object) -> dict[str, str]:
    return {_TYPE: str(type(value)), _PICKLE: b64encode(cloudpickle.dumps(value)).decode()}


def _from_pickle(node: dict[str, Any]) -> Any:
    pickled = Pickled(b64decode(node[_PICKLE]), tuple(from_json(node.get(_ROUTE, []))))
    name = f"a pickle of {node.get(_TYPE)}"
    with suppress(TypeError, LookupError):
        return reduce(_part_of, pickled.route, read_pickle(pickled.content, name))
    return Reference("pickle", name, pickled=pickled)


def _part_of(owner: Any, key: Any) -> Any:
    return (owner.content if isinstance(owner, Reference) else owner)[key]


def _is_tag(key: str) -> bool:
    return key.startswith(":") and key.endswith(":")
