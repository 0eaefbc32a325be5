"""Convolutions for a board: a small grid, whose cells each hold a few numbers."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import Tensor, nn

from sb3_ndqn.networks.cell_codes import MAX_SIDE, CellCodes, is_grid
from sb3_ndqn.networks.coders import Coder, Columns
from sb3_ndqn.networks.layers import ShapedTorso, dense_block
from sb3_ndqn.networks.operations import Operations
from sb3_ndqn.spaces.masks import mask_keys
from sb3_ndqn.spaces.observations import by_key


def board_key(space: spaces.Space) -> str | None:
    """Return the key of the board, if the observations hold one and nothing else but a mask."""
    keys = [key for key in by_key(space) if key not in mask_keys(space)]
    part = by_key(space)[keys[0]] if len(keys) == 1 else None
    if not isinstance(part, spaces.Box | spaces.MultiBinary) or len(part.shape) not in (2, 3):
        return None
    return keys[0] if max(board_sides(part.shape)) <= MAX_SIDE else None


def board_sides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return shape[1:] if _has_channels_first(shape) else shape[:2]


def _has_channels_first(shape: tuple[int, ...]) -> bool:
    """Two equal axes are taken for the sides of a square. Otherwise the channels are the shorter of the outer two."""
    return len(shape) == 3 and shape[0] != shape[1] and (shape[1] == shape[2] or shape[0] < shape[2])


class Planes(Coder):
    """Turns a board into planes, [channels, height, width]. Whole numbers are codes, each with a plane of flags."""

    def __init__(self, space: Any, is_scaled: bool) -> None:
        super().__init__()
        self._given = (*space.shape, 1)[:3]
        self._is_first = _has_channels_first(space.shape)
        sides = board_sides(space.shape)
        channels = math.prod(space.shape) // math.prod(sides)
        if is_grid(space):
            self.cells: Coder = CellCodes(space)
            channels = self.cells.shape[0] // math.prod(sides)
        else:  # flags stay as they are, as the kernels skip their zeros
            is_large = isinstance(space, spaces.Box) and (space.low.min() < -1 or space.high.max() > 1)
            self.cells = Columns(channels, is_scaled and is_large, rows=math.prod(sides))
        self.shape = (channels, *sides)

    def forward(self, part: Tensor) -> Tensor:
        cells = self.cells(part.movedim(1, 3) if self._is_first else part)
        return cells.reshape(part.shape[0], *self.shape[1:], -1).movedim(3, 1)

    def in_numpy(self, part: np.ndarray) -> np.ndarray:
        cells = self.cells.in_numpy(self._by_cell(part))
        return cells.reshape(len(part), -1, self.shape[0]).swapaxes(1, 2).reshape(len(part), -1)

    def fit(self, part: np.ndarray) -> None:
        self.cells.fit(self._by_cell(part))

    def _by_cell(self, part: np.ndarray) -> np.ndarray:
        boards = part.reshape(len(part), *self._given)
        return (np.moveaxis(boards, 1, 3) if self._is_first else boards).reshape(len(part), -1)


class BoardTorso(ShapedTorso):
    """`torso="board"`: convolutions that look at each cell with its neighbours, and then one dense layer.

    :param observation_space: A board, alone or in a Dict with an action mask
    :param action_space: Is not used
    :param convs: The layers, each as (channels, kernel, stride). The first is padded, so that it sees the edges.
    :param features_dim: The width of the dense layer
    """

    hidden: ClassVar[list[int]] = []

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        convs: Sequence[Sequence[int]] = ((32, 3, 1),),
        features_dim: int = 128,
    ) -> None:
        super().__init__(observation_space, features_dim)
        if (key := board_key(observation_space)) is None:
            raise ValueError(
                f'torso="board" needs a grid of up to {MAX_SIDE} cells a side, alone or with an action mask. The '
                f"observations are {observation_space}. Give any other features as further channels of the grid."
            )
        self.key = key
        shape = Planes(by_key(observation_space)[key], is_scaled=False).shape
        self.convs = nn.Sequential()
        for index, (channels, kernel, stride) in enumerate(convs):
            margin = (kernel - 1) // 2 if index == 0 else 0
            self.convs += nn.Sequential(nn.Conv2d(shape[0], channels, kernel, stride, margin), nn.ReLU())
            shape = (channels, *((side + 2 * margin - kernel) // stride + 1 for side in shape[1:]))
            if min(shape) < 1:
                raise ValueError(f"The board is too small for the convolutions {convs}. Use fewer or smaller ones.")
        self.linear = dense_block(math.prod(shape), features_dim)

    def coders(self, is_scaled: bool) -> dict[str, Coder]:
        parts = by_key(self._observation_space)
        return {key: Planes(part, is_scaled) if key == self.key else Coder() for key, part in parts.items()}

    def forward(self, observations: PyTorchObs) -> Tensor:
        return self.linear(th.flatten(self.convs(by_key(observations)[self.key]).permute(0, 2, 3, 1), 1))

    def state_operations(self, operations: Operations, source: str) -> str:
        flat = operations.add("flatten_channels_last", operations.chain(self.convs, self.key))
        return operations.chain(self.linear, flat)
