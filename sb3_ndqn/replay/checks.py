"""Checking the rows that come from a user: those of a log, and those given to the buffer's `add`."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space

from sb3_ndqn.spaces.actions import choice_counts
from sb3_ndqn.spaces.checks import LARGEST
from sb3_ndqn.spaces.observations import describe

REWARD = spaces.Box(-np.inf, np.inf, (), np.float32)
FLAG = spaces.Discrete(2)


def in_space(name: str, given: Any, space: Any, rows: int) -> Any:
    """Return the rows in the space's shape and type. A Box's bounds are not held, as envs often stray outside."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = dict(space.items() if isinstance(space, spaces.Dict) else enumerate(space))
        columns = _split(name, given, list(parts))
        return {key: in_space(f"{name}/{key}", columns[key], part, rows) for key, part in parts.items()}
    values = _shaped(name, _numbers(name, given), space, rows)
    with np.errstate(over="ignore", invalid="ignore"):
        stored = values.astype(space.dtype, copy=False)
    if stored.dtype.kind == "f":
        is_usable = np.abs(stored) <= np.float32(LARGEST)
        require(is_usable, name, values, f"which is NaN or infinite in {stored.dtype}, or beyond {LARGEST:g}.")
    elif not isinstance(space, spaces.Box):
        counts = 2 if isinstance(space, spaces.MultiBinary) else np.reshape(choice_counts(space), space.shape)
        first = getattr(space, "start", 0)
        is_inside = (stored == values) & (values >= first) & (values <= first + (counts - 1))
        require(is_inside, name, values, "but flags are true or false." if space is FLAG else f"outside {space}.")
    elif stored is not values:
        require(stored == values, name, values, f"but the model takes the whole numbers of {describe(space)} unscaled.")
    return stored


def require(is_good: np.ndarray, name: str, values: np.ndarray, complaint: str) -> None:
    """Raise with the first value whose flag in `is_good` is false."""
    if not is_good.all():
        raise ValueError(f"{name} holds {values[~is_good][0].tolist()!r}, {complaint}")


def _split(name: str, given: Any, keys: list[Any]) -> dict[Any, Any]:
    """Return a column for each key, from a dict or tuple of columns, or from a list of rows."""

    def parts_of(whole: Any) -> list[Any]:
        with suppress(LookupError, TypeError):
            if isinstance(whole, Mapping) or len(whole) == len(keys):
                return [whole[key] for key in keys]
        raise ValueError(f"{name} must have the parts {keys}. In an .npz, they are keys such as '{name}/{keys[0]}'.")

    columns = parts_of(given) if isinstance(given, dict | tuple) else map(list, zip(*map(parts_of, given), strict=True))
    return dict(zip(keys, columns, strict=True))


def _numbers(name: str, given: Any) -> np.ndarray:
    if isinstance(given, dict):
        raise ValueError(f"{name} has the parts {list(given)}, but the model takes one array.")
    with suppress(ValueError):  # which NumPy raises for rows of different shapes
        values = np.asarray(given.tolist() if getattr(given, "dtype", None) == np.object_ else given)
        if values.dtype.kind in "biuf":
            return values
    raise ValueError(f"{name} holds {given!r:.100}, which is not an array of numbers.")


def _shaped(name: str, values: np.ndarray, space: Any, rows: int) -> np.ndarray:
    """Axes of length 1 may come and go. Others must match, as the right size in another order would be scrambled."""
    shape = (rows, *space.shape)
    if values.shape == shape:
        return values
    if len(shape) == 4 and is_image_space(space) and values.shape == (rows, *shape[2:], shape[1]):
        return values.transpose(0, 3, 1, 2)  # as SB3 does to an env's images
    if values.squeeze().shape != tuple(length for length in shape if length != 1):
        raise ValueError(
            f"{name} has the shape {values.shape}, but the model takes {shape}. A row is one step of one env, after "
            "any wrappers and frame stack."
        )
    return values.reshape(shape)
