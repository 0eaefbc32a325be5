"""The table of a network's dense layers: all that follow the convolutions, or the flat observation."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch as th

from sb3_ndqn.native.arena import NO_ROWS, Activations, Arena, Entry, pitch, span, table
from sb3_ndqn.native.convolutions import MISFIT
from sb3_ndqn.native.records import LANES, LAYER, STRIP, padded
from sb3_ndqn.native.support import UnsupportedError, require
from sb3_ndqn.native.team import kernels
from sb3_ndqn.networks.operations import Weights

# For each kind of layer but "linear", the module that has its kernels, such as `norm_forward` and `norm_backward`.
_MODULES = {"norm": "norm", "dueling": "dueling", "noisy": "noisy", "lstm": "lstm", "pool": "pooling"}
_MODULES |= dict.fromkeys(["copy", "add", "multiply", "arrange"], "elementwise")
_MODULES |= dict.fromkeys(["categorical", "quantiles"], "heads")


class Recurrence(NamedTuple):
    """What Python sets and reads of an LSTM. A state is its hidden rows and its cells."""

    times: np.ndarray
    order: np.ndarray
    before: tuple[np.ndarray, np.ndarray]
    after: tuple[np.ndarray, np.ndarray]


class Layers:
    """Has a method for each kind of operation, which takes its `layer` and its inputs, and returns its result."""

    recurrence: Recurrence

    def __init__(self, arena: Arena) -> None:
        self.entries: list[Entry] = []
        self.points: np.ndarray | None = None  # of the head, if the last layer is one
        self._arena = arena

    def compile(self) -> np.ndarray:
        """Return the table, with the address of each kernel that its layers need."""
        entries = [dict(entry) for entry in self.entries]
        for entry in entries:
            entry["is_linear"] = (kind := entry.pop("kind")) == "linear"
            for role in _roles(kind, entry) if kind in _MODULES else ():
                entry[role] = kernels("calls").address_of(getattr(kernels(_MODULES[kind]), f"{kind}_{role}"), role)
        entries[-1]["policy"] = span(self._arena.new(padded(entries[-1]["outputs"])))
        return table(LAYER, entries)

    def linear(self, layer: Any, x: Activations) -> Activations:
        weights = self._arena.weights(layer, x.width)
        return self._append_linear(x, self._arena.activations(weights["bias"][1], x.repeats), weights)

    def noisy(self, layer: Any, x: Activations, noise: Activations) -> Activations:
        """Add a layer that makes the noisy weights, and a linear one that uses them."""
        arena, outputs = self._arena, len(layer.weight)
        require(noise.width == x.width + outputs and layer.weight_sigma.shape == layer.weight.shape, MISFIT)
        means, sigmas = (
            arena.weights(each, x.width) for each in (layer, Weights(layer.weight_sigma, layer.bias_sigma))
        )
        noisy = {"weight": span(arena.new(outputs * x.width)), "bias": span(arena.new(outputs))}
        fields = {f"{name}_sigma": own for name, own in sigmas.items()}
        fields |= {f"noisy_{name}": own for name, own in noisy.items()}
        self._append("noisy", x, Activations(outputs, NO_ROWS), noise, **means, **fields)
        return self._append_linear(x, arena.activations(outputs, x.repeats), means | noisy)

    def norm(self, layer: Any, x: Activations) -> Activations:
        require(layer.weight is not None and layer.weight.ndim == 1, "this LayerNorm")
        kept = {"other": span(self._arena.rows(x.width, x.repeats)), "d_other": span(self._arena.new(len(x.values)))}
        return self._append_alike("norm", x, None, eps=layer.eps, **kept, **self._arena.weights(layer, x.width))

    def relu(self, _: object, x: Activations) -> Activations:
        require(self.entries[-1]["y"] == span(x.values), "a ReLU after the streams have parted")
        self.entries[-1]["has_relu"] = True
        return x._replace(is_unrectified=False)

    def copy(self, share: float, x: Activations) -> Activations:
        return self._append_alike("copy", x, share=share)

    def add(self, _: object, x: Activations, other: Activations) -> Activations:
        return self._append_pair("add", x, other)._replace(is_unrectified=True)

    def multiply(self, _: object, x: Activations, other: Activations) -> Activations:
        return self._append_pair("multiply", x, other)

    def arrange(self, function: Callable[..., np.ndarray], *given: Activations) -> Activations:
        """Have the function arrange the places of the inputs' numbers. Each input then gets a layer."""
        sources = list(map(self._absolute, given))
        places = [_places(x.repeats, x.width) * len(sources) + index for index, x in enumerate(sources)]
        try:
            arranged = function(*places)
        except ValueError as error:
            raise UnsupportedError(MISFIT) from error
        if len(sources) == 1 and np.array_equal(arranged, places[0]):
            return sources[0]
        y, (origins, owners) = self._result_of(sources, *arranged.shape), np.divmod(arranged, len(sources))
        pairs = np.stack([origins, _places(*arranged.shape)], axis=-1)
        for index, x in enumerate(sources):
            self._append("arrange", x, y, places=span(self._arena.integers(pairs[owners == index])))
        return y

    def dueling(self, branches: list[int] | None, advantages: Activations, values: Activations) -> Activations:
        branches = branches or [advantages.width // values.width]
        require(advantages.width == values.width * sum(branches) and min(branches) > 0, MISFIT)
        require(advantages.repeats == values.repeats, MISFIT)
        bounds = self._arena.integers(np.cumsum([0, *branches * values.width]))
        return self._append_alike("dueling", advantages, values, places=span(bounds), spread=len(branches))

    def pool(self, _: object, x: Activations, present: Activations) -> Activations:
        require((present.width, present.repeats) == (1, x.repeats) and not x.is_relative, MISFIT)
        y = self._result_of([x], 1, 2 * x.width)
        self._append("pool", x, y, present, places=span(self._arena.new(len(y.values) * x.width)))
        return y

    def lstm(self, layer: Weights, gates: Activations) -> Activations:
        arena, size = self._arena, gates.width // 4
        require(gates.width == 4 * size == len(layer.weight) and gates.repeats == 1, MISFIT)
        weights, hidden = arena.weights(layer, size), arena.activations(size)
        before = arena.activations(size, needs_gradient=False)
        if arena.learns:  # a layer that never goes forward, and only finds the gradient of the weights
            self._append_linear(before, gates._replace(values=NO_ROWS), weights)
        memory: dict[str, Any] = {name: arena.rows(size) for name in ("cells", "cells_before", "d_cells", "squashed")}
        memory |= {name: arena.new(len(hidden.values), th.int32) for name in ("times", "places")}
        memory["packed"] = arena.new(size * (padded(gates.width) + LANES))
        memory["packed_back"] = arena.new_gradient(gates.width * (padded(size) + LANES))
        self._append("lstm", gates, hidden, before, **weights, **{name: span(own) for name, own in memory.items()})
        states = (before.values, memory["cells_before"]), (hidden.values, memory["cells"])
        self.recurrence = Recurrence(memory["times"].numpy(), memory["places"].numpy(), *states)
        return hidden._replace(is_unrectified=True)

    def head(self, kind: str, points: np.ndarray, x: Activations) -> Activations:
        """Add the layer "categorical" or "quantiles", with its grid of returns or its fractions."""
        arena, atoms = self._arena, len(points)
        require(x.width % atoms == 0, "outputs that do not fit the actions")
        y, self.points = arena.activations(x.width // atoms, x.repeats), arena.rows(atoms)
        self.points[:] = points
        by_action = len(y.values) * y.width * padded(atoms)
        memory = {"other": arena.new(by_action), "d_other": arena.new_gradient(by_action)}
        memory["packed"] = arena.new(2 * padded(atoms))
        spans = {name: span(own) for name, own in memory.items()}
        self._append(kind, x, y, None, atoms=atoms, points=span(self.points), **spans)
        return y

    def _append(
        self, kind: str, x: Activations, y: Activations, second: Activations | None = None, **more: Any
    ) -> None:
        require(pitch(x.values) == padded(x.width), MISFIT)
        entry = {"kind": kind, "inputs": x.width, "outputs": y.width, "x_repeats": x.repeats, "repeats": y.repeats}
        entry |= {"x": span(x.values), "dx": span(x.gradient), "y": span(y.values), "dy": span(y.gradient)}
        entry |= {"relative": x.is_relative, "unrectified": x.is_unrectified}
        if second is not None:
            entry |= {"other": span(second.values), "d_other": span(second.gradient)}
            entry["other_pitch"] = pitch(second.values)
        self.entries.append(entry | more)

    def _append_linear(self, x: Activations, y: Activations, weights: Entry) -> Activations:
        lists = self._arena.new_gradient((3 + STRIP) * padded(y.width))
        self._append("linear", x, y, other=span(lists), **weights)
        return y._replace(is_unrectified=True)

    def _append_alike(self, kind: str, x: Activations, second: Activations | None = None, **more: Any) -> Activations:
        """Add a layer whose result has the shape of x."""
        y = self._result_of([x] if second is None else [x, second], x.repeats, x.width)
        self._append(kind, x, y, second, **more)
        return y

    def _append_pair(self, kind: str, x: Activations, other: Activations) -> Activations:
        require(x.width == other.width and other.repeats in (1, x.repeats), MISFIT)
        return self._append_alike(kind, self._absolute(x), self._absolute(other), spread=x.repeats // other.repeats)

    def _result_of(self, sources: list[Activations], repeats: int, width: int) -> Activations:
        """Make the activations of a layer that only moves or combines these."""
        learning = [each for each in sources if len(each.gradient)]
        y = self._arena.activations(width, repeats, needs_gradient=bool(learning))
        return y._replace(is_unrectified=any(each.is_unrectified for each in learning))

    def _absolute(self, x: Activations) -> Activations:
        return self.copy(1.0, x) if x.is_relative else x


def _roles(kind: str, entry: Entry) -> list[str]:
    """Name the kernels that a layer needs."""
    if kind == "noisy":
        return ["forward", "finish"] if "d_weight" in entry else ["forward"]
    dx, d_other, dy = (entry.get(name, (0, 0))[1] for name in ("dx", "d_other", "dy"))
    if not (dy and (dx or d_other)):
        return ["forward"]
    return ["forward", "backward", "loss"] if _MODULES[kind] == "heads" else ["forward", "backward"]


def _places(rows: int, width: int) -> np.ndarray:
    """Return where each number lies in so many padded rows, [rows, width]."""
    return np.arange(rows)[:, None] * padded(width) + np.arange(width)
