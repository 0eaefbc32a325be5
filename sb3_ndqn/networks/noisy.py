"""Factorised noisy layers, as in "Noisy Networks for Exploration" (2018)."""

import math
from collections.abc import Sequence

import numpy as np
import torch as th
from torch import Tensor, nn
from torch.nn import functional as F

from sb3_ndqn.networks.network import Random
from sb3_ndqn.networks.operations import Operations, Weights


class NoisyLinear(nn.Linear):
    """A layer that is handed the noise of the whole network, in which its own part begins at `noise_start`."""

    def __init__(self, in_features: int, out_features: int, sigma: float, noise_start: int) -> None:
        super().__init__(in_features, out_features)  # torch's uniform start is the paper's
        self.weight_sigma = nn.Parameter(th.full_like(self.weight, sigma / math.sqrt(in_features)))
        self.bias_sigma = nn.Parameter(th.full_like(self.bias, sigma / math.sqrt(in_features)))
        self.noise_start = noise_start

    def forward(self, features: Tensor, noise: Tensor | None = None) -> Tensor:
        """`noise` has one row for the batch, or one for each of its rows. Without it, the mean weights act."""
        mean = super().forward(features)
        if noise is None:
            return mean
        own = noise.narrow(1, self.noise_start, self.in_features + self.out_features).to(mean.dtype)
        before, after = (own[:, None] if features.ndim == 3 else own).split([self.in_features, self.out_features], -1)
        # Scaling inputs and outputs equals adding sigma times their outer product, and builds no matrix.
        return th.addcmul(mean, F.linear(features * before, self.weight_sigma, self.bias_sigma), after)

    def state_operations(self, operations: Operations, source: str) -> str:
        middle = self.noise_start + self.in_features
        end = middle + self.out_features
        if operations.shares_noise:  # and so their weights, which then cost one product instead of two
            noise = operations.add("noise", layer=slice(self.noise_start, end))
            return operations.add("noisy", source, noise, layer=self, text="the NoisyLinear")
        before = operations.add("noise", layer=slice(self.noise_start, middle))
        after = operations.add("noise", layer=slice(middle, end))
        mean = operations.add("linear", source, layer=self, text="the NoisyLinear")
        scaled = operations.add("multiply", source, before)
        deviation = operations.add("linear", scaled, layer=Weights(self.weight_sigma, self.bias_sigma))
        return operations.add("add", mean, operations.add("multiply", deviation, after))


def make_noisy(streams: Sequence[nn.Sequential], sigma: float) -> int:
    """Replace the linear layers of the streams. Returns the width of the noise that they take."""
    width = 0
    for stream in streams:
        for index, layer in enumerate(list(stream)):
            if isinstance(layer, nn.Linear):
                stream[index] = NoisyLinear(layer.in_features, layer.out_features, sigma, width)
                width += layer.in_features + layer.out_features
    return width


def draw_noise(rng: Random, rows: int, width: int) -> np.ndarray:
    """Return the signed square roots of standard normal draws."""
    normal = rng.standard_normal((rows, width)).astype(np.float32)
    return np.copysign(np.sqrt(np.abs(normal)), normal)
