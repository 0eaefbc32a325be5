"""Means and deviations that outliers do not move, and that forget old data. These are pure functions of arrays."""

from typing import NamedTuple

import numpy as np

_USUAL_SHARE = 0.98  # of the numbers that differ from the median
_OUTLIER_FACTOR = 10  # times the distance from the median within which those lie
_FARTHEST_DEVIATIONS = 5  # so that the levels of a sparse count stay well within the limit of the inputs
_BLOCK = 2**18  # numbers that are worked on at once


class Moments(NamedTuple):
    """A batch's statistics for each of its columns, with the outliers drawn in."""

    mean: np.ndarray
    deviation: np.ndarray
    low: np.ndarray
    high: np.ndarray


def robust_moments(rows: np.ndarray) -> Moments:
    """[rows, columns] -> [columns] each."""
    width = max(_BLOCK // len(rows), 1)
    blocks = [_of_block(rows[:, start : start + width]) for start in range(0, max(rows.shape[1], 1), width)]
    return Moments._make(np.concatenate(blocks, axis=1))


def _of_block(rows: np.ndarray) -> np.ndarray:
    columns = np.sort(np.ascontiguousarray(rows.T, np.float64))
    median = columns[:, len(rows) // 2]
    offsets = columns - median[:, None]
    usual = _usual_distance(offsets)[:, None]
    offsets = np.where(abs(offsets) > _OUTLIER_FACTOR * usual, np.copysign(usual, offsets), offsets)
    low, high = offsets.min(axis=1), offsets.max(axis=1)
    deviation = np.maximum(offsets.std(axis=1), np.maximum(high, -low) / _FARTHEST_DEVIATIONS)
    return np.stack([median + offsets.mean(axis=1), deviation, median + low, median + high])


def _usual_distance(offsets: np.ndarray) -> np.ndarray:
    """Return how far from the median each sorted row usually reaches, or infinity if it has only two values.

    The median itself is left out, so that a rare flag or count is judged by the times that it is set. So are the
    lowest and highest values, as a sensor's error code is one of them, however often it comes.
    """
    counts = (offsets != 0) & (offsets != offsets[:, :1]) & (offsets != offsets[:, -1:])
    distances = np.sort(np.where(counts, abs(offsets), np.inf))
    place = (_USUAL_SHARE * np.maximum(counts.sum(axis=1) - 1, 0)).astype(int)
    return distances[np.arange(len(offsets)), place]


def by_channel(sites: Moments, shape: tuple[int, ...]) -> Moments:
    """Give each site of a map the statistics of its whole channel. The channels are the shorter of the outer axes."""
    mean, deviation, low, high = (each.reshape(shape) for each in sites)
    axes = (1, 2) if shape[0] <= shape[2] else (0, 1)
    variance = (deviation**2).mean(axes, keepdims=True) + mean.var(axes, keepdims=True)
    channels = (
        mean.mean(axes, keepdims=True),
        variance**0.5,
        low.min(axes, keepdims=True),
        high.max(axes, keepdims=True),
    )
    return Moments._make(np.broadcast_to(each, shape).ravel() for each in channels)


def faded(mean: np.ndarray, deviation: np.ndarray, new: Moments, share: float) -> tuple[np.ndarray, np.ndarray]:
    """Move a mean and a deviation that `share` of the way to a batch's. A deviation of 0 means that none is known.

    The deviation moves by factors, and the mean stays within the batch's range and moves by less than a deviation.
    So one bad batch does little harm, and statistics that are wrong by any amount are soon forgotten.
    """
    is_known = deviation > 0
    # A batch may miss a rare flag altogether, and then says nothing of its size.
    seen = np.where(new.deviation > 0, new.deviation, deviation)
    deviation = np.where(is_known, deviation ** (1 - share) * seen**share, seen)
    mean = mean.clip(new.low, new.high)
    mean = np.where(is_known, mean + share * (new.mean - mean).clip(-deviation, deviation), new.mean)
    return mean, deviation


def pooled(mean: float, deviation: float, new: np.ndarray, share: float) -> tuple[float, float]:
    """Return the ordinary mean and deviation, once the numbers in `new` make up that `share` of the whole."""
    gap = new.mean() - mean
    variance = (1 - share) * deviation**2 + share * new.var() + share * (1 - share) * gap**2
    return mean + share * gap, np.sqrt(variance)
