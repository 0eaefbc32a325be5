"""Several heads in one pass. Their outputs take a row each, [B * K, ...], so a loss need not know of them."""

from copy import deepcopy
from functools import partial
from typing import Self

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import create_mlp
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import Tensor, nn

from sb3_ndqn.networks.branches import Whole
from sb3_ndqn.networks.layers import initialise
from sb3_ndqn.networks.operations import Operations, Weights, columns, side_by_side
from sb3_ndqn.networks.streams import Stream
from sb3_ndqn.spaces.observations import by_key


class GroupedLinear(nn.Linear):
    """A linear layer for each head. [..., K * in] -> [..., K * out]."""

    def __init__(self, heads: int, in_features: int, out_features: int) -> None:
        super().__init__(in_features, heads * out_features)
        self.heads = heads

    def forward(self, features: Tensor) -> Tensor:
        by_head = features.reshape(-1, self.heads, self.in_features).transpose(0, 1)
        weights = self.weight.view(self.heads, -1, self.in_features).mT
        outputs = th.baddbmm(self.bias.view(self.heads, 1, -1), by_head, weights)
        return outputs.transpose(0, 1).reshape(*features.shape[:-1], -1)

    def state_operations(self, operations: Operations, source: str) -> str:
        inputs, outputs, by_head = self.in_features, self.out_features // self.heads, []
        for head in range(self.heads):
            own = operations.add("arrange", source, layer=partial(columns, head * inputs, (head + 1) * inputs))
            weights = Weights(self.weight, self.bias, slice(head * outputs, (head + 1) * outputs))
            by_head.append(operations.add("linear", own, layer=weights))
        return operations.add("arrange", *by_head, layer=side_by_side)


class ShareGradient(nn.Module):
    """Stands where the heads part, and gives the layers before it the mean of their gradients instead of the sum."""

    def __init__(self, heads: int) -> None:
        super().__init__()
        self.heads = heads

    def forward(self, features: Tensor) -> Tensor:
        return features.detach().lerp(features, 1 / self.heads) if features.requires_grad else features

    def state_operations(self, operations: Operations, source: str) -> str:
        return operations.add("copy", source, layer=1 / self.heads)


class EnsembleStream(Stream):
    def arrange(self, outputs: Tensor) -> Tensor:
        return super().arrange(outputs.unflatten(-1, (self.heads, -1)).movedim(-2, 1).flatten(0, 1))


def make_ensemble_stream(
    width: int, hidden: list[int], actions: int, atoms: int | None, activation: type, heads: int, shared: bool
) -> Stream:
    common, own = (hidden, []) if shared else ([], hidden)
    sizes = [*own, actions * (atoms or 1)]
    layers = [*create_mlp(width, 0, common, activation), ShareGradient(heads)]
    layers.append(nn.Linear([width, *common][-1], heads * sizes[0]))
    for size, next_size in zip(own, sizes[1:], strict=True):
        layers += [activation(), GroupedLinear(heads, size, next_size)]
    stream = EnsembleStream(*layers)
    stream.atoms, stream.heads = atoms, heads
    return stream


class Prior(nn.Module):
    """A random function that never learns: "Randomized Prior Functions for Deep Reinforcement Learning" (2018)."""

    def __init__(self, extractor: nn.Module, stream: Stream, scale: float, space: spaces.Space) -> None:
        super().__init__()
        self.layers = nn.Sequential(deepcopy(extractor), stream).requires_grad_(False)
        self.scale = scale
        initialise(self.modules(), "kaiming")  # without biases, which would give every state the same preference
        # With no hidden biases either, scaling an observation of floats would never change the preference.
        if any(np.dtype(part.dtype).kind == "f" for part in by_key(space).values()):
            for layer in list(stream)[:-1]:
                if isinstance(layer, nn.Linear):
                    nn.init.normal_(layer.bias, std=(2 / layer.in_features) ** 0.5)
        self.eval()

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def forward(self, inputs: PyTorchObs) -> Tensor:
        return self.layers(inputs) * self.scale


def vote(q_values: Tensor, branches: Whole) -> Tensor:
    """Return the index of the action that most heads prefer, and of several such the best by their mean.

    :param q_values: [B, K, A]
    """
    q_values = branches.apart(q_values)
    if q_values.shape[1] == 1:
        return branches.together(q_values[:, 0].argmax(dim=1))
    actions = th.arange(q_values.shape[2], device=q_values.device)
    votes = (q_values.argmax(dim=2, keepdim=True) == actions).sum(dim=1)
    leaders = q_values.mean(dim=1).masked_fill(votes < votes.amax(dim=1, keepdim=True), -th.inf)
    return branches.together(leaders.argmax(dim=1))
