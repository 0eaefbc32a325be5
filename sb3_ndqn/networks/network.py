"""One view of any Q-network, ours or a user's."""

from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np
import torch as th
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import Tensor, nn

from sb3_ndqn.devices import upload
from sb3_ndqn.networks.augment import Move
from sb3_ndqn.networks.branches import Whole
from sb3_ndqn.networks.heads import Head
from sb3_ndqn.networks.scales import RAW

if TYPE_CHECKING:
    from sb3_ndqn.networks.q_network import QNetwork

Random = np.random.Generator | ModuleType  # or `numpy.random` itself


class Draws(NamedTuple):
    """The random numbers of one pass. They are passed in, so that threads and evaluations share no generator.

    They are drawn as arrays, which the kernels take as they are.
    """

    noise: Any = None  # [B or 1, width]
    fractions: Any = None  # [B, N]

    def as_tensors(self, device: th.device) -> "Draws":
        return Draws._make(None if each is None else upload(each, device) for each in self)


NO_DRAWS = Draws()


class _ForwardOnly:
    """Gives QNetwork's methods to a network that has a `forward` of its own, which is read as a scalar head."""

    head, heads, units, noise_width = Head(), 1, RAW, 0

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self.branches = getattr(module, "branches", Whole())

    def inputs(self, obs: PyTorchObs, move: Move | None = None) -> PyTorchObs:
        return obs if move is None else move(obs)

    def draw(self, rows: int, rng: np.random.Generator) -> list[Draws]:
        return [NO_DRAWS] * 3

    def outputs(self, inputs: PyTorchObs, draws: Draws = NO_DRAWS) -> Tensor:
        return self._module(inputs)

    def by_head(self, obs: PyTorchObs, rng: Random | None = None) -> Tensor:
        return self._module(obs)[:, None]


def has_stock_forward(module: nn.Module) -> bool:
    return type(module).forward is getattr(type(module), "stock_forward", None)


def as_network(module: nn.Module) -> "QNetwork":
    return cast("QNetwork", module if has_stock_forward(module) else _ForwardOnly(module))
