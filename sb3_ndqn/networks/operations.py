"""A network's layers as a list of operations with named inputs. This is all that the kernels are told of a network."""

from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, NatureCNN
from torch import Tensor, nn

_KINDS: dict[type, str] = {
    nn.Linear: "linear",
    nn.LayerNorm: "norm",
    nn.ReLU: "relu",
    nn.Conv2d: "conv",
    nn.ZeroPad2d: "pad",
    nn.Flatten: "flatten",
}


class Weights(NamedTuple):
    """Parameters that act as a linear layer, though they are not one module's weight and bias."""

    weight: Tensor
    bias: Tensor
    rows: slice = slice(0, None)  # those of them that do


class Operation(NamedTuple):
    """One step of a forward pass. Its result has one or more rows for each observation, [R, W].

    Beside torch's layers, these are the kinds, with what each has as its `layer`:

    - "add" and "multiply" take [R, W] and [R or 1, W].
    - "copy" passes on its input, and the share `layer` of its gradient.
    - "arrange" moves numbers about, as the function `layer` does with a NumPy array of [R, W] for each input.
    - "dueling" takes advantages and values. `layer` lists the number of actions in each branch, if there are several.
    - "noisy" is a NoisyLinear whose rows share their noise, which is its second input.
    - "pool" takes rows, and a flag for each that is present. It gives their mean and their maximum.
    - "lstm" takes the inputs of the gates. `layer` is the Weights from the hidden state to those.
    - "categorical" and "quantiles" give Q-values. `layer` is the grid of returns, or the number of quantiles.
    - "noise", "cosines" and "features" have no inputs, as Python sets them. `layer` is the slice of the noise, the
      number of cosines of each fraction, or the width.
    """

    name: str  # of its result
    kind: str
    inputs: tuple[str, ...]  # the names of earlier results, or the keys of the observation's parts
    layer: Any  # the module that holds its weights and settings, if it has any
    text: str  # what a message calls it


class Operations(list[Operation]):
    """The steps of a forward pass, in order.

    A module adds its own steps in a method `state_operations(operations, source)`, which stands beside its `forward`
    and returns the name of the result.
    """

    def __init__(self, shares_noise: bool = False) -> None:
        self.shares_noise = shares_noise  # among all rows of a pass, as in an update

    def add(self, kind: str, *inputs: str, layer: object = None, text: str = "") -> str:
        """Append one operation, and return the name of its result."""
        self.append(Operation(f"<{kind} {len(self)}>", kind, inputs, layer, text or kind))
        return self[-1].name

    def chain(self, modules: nn.Sequential, source: str) -> str:
        """Append the operations of modules that each take the result of the one before."""
        for module in modules:
            source = self.apply(module, source)
        return source

    def apply(self, module: Any, source: str) -> str:
        """Append the operations of a module. Those of SB3's features extractors are stated here."""
        if hasattr(module, "state_operations"):
            return module.state_operations(self, source)
        if type(module) is NatureCNN:
            return self.chain(module.linear, self.chain(module.cnn, source))
        if type(module) is FlattenExtractor:
            return self.add("join", self.apply(module.flatten, source))
        if type(module) is CombinedExtractor:
            return self.add("join", *(self.apply(part, key) for key, part in module.extractors.items()))
        return self.add(_KINDS.get(type(module), "other"), source, layer=module, text=f"the {type(module).__name__}")


def side_by_side(*parts: np.ndarray) -> np.ndarray:
    return np.concatenate(parts, axis=1)


def columns(start: int, stop: int, rows: np.ndarray) -> np.ndarray:
    return rows[:, start:stop]
