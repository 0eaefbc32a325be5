"""The fully connected layers between the features and the outputs."""

import math

import numpy as np
import torch as th
from stable_baselines3.common.torch_layers import create_mlp
from torch import Tensor, nn

from sb3_ndqn.networks.noisy import NoisyLinear
from sb3_ndqn.networks.operations import Operations


class Stream(nn.Sequential):
    """Hidden layers, then an output layer that stays in fp32: bf16 would round close Q-values to a tie."""

    atoms: int | None = None  # if set, outputs are [B, atoms, A]
    heads = 1

    def forward(self, features: Tensor, noise: Tensor | None = None) -> Tensor:
        *hidden, output = self
        for layer in hidden:
            features = _through(layer, features, noise)
        if th.is_autocast_enabled(features.device.type):
            with th.autocast(features.device.type, enabled=False):
                outputs = _through(output, features.float(), noise)
        else:
            outputs = _through(output, features, noise)
        return self.arrange(outputs)

    def state_operations(self, operations: Operations, source: str) -> str:
        return operations.add("arrange", operations.chain(self, source), layer=self._row_per_head)

    def arrange(self, outputs: Tensor) -> Tensor:
        return outputs if self.atoms is None else outputs.unflatten(1, (self.atoms, -1))

    def _row_per_head(self, outputs: np.ndarray) -> np.ndarray:
        """Arrange one observation's outputs, which under IQN have N rows. [N, K * W] -> [K, N * W]."""
        return np.stack(np.array_split(outputs, self.heads, axis=1)).reshape(self.heads, -1)


def _through(layer: nn.Module, features: Tensor, noise: Tensor | None) -> Tensor:
    return layer(features, noise) if noise is not None and isinstance(layer, NoisyLinear) else layer(features)


def make_stream(width: int, hidden: list[int], actions: int, atoms: int | None, activation: type[nn.Module]) -> Stream:
    stream = Stream(*create_mlp(width, actions * (atoms or 1), hidden, activation))
    stream.atoms = atoms
    return stream


def dueling_q(value: Tensor, advantages: Tensor) -> Tensor:
    """The value plus each action's advantage over the mean. [..., 1], [..., A] -> [..., A]."""
    return advantages + (value - advantages.mean(dim=-1, keepdim=True))


class DuelingStreams(nn.Module):
    """With `branches`, the actions come in groups of these sizes, each of which has its own mean advantage."""

    def __init__(self, value: Stream, advantage: Stream, branches: list[int] | None = None) -> None:
        super().__init__()
        self.branches = branches
        self.value = value
        self.advantage = advantage

    def forward(self, features: Tensor, noise: Tensor | None = None) -> Tensor:
        value, advantages = self.value(features, noise), self.advantage(features, noise)
        if self.branches is None:
            return dueling_q(value, advantages)
        if len(set(self.branches)) == 1:  # which spares a loop over up to 256 branches
            return dueling_q(value[..., None], advantages.unflatten(-1, (len(self.branches), -1))).flatten(-2)
        return th.cat([dueling_q(value, branch) for branch in advantages.split(self.branches, dim=-1)], dim=-1)

    def state_operations(self, operations: Operations, source: str) -> str:
        streams = operations.apply(self.advantage, source), operations.apply(self.value, source)
        return operations.add("dueling", *streams, layer=self.branches)


class FractionEmbedding(nn.Module):
    """IQN's step from features to one set per quantile fraction, after the `shared` hidden layers."""

    def __init__(self, width: int, shared: list[int], cosines: int, activation: type[nn.Module]) -> None:
        super().__init__()
        self.width = shared[-1] if shared else width
        self.shared = nn.Sequential(*create_mlp(width, 0, shared, activation))
        self.linear = nn.Linear(cosines, self.width)

    def forward(self, features: Tensor, fractions: Tensor) -> Tensor:
        """[B, F], [B or 1, N] -> [B, N, width]."""
        frequencies = math.pi * th.arange(self.linear.in_features, device=fractions.device)
        return self.shared(features)[:, None] * self.linear(th.cos(fractions[..., None] * frequencies)).relu()

    def state_operations(self, operations: Operations, source: str) -> str:
        # The first layer must read the source, and there may be no shared one.
        shared = operations.add("copy", operations.chain(self.shared, source), layer=1.0)
        embedded = operations.apply(self.linear, operations.add("cosines", layer=self.linear.in_features))
        return operations.add("multiply", operations.add("relu", embedded), shared)
