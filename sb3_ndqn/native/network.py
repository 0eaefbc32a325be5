"""The forward and backward passes of one torch network, by the kernels."""

from collections.abc import Mapping

import numpy as np
import torch as th
from gymnasium import spaces
from torch import Tensor, nn

from sb3_ndqn.native import team
from sb3_ndqn.native.inputs import RowMaker
from sb3_ndqn.native.support import UnsupportedError, can_compile, require, require_stock
from sb3_ndqn.native.team import kernels
from sb3_ndqn.native.workspace import Workspace
from sb3_ndqn.networks.heads import Head
from sb3_ndqn.networks.network import Draws, as_network
from sb3_ndqn.networks.operations import Operations
from sb3_ndqn.networks.watch import Watch


class CompiledNetwork:
    """Reads a network's weights where they lie, and so needs rebuilding only when `watch` sees its structure change.

    If `lacking` names something, it cannot be used. If it `learns`, it has a tensor in `gradients` for each parameter.
    """

    def __init__(self, network: nn.Module, learns: bool = False) -> None:
        self.network, self.watch = as_network(network), Watch(network)
        self.lacking: str | None = None
        self.gradients: Mapping[Tensor, Tensor] = {}
        try:
            require_stock(network)
            if learns:
                self.gradients = {parameter: th.zeros_like(parameter) for parameter in network.parameters()}
            self._compile()
        except UnsupportedError as error:
            self.lacking = str(error)

    def _compile(self) -> None:
        network, inputs = self.network, self.network.inputs
        is_dict = isinstance(network.observation_space, spaces.Dict)
        require(not (is_dict and inputs.image_keys), "images within a Dict")
        self._operations = Operations()
        self._operations.apply(network, next(iter(inputs.spaces)))
        first = Workspace(self._operations, inputs, 1, {})
        self._workspaces = {False: first}
        self.is_whole = self._operations[-1].kind != "from_features"  # or else the streams stay in torch
        self.is_scalar = self.is_whole and type(network.head) is Head  # so that `forward` gives the Q-values
        self.actions = int(network.action_space.n)
        compiled = list((network if self.is_whole else network.features_extractor).parameters())
        require(sorted(map(id, first.parameters)) == sorted(map(id, compiled)), "unused or shared parameters")
        is_per_action = first.outputs.width == self.actions * (network.head.size or 1)
        require(is_per_action or not self.is_whole, "outputs that do not fit the actions")
        require(can_compile(), "their compiler while NUMBA_DISABLE_JIT is set")
        self.size = sum(parameter.numel() for parameter in compiled)
        self.rows = RowMaker(inputs)
        self.value_units = None if network.value_scale is None else network.value_scale.moments.numpy()
        self._summed_by_torch = [self.gradients[each] for each in self.gradients.keys() - set(compiled)]

    def workspace(self, rows: int, learns: bool = False) -> Workspace:
        """Return memory for so many rows. Passes that learn have their own, which lasts until `backward`."""
        if (known := self._workspaces.get(learns)) is None or rows > known.rows:
            gradients = self.gradients if learns else {}
            known = self._workspaces[learns] = Workspace(self._operations, self.network.inputs, rows, gradients)
        return known

    def forward(self, rows: np.ndarray, background: np.ndarray, learns: bool = False) -> np.ndarray:
        """Return the result of the last compiled layer, [B, width]."""
        workspace = self.workspace(len(rows), learns)
        arguments = workspace.layers, workspace.convs, background, rows, workspace.scratches
        team.run(kernels("passes").forward, self.size * len(rows), *arguments)
        if learns:
            self._arguments = arguments
        results = workspace.outputs.values[: 1 + len(rows)]
        return results[1:] + results[0] if workspace.outputs.is_relative else results[1:].copy()

    def clear_gradients(self) -> None:
        """Zero the gradients that autograd adds to. The kernels overwrite the others."""
        for gradient in self._summed_by_torch:
            gradient.zero_()

    def backward(self, gradient: np.ndarray) -> None:
        """Set the compiled layers' `gradients` from the gradient of what the latest `forward` that learns gave."""
        outputs = self._workspaces[True].outputs
        outputs.gradient[1 : 1 + len(gradient)] = gradient
        if outputs.is_relative:
            outputs.gradient[0] = gradient.sum(axis=0)
        team.run(kernels("passes").backward, self.size * len(gradient), *self._arguments)

    def finish(self, results: Tensor, draws: Draws) -> Tensor:
        """Turn what `forward` returned into the head's outputs, in torch."""
        if not self.is_whole:
            return self.network.from_features(results, draws)
        return results if self.network.head.size is None else results.unflatten(1, (self.network.head.size, -1))
