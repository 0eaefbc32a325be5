"""Losses per sample, as pure functions of tensors."""

from collections.abc import Callable
from dataclasses import dataclass

import torch as th
from torch import Tensor
from torch.nn import functional as F

LossFunction = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)  # torch 2.8 cannot compile the call of a NamedTuple
class TDLoss:
    """The `loss` option: the squared error, the Huber loss, which is half of it up to `huber_delta`, or a user's."""

    kind: str | LossFunction = "huber"
    huber_delta: float = 1.0

    def __call__(self, values: Tensor, targets: Tensor) -> Tensor:
        """A loss for each element of two tensors of one shape."""
        if callable(self.kind):
            return self.kind(values.flatten(), targets.flatten()).view_as(values)
        if self.kind == "mse":
            return F.mse_loss(values, targets, reduction="none")
        return F.huber_loss(values, targets, reduction="none", delta=self.huber_delta)


def quantile_loss(values: Tensor, targets: Tensor, fractions: Tensor, td_loss: TDLoss) -> Tensor:
    """The quantile Huber loss, summed over quantiles and averaged over targets. [B, N], [B, M], [B or 1, N] -> [B]."""
    values, targets = th.broadcast_tensors(values[:, :, None], targets[:, None, :])
    asymmetry = th.where(targets < values, 1 - fractions[:, :, None], fractions[:, :, None])
    return (asymmetry * td_loss(values, targets)).mean(dim=2).sum(dim=1) / td_loss.huber_delta


def cross_entropy(logits: Tensor, probabilities: Tensor) -> Tensor:
    """[B, N], [B, N] -> [B]."""
    return F.cross_entropy(logits, probabilities, reduction="none")


def project(returns: Tensor, probabilities: Tensor, v_min: float, v_max: float) -> Tensor:
    """Share each return's probability between its neighbours among N evenly spaced atoms. [B, N], [B, N] -> [B, N]."""
    last = probabilities.shape[1] - 1
    position = (returns.clamp(v_min, v_max) - v_min) * (last / (v_max - v_min))
    below = position.nan_to_num().long().clamp(max=last - 1)  # a NaN must reach the loss, where it is reported
    above_share = probabilities * (position - below)
    projected = th.zeros_like(probabilities).scatter_add(1, below, probabilities - above_share)
    return projected.scatter_add(1, below + 1, above_share)
