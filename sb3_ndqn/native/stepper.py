"""Gradient steps and target syncs of one pair of networks, by the kernels."""

import numpy as np
import torch as th

from sb3_ndqn.native import team
from sb3_ndqn.native.network import Compiled, kernels
from sb3_ndqn.native.optimizer import SharedAdam, adam_settings
from sb3_ndqn.native.records import Batch, Rule
from sb3_ndqn.native.workspace import span


class Stepper:
    def __init__(self, online: Compiled, target: Compiled) -> None:
        self.online, self.target = online, target
        self.lacking = online.lacking or target.lacking
        sources, targets = ([] if self.lacking else list[th.Tensor](n.network.parameters()) for n in (online, target))
        self.adam = SharedAdam(sources)
        if [each.shape for each in sources] != [each.shape for each in targets]:
            self.lacking = "a target network of another shape"
        self._spans = [np.array(list(map(span, tensors)), np.int64) for tensors in (targets, sources)]

    def step(self, batch: Batch, rule: Rule, background: np.ndarray, size: int, optimizer: th.optim.Optimizer) -> None:
        """One for each `size` rows of the batch. The result does not depend on the number of threads."""
        online = self.online.workspace(size * (1 + rule.double), self.adam.gradients)
        target = self.target.workspace(size * (2 if rule.tau else 1))
        networks = online.layers, online.convs, target.layers, target.convs
        adam = self.adam.table(optimizer), adam_settings(optimizer)
        work = self.online.weights * len(batch.actions)
        team.run(kernels("passes").update, work, *networks, background, batch, rule, size, *adam, online.scratches)

    def sync_target(self, tau: float) -> None:
        kernels("adam").move_toward(*self._spans, float(tau))
