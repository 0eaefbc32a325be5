"""The Engine that runs on the kernels."""

import numpy as np
import torch as th
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.dqn.policies import DQNPolicy
from torch import Tensor, nn

from sb3_ndqn.native import team
from sb3_ndqn.native.network import CompiledNetwork
from sb3_ndqn.native.optimizer import SharedAdam, adam_settings
from sb3_ndqn.native.records import FusedBatch, FusedRule
from sb3_ndqn.native.team import kernels
from sb3_ndqn.networks.augment import draw_offsets
from sb3_ndqn.networks.network import Draws
from sb3_ndqn.networks.torch_private import q_net_of, target_of


class NativeEngine:
    """The kernels compute the layers and Adam. Autograd brings the gradient of any loss as far as their last layer."""

    def __init__(self, policy: DQNPolicy) -> None:
        self._policy = policy
        self.online = CompiledNetwork(q_net_of(policy), learns=True)
        self.target = CompiledNetwork(target_of(policy))
        self.adam = SharedAdam(self.online.gradients)
        networks = self.online, self.target
        self.can_fuse = all(not each.lacking and each.is_scalar for each in networks)

    def is_current(self) -> bool:
        """Say whether the policy's networks still have the structure that this engine was made for."""
        return self.online.watch.follows(q_net_of(self._policy)) and self.target.watch.follows(target_of(self._policy))

    def lacking(self, shifts: bool) -> str | None:
        """Name what keeps the kernels from computing the updates that torch would."""
        if lacking := self.online.lacking or self.target.lacking:
            return lacking
        if (self.online.rows.width, self.online.actions) != (self.target.rows.width, self.target.actions):
            return "a target network of another shape"
        if shifts and not self.online.rows.are_images:
            return "augment without convolutions"
        if shifts and self.online.network.inputs.centering is not None:  # they would shift the background too
            return "augment with center_frames"
        return self.adam.lacking(self._policy.optimizer)

    def inputs(self, obs: PyTorchObs, shift: int, rng: np.random.Generator) -> Tensor | None:
        if (rows := self.online.rows(obs)) is None:
            return None
        if shift:
            rows = self.online.rows.shifted(rows, draw_offsets(len(rows), shift, rng))
        return th.from_numpy(rows)

    def forward(self, network: nn.Module, inputs: Tensor, draws: Draws) -> Tensor:
        compiled, rows = self.target if network is self.target.network else self.online, inputs.numpy()
        results = th.from_numpy(compiled.forward(rows, compiled.rows.background(rows), th.is_grad_enabled()))
        if th.is_grad_enabled():
            self._results = results.requires_grad_()
        return compiled.finish(results, draws)

    def backward(self, loss: Tensor) -> None:
        self._pieces = self.adam.table(self._policy.optimizer)  # which points each `.grad` at our memory
        self.online.clear_gradients()
        loss.backward()
        self.online.backward(self._results.grad.numpy())  # type: ignore[union-attr]

    def step(self, max_grad_norm: float) -> None:
        adam = adam_settings(self._policy.optimizer)
        team.run(kernels("passes").step, 8 * self.online.size, self._pieces, adam, float(max_grad_norm))

    def fused_updates(self, batch: FusedBatch, rule: FusedRule, background: np.ndarray, size: int) -> None:
        """Take a whole update for each `size` rows of the batch, in one call. This needs `can_fuse`."""
        online = self.online.workspace(size * (2 if rule.double else 1), learns=True)
        target = self.target.workspace(size * (2 if rule.tau else 1))
        networks = online.layers, online.convs, target.layers, target.convs
        adam = self.adam.table(self._policy.optimizer), adam_settings(self._policy.optimizer)
        kernel, work = kernels("passes").fused_updates, self.online.size * len(batch.actions)
        team.run(kernel, work, *networks, background, batch, rule, size, *adam, online.scratches)
