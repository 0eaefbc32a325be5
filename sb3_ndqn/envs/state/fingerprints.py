"""Short digests of values, which are equal in two processes if the values are."""

import hashlib
import inspect
import pickle
import random
from collections.abc import Sequence
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch as th

UNKNOWN = "unknown"  # the fingerprint of a value that does not pickle
Fingerprint = str | dict[str, Any]
# These differ between two builds with no edit, and hold only state.
_DRAWN = np.random.Generator, np.random.RandomState, random.Random, th.nn.Parameter, th.optim.Optimizer
_CONTAINERS = (*_DRAWN, ModuleType, dict, list, tuple, np.ndarray, th.Tensor)


def fingerprint(value: object, layers: Sequence[object], depth: int = 3) -> Fingerprint:
    """Return a digest that ignores random generators and weights, or for an object a dict with those of its parts."""
    has_parts = hasattr(value, "__dict__") and not callable(value) and not isinstance(value, _CONTAINERS)
    if depth and has_parts and all(value is not layer for layer in layers):
        parts = {name: fingerprint(part, layers, depth - 1) for name, part in vars(value).items()}
        return parts | {"__class__": type(value).__qualname__}
    return _digest(value, layers, ignored=_DRAWN)


def are_equal(first: object, second: object, layers: Sequence[object]) -> bool:
    """Tell whether two values are known to be equal, down to their random generators and weights."""
    return _digest(first, layers) == _digest(second, layers) != UNKNOWN


def _digest(value: object, layers: Sequence[object], ignored: tuple[type, ...] = ()) -> str:
    """Digest a value, in which each of the `layers` counts only by its place among them."""
    digest = hashlib.blake2b(digest_size=8)
    try:
        _Describer(SimpleNamespace(write=digest.update), layers, ignored).dump(value)
    except Exception:  # pickling a user's object can raise anything
        return UNKNOWN
    return digest.hexdigest()


class _Describer(pickle.Pickler):
    """Pickles without what differs between equal values: shared references, the order of sets, lines and addresses."""

    def __init__(self, file: Any, layers: Sequence[object], ignored: tuple[type, ...]) -> None:
        super().__init__(file, protocol=4)
        self.fast = True
        self._layers = layers
        self._ignored = ignored
        self._places = {id(layer): place for place, layer in enumerate(layers)}

    def persistent_id(self, item: Any) -> object:
        match item:
            case _ if isinstance(item, self._ignored):
                return "ignored"
            case type():
                return item.__qualname__
            case ModuleType():
                return item.__name__
            case set() | frozenset():
                return sorted(_digest(member, self._layers) for member in item)
            case th.Tensor():
                return [item.tolist()]
            case CodeType():
                return [item.co_code, item.co_consts, item.co_names]
            case FunctionType() if item.__module__ == "__main__" or "<" in item.__qualname__:  # saved by value
                used = inspect.getclosurevars(item)
                return [item.__code__, item.__defaults__, sorted((*used.nonlocals.items(), *used.globals.items()))]
        return self._places.get(id(item))
