"""The Engine, which is the seam between the backends, and torch's own. The kernels' is in native/engine.py."""

from functools import partial
from typing import Any, Protocol

import numpy as np
import torch as th
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.dqn.policies import DQNPolicy
from torch import Tensor, nn

from sb3_ndqn.learning.optimizer import clipped_step, flush_vanishing_moments, shrink_weights
from sb3_ndqn.networks.augment import Shifts
from sb3_ndqn.networks.network import Draws, as_network
from sb3_ndqn.spaces.observations import image_keys
from sb3_ndqn.transition import Sequences


class Engine(Protocol):
    """Computes a policy's layers and its optimiser. It knows nothing of heads and losses."""

    def inputs(self, obs: PyTorchObs, shifts: Shifts | None, rng: np.random.Generator) -> Any:
        """Convert observations for `forward`, and shift their images. None leaves them to torch."""

    def forward(self, network: nn.Module, inputs: Any, draws: Draws) -> Tensor:
        """Return the online or the target network's outputs. One pass of each update may have gradients enabled."""

    def remembering(self, network: nn.Module, inputs: Any, sequences: Sequences) -> Tensor:
        """Return a recurrent network's features for each observation of the sequences."""

    def from_features(self, network: nn.Module, features: Tensor, draws: Draws) -> Tensor:
        """Take the place of `forward` for some rows of those features."""

    def backward(self, loss: Tensor) -> None:
        """Set the online network's gradients, for a loss that was computed from that pass."""

    def step(self, max_grad_norm: float, weight_decay: float) -> None:
        """Clip the gradients, shrink the weights, and step the optimiser."""


class TorchEngine:
    """The reference, which takes every network, optimiser and device."""

    def __init__(self, policy: DQNPolicy) -> None:
        self._policy = policy
        self._image_keys = image_keys(policy.observation_space)
        # glibc keeps freed blocks up to the largest that it has seen. Otherwise each update would fault its tensors in.
        np.empty(31 * 2**20, np.uint8)

    def inputs(self, obs: PyTorchObs, shifts: Shifts | None, rng: np.random.Generator) -> PyTorchObs:
        move = None if shifts is None else partial(shifts.apply, keys=self._image_keys, rng=rng)
        return as_network(self._policy.q_net).inputs(obs, move)

    def forward(self, network: nn.Module, inputs: PyTorchObs, draws: Draws) -> Tensor:
        return as_network(network).outputs(inputs, draws)

    def remembering(self, network: nn.Module, inputs: PyTorchObs, sequences: Sequences) -> Tensor:
        return as_network(network).remembering(inputs, sequences)

    def from_features(self, network: nn.Module, features: Tensor, draws: Draws) -> Tensor:
        return as_network(network).from_features(features, draws)

    def backward(self, loss: Tensor) -> None:
        self._policy.optimizer.zero_grad()
        loss.backward()

    def step(self, max_grad_norm: float, weight_decay: float) -> None:
        if weight_decay:
            shrink_weights(self._policy.optimizer, weight_decay)
        clipped_step(self._policy.optimizer, max_grad_norm)
        flush_vanishing_moments(self._policy.optimizer)


def uses_bf16(precision: str, device: th.device, network: nn.Module) -> bool:
    """Settle `precision="auto"`. On a CPU, or without convolutions, bf16 saves too little time to risk its rounding."""
    if precision != "auto":
        return precision == "bf16"
    is_fast = device.type == "cuda" and th.cuda.is_bf16_supported(including_emulation=False)
    return is_fast and any(isinstance(module, nn.Conv2d) for module in network.modules())
