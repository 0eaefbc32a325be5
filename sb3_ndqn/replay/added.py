"""Checks of the transitions that a user adds to the replay. Those of training are checked where the env gives them."""

import math

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike
from stable_baselines3.common.preprocessing import get_obs_shape

from sb3_ndqn.aliases import Info
from sb3_ndqn.spaces.actions import Actions
from sb3_ndqn.spaces.checks import check_observation
from sb3_ndqn.spaces.observations import Observation, all_finite, by_key, describe, from_keys


def checked_observations(name: str, given: Observation, space: spaces.Space, n_envs: int) -> Observation:
    """With a row for each env."""
    parts, rows = by_key(given), {}
    for key, part in by_key(space).items():
        if key not in parts:
            found = f"a dict of {sorted(given)}" if isinstance(given, dict) else "no dict"
            raise ValueError(f"The replay takes {name} from {describe(space)}. Got {found}.")
        values, shape = np.asarray(parts[key]), (n_envs, *get_obs_shape(part))
        # Axes in another order have the right size too, and would be stored scrambled.
        if values.size != math.prod(shape) or (values.ndim > 1 and _long_axes(values.shape) != _long_axes(shape)):
            raise ValueError(
                f"The replay takes {name} of shape {shape}: a row for each env, as the model's own env gives them, "
                f"so images have their channels first. Got {values.shape}."
            )
        rows[key] = values.reshape(shape)
    try:
        check_observation(from_keys(rows), space, is_normalized=True)
    except ValueError as error:
        raise ValueError(f"The replay cannot store this {name}. {error}") from None
    return from_keys(rows)


def checked_actions(given: ArrayLike, actions: Actions, n_envs: int) -> np.ndarray:
    values, last = np.asarray(given).ravel(), actions.first + actions.count - 1
    is_numbers = values.dtype.kind in "biuf" and len(values) in (1, n_envs)
    if not (is_numbers and all(actions.first <= each <= last and each % 1 == 0 for each in values.tolist())):
        raise ValueError(
            f"The replay takes an action for each of its {n_envs} envs, as a whole number from {actions.first} to "
            f"{last}. Got {given!r}. Number a joint action with its last part changing fastest."
        )
    return values


def checked_rewards(given: ArrayLike, n_envs: int) -> np.ndarray:
    with np.errstate(over="ignore"):
        values = _per_env("reward", np.asarray(given, np.float32), n_envs)
    if not all_finite(values):
        raise ValueError(f"The reward {given!r} is NaN or infinite in float32, and would turn every weight into NaN.")
    return values


def checked_dones(given: ArrayLike, n_envs: int) -> np.ndarray:
    values = _per_env("done", np.asarray(given), n_envs)
    if not {0, 1}.issuperset(values.tolist()):
        raise ValueError(f"The replay takes done as true or false. Got {given!r}.")
    return values.astype(bool)


def checked_timeouts(infos: list[Info], n_envs: int) -> np.ndarray:
    if isinstance(infos, dict):
        raise ValueError(f"The replay takes infos as a list, with a dict for each of its {n_envs} envs. Got a dict.")
    # Code that copies from one of SB3's buffers gives each flag as an array.
    flags = [bool(np.any(info.get("TimeLimit.truncated", False))) for info in infos]
    return _per_env("info", np.array(flags, bool), n_envs)


def _per_env(name: str, values: np.ndarray, n_envs: int) -> np.ndarray:
    """A single value stands for all the envs, as in SB3."""
    if values.size not in (1, n_envs):
        raise ValueError(f"The replay takes one {name} for each of its {n_envs} envs. Got {values.size}.")
    return values.ravel() if values.size == n_envs else values.repeat(n_envs)


def _long_axes(shape: tuple[object, ...]) -> list[object]:
    return [length for length in shape if length != 1]
