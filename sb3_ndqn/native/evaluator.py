"""Q-values from the kernels, for acting and for `predict`."""

import threading

import numpy as np
from torch import nn

from sb3_ndqn.native import team
from sb3_ndqn.native.inputs import as_batch, flat_rows
from sb3_ndqn.native.network import NO_BACKGROUND, Compiled, compiled, find_background, kernels
from sb3_ndqn.spaces.observations import Observation

_MAX_ROWS = 256  # torch's overhead no longer matters there, and it has all the cores
_MAX_CHANGED_IMAGES = 1.5  # the differing pixels of a batch, in whole images, up to which the kernels are faster


class Evaluator:
    """Each method returns None for what it leaves to torch."""

    def __init__(self) -> None:
        self._compiled: Compiled | None = None
        self._lock = threading.Lock()  # a server may predict on several threads, and there is one workspace

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Evaluator, ()  # a copy must not keep addresses

    def for_batch(self, network: nn.Module, batch: Observation) -> np.ndarray | None:
        """[B, A]."""
        with self._lock:
            self._compiled = compiled(network, self._compiled)
            return _q_values(self._compiled, batch)

    def for_user(self, network: nn.Module, obs: Observation) -> tuple[np.ndarray, bool] | None:
        """[B, A], and whether `obs` was a batch."""
        with self._lock:
            own = self._compiled = compiled(network, self._compiled)
            if own.plan is None or (batch := as_batch(own.plan, obs)) is None:
                return None
            return None if (q_values := _q_values(own, batch[0])) is None else (q_values, batch[1])


def _q_values(network: Compiled, batch: Observation) -> np.ndarray | None:
    if network.plan is None or (rows := flat_rows(network.plan, batch)) is None or len(rows) > _MAX_ROWS:
        return None
    background = NO_BACKGROUND
    if network.plan.convs:
        background, density = find_background(rows) if len(rows) > 1 else (rows[0], 0.0)
        if density * len(rows) > _MAX_CHANGED_IMAGES:
            return None
    workspace = network.workspace(len(rows))
    arguments = workspace.layers, workspace.convs, background, rows, workspace.scratches
    team.run(kernels("passes").forward, network.weights * len(rows), *arguments)
    outputs, units = workspace.q_values[: len(rows)], network.plan.value_units
    return outputs.copy() if units is None else outputs * units[1] + units[0]
