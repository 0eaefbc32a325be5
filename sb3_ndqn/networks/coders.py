"""Coders: each turns one part of an observation into the floats that a torso takes, in torch and in NumPy."""

import math
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from torch import Tensor, nn

from sb3_ndqn.networks.scales import INPUT_LIMIT, InputScale
from sb3_ndqn.spaces.observations import with_parts

_KEY = "columns"


class Coder(nn.Module):
    """The base class, which leaves its part out."""

    shape: tuple[int, ...] = (0,)  # of the result for one observation

    def forward(self, part: Tensor) -> Tensor:
        return part.new_zeros(part.shape[0], 0, dtype=th.float32)

    def in_numpy(self, part: np.ndarray) -> np.ndarray:
        """Do what `forward` does, on flat rows. [B, numbers] -> [B, numbers]."""
        return part[:, :0]

    def fit(self, part: np.ndarray) -> None:
        """Move any statistics toward those of a batch."""


def space_after(coders: dict[str, Coder], space: spaces.Space) -> spaces.Space:
    """Return the space in which each part that has a coder has the shape of that coder's result."""
    return with_parts(space, {key: spaces.Box(0, 2, coder.shape) for key, coder in coders.items()})


class Columns(Coder):
    """Scales each column of a table alike in all its rows, whose order and number then do not matter.

    :param width: The columns
    :param is_scaled: Whether to scale at all
    """

    def __init__(self, width: int, is_scaled: bool, rows: int = 1) -> None:
        super().__init__()
        self.width = width
        self.shape = (rows, width)
        self.scale = InputScale({_KEY: spaces.Box(-1, 1, (width,))}, [_KEY]) if is_scaled else None

    def forward(self, part: Tensor) -> Tensor:
        rows = part.reshape(-1, self.width)
        scaled = rows.float() if self.scale is None else self.scale(rows, _KEY)
        return scaled.reshape(part.shape[0], -1, self.width)

    def in_numpy(self, part: np.ndarray) -> np.ndarray:
        if self.scale is None:
            return part
        mean, gain = (np.tile(each.numpy(), self.shape[0]) for each in (self.scale.mean, self.scale.gain))
        scaled = (part - mean) * gain  # on whole rows, as NumPy is slow along a short axis
        return np.maximum(np.minimum(scaled, INPUT_LIMIT, out=scaled), -INPUT_LIMIT, out=scaled)

    def fit(self, part: np.ndarray) -> None:
        if self.scale is not None and part.size:
            self.scale.fit({_KEY: part.reshape(-1, self.width)})


class TableRows(Coder):
    """Scales a table's columns, and adds one that flags the rows in use. A row of zeros is padding."""

    def __init__(self, space: Any, is_scaled: bool) -> None:
        super().__init__()
        self.columns = Columns(math.prod(space.shape[1:]), is_scaled, rows=space.shape[0])
        self.shape = (space.shape[0], self.columns.width + 1)

    def forward(self, part: Tensor) -> Tensor:
        is_used = (part.reshape(part.shape[0], -1, self.columns.width) != 0).any(dim=2, keepdim=True)
        return th.cat([self.columns(part), is_used.float()], dim=2)

    def in_numpy(self, part: np.ndarray) -> np.ndarray:
        width = self.columns.width
        rows = np.empty((part.size // width, width + 1), np.float32)
        rows[:, :width] = self.columns.in_numpy(part).reshape(-1, width)
        rows[:, width] = (part != 0).astype(np.float32).reshape(-1, width) @ np.ones(width, np.float32) > 0
        return rows.reshape(len(part), -1)

    def fit(self, part: np.ndarray) -> None:
        rows = part.reshape(-1, self.columns.width)
        self.columns.fit(rows[rows.any(axis=1)])
