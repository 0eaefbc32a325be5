"""Refusing observations on which a network would act without complaint, and wrongly."""

from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space

from sb3_ndqn.spaces.actions import MAX_CHOICES, actions_for, choice_counts
from sb3_ndqn.spaces.fitting import UnsupportedEnvError, bounds_of
from sb3_ndqn.spaces.observations import FEW, all_finite, by_key, describe

LARGEST = 1e19  # of the numbers that a network takes. The square of a larger one overflows float32.


def require_usable_spaces(space: spaces.Space, action_space: spaces.Space) -> None:
    """Refuse a flat observation space, or an action space, for which no network can be built."""
    actions_for(action_space)
    if all(0 in (part.shape or ()) for part in by_key(space).values()):
        raise UnsupportedEnvError(
            f"The observation space {describe(space)} holds no numbers. With nothing to observe, use Discrete(1)."
        )
    for part in by_key(space).values():
        if isinstance(part, spaces.Discrete | spaces.MultiDiscrete) and sum(choice_counts(part)) > MAX_CHOICES:
            raise UnsupportedEnvError(
                f"A network takes an input for each choice of a discrete observation, up to {MAX_CHOICES:,}, and "
                f"{part} has more. Give its digits as a MultiDiscrete, or its features as a Box."
            )


def check_observation(observation: Any, space: spaces.Space, is_normalized: bool = False, seen: Any = None) -> None:
    """Refuse what the network would misread. SB3 itself refuses a tuple, a misplaced dict and a vector's shape.

    :param is_normalized: Whether a VecNormalize turns whole numbers into fractions, which leaves their space as it was
    :param seen: An observation from training. In a zip of SB3's, only its type tells of a VecNormalize.
    """
    is_own_type = type(space) is spaces.Box and type(observation) is np.ndarray and observation.dtype == space.dtype
    if is_own_type and observation.dtype.kind == "f" and is_in_range(observation):
        return  # the usual case, in which the rest would find nothing
    if isinstance(observation, tuple) or isinstance(observation, dict) != isinstance(space, spaces.Dict):
        return
    given, wanted = by_key(observation), by_key(space)
    if given.keys() != wanted.keys():
        raise ValueError(f"The model takes observations with the keys {sorted(wanted)}. Got {sorted(given)}.")
    for key, part in wanted.items():
        takes_fractions = is_normalized or np.asarray(by_key(seen).get(key)).dtype.kind == "f"
        if (problem := _problem(np.asarray(given[key]), part, takes_fractions)) is not None:
            where = f" under the key {key!r}" if isinstance(observation, dict) else ""
            raise ValueError(f"The model takes {describe(part)}{where}, but {problem}")


def is_in_range(values: np.ndarray) -> bool:
    """Tell whether no number is too large for a network, or NaN."""
    if values.size <= FEW and sum(map(abs, values.ravel().tolist())) <= LARGEST:
        return True
    return float(values.min()) >= -LARGEST and float(values.max()) <= LARGEST


def _problem(values: np.ndarray, space: Any, takes_fractions: bool) -> str | None:
    if values.dtype.kind not in "biuf":
        return f"got values of type {values.dtype}. Pass an array of numbers."
    if not all_finite(values):
        return "the observation holds NaN or infinity."
    if values.dtype.kind == "f" and not is_in_range(values):
        return f"got a number of size {np.abs(values).max():g}, which would overflow it. Keep within {LARGEST:g}."
    if len(space.shape) == 3 and is_image_space(space):
        return _image_problem(values, space.shape)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete) and space.shape in ((), values.shape[-1:]):
        low, high = bounds_of(space)
        if not ((values >= low) & (values <= high) & (values % 1 == 0)).all():
            return f"got {values.tolist()!r:.100}. Pass whole numbers from 0 to {high.tolist()}."
    is_whole = isinstance(space, spaces.Box) and np.dtype(space.dtype).kind in "iu" and not takes_fractions
    if is_whole and values.dtype != space.dtype and (values.astype(space.dtype) != values).any():
        return f"got {values.dtype} from {values.min():g} to {values.max():g}. Pass the env's whole numbers, unscaled."
    return None


def _image_problem(values: np.ndarray, shape: tuple[int, ...]) -> str | None:
    if values.ndim > 4 or values.shape[-3:] not in (shape, (*shape[1:], shape[0])):
        return (
            f"got an unexpected observation shape {values.shape}. Channels may come first or last, after a batch axis "
            "if there is one. For raw frames, use sb3_ndqn.Agent or model.make_env()."
        )
    if values.dtype == np.uint8 or values.size == 0:
        return None
    low, high = values.min(), values.max()
    if low < 0 or high > 255 or (values.dtype.kind == "f" and 0 < high <= 1):
        return f"got {values.dtype} from {low:g} to {high:g}. Pass pixels from 0 to 255: the model scales them itself."
    return None
