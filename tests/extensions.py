"""What a user might add, with public names only."""

import numpy as np
import torch as th
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

from sb3_ndqn import Head, Sampler


class TwoHotHead(Head):
    """Learns the mean return as a classification over a grid."""

    def __init__(self, bins=21, limit=10.0):
        self.size, self.limit = bins, limit

    def grid(self, like):
        return th.linspace(-self.limit, self.limit, self.size, device=like.device)

    def q_values(self, outputs):
        return th.einsum("bna,n->ba", outputs.softmax(dim=1), self.grid(outputs))

    def for_backup(self, outputs):
        return self.q_values(outputs)

    def loss(self, taken, target, td_loss):
        grid, returns = self.grid(taken), target.returns(target.backup).clamp(-self.limit, self.limit)
        wanted = (1 - (returns[:, None] - grid).abs() / (grid[1] - grid[0])).relu()
        return th.nn.functional.cross_entropy(taken, wanted, reduction="none"), taken.softmax(dim=1) @ grid - returns


class LeastSeenSampler(Sampler):
    """Of two random cells, takes the one that has been replayed less."""

    def __init__(self, weight=1.0):
        self.weight = weight

    def reset(self, capacity):
        self.replays = np.zeros(capacity, int)

    def add(self, cells):
        self.replays[cells] = 0

    def draw(self, rng, filled, count):
        first, second = rng.integers(filled, size=(2, count))
        return np.where(self.replays[first] <= self.replays[second], first, second)

    def weights(self, cells):
        return np.full(len(cells), self.weight)

    def reprioritise(self, cells, errors):
        np.add.at(self.replays, cells, 1)


class PoolingTorso(BaseFeaturesExtractor):
    hidden = (8,)

    def __init__(self, observation_space, channels=4):
        super().__init__(observation_space, channels)
        self.conv = th.nn.Conv2d(observation_space.shape[0], channels, 3, 3)

    def forward(self, images):
        return self.conv(images).relu().mean(dim=(2, 3))


def conservative(batch, q_values):
    """The penalty of CQL, over the legal actions."""
    legal = q_values if batch.illegal is None else q_values.masked_fill(batch.illegal, -th.inf)
    return legal.logsumexp(dim=1) - q_values.gather(1, batch.actions).squeeze(1)


def absolute(values, targets):
    return (values - targets).abs()
