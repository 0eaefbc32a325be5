"""Small grids of whole numbers, such as MiniGrid's, in which a number names a thing and measures nothing."""

import math
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from torch import Tensor

from sb3_ndqn.networks.coders import Coder, space_after
from sb3_ndqn.spaces.observations import by_key

MAX_CODES = 16
MAX_CELLS = 4096  # in a grid, over all its channels
MAX_SIDE = 25  # of a grid that looks like an image. MiniGrid has none larger.
SMALLEST_PICTURE = 36  # pixels a side. The usual convolutions leave nothing of less.


def is_grid(space: Any) -> bool:
    """Say whether a space has few enough codes to read one by one. MiniGrid's declares 256, like a tiny image."""
    if not isinstance(space, spaces.Box) or len(space.shape) < 2 or np.dtype(space.dtype).kind not in "iu":
        return False
    if math.prod(space.shape) > MAX_CELLS:
        return False
    if len(space.shape) == 3 and is_image_space(space):
        return sorted(space.shape)[1] <= MAX_SIDE
    if len(space.shape) == 4 and space.dtype == np.uint8:  # as Gymnasium stacks them
        return max(space.shape) <= MAX_SIDE
    return int(space.high.max()) - int(space.low.min()) < MAX_CODES


class CellCodes(Coder):
    """Gives each cell a flag for each code but the lowest. [B, ...] -> [B, width]."""

    table: Tensor

    def __init__(self, space: spaces.Box) -> None:
        super().__init__()
        self.lowest = int(space.low.min())
        codes = int(space.high.max()) - self.lowest + 1
        table = th.eye(codes, min(codes, MAX_CODES))
        # The lowest code's place is free. It takes larger numbers, which are likely to be brightness, by their size.
        table[0, 0], table[MAX_CODES:, 0] = 0, th.arange(codes)[MAX_CODES:] / 128
        self.register_buffer("table", table[:, int(1 < codes <= MAX_CODES) :].contiguous(), persistent=False)
        self.shape = (math.prod(space.shape) * self.table.shape[1],)

    def forward(self, grids: Tensor) -> Tensor:
        return self.table[(grids.long() - self.lowest).clamp(0, len(self.table) - 1)].flatten(1)

    def in_numpy(self, grids: np.ndarray) -> np.ndarray:
        codes = grids.astype(np.intp) - self.lowest
        return self.table.numpy().take(codes, axis=0, mode="clip").reshape(len(grids), -1)


def grids_of(space: spaces.Space) -> dict[str, Coder]:
    """Make a coder for each part of the space that is a grid, under its key in `by_key`."""
    return {key: CellCodes(part) for key, part in by_key(space).items() if is_grid(part)}


def coded_space(space: spaces.Space) -> spaces.Space:
    """Return the space with each of its grids turned into flags."""
    return space_after(grids_of(space), space)
