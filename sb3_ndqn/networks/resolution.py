"""Refusing inputs and rewards whose differences are too small, beside their size, for float32 to hold."""

import warnings

import numpy as np

from sb3_ndqn.spaces.observations import from_keys

_LARGE_REWARD = 1e3  # tiny differences between smaller ones are taken for noise
_LEAST_SHARE_OF_SPREAD = 1e-4


def spacing(values: np.ndarray | float) -> np.ndarray:
    """Return the gap between each value and the next number that float32 holds."""
    return np.spacing(np.abs(values).astype(np.float32)).astype(np.float64)


def check_inputs(key: str, values: np.ndarray) -> None:
    """Check a batch of one part of the observations. Only numbers above 16 million can fail."""
    low, high = (each.astype(np.float64) for each in (values.min(axis=0), values.max(axis=0)))
    step, is_rounded = spacing(high), values.dtype == np.float32
    # Wider types are centred before they are rounded, which leaves them a little more.
    is_blurred = (step > 1) & (high - low <= step * (2 if is_rounded else 1 / 4))
    for place in np.argwhere(is_blurred & (high > low))[:1]:
        at = tuple(place)
        raise ValueError(
            f"{_name(key, place)} is about {high[at]:.6g} and varies by only {high[at] - low[at]:.3g}, where "
            f"float32 has steps of {step[at]:g}. Subtract a constant from it in the env, such as the time at the start."
        )
    for place in np.argwhere(is_blurred & is_rounded)[:1]:
        at = tuple(place)
        warnings.warn(
            f"{_name(key, place)} has stayed at {high[at]:.6g}, where float32 has steps of {step[at]:g}. If it is "
            "meant to vary, subtract a constant from it in the env, such as the time at the start.",
            stacklevel=1,
        )


def is_reward_gap_lost(gap: float, mean: float, deviation: float) -> bool:
    """Say whether rewards that differ by `gap` make no difference to Q-values of this mean and deviation."""
    return bool(gap < max(4 * float(spacing(mean)), _LEAST_SHARE_OF_SPREAD * deviation))


def check_rewards(low: float, high: float, mean: float, deviation: float) -> None:
    """Check the range of the rewards against the mean and deviation of the values that they add up to."""
    if low < high and abs(high) >= _LARGE_REWARD and is_reward_gap_lost(high - low, mean, deviation):
        raise ValueError(
            f"The rewards are all about {high:.6g}, and differ by at most {high - low:.3g}. That is lost in "
            f"Q-values of about {mean:.3g}. Subtract a constant from the rewards in the env, or if only the length of "
            "an episode matters, make them equal."
        )


def _name(key: str, place: np.ndarray) -> str:
    part = f"[{key!r}]" if isinstance(from_keys({key: None}), dict) else ""
    return f"observation{part}{place.tolist() or ''}"
