"""The torch network that training acts with: the online one, or a copy while updates run beside acting."""

from copy import deepcopy
from typing import cast

import numpy as np
import torch as th
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.utils import obs_as_tensor
from stable_baselines3.dqn.policies import DQNPolicy
from torch import nn

from sb3_ndqn.common import torch_private
from sb3_ndqn.common.images import shrink
from sb3_ndqn.common.spaces import Observation
from sb3_ndqn.networks.inputs import InputLayer
from sb3_ndqn.networks.network import as_network
from sb3_ndqn.networks.q_network import QNetwork
from sb3_ndqn.networks.streams import DuelingStreams, Stream

# The parts of a plain MLP, whose steps are so short that switching modes would take a noticeable share.
_SAME_IN_BOTH_MODES = {QNetwork, InputLayer, FlattenExtractor, DuelingStreams, Stream, nn.Flatten, nn.Linear, nn.ReLU}


class ActingNetwork:
    def __init__(self, policy: DQNPolicy, downscale: int) -> None:
        self._policy, self._downscale, self._device = policy, downscale, policy.device
        self._has_modes = any(type(module) not in _SAME_IN_BOTH_MODES for module in policy.q_net.modules())
        self._copy: nn.Module | None = None

    @th.no_grad()
    def freeze(self) -> None:
        if self._copy is None:
            self._copy = deepcopy(self._policy.q_net).eval().requires_grad_(False)
        else:
            torch_private.copy_each(_tensors(self._copy), _tensors(self._policy.q_net))

    def follow(self) -> None:
        self._copy = None

    @th.no_grad()
    def values(self, obs: Observation, rng: np.random.Generator) -> np.ndarray:
        if self._copy is None and self._has_modes:
            self._policy.set_training_mode(False)
        small = obs if self._downscale == 1 else shrink(cast(np.ndarray, obs), self._downscale)
        network = as_network(self._policy.q_net if self._copy is None else self._copy)
        return network.by_head(obs_as_tensor(small, self._device), rng).numpy(force=True)


def _tensors(network: nn.Module) -> list[th.Tensor]:
    return [*network.parameters(), *network.buffers()]
