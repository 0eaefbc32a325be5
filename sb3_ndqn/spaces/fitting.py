"""Whether a value has the form that its space declares, for any nesting of Dict and Tuple."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_ndqn.spaces.observations import all_finite

NUMERIC = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


class UnsupportedEnvError(ValueError, AssertionError):
    """NDQN cannot take this env. The error is also an AssertionError, as code written for SB3 catches that."""


class NamedArray(NamedTuple):
    """One numeric part of a value, with its space."""

    name: str  # as the user would write it, such as obs['stock']
    space: Any
    values: np.ndarray


def fields_of(space: spaces.Space, value: Any, name: str) -> Iterator[NamedArray]:
    """Yield the value's numeric parts, not copied. A missing key, a wrong shape or no numbers raise a ValueError."""
    if isinstance(space, NUMERIC):
        yield NamedArray(name, space, _array(space, value, name))
    elif isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part, each in parts_of(space, value, name):
            yield from fields_of(part, each, f"{name}[{key!r}]")


def parts_of(space: spaces.Dict | spaces.Tuple, value: Any, name: str) -> list[tuple[Any, spaces.Space, Any]]:
    """List the key or index of each part, with its space and its value."""
    if isinstance(space, spaces.Tuple):
        if not (isinstance(value, tuple | list) or np.ndim(value)) or len(value) != len(space):
            raise ValueError(f"{name} must be a tuple of {len(space)} parts. Got {value!r:.100}.")
        return [(index, part, value[index]) for index, part in enumerate(space.spaces)]
    if not isinstance(value, Mapping) or not value.keys() >= space.spaces.keys():
        got = f"the keys {list(value)}" if isinstance(value, Mapping) else type(value).__name__
        raise ValueError(f"{name} must be a dict with the keys {list(space.spaces)}. Got {got}.")
    return [(key, part, value[key]) for key, part in space.spaces.items()]


def bounds_of(space: Any) -> tuple[Any, Any]:
    """Return the lowest and highest values of a numeric space."""
    if isinstance(space, spaces.Box):
        return space.low, space.high
    if isinstance(space, spaces.MultiBinary):
        return 0, 1
    return space.start, space.start + (space.n if isinstance(space, spaces.Discrete) else space.nvec) - 1


def checked_copy(field: NamedArray) -> np.ndarray:
    """Copy a field into its space's own type. As in `learn`, the bounds of a Box are not enforced."""
    name, space, values = field
    if not all_finite(values):
        raise ValueError(f"{name} holds NaN or infinity, which would turn every weight into NaN.")
    if values.dtype == space.dtype:
        copy = values.copy()
    else:
        with np.errstate(all="ignore"):
            copy = values.astype(space.dtype)
        if not (all_finite(copy) if copy.dtype.kind == "f" else (copy == values).all()):
            raise ValueError(f"{name} runs from {values.min():g} to {values.max():g}, which {space.dtype} cannot hold.")
    if not isinstance(space, spaces.Box):
        low, high = bounds_of(space)
        if ((copy < low) | (copy > high)).any():
            raise ValueError(f"{name} must lie in {space}. Got {values}.")
    return copy


def _array(space: Any, value: object, name: str) -> np.ndarray:
    try:
        values = np.asarray(value)
    except (TypeError, ValueError, RuntimeError):  # ragged, or a tensor that NumPy cannot read
        values = np.asarray(None)
    if values.dtype.kind not in "biuf":
        raise ValueError(f"{name} must be numbers of shape {space.shape}. Got {value!r:.100}.")
    if values.shape == space.shape:
        return values
    if values.size == 1 == np.prod(space.shape):
        return values.reshape(space.shape)
    raise ValueError(f"{name} must have the shape {space.shape}. Got {values.shape}.")
