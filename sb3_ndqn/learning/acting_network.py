"""The torch network that training acts with: the policy's player, or a copy while updates run beside acting."""

from typing import cast

import numpy as np
import torch as th
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.utils import obs_as_tensor
from stable_baselines3.dqn.policies import DQNPolicy
from torch import nn

from sb3_ndqn.aliases import StateDict
from sb3_ndqn.devices import upload
from sb3_ndqn.learning.averaging import resting_copy
from sb3_ndqn.networks import torch_private
from sb3_ndqn.networks.cell_codes import CellCodes
from sb3_ndqn.networks.inputs import InputLayer
from sb3_ndqn.networks.memory import Memory
from sb3_ndqn.networks.network import as_network
from sb3_ndqn.networks.q_network import QNetwork
from sb3_ndqn.networks.scales import InputScale, ValueScale
from sb3_ndqn.networks.streams import DuelingStreams, Stream
from sb3_ndqn.networks.torsos import MlpTorso
from sb3_ndqn.networks.watch import LayerWatch, Watch
from sb3_ndqn.spaces.images import shrink
from sb3_ndqn.spaces.observations import Observation

# The parts of a plain MLP, whose steps are so short that switching modes would take a noticeable share.
_SAME_IN_BOTH_MODES = {QNetwork, InputLayer, FlattenExtractor, DuelingStreams, Stream, nn.Flatten, nn.Linear, nn.ReLU}
_SAME_IN_BOTH_MODES |= {CellCodes, InputScale, ValueScale, MlpTorso, nn.Sequential, nn.LayerNorm, Memory, nn.LSTM}


class ActingNetwork:
    def __init__(self, policy: DQNPolicy, downscale: int) -> None:
        self._policy, self._downscale, self._device = policy, downscale, policy.device
        self._has_modes = any(type(module) not in _SAME_IN_BOTH_MODES for module in policy.q_net.modules())
        self._layers = LayerWatch(policy)
        self._copy: nn.Module | None = None
        self._watch: Watch | None = None  # of the player, when the copy was made

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_watch": None}  # it knows addresses

    @property
    def network(self) -> nn.Module:
        return torch_private.player_of(self._policy) if self._copy is None else self._copy

    @th.no_grad()
    def freeze(self) -> None:
        player = torch_private.player_of(self._policy)
        if self._copy is None or self._watch is None or not self._watch.follows(player):
            self._copy, self._watch = resting_copy(player), Watch(player)
            self._tensors = [*self._copy.parameters(), *self._copy.buffers()]
        else:
            torch_private.copy_each(self._tensors, self._watch.tensors)

    def follow(self) -> None:
        self._copy = self._watch = None

    def values(self, obs: Observation, rng: np.random.Generator) -> np.ndarray:
        with th.no_grad():
            values = as_network(self._ready()).by_head(obs_as_tensor(self.shrunk(obs), self._device), rng)
        return values.numpy(force=True)

    def step(self, obs: Observation, states: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """A recurrent network's `values`, and its next states."""
        network, tensor = cast(QNetwork, self._ready()), obs_as_tensor(self.shrunk(obs), self._device)
        with th.no_grad():
            values, following = network.step(tensor, upload(states, self._device), rng)
        return values.numpy(force=True), following.numpy(force=True)

    def _ready(self) -> nn.Module:
        if self._copy is None and (self._has_modes or self._layers.sees_change()):
            self._policy.set_training_mode(False)
        return self.network

    def shrunk(self, obs: Observation) -> Observation:
        """As the replay stores it."""
        return obs if self._downscale == 1 else shrink(cast(np.ndarray, obs), self._downscale)

    def state_dict(self) -> StateDict:
        return {} if self._copy is None else dict(self._copy.state_dict())

    def load_state_dict(self, state: StateDict) -> None:
        self.follow()
        if state:
            self.freeze()
            self.network.load_state_dict(state)
