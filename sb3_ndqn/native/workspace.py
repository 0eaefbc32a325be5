"""From a network's operations to the memory for its passes, and to the tables that show both to the kernels."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch as th
from torch import Tensor, nn

from sb3_ndqn.native.convolutions import MISFIT, Convolution, Maps
from sb3_ndqn.native.records import CONV, DUELING, LANES, LAYER, LINEAR, MAX_THREADS, NORM, TILE, padded
from sb3_ndqn.native.support import UnsupportedError, require
from sb3_ndqn.networks.inputs import InputLayer
from sb3_ndqn.networks.operations import Operation, Operations

Span = tuple[int, int]
# The kernels of conv and norm end in a ReLU. That of linear needs one before it, as an input of 0 gets no gradient.
_MAY_FOLLOW = {
    "pad": {"observation", "relu"},
    "conv": {"observation", "relu", "pad"},
    "relu": {"linear", "norm", "conv"},
    "flatten": {"observation", "relu"},
    "flatten_channels_last": {"relu"},
    "join": {"observation", "flatten"},
    "linear": {"relu", "join", "flatten", "flatten_channels_last"},
    "norm": {"linear"},
    "dueling": {"linear"},
    "from_features": {"relu", "flatten", "flatten_channels_last"},
}


def span(numbers: Tensor | np.ndarray) -> Span:
    """Return the address and length of the memory that a tensor covers, or an array with its rows' padding."""
    if isinstance(numbers, Tensor):
        return numbers.data_ptr(), numbers.numel()
    return numbers.ctypes.data, len(numbers) * padded(numbers.shape[1])


class Activations(NamedTuple):
    """The flat result of an operation for all rows, and its gradient. Both are [1 + rows, width], in padded rows."""

    width: int
    values: np.ndarray
    gradient: np.ndarray  # empty where none is needed
    is_relative: bool = False  # whether the rows are differences from row 0, which is the background's


