"""A network's layers as a list of operations with named inputs. This is all that the kernels are told of a network."""

from typing import Any, NamedTuple

from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, NatureCNN
from torch import nn

_KINDS: dict[type, str] = {
    nn.Linear: "linear",
    nn.LayerNorm: "norm",
    nn.ReLU: "relu",
    nn.Conv2d: "conv",
    nn.ZeroPad2d: "pad",
    nn.Flatten: "flatten",
}


class Operation(NamedTuple):
    """One step of a forward pass."""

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

    def add(self, kind: str, *inputs: str, layer: nn.Module | None = None, text: str = "") -> str:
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
