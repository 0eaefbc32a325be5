"""From a network's operations to the memory for its passes, and to the tables that show both to the kernels."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from sb3_ndqn.native.arena import Activations, Arena, Entry, span, table
from sb3_ndqn.native.convolutions import MISFIT, Convolution, Maps
from sb3_ndqn.native.layers import Layers
from sb3_ndqn.native.records import CONV, LANES, MAX_THREADS, TILE, padded
from sb3_ndqn.native.support import UnsupportedError, require
from sb3_ndqn.networks.inputs import InputLayer
from sb3_ndqn.networks.network import Draws
from sb3_ndqn.networks.operations import Operation, Operations

# The kernels of conv end in a ReLU. Those of norm, dueling, lstm and the heads must be alone in reading their inputs.
_DENSE = {"relu", "join", "flatten", "flatten_channels_last", "features", "copy", "multiply", "arrange", "pool"}
_OUTPUTS = {"linear", "noisy", "add", "arrange", "dueling"}
_MAY_FOLLOW: dict[str, set[str]] = {
    "pad": {"observation", "relu"},
    "conv": {"observation", "relu", "pad"},
    "relu": {"linear", "noisy", "norm", "conv", "add", "arrange"},
    "flatten": {"observation", "relu"},
    "flatten_channels_last": {"relu"},
    "join": {"observation", "flatten"},
    "linear": _DENSE | {"cosines"},
    "noisy": _DENSE | {"noise"},
    "norm": {"linear"},
    "lstm": {"linear"},
    "copy": _DENSE,
    "pool": _DENSE | {"add"},
    "add": _DENSE | _OUTPUTS,
    "multiply": _DENSE | {"linear", "noise"},
    "arrange": _DENSE | _OUTPUTS | {"lstm"},
    **dict.fromkeys(["dueling", "categorical", "quantiles"], _OUTPUTS),
    **{source: set() for source in ("noise", "cosines", "features")},
}


class Workspace:
    """Serves passes of up to `rows` observations. Given `gradients`, one for each parameter, it can also go backward.

    It raises UnsupportedError unless each operation fits those before it, as the kernels check no index.
    Its `source` is the first flat result, and its `results` the last. Its `outputs` are those, or what a head reads.

    :param quantiles: IQN's fractions for each observation
    """

    latest: tuple[Any, ...]  # the arguments of the latest pass

    def __init__(
        self,
        operations: Operations,
        inputs: InputLayer,
        rows: int,
        gradients: Mapping[Tensor, Tensor],
        quantiles: int = 1,
    ) -> None:
        self.rows, self.input_width = rows, inputs.flat_width
        self.noise_width = max((each.layer.stop for each in operations if each.kind == "noise"), default=0)
        self._inputs, self._quantiles, self._shares_noise = inputs, quantiles, operations.shares_noise
        self._arena = Arena(rows, gradients)
        self._dense = Layers(self._arena)
        self._convs: list[Entry] = []
        self._noise = self._arena.rows(self.noise_width + LANES)  # as its parts are read in whole vectors
        self._cosines: Activations | None = None
        results, last, entries = self._add_all(operations), operations[-1], self._dense.entries
        self.parameters, self.has_head = self._arena.parameters, self._dense.points is not None
        require(last.kind in _OUTPUTS or self.has_head, "a stream that ends in no linear layer")
        self.source: Activations = next(each for each in results.values() if isinstance(each, Activations))
        self.results: Activations = results[last.name]
        self.outputs: Activations = results[last.inputs[0]] if self.has_head else self.results
        require(entries and entries[-1]["y"] == span(self.results.values), "layers after the outputs")
        require(entries[0]["x"] == span(self.source.values), "a first layer that does not read the features")
        self.convs = table(CONV, self._convs) if self._convs else None
        self.is_wide = bool(self._convs) or any(entry["outputs"] > TILE for entry in entries)  # enough for two tasks
        most_rows = rows * max(entry["repeats"] for entry in entries)
        scratch = padded(TILE * (TILE + 2) + 4 * (1 + most_rows))  # a tile, and lists of its inputs and rows
        self.scratches = self._arena.new(MAX_THREADS * scratch).numpy().reshape(MAX_THREADS, scratch)

    @cached_property
    def layers(self) -> np.ndarray:
        """The table of the dense layers. Making it compiles their kernels."""
        return self._dense.compile()

    def set_draws(self, first: int, count: int, draws: Draws) -> None:
        """Set the random numbers of `count` observations. Noise that they share is also that of all others."""
        if self.noise_width:
            rows = slice(1, 2) if self._shares_noise else slice(1 + first, 1 + first + count)
            self._noise[rows, :-LANES] = 0 if draws.noise is None else draws.noise
        if (cosines := self._cosines) is not None:
            fractions = _midpoints(cosines.repeats) if draws.fractions is None else np.asarray(draws.fractions)
            frequencies = np.float32(math.pi) * np.arange(cosines.width, dtype=np.float32)
            by_observation = cosines.rows(self.rows).reshape(self.rows, cosines.repeats, -1)
            by_observation[first : first + count] = np.cos(fractions[..., None] * frequencies)
            if self._dense.points is not None:
                self._dense.points[1 + first : 1 + first + count] = fractions

    def set_runs(self, count: int, times: np.ndarray | None, states: np.ndarray) -> None:
        """Give the LSTM each of `count` rows' step within its run, and the state with which each run begins."""
        own, size = self._dense.recurrence, states.shape[1] // 2
        starts = slice(1, 1 + count) if times is None else 1 + np.flatnonzero(times == 0)
        own.times[1 : 1 + count] = 0 if times is None else times
        own.order[:count] = np.arange(1, 1 + count) if times is None else 1 + times.argsort(kind="stable")
        own.before[0][starts], own.before[1][starts] = states[:, :size], states[:, size:]

    def states(self, count: int) -> np.ndarray:
        """Return the LSTM's state after each row, [count, 2 * size]."""
        return np.concatenate([part[1 : 1 + count] for part in self._dense.recurrence.after], axis=1)

    def _add_all(self, operations: Operations) -> dict[str, Any]:
        """Return each operation's result, by its name."""
        inputs, kinds = self._inputs, dict.fromkeys(self._inputs.spaces, "observation")
        results: dict[str, Any] = {key: Maps(inputs.image_shape) if inputs.image_keys else key for key in kinds}
        for operation in operations:
            require(operation.kind in _MAY_FOLLOW, operation.text)
            follows = {kinds.get(name) for name in operation.inputs} <= _MAY_FOLLOW[operation.kind]
            require(follows, operation.text if operation.layer is None else f"{operation.text} in this place")
            kinds[operation.name] = operation.kind
            results[operation.name] = self._add(operation, *map(results.get, operation.inputs))
        return results

    def _add(self, operation: Operation, *sources: Any) -> object:
        """Return the operation's result. A part of the observation that is no image stands for itself, by its key."""
        kind, layer = operation.kind, operation.layer
        match kind, *sources:
            case "pad" | "conv", str(key):
                shape = self._inputs.shapes[key]
                require(len(shape) == 3 and math.prod(shape) == self._inputs.flat_width, MISFIT)
                self.input_width *= 4  # a board comes as the bytes of its floats
                return self._add(operation, Maps(shape))
            case "pad", Maps(shape):
                require(len(layer.padding) == 4 and min(layer.padding) >= 0, f"the padding {layer.padding}")
                return Maps(shape, layer.padding)
            case "conv", Maps() as maps:
                return self._add_conv(layer, maps)
            case "flatten" | "flatten_channels_last", Maps() as maps:
                require(self._convs, "images without convolutions")
                return self._add_flatten(maps, is_channels_last=kind != "flatten")
            case ("relu", Maps() as same) | ("flatten", str(same)):
                return same
            case "join", *keys:
                require(not self._inputs.image_keys, "images without convolutions")
                require(keys == list(self._inputs.spaces), "a features extractor that leaves out or reorders keys")
                return self._arena.activations(self._inputs.flat_width, needs_gradient=False)
            case ("features",):
                self.input_width = layer
                return self._arena.activations(layer)._replace(is_unrectified=True)
            case ("noise",):
                return Activations(layer.stop - layer.start, self._noise[:, layer])
            case ("cosines",):
                self._cosines = self._arena.activations(layer, self._quantiles, needs_gradient=False)
                return self._cosines
            case "categorical", Activations() as x:
                return self._dense.head(kind, layer, x)
            case "quantiles", Activations() as x:
                return self._dense.head(kind, _midpoints(layer or self._quantiles)[0], x)
            case _ if hasattr(Layers, kind) and all(isinstance(each, Activations) for each in sources):
                return getattr(self._dense, kind)(layer, *sources)
        raise UnsupportedError(f"{operation.text} in this place")

    def _add_conv(self, layer: Any, maps: Maps) -> Maps:
        plan = Convolution(layer, maps, 1 + self.rows, None if self._convs else self._inputs)
        memory = {name: self._arena.keep(own.contiguous()) for name, own in plan.tables.items()}
        memory |= {name: self._arena.new(size) for name, size in plan.sizes.items()}
        memory |= {name: self._arena.new_gradient(size) for name, size in plan.gradient_sizes.items()}
        spans = {name: span(numbers) for name, numbers in memory.items()}
        self._convs.append({**plan.numbers, **spans, **self._arena.weights(layer, maps.shape[0])})
        return plan.result

    def _add_flatten(self, maps: Maps, is_channels_last: bool) -> Activations:
        flat, conv = self._arena.activations(math.prod(maps.shape)), self._convs[-1]
        if is_channels_last and maps.shape[0] % LANES == 0:  # which is how a convolution lays out its outputs
            conv |= {"y": span(flat.values), "dy": span(flat.gradient)}
        else:
            conv |= {"flat": span(flat.values), "d_flat": span(flat.gradient), "flat_pitch": padded(flat.width)}
        conv["site_step"], conv["channel_step"] = (maps.shape[0], 1) if is_channels_last else (1, conv["out_sites"])
        return flat._replace(is_relative=True)


def _midpoints(count: int) -> np.ndarray:
    return (np.arange(count, dtype=np.float32)[None] + 0.5) / count
