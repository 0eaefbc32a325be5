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
# These differ between two builds with no edit, and hold only state.
DRAWN = np.random.Generator, np.random.RandomState, random.Random, th.nn.Parameter, th.optim.Optimizer


def fingerprint(value: object, layers: Sequence[object], ignored: tuple[type, ...] = DRAWN) -> str:
    """Digest a value, in which each of the `layers` counts only by its place among them."""
    digest = hashlib.blake2b(digest_size=8)
    pickler: Any = pickle.Pickler(SimpleNamespace(write=digest.update), protocol=4)
    pickler.fast = True  # so that shared references make no difference
    places = {id(layer): place for place, layer in enumerate(layers)}

    def stand_in(item: Any) -> object:
        """Replace what differs between equal values: the order of sets, line numbers and addresses."""
        match item:
            case _ if isinstance(item, ignored):
                return "ignored"
            case type() | ModuleType():
                return item.__name__
            case set() | frozenset():
                return sorted(fingerprint(member, layers) for member in item)
            case th.Tensor():
                return [item.tolist()]
            case CodeType():
                return [item.co_code, item.co_consts, item.co_names]
            case FunctionType() if item.__module__ == "__main__" or "<" in item.__qualname__:  # saved by value
                used = inspect.getclosurevars(item)
                return [item.__code__, item.__defaults__, sorted((*used.nonlocals.items(), *used.globals.items()))]
        return places.get(id(item))

    pickler.persistent_id = stand_in
    try:
        pickler.dump(value)
    except Exception:  # pickling a user's object can raise anything
        return UNKNOWN
    return digest.hexdigest()
