"""Comparing methods across seeds and envs, as in "Deep RL at the Edge of the Statistical Precipice" (2021)."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import stats

Scores = list[np.ndarray]  # for each env, its seeds' scores
_RESAMPLES = 2000


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


def interquartile_mean(scores: Scores) -> Estimate:
    return _estimate(lambda *parts, axis: stats.trim_mean(np.concatenate(parts, axis), 0.25, axis), scores)


def chance_of_improvement(ours: Scores, theirs: Scores) -> Estimate:
    """Estimate how often a run of ours beats one of theirs, on an env drawn at random. A tie counts half."""

    def chance(*parts: np.ndarray, axis: int) -> np.ndarray:
        pairs = zip(parts[: len(ours)], parts[len(ours) :], strict=True)
        return np.mean([(np.sign(a[..., :, None] - b[..., None, :]).mean(axis=(-2, -1)) + 1) / 2 for a, b in pairs], 0)

    return _estimate(chance, [*ours, *theirs])


def profile(scores: Scores, thresholds: np.ndarray) -> np.ndarray:
    """Return the share of runs above each threshold, with each env counting the same."""
    return np.mean([(own[:, None] > thresholds).mean(axis=0) for own in scores], axis=0)


def _estimate(statistic: Callable[..., np.ndarray], samples: Scores) -> Estimate:
    """Give a statistic its 95% interval. SciPy resamples each sample apart, which stratifies by env."""
    result = stats.bootstrap(samples, statistic, n_resamples=_RESAMPLES, vectorized=True, method="percentile", rng=0)
    return Estimate(float(statistic(*samples, axis=-1)), *map(float, result.confidence_interval))
