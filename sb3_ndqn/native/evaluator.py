"""Q-values from the kernels, for acting and for `predict`."""

import threading

import numpy as np
import torch as th
from torch import nn

from sb3_ndqn.native.network import CompiledNetwork
from sb3_ndqn.networks.network import Random

_MAX_ROWS, _MAX_NUMBERS = 4096, 2**23  # of a batch. Beyond them torch is as quick, and keeps no memory afterwards.


class Evaluator:
    """Keeps the network that it was last given compiled."""

    def __init__(self) -> None:
        self._compiled: CompiledNetwork | None = None
        self._lock = threading.Lock()  # a server may predict on several threads, and there is one workspace

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Evaluator, ()

    def by_head(self, network: nn.Module, batch: object, rng: Random | None = None) -> np.ndarray | None:
        """Return what `network.by_head` would, [B, K, A], or None to leave this batch to torch."""
        with self._lock:
            if self._compiled is None or not self._compiled.watch.follows(network):
                self._compiled = CompiledNetwork(network)
            compiled = self._compiled
            if compiled.lacking or (rows := compiled.rows(batch)) is None:
                return None
            if len(rows) > _MAX_ROWS or rows.size > _MAX_NUMBERS:
                return None
            results = compiled.forward(rows, compiled.rows.background(rows))
        own = compiled.network
        if compiled.is_scalar:  # the usual case needs nothing of torch's
            units = compiled.value_units
            return (results if units is None else results * units[1] + units[0])[:, None]
        with th.no_grad():
            outputs = compiled.finish(th.from_numpy(results), own.draw_for_acting(len(rows), rng))
            return own.q_values_of(outputs).unflatten(0, (-1, own.heads)).numpy()