class Workspace:
    """Serves passes of up to `rows` observations. Given `gradients`, one for each parameter, it can also go backward.

    It raises UnsupportedError unless each operation fits those before it, as the kernels check no index.
    """

    def __init__(
        self, operations: Operations, inputs: InputLayer, rows: int, gradients: Mapping[Tensor, Tensor]
    ) -> None:
        self.rows = rows
        self.parameters: list[Tensor] = []  # those of the compiled layers
        self._inputs, self._gradients = inputs, gradients
        self._alive: list[Tensor] = []  # all that the tables point to
        self._layers: list[dict[str, Any]] = []
        self._convs: list[dict[str, Any]] = []
        kinds = dict.fromkeys(inputs.spaces, "observation")
        results: dict[str, Any] = {key: Maps(inputs.image_shape) if inputs.image_keys else key for key in kinds}
        for operation in operations:
            require(operation.kind in _MAY_FOLLOW, operation.text)
            follows = {kinds.get(name) for name in operation.inputs} <= _MAY_FOLLOW[operation.kind]
            require(follows, operation.text if operation.layer is None else f"{operation.text} in this place")
            kinds[operation.name] = operation.kind
            results[operation.name] = self._add(operation, *map(results.get, operation.inputs))
        require(operation.kind in ("linear", "dueling", "from_features"), "a stream that ends in no linear layer")
        self.outputs: Activations = results[operation.name]
        self.layers = _table(LAYER, self._layers)
        self.convs = _table(CONV, self._convs) if self._convs else None
        scratch = padded((TILE + 1) * (TILE + padded(rows + 2)))
        self.scratches = self._new(MAX_THREADS * scratch).numpy().reshape(MAX_THREADS, scratch)

    def _add(self, operation: Operation, *sources: Any) -> object:
        """Return the operation's result. A part of the observation that is no image stands for itself, by its key."""
        layer = operation.layer
        match operation.kind, *sources:
            case "pad", Maps(shape):
                require(len(layer.padding) == 4 and min(layer.padding) >= 0, f"the padding {layer.padding}")
                return Maps(shape, layer.padding)
            case "conv", Maps() as maps:
                return self._add_conv(layer, maps)
            case "flatten" | "flatten_channels_last", Maps() as maps:
                require(self._convs, "images without convolutions")
                return self._add_flatten(maps, is_channels_last=operation.kind != "flatten")
            case "join", *keys:
                require(not self._inputs.image_keys, "images without convolutions")
                require(keys == list(self._inputs.spaces), "a features extractor that leaves out or reorders keys")
                return self._new_activations(self._inputs.flat_width)._replace(gradient=np.zeros((0, 0)))
            case "linear", Activations() as x:
                transposed = self._new_gradient(len(layer.weight) * padded(1 + self.rows))
                return self._add_dense(LINEAR, layer, x, relative=x.is_relative, other=span(transposed))
            case "norm", Activations() as x:
                require(layer.weight is not None and layer.weight.ndim == 1, "this LayerNorm")
                normalised, deviations = span(self._new(span(x.values)[1])), span(self._new(1 + self.rows))
                return self._add_dense(NORM, layer, x, eps=layer.eps, other=normalised, d_other=deviations)
            case "relu", Activations() as x:
                require(self._layers[-1]["y"] == span(x.values), "a ReLU after the streams have parted")
                self._layers[-1]["has_relu"] = True
                return x
            case "dueling", Activations() as advantages, Activations() as values:
                require(advantages.width % values.width == 0, MISFIT)
                others = {"other": span(values.values), "d_other": span(values.gradient)}
                return self._add_layer(DUELING, advantages, advantages.width, atoms=values.width, **others)
            case ("relu", Maps() as same) | ("flatten", str(same)) | ("from_features", Activations() as same):
                return same
        raise UnsupportedError(f"{operation.text} of other inputs than uint8 images")

    def _new(self, size: int, dtype: th.dtype = th.float32) -> Tensor:
        """Make zeros that start on a cache line. Pages that are never written take no memory."""
        raw = np.zeros(size + LANES, np.float32)
        skip = -raw.ctypes.data % 64 // 4
        return self._keep(th.from_numpy(raw[skip : skip + size]).view(dtype))

    def _keep(self, tensor: Tensor) -> Tensor:
        self._alive.append(tensor)
        return tensor

    def _new_gradient(self, size: int) -> Tensor:
        return self._new(size) if self._gradients else th.empty(0)

    def _new_activations(self, width: int) -> Activations:
        size = (1 + self.rows) * padded(width)
        both = self._new(size), self._new_gradient(size)
        values, gradient = (each.numpy().reshape(-1, padded(width))[:, :width] for each in both)
        return Activations(width, values, gradient)

    def _weights(self, layer: Any, inputs: int) -> dict[str, Span]:
        require(layer.bias is not None, "layers without a bias")
        width = layer.weight.shape[0 if isinstance(layer, nn.LayerNorm) else 1]
        require(width == inputs and layer.bias.shape == layer.weight.shape[:1], MISFIT)
        self.parameters += [layer.weight, layer.bias]
        spans = {"weight": span(self._keep(layer.weight.detach())), "bias": span(self._keep(layer.bias.detach()))}
        if self._gradients:
            spans |= {"d_weight": span(self._gradients[layer.weight]), "d_bias": span(self._gradients[layer.bias])}
        return spans

    def _add_layer(self, kind: int, x: Activations, outputs: int, **fields: object) -> Activations:
        y = self._new_activations(outputs)
        spans = {"x": span(x.values), "dx": span(x.gradient), "y": span(y.values), "dy": span(y.gradient)}
        self._layers.append({"kind": kind, "inputs": x.width, "outputs": outputs} | spans | fields)
        return y

    def _add_dense(self, kind: int, layer: Any, x: Activations, **fields: object) -> Activations:
        return self._add_layer(kind, x, len(layer.weight), **self._weights(layer, x.width), **fields)

    def _add_conv(self, layer: Any, maps: Maps) -> Maps:
        plan = Convolution(layer, maps, 1 + self.rows, None if self._convs else self._inputs)
        memory = {name: self._keep(table.contiguous()) for name, table in plan.tables.items()}
        memory |= {name: self._new(size) for name, size in plan.sizes.items()}
        memory |= {name: self._new_gradient(size) for name, size in plan.gradient_sizes.items()}
        spans = {name: span(numbers) for name, numbers in memory.items()}
        self._convs.append({**plan.numbers, **spans, **self._weights(layer, maps.shape[0])})
        return plan.result

    def _add_flatten(self, maps: Maps, is_channels_last: bool) -> Activations:
        flat, conv = self._new_activations(math.prod(maps.shape)), self._convs[-1]
        if is_channels_last and maps.shape[0] % LANES == 0:  # which is how a convolution lays out its outputs
            conv |= {"y": span(flat.values), "dy": span(flat.gradient)}
        else:
            conv |= {"flat": span(flat.values), "d_flat": span(flat.gradient), "flat_pitch": padded(flat.width)}
        conv["site_step"], conv["channel_step"] = (maps.shape[0], 1) if is_channels_last else (1, conv["out_sites"])
        return flat._replace(is_relative=True)


def _table(record: np.dtype, entries: list[dict[str, Any]]) -> np.ndarray:
    table = np.zeros(len(entries), record)
    for index, entry in enumerate(entries):
        for name, value in entry.items():
            table[name][index] = value
    return table
