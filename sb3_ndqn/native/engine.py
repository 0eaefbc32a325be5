"""The Engine that runs on the kernels."""

from collections.abc import Sequence
from functools import lru_cache
from typing import cast

import numpy as np
import torch as th
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.dqn.policies import DQNPolicy
from torch import Tensor, nn

from sb3_ndqn.native import team
from sb3_ndqn.native.inputs import NO_BACKGROUND
from sb3_ndqn.native.network import CompiledNetwork
from sb3_ndqn.native.optimizer import SharedAdam, adam_settings
from sb3_ndqn.native.program import Program
from sb3_ndqn.native.records import FusedBatch, FusedRule
from sb3_ndqn.native.team import kernels
from sb3_ndqn.native.workspace import Workspace
from sb3_ndqn.networks.augment import Shifts
from sb3_ndqn.networks.network import NO_DRAWS, Draws
from sb3_ndqn.networks.torch_private import q_net_of, target_of
from sb3_ndqn.transition import Sequences


class NativeEngine:
    """The kernels compute the layers and Adam. Autograd brings the gradient of any loss as far as their last layer."""

    def __init__(self, policy: DQNPolicy) -> None:
        self._policy = policy
        self.online = CompiledNetwork(q_net_of(policy), learns=True, shares_noise=True)
        self.target = CompiledNetwork(target_of(policy), shares_noise=True)
        self.adam = SharedAdam(self.online.gradients)
        self._fused = team.Repeater()
        self.can_fuse = all(not each.lacking and each.knows_head for each in (self.online, self.target))

    def is_current(self) -> bool:
        """Say whether the policy's networks still have the structure that this engine was made for."""
        return self.online.watch.follows(q_net_of(self._policy)) and self.target.watch.follows(target_of(self._policy))

    def lacking(self, shifts: bool, has_sequences: bool) -> str | None:
        """Name what keeps the kernels from computing the updates that torch would."""
        if lacking := self.online.lacking or self.target.lacking:
            return lacking
        if self.online.shape != self.target.shape:
            return "a target network of another shape"
        if has_sequences != (self.online.memory is not None):
            return "a network that does not fit recurrent"
        if shifts and not self.online.rows.are_images:
            return "augment of other inputs than uint8 images"
        return self.adam.lacking(self._policy.optimizer)

    def inputs(self, obs: PyTorchObs, shifts: Shifts | None, rng: np.random.Generator) -> Tensor | None:
        if (rows := self.online.rows(obs)) is None:
            return None
        if shifts:
            rows = self.online.rows.shifted(rows, shifts.offsets(len(rows), rng))
        return th.from_numpy(rows)

    def forward(self, network: nn.Module, inputs: Tensor, draws: Draws) -> Tensor:
        compiled = self._compiled(network)
        return self._outputs(compiled, inputs, compiled.rows.background(inputs.numpy()), draws)

    def remembering(self, network: nn.Module, inputs: Tensor, sequences: Sequences) -> Tensor:
        compiled, rows = self._compiled(network), inputs.numpy()
        workspace = compiled.remember(rows, *_runs(sequences), th.is_grad_enabled())
        features = th.from_numpy(workspace.results.rows(len(rows)).copy())
        if th.is_grad_enabled():
            self._memory_pass = workspace, features.requires_grad_()
        return features

    def from_features(self, network: nn.Module, features: Tensor, draws: Draws) -> Tensor:
        return self._outputs(self._compiled(network), features, NO_BACKGROUND, draws)

    def backward(self, loss: Tensor) -> None:
        self._pieces = self.adam.table(self._policy.optimizer)  # which points each `.grad` at our memory
        loss.backward()
        workspace, inputs, outputs = self._pass
        del self._pass  # a tensor within autograd's graph would keep the model from being copied
        workspace.outputs.gradient_rows(len(inputs))[:] = outputs.grad
        self.online.program.backward(workspace, len(inputs))
        if self.online.memory is not None:
            inputs.backward(th.from_numpy(workspace.source.gradient_rows(len(inputs))))
            workspace, features = self._memory_pass
            workspace.results.gradient_rows(len(features))[:] = features.grad
            self.online.memory.backward(workspace, len(features))

    def step(self, max_grad_norm: float, weight_decay: float) -> None:
        adam = adam_settings(self._policy.optimizer, weight_decay)
        team.run(kernels("passes").step, 8 * self.online.size, self._pieces, adam, float(max_grad_norm))

    def fused_updates(
        self, batch: FusedBatch, rule: FusedRule, background: np.ndarray, size: int, draws: Sequence[Draws] = ()
    ) -> None:
        """Take a whole update for each `size` rows of the batch, in one call. This needs `can_fuse`.

        :param draws: What the network drew for one update, if it takes any
        """
        online, target, rule = self._prepare(rule, batch.next_obs[:size], background, draws)
        networks = online.layers, online.convs, target.layers, target.convs
        adam = self.adam.table(self._policy.optimizer), adam_settings(self._policy.optimizer, rule.weight_decay)
        kernel, work = kernels("passes").fused_updates, self.online.program.shared_work * len(batch.actions)
        scratches = max(online.scratches, target.scratches, key=np.size)  # which serve both networks
        self._fused.run(kernel, work, *networks, background, batch, rule, size, *adam, scratches)

    def recurrent_update(
        self, batch: FusedBatch, rule: FusedRule, rows: np.ndarray, sequences: Sequences, draws: Sequence[Draws]
    ) -> None:
        """Take one update of a recurrent network, which reads the `rows` of the sequences. This needs `can_fuse`."""
        now, after, size = np.asarray(sequences.now), np.asarray(sequences.after), len(batch.actions)
        arguments = rows, *_runs(sequences)
        memory, target_memory = self.online.remember(*arguments, learns=True), self.target.remember(*arguments)
        features, target_features = memory.results.rows(len(rows)), target_memory.results.rows(len(rows))
        online, target, rule = self._prepare(rule, features[after], NO_BACKGROUND, draws)
        online_rows = np.concatenate([now, after]) if rule.double and not rule.has_chosen else now
        target_rows = np.concatenate([after, now]) if rule.tau else after
        self.online.program.forward(online, features[online_rows], NO_BACKGROUND)
        self.target.program.forward(target, target_features[target_rows], NO_BACKGROUND)
        kernels("passes").set_loss_gradient(online.layers, target.layers, batch, rule)
        self._pieces = self.adam.table(self._policy.optimizer)
        self.online.program.backward(online, size)
        gradient = memory.results.gradient_rows(len(rows))
        gradient[:] = 0
        gradient[now] = online.source.gradient_rows(size)
        cast(Program, self.online.memory).backward(memory, len(rows))
        self.step(rule.max_norm, rule.weight_decay)

    def _prepare(
        self, rule: FusedRule, after: np.ndarray, background: np.ndarray, draws: Sequence[Draws]
    ) -> tuple[Workspace, Workspace, FusedRule]:
        """Return the workspaces of an update, in which the passes for `double` and `munchausen` take the later rows.

        If there are draws, this sets them, and makes the pass for `double` from the `after` of each row, with its own.
        """
        size, shape = len(after), draws[0] if draws else NO_DRAWS
        online = self.online.program.workspace(size * (2 if rule.double else 1), True, shape)
        target = self.target.program.workspace(size * (2 if rule.tau else 1), False, shape)
        if not draws:
            return online, target, rule
        if rule.double:
            online.set_draws(0, size, draws[1])
            self.online.program.forward(online, after, background)
            chosen = online.results.rows(size)
            online.results.rows(2 * size)[len(chosen) :] = chosen
        online.set_draws(0, size, draws[0])
        for first in (0, size) if rule.tau else (0,):
            target.set_draws(first, size, draws[2])
        return online, target, _having_chosen(rule)

    def _compiled(self, network: nn.Module) -> CompiledNetwork:
        return self.target if network is self.target.network else self.online

    def _outputs(self, compiled: CompiledNetwork, inputs: Tensor, background: np.ndarray, draws: Draws) -> Tensor:
        workspace = compiled.program.workspace(len(inputs), th.is_grad_enabled(), draws)
        workspace.set_draws(0, len(inputs), draws)
        compiled.program.forward(workspace, inputs.detach().numpy(), background, to_head=True)
        outputs = th.from_numpy(workspace.outputs.rows(len(inputs)).copy())
        if th.is_grad_enabled():
            self._pass = workspace, inputs, outputs.requires_grad_()
        return compiled.for_head(outputs)


@lru_cache(1)  # the same object each time lets a call stay bound
def _having_chosen(rule: FusedRule) -> FusedRule:
    return rule._replace(has_chosen=True)


def _runs(sequences: Sequences) -> tuple[np.ndarray, np.ndarray]:
    """Return each observation's step within its run, and the states before the runs."""
    return np.asarray(sequences.places) // len(sequences.states), np.asarray(sequences.states)
