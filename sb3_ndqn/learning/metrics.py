"""Training statistics, kept on the device until someone reads them."""

from copy import copy
from operator import add

import torch as th
from torch import Tensor

from sb3_ndqn.aliases import StateDict
from sb3_ndqn.networks.scales import RAW, Units

_LARGEST_LOSS = th.finfo(th.float32).max  # beyond it torch's loss is infinite, while the kernels add up in float64


class DivergenceError(ValueError):
    """The loss is NaN or infinite, so the weights are no longer of any use."""


class Metrics:
    def __init__(self) -> None:
        self.last: dict[str, float] = {}  # the newest means that were taken
        self.clear()

    def clear(self) -> None:
        self._pending: list[tuple[Tensor, Tensor, Tensor]] = []
        self._totals = [0.0, 0.0, 0.0]
        self._updates = 0

    def __len__(self) -> int:
        return len(self._pending)

    def add(self, loss: Tensor, best_values: Tensor, errors: Tensor) -> None:
        self._pending.append((loss, best_values, errors))

    def add_totals(self, totals: list[float], updates: int) -> None:
        """Count updates whose means have already been added up on the CPU."""
        self._totals, self._updates = list(map(add, self._totals, totals)), self._updates + updates

    def take(self, units: Units = RAW) -> dict[str, float]:
        """Return the means since the last call, by their names in the log. This waits for the device.

        `units` are those of the updates. The loss stays in them.
        After a divergence, it raises at every call until `clear`.
        """
        if self._pending:
            self._add_up_pending()
        if not self._updates:
            return {}
        loss, max_q, td_error = [total / self._updates for total in self._totals]
        max_q, td_error = units.values(max_q), td_error * units.deviation
        if not abs(loss) <= _LARGEST_LOSS:
            raise DivergenceError(
                f"Training diverged: the loss is {loss} (mean max Q {max_q:.3g}, TD error {td_error:.3g}). "
                "Lower learning_rate, use loss='huber', or scale the rewards and observations down."
            )
        self.clear()
        self.last = {"train/loss": loss, "train/mean_max_q": max_q, "train/td_error": td_error}
        return self.last

    def require_finite(self) -> None:
        """Raise as `take` would, but leave the means for it."""
        state = self.state_dict()
        if not abs(state["totals"][0]) <= _LARGEST_LOSS * state["updates"]:
            self.take()

    def state_dict(self) -> StateDict:
        """Add up pending updates in a copy, so that the log does not depend on when snapshots are taken."""
        summed = copy(self)
        if self._pending:
            summed._add_up_pending()
        return {"last": self.last, "totals": summed._totals, "updates": summed._updates}

    def load_state_dict(self, state: StateDict) -> None:
        self.clear()
        self.last, self._totals, self._updates = state["last"], state["totals"], state["updates"]

    def _add_up_pending(self) -> None:
        (losses, best_values, errors), count = zip(*self._pending, strict=True), len(self._pending)
        means = [th.stack(losses).mean(), th.cat(best_values).mean(), th.cat(errors).abs().mean()]
        self.add_totals([mean * count for mean in th.stack(means).tolist()], count)
        self._pending = []


def require_finite_weights(network: th.nn.Module) -> None:
    for name, weights in network.named_parameters():
        if not weights.isfinite().all():
            raise DivergenceError(f"Training diverged: {name} is NaN or infinite. Nothing was saved.")
