"""Training statistics, kept on the device until someone reads them."""

import math
from operator import add

import torch as th
from torch import Tensor


class DivergenceError(ValueError):
    """The loss is NaN or infinite, so the weights are no longer of any use."""


class Metrics:
    def __init__(self) -> None:
        self.last: dict[str, float] = {}  # the newest means that were taken
        self.clear()

    def __len__(self) -> int:
        return len(self._pending)

    def add(self, loss: Tensor, q_values: Tensor, errors: Tensor) -> None:
        self._pending.append((loss, q_values, errors))

    def add_totals(self, totals: list[float], updates: int) -> None:
        """For updates whose means are on the CPU already, and have been added up."""
        self._totals, self._updates = list(map(add, self._totals, totals)), self._updates + updates

    def clear(self) -> None:
        self._pending: list[tuple[Tensor, Tensor, Tensor]] = []
        self._totals = [0.0, 0.0, 0.0]
        self._updates = 0

    def take(self) -> dict[str, float]:
        """The means since the last call, by their names in the log. This waits for the device.

        After a divergence, it raises at every call until `clear`.
        """
        if self._pending:
            (losses, q_values, errors), count = zip(*self._pending, strict=True), len(self._pending)
            means = [th.stack(losses).mean(), th.cat(q_values).amax(dim=1).mean(), th.cat(errors).abs().mean()]
            self.add_totals([mean * count for mean in th.stack(means).tolist()], count)
            self._pending = []
        if not self._updates:
            return {}
        loss, max_q, td_error = [total / self._updates for total in self._totals]
        if not math.isfinite(loss):
            raise DivergenceError(
                f"Training diverged: the loss is {loss} (mean max Q {max_q:.3g}, TD error {td_error:.3g}). "
                "Lower learning_rate, use loss='huber', or scale the rewards and observations down."
            )
        self.clear()
        self.last = {"train/loss": loss, "train/mean_max_q": max_q, "train/td_error": td_error}
        return self.last


def require_finite_weights(network: th.nn.Module) -> None:
    for name, weights in network.named_parameters():
        if not weights.isfinite().all():
            raise DivergenceError(f"Training diverged: {name} is NaN or infinite. Nothing was saved.")
