"""From a network's operations to the memory for its passes, and to the tables that show both to the kernels."""

import math
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch as th
from torch import Tensor, nn

from sb3_ndqn.native.convolutions import MISFIT, Convolution, Maps
from sb3_ndqn.native.records import CONV, LANES, LAYER, MAX_THREADS, STRIP, TILE, padded
from sb3_ndqn.native.support import UnsupportedError, require
from sb3_ndqn.native.team import kernels
from sb3_ndqn.networks.inputs import InputLayer
from sb3_ndqn.networks.network import Draws
from sb3_ndqn.networks.operations import Operation, Operations, Weights

Span = tuple[int, int]
# The kernels of conv end in a ReLU. Those of norm, dueling, lstm and the heads must be alone in reading their inputs.
_DENSE = {"relu", "join", "flatten", "flatten_channels_last", "features", "copy", "multiply", "arrange", "pool"}
_OUTPUTS = {"linear", "add", "arrange", "dueling"}
_MAY_FOLLOW: dict[str, set[str]] = {
    "pad": {"observation", "relu"},
    "conv": {"observation", "relu", "pad"},
    "relu": {"linear", "norm", "conv", "add", "arrange"},
    "flatten": {"observation", "relu"},
    "flatten_channels_last": {"relu"},
    "join": {"observation", "flatten"},
    "linear": _DENSE | {"cosines"},
    "norm": {"linear"},
    "lstm": {"linear"},
    "copy": _DENSE,
    "pool": _DENSE,
    "add": _DENSE | _OUTPUTS,
    "multiply": _DENSE | {"linear", "noise"},
    "arrange": _DENSE | _OUTPUTS | {"lstm"},
    **dict.fromkeys(["dueling", "categorical", "quantiles"], _OUTPUTS),
    **{source: set() for source in ("noise", "cosines", "features")},
}
# For each kind of layer but "linear", the module that has its kernels, such as `norm_forward` and `norm_backward`.
_MODULES = {"norm": "norm", "dueling": "dueling", "lstm": "lstm", "pool": "pooling"}
_MODULES |= dict.fromkeys(["copy", "add", "multiply", "arrange"], "elementwise")
_MODULES |= dict.fromkeys(["categorical", "quantiles"], "heads")


def span(numbers: Tensor | np.ndarray) -> Span:
    """Return the address and length of the memory that a tensor covers, or an array with its rows' padding."""
    if isinstance(numbers, Tensor):
        return numbers.data_ptr(), numbers.numel()
    if not len(numbers):
        return 0, 0
    return numbers.ctypes.data, (len(numbers) - 1) * _pitch(numbers) + padded(numbers.shape[1])


def _pitch(rows: np.ndarray) -> int:
    return rows.strides[0] // rows.itemsize


class Activations(NamedTuple):
    """The flat result of an operation for all rows, and its gradient. Both are [1 + rows, width], padded."""

    width: int
    values: np.ndarray
    gradient: np.ndarray  # empty where none is needed
    is_relative: bool = False  # whether the rows are differences from row 0, which is the background's
    repeats: int = 1  # the rows for each observation
    is_unrectified: bool = False  # whether a value of 0 needs its gradient, which a ReLU would have stopped

    def rows(self, observations: int) -> np.ndarray:
        return self.values[1 : 1 + observations * self.repeats]

    def gradient_rows(self, observations: int) -> np.ndarray:
        return self.gradient[1 : 1 + observations * self.repeats]


