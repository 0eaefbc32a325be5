"""Q-values from the kernels, for acting and for `predict`."""

import threading
from typing import cast

import numpy as np
from torch import nn

from sb3_ndqn.native.bound_pass import BoundPass
from sb3_ndqn.native.inputs import NO_BACKGROUND
from sb3_ndqn.native.network import CompiledNetwork
from sb3_ndqn.networks.network import Random

_MAX_ROWS, _MAX_NUMBERS = 4096, 2**23  # of a batch. Beyond them torch is as quick, and keeps no memory afterwards.
_MAX_BOUND_ROWS = 32  # each size of batch keeps memory, and larger ones gain little


class Evaluator:
    """Keeps the network that it was last given compiled."""

    def __init__(self) -> None:
        self._compiled: CompiledNetwork | None = None
        self._bound: dict[tuple[int, ...], BoundPass | None] = {}  # by the shape of the batch
        self._lock = threading.Lock()  # a server may predict on several threads, and there is one workspace

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Evaluator, ()

    def bound_pass(self, network: nn.Module, batch: object) -> BoundPass | None:
        """Follow any change to the network. Return a quicker `by_head` for batches of this shape, if there is one."""
        compiled = self._follow(network)
        if type(batch) is not np.ndarray or len(batch) > _MAX_BOUND_ROWS:
            return None
        if batch.shape not in self._bound:
            is_flat = not (compiled.lacking or compiled.memory or compiled.rows.are_bytes)
            fits = is_flat and compiled.knows_head and compiled.rows(batch) is not None
            self._bound[batch.shape] = BoundPass(compiled, batch.shape) if fits else None
        return self._bound[batch.shape]

    def by_head(self, network: nn.Module, batch: object, rng: Random | None = None) -> np.ndarray | None:
        """Return what `network.by_head` would, [B, K, A], or None to leave this batch to torch."""
        with self._lock:
            if (bound := self.bound_pass(network, batch)) is not None:
                return bound(cast(np.ndarray, batch), rng)
            compiled = cast(CompiledNetwork, self._compiled)  # which `bound_pass` has brought up to date
            if (rows := _rows(compiled, batch)) is None or compiled.memory is not None:
                return None
            return compiled.q_values(rows, compiled.rows.background(rows), compiled.draw_for_acting(len(rows), rng))

    def step(
        self, network: nn.Module, batch: object, states: np.ndarray, rng: Random | None = None
    ) -> tuple[np.ndarray, np.ndarray] | None:
        """Return what a recurrent network's `step` would, or None to leave this batch to torch."""
        with self._lock:
            compiled = self._follow(network)
            if (rows := _rows(compiled, batch)) is None:
                return None
            memory, draws = compiled.remember(rows, None, states), compiled.draw_for_acting(len(rows), rng)
            return compiled.q_values(memory.results.rows(len(rows)), NO_BACKGROUND, draws), memory.states(len(rows))

    def _follow(self, network: nn.Module) -> CompiledNetwork:
        if self._compiled is None or not self._compiled.watch.follows(network):
            self._compiled, self._bound = CompiledNetwork(network), {}
        return self._compiled


def _rows(compiled: CompiledNetwork, batch: object) -> np.ndarray | None:
    if compiled.lacking or (rows := compiled.rows(batch)) is None:
        return None
    return None if len(rows) > _MAX_ROWS or rows.size > _MAX_NUMBERS else rows
