"""The memory that a workspace's tables point to."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch as th
from torch import Tensor, nn

from sb3_ndqn.native.convolutions import MISFIT
from sb3_ndqn.native.records import LANES, padded
from sb3_ndqn.native.support import require
from sb3_ndqn.networks.operations import Weights

Span = tuple[int, int]
Entry = dict[str, Any]  # the fields of one record
NO_ROWS = np.zeros((0, 0), np.float32)


def span(numbers: Tensor | np.ndarray) -> Span:
    """Return the address and length of the memory that a tensor covers, or an array with its rows' padding."""
    if isinstance(numbers, Tensor):
        return numbers.data_ptr(), numbers.numel()
    if not len(numbers):
        return 0, 0
    return numbers.ctypes.data, (len(numbers) - 1) * pitch(numbers) + padded(numbers.shape[1])


def pitch(rows: np.ndarray) -> int:
    return rows.strides[0] // rows.itemsize


def table(record: np.dtype, entries: list[Entry]) -> np.ndarray:
    records = np.zeros(len(entries), record)
    for index, entry in enumerate(entries):
        for name, value in entry.items():
            records[name][index] = value
    return records


class Activations(NamedTuple):
    """The flat result of an operation for all rows, and its gradient. Both are [1 + rows, width], padded."""

    width: int
    values: np.ndarray
    gradient: np.ndarray = NO_ROWS  # empty where none is needed
    repeats: int = 1  # the rows for each observation
    is_relative: bool = False  # whether the rows are differences from row 0, which is the background's
    is_unrectified: bool = False  # whether a value of 0 needs its gradient, which a ReLU would have stopped

    def rows(self, observations: int) -> np.ndarray:
        return self.values[1 : 1 + observations * self.repeats]

    def gradient_rows(self, observations: int) -> np.ndarray:
        return self.gradient[1 : 1 + observations * self.repeats]


class Arena:
    """Makes memory for so many observations, and keeps it alive. Without `gradients`, it makes none for those."""

    def __init__(self, observations: int, gradients: Mapping[Tensor, Tensor]) -> None:
        self.observations, self.learns = observations, bool(gradients)
        self.parameters: list[Tensor] = []  # all that `weights` was asked for
        self._gradients = gradients
        self._alive: list[Tensor] = []

    def keep(self, tensor: Tensor) -> Tensor:
        self._alive.append(tensor)
        return tensor

    def new(self, size: int, dtype: th.dtype = th.float32) -> Tensor:
        """Make zeros that start on a cache line. Pages that are never written take no memory."""
        raw = np.zeros(size + LANES, np.float32)
        skip = -raw.ctypes.data % 64 // 4
        return self.keep(th.from_numpy(raw[skip : skip + size]).view(dtype))

    def new_gradient(self, size: int) -> Tensor:
        return self.new(size) if self.learns else th.empty(0)

    def integers(self, numbers: np.ndarray) -> Tensor:
        return self.keep(th.from_numpy(np.ascontiguousarray(numbers, np.int32)))

    def rows(self, width: int, repeats: int = 1) -> np.ndarray:
        flat = self.new((1 + self.observations * repeats) * padded(width))
        return flat.numpy().reshape(-1, padded(width))[:, :width]

    def activations(self, width: int, repeats: int = 1, needs_gradient: bool = True) -> Activations:
        gradient = self.rows(width, repeats) if needs_gradient and self.learns else NO_ROWS
        return Activations(width, self.rows(width, repeats), gradient, repeats)

    def weights(self, layer: Any, inputs: int) -> dict[str, Span]:
        """Return where a layer's weight and bias lie, and their gradients."""
        require(layer.bias is not None, "layers without a bias")
        width = layer.weight.shape[0 if isinstance(layer, nn.LayerNorm) else 1]
        require(width == inputs and layer.bias.shape == layer.weight.shape[:1], MISFIT)
        rows, spans = layer.rows if isinstance(layer, Weights) else slice(0, None), {}
        for name, parameter in {"weight": layer.weight, "bias": layer.bias}.items():
            self.parameters += [parameter] if rows.start == 0 else []
            spans[name] = span(self.keep(parameter.detach()[rows]))
            if self.learns:
                spans[f"d_{name}"] = span(self._gradients[parameter][rows])
        return spans
