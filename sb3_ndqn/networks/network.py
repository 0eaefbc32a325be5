"""The Network part: what the other parts ask of a Q-network."""

from types import ModuleType
from typing import NamedTuple, Protocol, cast

import numpy as np
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import Tensor, nn

from sb3_ndqn.networks.heads import Head
from sb3_ndqn.networks.scales import RAW, Units

Random = np.random.Generator | ModuleType  # or `numpy.random` itself


class Draws(NamedTuple):
    """The random numbers of one pass. They are passed in, so that threads and evaluations share no generator."""

    noise: Tensor | None = None  # [B or 1, width]
    fractions: Tensor | None = None  # [B, N]


NO_DRAWS = Draws()


class Network(Protocol):
    head: Head
    heads: int  # K, of an ensemble

    @property
    def units(self) -> Units:
        """Of the Q-values that the head finds in `outputs`. Those of `by_head` are in the env's."""

    def inputs(self, obs: PyTorchObs) -> PyTorchObs:
        """The part of the work that has no weights, so that two networks can share it."""

    def draw(self, rows: int, rng: np.random.Generator) -> Draws:
        """For a pass of an update."""

    def outputs(self, inputs: PyTorchObs, draws: Draws = NO_DRAWS) -> Tensor:
        """What the head gives meaning to, with a row for each observation and head of an ensemble."""

    def by_head(self, obs: PyTorchObs, rng: Random | None = None) -> Tensor:
        """Each head's Q-values, [B, K, A]. Given a generator, each row has noise of its own."""


class _ForwardOnly:
    """A user's network with a `forward` of its own is used through that alone, as a scalar head."""

    head, heads, units = Head(), 1, RAW

    def __init__(self, module: nn.Module) -> None:
        self._module = module

    def inputs(self, obs: PyTorchObs) -> PyTorchObs:
        return obs

    def draw(self, rows: int, rng: np.random.Generator) -> Draws:
        return NO_DRAWS

    def outputs(self, inputs: PyTorchObs, draws: Draws = NO_DRAWS) -> Tensor:
        return self._module(inputs)

    def by_head(self, obs: PyTorchObs, rng: Random | None = None) -> Tensor:
        return self._module(obs)[:, None]


def has_stock_forward(module: nn.Module) -> bool:
    return type(module).forward is getattr(type(module), "stock_forward", None)


def as_network(module: nn.Module) -> Network:
    return cast(Network, module) if has_stock_forward(module) else _ForwardOnly(module)
