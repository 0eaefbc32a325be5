"""What `autoscale` keeps in a network: the units of its inputs and of its values."""

from typing import NamedTuple, TypeVar

import numpy as np
import torch as th
from gymnasium import spaces
from torch import Tensor, nn

_Values = TypeVar("_Values", Tensor, np.ndarray, float)
INPUT_LIMIT = 10.0  # deviations from the mean, at which an input is cut off
_RESOLUTION = 1e-6  # of float32. A smaller share of an input's size is rounding, and no signal.
_SHARE_OF_NEW_TARGETS = 0.2


class Units(NamedTuple):
    """A value is `mean + deviation * output`."""

    mean: float = 0.0
    deviation: float = 1.0

    def values(self, outputs: _Values) -> _Values:
        return outputs if self == RAW else outputs * self.deviation + self.mean

    def rewards(self, rewards: _Values, discounts: _Values) -> _Values:
        """The rewards that give the same targets between outputs as `rewards` do between values."""
        return rewards if self == RAW else (rewards - (1 - discounts) * self.mean) / self.deviation


RAW = Units()


def pooled(moments: Tensor, new: np.ndarray, share: float) -> tuple[np.ndarray, np.ndarray]:
    """A mean and a deviation, [2, ...], once the rows of `new` make up that `share` of the whole."""
    mean, deviation = moments.numpy(force=True).astype(np.float64)
    gap = new.mean(axis=0) - mean
    variance = (1 - share) * deviation**2 + share * new.var(axis=0) + share * (1 - share) * gap**2
    return mean + share * gap, np.sqrt(variance)


class InputScale(nn.Module):
    """Gives each number of some parts of an observation a mean of 0 and a deviation of 1.

    Its buffers span `parts` laid end to end, so that the kernels can scale a whole flat row at once.
    """

    mean: Tensor
    deviation: Tensor
    gain: Tensor
    rows_seen: Tensor

    def __init__(self, parts: dict[str, spaces.Space], scaled: list[str]) -> None:
        super().__init__()
        self.by_channel = False  # for maps that go through convolutions
        ends = np.cumsum([0, *map(spaces.flatdim, parts.values())]).tolist()
        self.places = {key: slice(*ends[index : index + 2]) for index, key in enumerate(parts) if key in scaled}
        self.register_buffer("mean", th.zeros(ends[-1]))
        self.register_buffer("deviation", th.zeros(ends[-1]))
        self.register_buffer("gain", th.ones(ends[-1]))
        self.register_buffer("rows_seen", th.tensor(0))

    def forward(self, values: Tensor, key: str) -> Tensor:
        mean, gain = (each[self.places[key]].view(values.shape[1:]) for each in (self.mean, self.gain))
        return ((values - mean) * gain).clamp(-INPUT_LIMIT, INPUT_LIMIT)

    def fit(self, batch: dict[str, np.ndarray]) -> None:
        """Add a batch to all those before it."""
        rows = len(next(iter(batch.values())))
        share = rows / int(self.rows_seen.add_(rows))
        for key, place in self.places.items():
            values = batch[key].astype(np.float64)
            before = th.stack([self.mean[place], self.deviation[place]])
            mean, deviation = pooled(before, values.reshape(rows, -1), share)
            if values.ndim == 4 and self.by_channel:
                mean, deviation = _by_channel(mean.reshape(values.shape[1:]), deviation.reshape(values.shape[1:]))
            # An input that has not varied yet is measured against its size, if it has one.
            unit = np.where(deviation > _RESOLUTION * abs(mean), deviation, abs(mean))
            for own, new in ((self.mean, mean), (self.deviation, deviation), (self.gain, 1 / (unit + (unit < 1e-30)))):
                own[place] = th.from_numpy(new.astype(np.float32).ravel())


def _by_channel(mean: np.ndarray, deviation: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Convolutions need every site of a map in the same units. The channels are the shorter of the outer axes."""
    sites = (1, 2) if mean.shape[0] <= mean.shape[2] else (0, 1)
    variance = (deviation**2).mean(sites, keepdims=True) + mean.var(sites, keepdims=True)
    return np.broadcast_to(mean.mean(sites, keepdims=True), mean.shape), np.broadcast_to(variance**0.5, mean.shape)


class ValueScale(nn.Module):
    """Follows the mean and deviation of the targets: "Learning Values Across Many Orders of Magnitude" (2016)."""

    moments: Tensor  # the units
    reward_moments: Tensor
    batches_seen: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("moments", th.tensor(RAW))
        self.register_buffer("reward_moments", th.zeros(2))
        self.register_buffer("batches_seen", th.tensor(0))

    @property
    def units(self) -> Units:
        return Units._make(self.moments.tolist())

    @property
    def is_fitted(self) -> bool:
        return bool(self.batches_seen)

    def forward(self, outputs: Tensor) -> Tensor:
        return outputs * self.moments[1] + self.moments[0]

    def start(self, rewards: np.ndarray, discounts: np.ndarray) -> None:
        """Take the first units from rewards alone, as the outputs mean nothing yet. Zeros tell nothing of units."""
        if rewards.any():
            steady = rewards.mean() / max(1 - discounts.mean(), 1e-3)
            self._take(rewards, steady, (rewards + discounts * steady).std())

    def follow(self, rewards: np.ndarray, targets: np.ndarray, holds_deviation: bool = False) -> None:
        mean, deviation = pooled(self.moments, targets, _SHARE_OF_NEW_TARGETS)
        self._take(rewards, mean, self.units.deviation if holds_deviation else deviation)

    def _take(self, rewards: np.ndarray, mean: float | np.ndarray, deviation: float | np.ndarray) -> None:
        share = 1 / int(self.batches_seen.add_(1))
        usual, spread = pooled(self.reward_moments, rewards, share)
        self.reward_moments.copy_(th.tensor([usual, spread]))
        # Values that have grown alike must not make the next reward look huge.
        self.moments.copy_(th.tensor([mean, max(float(deviation), np.hypot(spread, usual / 10))]))
