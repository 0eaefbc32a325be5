"""One way to walk over plain and Dict observations."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

Observation = np.ndarray | dict[str, np.ndarray]
_ONLY_KEY = "<observation>"
FEW = 64  # numbers, which Python checks sooner than NumPy can start


def by_key(value: Any) -> dict[str, Any]:
    """Return an observation or its space as a dict, with one entry if it is not a Dict."""
    if type(value) is not np.ndarray and isinstance(value, spaces.Dict):  # which is slow to ask at every step
        return value.spaces
    return value if isinstance(value, dict) else {_ONLY_KEY: value}


def from_keys(parts: dict[str, Any]) -> Any:
    """Turn what `by_key` gave back into an observation."""
    return parts.get(_ONLY_KEY, parts)


def with_parts(space: spaces.Space, changed: dict[str, Any]) -> spaces.Space:
    """Return the space with other parts under some of the keys of `by_key`. The order of its keys stays."""
    parts = by_key(space) | changed
    return spaces.Dict(list(parts.items())) if isinstance(space, spaces.Dict) else from_keys(parts)


def image_keys(space: spaces.Space) -> list[str]:
    """List the keys, as in `by_key`, of the parts with three axes."""
    return [key for key, part in by_key(space).items() if len(part.shape or ()) == 3]


def is_row_of_floats(space: object) -> bool:
    return isinstance(space, spaces.Box) and len(space.shape) == 1 and space.dtype in (np.float32, np.float64)


def describe(space: spaces.Space) -> str:
    """Name a space's shapes and types, in words that do not depend on the version of Gymnasium."""
    if isinstance(space, spaces.Dict):
        return "{" + ", ".join(f"{key}: {describe(part)}" for key, part in sorted(space.spaces.items())) + "}"
    if isinstance(space, spaces.Tuple):
        return "(" + ", ".join(map(describe, space.spaces)) + ")"
    if isinstance(space, spaces.Discrete):
        return f"Discrete({space.n}, start={space.start})"
    if isinstance(space, spaces.MultiDiscrete):
        return f"MultiDiscrete({space.nvec.tolist()})"
    return f"{type(space).__name__}({space.shape}, {space.dtype})"


def all_finite(values: np.ndarray) -> bool:
    if values.dtype.kind != "f" or (values.size <= FEW and math.isfinite(sum(values.ravel().tolist()))):
        return True
    return bool(np.isfinite(values).all())
