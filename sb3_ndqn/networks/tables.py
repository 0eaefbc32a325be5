"""Layers for an observation that is a table of R rows. A dense layer on [B, R, W] is shared by those rows."""

import torch as th
from torch import Tensor, nn

from sb3_ndqn.networks.operations import Operations


class RowPooling(nn.Module):
    """Summarises the rows that are present by each column's mean and maximum. Without any, those are 0."""

    def forward(self, rows: Tensor, present: Tensor) -> Tensor:
        """[B, R, W], [B, R, 1] -> [B, 2 * W]."""
        counts = (is_present := present != 0).sum(dim=1)
        means = rows.where(is_present, 0).sum(dim=1) / counts.clamp(min=1)
        highest = rows.where(is_present, -th.inf).max(dim=1).values
        return th.cat([means, highest.where(counts > 0, 0)], dim=1)

    def state_operations(self, operations: Operations, rows: str, present: str) -> str:
        return operations.add("pool", rows, present)
