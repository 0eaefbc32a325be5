"""What `autoscale` keeps in a network: the units of its inputs and of its values."""

from typing import NamedTuple, TypeVar

import numpy as np
import torch as th
from gymnasium import spaces
from torch import Tensor, nn

from sb3_ndqn.networks.moments import by_channel, faded, pooled, robust_moments
from sb3_ndqn.networks.resolution import check_inputs, check_rewards, is_reward_gap_lost, spacing

_Values = TypeVar("_Values", Tensor, np.ndarray, float)
Extremes = tuple[float, float]  # the lowest and highest reward of a single step, or zeros if they are unknown
INPUT_LIMIT = 10.0  # deviations from the mean, at which an input is cut off
_SHARE_OF_NEW_INPUTS = 0.2
_SHARE_OF_NEW_TARGETS = 0.2
_SHARE_OF_NEW_REWARDS = 0.01  # a rare one must be remembered from one sample that has it to the next


class Units(NamedTuple):
    """A value is `mean + deviation * output`."""

    mean: float = 0.0
    deviation: float = 1.0

    def values(self, outputs: _Values) -> _Values:
        return outputs if self == RAW else outputs * self.deviation + self.mean

    def rewards(self, rewards: _Values, discounts: _Values) -> _Values:
        """Return the rewards that give the same targets between outputs as `rewards` do between values."""
        return rewards if self == RAW else (rewards - (1 - discounts) * self.mean) / self.deviation


RAW = Units()


class InputScale(nn.Module):
    """Gives each number of some parts of an observation a mean of 0 and a deviation of 1, outliers aside.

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
        if values.dtype != th.float32:  # a large number, such as a time, is centred before it is rounded
            values = values.float() if values.is_mps else values.double()
        return ((values - mean) * gain).clamp(-INPUT_LIMIT, INPUT_LIMIT).float()

    def fit(self, batch: dict[str, np.ndarray]) -> None:
        """Move the statistics toward those of a batch."""
        for key in () if self.rows_seen else self.places:
            check_inputs(key, batch[key])
        rows = len(next(iter(batch.values())))
        self.rows_seen.add_(rows)
        for key, place in self.places.items():
            new = robust_moments(batch[key].reshape(rows, -1))
            if batch[key].ndim == 4 and self.by_channel:
                new = by_channel(new, batch[key].shape[1:])
            mean, deviation = (each[place].numpy(force=True).astype(np.float64) for each in (self.mean, self.deviation))
            mean, deviation = faded(mean, deviation, new, _SHARE_OF_NEW_INPUTS)
            # An input that has not varied yet is measured against its size, if it has one.
            unit = np.where(deviation > 0, np.hypot(deviation, spacing(mean)), abs(mean))
            gain = 1 / (unit + (unit < 1e-30))
            for buffer, values in ((self.mean, mean), (self.deviation, deviation), (self.gain, gain)):
                buffer[place] = th.from_numpy(values.astype(np.float32))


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

    @property
    def reward_deviation(self) -> float:
        return float(self.reward_moments[1])

    def forward(self, outputs: Tensor) -> Tensor:
        return outputs * self.moments[1] + self.moments[0]

    def forget(self) -> None:
        """Forget the rewards seen so far. The units stay as they are until the next `start`."""
        self.reward_moments.zero_()
        self.batches_seen.zero_()

    def start(self, rewards: np.ndarray, discounts: np.ndarray, extremes: Extremes) -> None:
        """Take the first units from rewards alone, as the outputs mean nothing yet. Zeros tell nothing of units."""
        if rewards.any():
            steady = rewards.mean() / max(1 - discounts.mean(), 1e-3)
            deviation = (rewards + discounts * steady).std()
            check_rewards(*extremes, steady, deviation)
            self._take(rewards, steady, deviation, extremes)

    def follow(self, rewards: np.ndarray, targets: np.ndarray, extremes: Extremes, holds_deviation: bool) -> None:
        mean, deviation = pooled(*self.units, targets, _SHARE_OF_NEW_TARGETS)
        self._take(rewards, mean, self.units.deviation if holds_deviation else deviation, extremes)

    def _take(self, rewards: np.ndarray, mean: float, deviation: float, extremes: Extremes) -> None:
        usual, spread = self._count(rewards)
        least = np.hypot(spread, usual / 10)  # values that have grown alike must not make the next reward look huge
        gap = extremes[1] - extremes[0]
        if not is_reward_gap_lost(gap, mean, deviation):  # nor may a constant in all rewards make their gaps look tiny
            least = min(least, gap)
        self.moments.copy_(th.tensor([mean, max(deviation, least)]))

    def _count(self, rewards: np.ndarray) -> tuple[float, float]:
        """Add a sample's rewards to their running mean and deviation, and return those."""
        share = max(1 / int(self.batches_seen.add_(1)), _SHARE_OF_NEW_REWARDS)
        usual, spread = self.reward_moments.tolist()
        moments = pooled(usual, spread, rewards, share)
        self.reward_moments.copy_(th.tensor(moments))
        return moments
