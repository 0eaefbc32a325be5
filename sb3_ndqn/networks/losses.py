"""Losses per sample, as pure functions of tensors."""

import torch as th
from torch import Tensor
from torch.nn import functional as F


def td_loss(values: Tensor, targets: Tensor, kind: str, huber_delta: float) -> Tensor:
    """The squared error, or the Huber loss, which is half of it up to `huber_delta`. [B], [B] -> [B]."""
    if kind == "mse":
        return F.mse_loss(values, targets, reduction="none")
    return F.huber_loss(values, targets, reduction="none", delta=huber_delta)


def quantile_loss(values: Tensor, targets: Tensor, fractions: Tensor, huber_delta: float) -> Tensor:
    """The quantile Huber loss, summed over quantiles and averaged over targets. [B, N], [B, M], [B or 1, N] -> [B]."""
    values, targets = th.broadcast_tensors(values[:, :, None], targets[:, None, :])
    asymmetry = th.where(targets < values, 1 - fractions[:, :, None], fractions[:, :, None])
    return (asymmetry * td_loss(values, targets, "huber", huber_delta)).mean(dim=2).sum(dim=1) / huber_delta


def cross_entropy(logits: Tensor, probabilities: Tensor) -> Tensor:
    """[B, N], [B, N] -> [B]."""
    return F.cross_entropy(logits, probabilities, reduction="none")
