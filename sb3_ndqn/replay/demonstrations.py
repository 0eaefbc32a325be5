"""Batches in which an expert's transitions stand among the model's own."""

from typing import Any

import numpy as np
import torch as th
from torch import Tensor

from sb3_ndqn.transition import Cells, Sample

ONE_IN = 4  # rows of a batch
NO_CELL = -1


def demonstrated_rows(count: int) -> np.ndarray:
    """Evenly spread, so that each part of a large draw has its share."""
    return np.arange(count) % ONE_IN == ONE_IN - 1


def mixed(own: Sample, shown: Sample, is_shown: np.ndarray) -> Sample:
    """The rows of `shown` where the flags are set, and those of `own` between them."""
    flags = th.from_numpy(is_shown).to(own.actions.device)
    if own.weights is not None:
        shown = shown._replace(weights=own.weights.new_ones(len(shown.actions), own.weights.shape[1]))
    cells = None
    if own.cells is not None:
        cells = Cells(np.full(len(is_shown), NO_CELL), own.cells.written)
        cells.indices[~is_shown] = own.cells.indices
    fields = Sample._fields[: Sample._fields.index("cells")]
    merged = {name: _merged(getattr(own, name), getattr(shown, name), flags) for name in fields}
    return Sample(**merged, cells=cells, demonstrated=flags)


def _merged(own: Any, shown: Any, flags: Tensor) -> Any:
    """Where only one side has masks, the other's actions are all legal."""
    if isinstance(own, dict):
        return {key: _merged(own[key], shown[key], flags) for key in own}
    if own is None and shown is None:
        return None
    like = shown if own is None else own
    rows = like.new_zeros(len(flags), *like.shape[1:])
    for part, where in ((own, ~flags), (shown, flags)):
        if part is not None:
            rows[where] = part
    return rows
