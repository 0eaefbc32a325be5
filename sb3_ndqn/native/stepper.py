"""Gradient steps and target syncs of one pair of networks, by the kernels."""

from collections.abc import Callable
from functools import partial
from threading import Thread

import numpy as np
import torch as th

from sb3_ndqn.native.network import Compiled, kernels
from sb3_ndqn.native.optimizer import SharedAdam, adam_settings
from sb3_ndqn.native.records import Batch, Rule
from sb3_ndqn.native.workspace import span

_WORTH_A_THREAD = 10**7  # weights times rows: a few milliseconds


class Stepper:
    def __init__(self, online: Compiled, target: Compiled) -> None:
        self.online, self.target = online, target
        sources, targets = (list[th.Tensor](each.network.parameters()) for each in (online, target))
        self.adam = SharedAdam(sources)
        self.lacking = online.lacking or target.lacking
        if [each.shape for each in sources] != [each.shape for each in targets]:
            self.lacking = "a target network of another shape"
        self._spans = [np.array(list(map(span, tensors)), np.int64) for tensors in (targets, sources)]
        self._weights = sum(map(th.numel, sources))

    def step(self, batch: Batch, rule: Rule, background: np.ndarray, size: int, optimizer: th.optim.Optimizer) -> None:
        """One for each `size` rows of the batch. The result does not depend on the number of threads."""
        online = self.online.workspace(size * (1 + rule.double), self.adam.gradients)
        target, passes, adam = self.target.workspace(size), kernels("passes"), kernels("adam")
        parameters, settings = self.adam.table(optimizer), adam_settings(optimizer)
        if self._weights * size < _WORTH_A_THREAD or (threads := th.get_num_threads()) == 1:
            networks = online.layers, online.convs, target.layers, target.convs
            passes.update(*networks, background, batch, rule, size, parameters, settings)
            return
        for start in range(0, len(batch.actions), size):
            obs, next_obs = batch.obs[start : start + size], batch.next_obs[start : start + size]
            _together(
                partial(passes.forward, online.layers, online.convs, background, obs, next_obs[: size * rule.double]),
                partial(passes.forward, target.layers, target.convs, background, next_obs, next_obs[:0]),
            )
            passes.backward(online.layers, target.layers, batch, rule, start, size)
            torso = [] if online.convs is None else [partial(passes.torso_backward, online.convs, background, obs)]
            _together(*torso, partial(passes.weight_gradients, online.layers, size))
            adam.begin_step(parameters, rule.max_norm)
            _together(*(partial(adam.adam_step, parameters, settings, share, threads) for share in range(threads)))

    def sync_target(self, tau: float) -> None:
        kernels("adam").move_toward(*self._spans, float(tau))


def _together(first: Callable[[], None], *others: Callable[[], None]) -> None:
    threads = [Thread(target=other) for other in others]
    for thread in threads:
        thread.start()
    try:
        first()
    finally:
        for thread in threads:
            thread.join()
