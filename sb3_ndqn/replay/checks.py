"""Checking the rows that come from a user: those of a log, and those given to the buffer's `add`."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space

from sb3_ndqn.spaces.actions import Actions
from sb3_ndqn.spaces.checks import LARGEST, is_in_range
from sb3_ndqn.spaces.fitting import NamedArray, checked_copy
from sb3_ndqn.transition import Transition

REWARD = spaces.Box(-np.inf, np.inf, (), np.float32)
FLAG = spaces.Box(0, 1, (), np.bool_)  # type: ignore[arg-type]


def checked_step(given: Transition, space: spaces.Space, actions: Actions, n_envs: int) -> Transition:
    """Check the arguments of SB3's `add`, in which a single number stands for all the envs."""
    if isinstance(given.infos, dict) or len(given.infos) not in (1, n_envs):
        raise ValueError(f"The replay takes infos as a list, with a dict for each of its {n_envs} envs.")

    def per_env(name: str, values: Any, space: spaces.Space) -> np.ndarray:
        values = np.asarray(values)
        return in_space(name, values.repeat(n_envs) if values.size == 1 else values, space, n_envs)

    return Transition(
        in_space("obs", given.obs, space, n_envs),
        actions.to_index(per_env("action", given.actions, actions.space)),
        per_env("reward", given.rewards, REWARD),
        in_space("next_obs", given.next_obs, space, n_envs),
        per_env("done", given.dones, FLAG),
        # Code that copies from one of SB3's buffers gives each flag as an array.
        [{"TimeLimit.truncated": bool(info.get("TimeLimit.truncated"))} for info in given.infos],
    )


def in_space(name: str, given: Any, space: Any, rows: int) -> Any:
    """Return the rows in the space's shape and type. A Box's bounds are not held, as envs often stray outside."""
    if space.shape is None:
        parts = dict(space.items() if isinstance(space, spaces.Dict) else enumerate(space))
        columns = _split(name, given, list(parts))
        return {key: in_space(f"{name}/{key}", columns[key], part, rows) for key, part in parts.items()}
    values = checked_copy(NamedArray(name, space, _shaped(name, _numbers(name, given), space, rows)))
    if values.dtype.kind == "f" and not is_in_range(values):
        raise ValueError(f"{name} holds a number beyond {LARGEST:g}, which would overflow the network.")
    return values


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