class Workspace:
    """Serves passes of up to `rows` observations. Given `gradients`, one for each parameter, it can also go backward.

    It raises UnsupportedError unless each operation fits those before it, as the kernels check no index.
    Its `results` are those of the last operation. Its `outputs` are the same, or else what a head's layer reads.
    """

    source: Activations  # the first that are flat
    latest: tuple[Any, ...]  # the arguments of the latest pass

    def __init__(
        self,
        operations: Operations,
        inputs: InputLayer,
        rows: int,
        gradients: Mapping[Tensor, Tensor],
        quantiles: int = 1,
    ) -> None:
        self.rows, self.input_width, self._quantiles = rows, inputs.flat_width, quantiles
        self.parameters: list[Tensor] = []  # those of the compiled layers
        self._inputs, self._gradients = inputs, gradients
        self._alive: list[Tensor] = []  # all that the tables point to
        self._layers: list[dict[str, Any]] = []
        self._convs: list[dict[str, Any]] = []
        self.noise_width = max((each.layer.stop for each in operations if each.kind == "noise"), default=0)
        self._noise = self._new_constants(self.noise_width + LANES).values  # as its parts are read in whole vectors
        self._cosines: Activations | None = None
        self._points: Activations | None = None
        kinds = dict.fromkeys(inputs.spaces, "observation")
        results: dict[str, Any] = {key: Maps(inputs.image_shape) if inputs.image_keys else key for key in kinds}
        for operation in operations:
            require(operation.kind in _MAY_FOLLOW, operation.text)
            follows = {kinds.get(name) for name in operation.inputs} <= _MAY_FOLLOW[operation.kind]
            require(follows, operation.text if operation.layer is None else f"{operation.text} in this place")
            kinds[operation.name] = operation.kind
            results[operation.name] = self._add(operation, *map(results.get, operation.inputs))
        require(operation.kind in _OUTPUTS or self._points, "a stream that ends in no linear layer")
        self.results: Activations = results[operation.name]
        self.has_head = self._points is not None
        self.outputs: Activations = results[operation.inputs[0]] if self.has_head else self.results
        require(self._layers and self._layers[-1]["y"] == span(self.results.values), "layers after the outputs")
        self.source = next(each for each in results.values() if isinstance(each, Activations))
        require(self._layers[0]["x"] == span(self.source.values), "a first layer that does not read the features")
        self.convs = _table(CONV, self._convs) if self._convs else None
        most_rows = rows * max(layer["repeats"] for layer in self._layers)
        scratch = padded(TILE * (TILE + 2) + 4 * (1 + most_rows))  # a tile, and lists of its inputs and rows
        self.scratches = self._new(MAX_THREADS * scratch).numpy().reshape(MAX_THREADS, scratch)

    @cached_property
    def layers(self) -> np.ndarray:
        """The table of the dense layers. Making it compiles their kernels."""
        entries = [dict(layer) for layer in self._layers]
        for entry in entries:
            entry["is_linear"] = (kind := entry.pop("kind")) == "linear"
            needs_gradient = entry["dx"][1] or entry.get("d_other", (0, 0))[1]
            roles = ["forward"] + ["backward"] * bool(needs_gradient and entry["dy"][1])
            roles += ["loss"] * ("backward" in roles and _MODULES.get(kind) == "heads")
            for role in roles if kind in _MODULES else ():
                entry[role] = kernels("calls").address_of(getattr(kernels(_MODULES[kind]), f"{kind}_{role}"), role)
        entries[-1]["policy"] = span(self._new(padded(self.results.width)))
        return _table(LAYER, entries)

    def set_draws(self, first: int, count: int, draws: Draws) -> None:
        """Set the random numbers of `count` observations. They may be arrays or tensors."""
        if self.noise_width:
            self._noise[1 + first : 1 + first + count, :-LANES] = 0 if draws.noise is None else draws.noise
        if (cosines := self._cosines) is not None:
            fractions = _midpoints(cosines.repeats) if draws.fractions is None else np.asarray(draws.fractions)
            frequencies = np.float32(math.pi) * np.arange(cosines.width, dtype=np.float32)
            by_observation = cosines.rows(self.rows).reshape(self.rows, cosines.repeats, -1)
            by_observation[first : first + count] = np.cos(fractions[..., None] * frequencies)
            if self._points is not None:
                self._points.values[1 + first : 1 + first + count] = fractions

    def set_runs(self, count: int, times: np.ndarray | None, states: np.ndarray) -> None:
        """Give the LSTM each of `count` rows' step within its run, and the state with which each run begins."""
        starts, size = slice(1, 1 + count) if times is None else 1 + np.flatnonzero(times == 0), states.shape[1] // 2
        self._times[1 : 1 + count] = 0 if times is None else times
        self._order[:count] = np.arange(1, 1 + count) if times is None else 1 + times.argsort(kind="stable")
        self._states_before[0][starts], self._states_before[1][starts] = states[:, :size], states[:, size:]

    def states(self, count: int) -> np.ndarray:
        """Return the LSTM's state after each row, [count, 2 * size]."""
        return np.concatenate([part[1 : 1 + count] for part in self._states_after], axis=1)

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
                return self._new_constants(self._inputs.flat_width)
            case ("features",):
                self.input_width = layer
                return self._new_activations(layer)._replace(is_unrectified=True)
            case ("noise",):
                return Activations(layer.stop - layer.start, self._noise[:, layer], np.zeros((0, 0)))
            case ("cosines",):
                self._cosines = self._new_constants(layer, self._quantiles)
                return self._cosines
            case "linear", Activations() as x:
                weights = self._weights(layer, x.width)
                return self._add_linear(x, self._new_activations(weights["bias"][1], x.repeats), weights)
            case "norm", Activations() as x:
                require(layer.weight is not None and layer.weight.ndim == 1, "this LayerNorm")
                kept = {"other": span(self._new(span(x.values)[1])), "d_other": span(self._new(len(x.values)))}
                return self._add_alike("norm", x, eps=layer.eps, **kept, **self._weights(layer, x.width))
            case "relu", Activations() as x:
                require(self._layers[-1]["y"] == span(x.values), "a ReLU after the streams have parted")
                self._layers[-1]["has_relu"] = True
                return x._replace(is_unrectified=False)
            case "copy", Activations() as x:
                return self._add_alike("copy", x, share=layer)
            case "add" | "multiply", Activations() as x, Activations() as other:
                x, other = self._absolute(x), self._absolute(other)
                require(x.width == other.width and other.repeats in (1, x.repeats), MISFIT)
                y = self._add_alike(operation.kind, x, other, spread=x.repeats // other.repeats)
                return y._replace(is_unrectified=True) if operation.kind == "add" else y
            case "arrange", Activations(), *_:
                return self._add_arrangement(layer, list(map(self._absolute, sources)))
            case "dueling", Activations() as advantages, Activations() as values:
                branches = layer or [advantages.width // values.width]
                require(advantages.width == values.width * sum(branches) and min(branches) > 0, MISFIT)
                require(advantages.repeats == values.repeats, MISFIT)
                bounds = self._integers(np.cumsum([0, *branches * values.width]))
                return self._add_alike("dueling", advantages, values, places=bounds, spread=len(branches))
            case "pool", Activations() as x, Activations() as present:
                require((present.width, present.repeats) == (1, x.repeats) and not x.is_relative, MISFIT)
                y, leaders = self._new_activations(2 * x.width), span(self._new((1 + self.rows) * x.width))
                self._add_layer("pool", x, y, present, places=leaders)
                return y._replace(is_unrectified=x.is_unrectified)
            case "lstm", Activations() as gates:
                return self._add_lstm(layer, gates)
            case "categorical", Activations() as x:
                return self._add_head("categorical", x, layer)
            case "quantiles", Activations() as x:
                return self._add_head("quantiles", x, _midpoints(layer or self._quantiles)[0])
            case ("relu", Maps() as same) | ("flatten", str(same)):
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

    def _integers(self, numbers: np.ndarray) -> Span:
        return span(self._keep(th.from_numpy(np.ascontiguousarray(numbers, np.int32))))

    def _new_rows(self, width: int, repeats: int) -> np.ndarray:
        rows = self._new((1 + self.rows * repeats) * padded(width))
        return rows.numpy().reshape(-1, padded(width))[:, :width]

    def _new_constants(self, width: int, repeats: int = 1) -> Activations:
        """Make activations that need no gradient."""
        return Activations(width, self._new_rows(width, repeats), np.zeros((0, 0)), repeats=repeats)

    def _new_activations(self, width: int, repeats: int = 1) -> Activations:
        constants = self._new_constants(width, repeats)
        return constants._replace(gradient=self._new_rows(width, repeats)) if self._gradients else constants

    def _weights(self, layer: Any, inputs: int) -> dict[str, Span]:
        require(layer.bias is not None, "layers without a bias")
        width = layer.weight.shape[0 if isinstance(layer, nn.LayerNorm) else 1]
        require(width == inputs and layer.bias.shape == layer.weight.shape[:1], MISFIT)
        rows, spans = layer.rows if isinstance(layer, Weights) else slice(0, None), {}
        for name, parameter in {"weight": layer.weight, "bias": layer.bias}.items():
            self.parameters += [parameter] if rows.start == 0 else []
            spans[name] = span(self._keep(parameter.detach()[rows]))
            if self._gradients:
                spans[f"d_{name}"] = span(self._gradients[parameter][rows])
        return spans

    def _add_layer(
        self, kind: str, x: Activations, y: Activations, second: Activations | None = None, **fields: object
    ) -> None:
        require(_pitch(x.values) == padded(x.width), MISFIT)
        entry = {"kind": kind, "inputs": x.width, "outputs": y.width, "x_repeats": x.repeats, "repeats": y.repeats}
        entry |= {"x": span(x.values), "dx": span(x.gradient), "y": span(y.values), "dy": span(y.gradient)}
        entry |= {"relative": x.is_relative, "unrectified": x.is_unrectified}
        if second is not None:
            entry |= {"other": span(second.values), "d_other": span(second.gradient)}
            entry["other_pitch"] = _pitch(second.values)
        self._layers.append(entry | fields)

    def _result_of(self, sources: list[Activations], width: int, repeats: int) -> Activations:
        """Make the activations of a layer that only moves or combines these."""
        learning = [each for each in sources if len(each.gradient)]
        y = (self._new_activations if learning else self._new_constants)(width, repeats)
        return y._replace(is_unrectified=any(each.is_unrectified for each in learning))

    def _add_alike(self, kind: str, x: Activations, second: Activations | None = None, **fields: Any) -> Activations:
        """Add a layer whose result has the shape of x."""
        y = self._result_of([x] if second is None else [x, second], x.width, x.repeats)
        self._add_layer(kind, x, y, second, **fields)
        return y

    def _absolute(self, x: Activations) -> Activations:
        return self._add_alike("copy", x, share=1.0) if x.is_relative else x

    def _add_linear(self, x: Activations, y: Activations, weights: Mapping[str, Any]) -> Activations:
        lists = self._new_gradient((3 + STRIP) * padded(y.width))
        self._add_layer("linear", x, y, other=span(lists), **weights)
        return y._replace(is_unrectified=True)

    def _add_arrangement(self, arrange: Callable[..., np.ndarray], sources: list[Activations]) -> Activations:
        """Have the function arrange the places of the sources' numbers. Each source then gets a layer."""
        places = [_places(x.repeats, x.width) * len(sources) + index for index, x in enumerate(sources)]
        try:
            arranged = arrange(*places)
        except ValueError as error:
            raise UnsupportedError(MISFIT) from error
        if len(sources) == 1 and np.array_equal(arranged, places[0]):
            return sources[0]
        y, (origins, owners) = self._result_of(sources, *arranged.shape[::-1]), np.divmod(arranged, len(sources))
        pairs = np.stack([origins, _places(*arranged.shape)], axis=-1)
        for index, x in enumerate(sources):
            self._add_layer("arrange", x, y, places=self._integers(pairs[owners == index]))
        return y

    def _add_lstm(self, layer: Weights, gates: Activations) -> Activations:
        size, weights = gates.width // 4, self._weights(layer, gates.width // 4)
        require(gates.width == 4 * size == len(layer.weight) and gates.repeats == 1, MISFIT)
        before, hidden = self._new_constants(size), self._new_activations(size)
        kept = {name: self._new_rows(size, 1) for name in ("cells", "cells_before", "d_cells", "squashed")}
        times, order = self._new(1 + self.rows, th.int32), self._new(self.rows, th.int32)
        self._times, self._order = times.numpy(), order.numpy()
        self._states_before, self._states_after = (before.values, kept["cells_before"]), (hidden.values, kept["cells"])
        if self._gradients:  # a layer that never goes forward, and only finds the gradient of the weights
            self._add_linear(before, gates._replace(values=np.zeros((0, 0))), weights)
        packed = self._new(size * (padded(gates.width) + LANES))
        packed_back = self._new_gradient(gates.width * (padded(size) + LANES))
        memory = {**kept, "times": times, "places": order, "packed": packed, "packed_back": packed_back}
        self._add_layer("lstm", gates, hidden, before, **weights, **{name: span(own) for name, own in memory.items()})
        return hidden._replace(is_unrectified=True)

    def _add_head(self, kind: str, x: Activations, points: np.ndarray) -> Activations:
        atoms = len(points)
        require(x.width % atoms == 0, "outputs that do not fit the actions")
        y, self._points = self._new_activations(x.width // atoms, x.repeats), self._new_constants(atoms)
        self._points.values[:] = points
        size = len(y.values) * y.width * padded(atoms)
        by_action = {"other": span(self._new(size)), "d_other": span(self._new_gradient(size))}
        packed = span(self._new(2 * padded(atoms)))
        self._add_layer(kind, x, y, None, atoms=atoms, points=span(self._points.values), packed=packed, **by_action)
        return y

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


def _places(rows: int, width: int) -> np.ndarray:
    """Return where each number lies in so many padded rows, [rows, width]."""
    return np.arange(rows)[:, None] * padded(width) + np.arange(width)


def _midpoints(count: int) -> np.ndarray:
    return (np.arange(count, dtype=np.float32)[None] + 0.5) / count


def _table(record: np.dtype, entries: list[dict[str, Any]]) -> np.ndarray:
    table = np.zeros(len(entries), record)
    for index, entry in enumerate(entries):
        for name, value in entry.items():
            table[name][index] = value
    return table
