"""From the stored rewards of single steps to the n-step returns that are learnt from."""

from typing import NamedTuple

import numpy as np


class RewardShaping(NamedTuple):
    """Scales and then clips rewards, which already hold any bonus."""

    scale: float = 1.0
    clip: float | None = None

    def __call__(self, rewards: np.ndarray) -> np.ndarray:
        scaled = rewards if self.scale == 1 else rewards * self.scale
        return scaled if self.clip is None else scaled.clip(-self.clip, self.clip)


class Windows(NamedTuple):
    rows: np.ndarray  # [B, n]; entries past a window's length mean nothing
    lengths: np.ndarray  # [B]

    @property
    def last_rows(self) -> np.ndarray:
        return self.rows[np.arange(len(self.rows)), self.lengths - 1]


def find_windows(first_rows: np.ndarray, envs: np.ndarray, ends: np.ndarray, newest: int, n_steps: int) -> Windows:
    """Take up to `n_steps` rows from each first row, until the newest or one marked in `ends` [row, env]."""
    rows = (first_rows[:, None] + np.arange(n_steps)) % len(ends)
    stops = ends[rows, envs[:, None]] | (rows == newest)
    stops[:, -1] = True
    return Windows(rows, stops.argmax(axis=1) + 1)


def discounted_returns(
    rewards: np.ndarray, lengths: np.ndarray, gamma: float, passes: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Compute each window's return, and the discount of what follows it. [B, n], [B] -> [B], [B].

    :param passes: [B, n], whether the turn passed to the other player with each step. All that follows changes sign.
    """
    steps, discounts = np.arange(rewards.shape[1]), gamma**lengths
    if passes is not None:
        turns = 1 - 2 * passes.astype(np.int8)
        signs_after = turns.cumprod(axis=1)
        rewards = rewards * signs_after * turns
        discounts = discounts * signs_after[np.arange(len(lengths)), lengths - 1]
    return np.where(steps < lengths[:, None], rewards * gamma**steps, 0.0).sum(axis=1), discounts
