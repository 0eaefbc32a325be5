"""The forward and backward passes through one list of operations."""

from collections.abc import Mapping

import numpy as np
from torch import Tensor

from sb3_ndqn.native import team
from sb3_ndqn.native.team import kernels
from sb3_ndqn.native.workspace import Workspace
from sb3_ndqn.networks.inputs import InputLayer
from sb3_ndqn.networks.network import NO_DRAWS, Draws
from sb3_ndqn.networks.operations import Operations


class Program:
    """Raises UnsupportedError for operations that the kernels lack. It can go backward if it has `gradients`.

    :param quantiles: The fractions at which IQN is evaluated in a pass that draws none
    """

    def __init__(
        self, operations: Operations, inputs: InputLayer, gradients: Mapping[Tensor, Tensor], quantiles: int = 1
    ) -> None:
        self._operations, self._inputs, self._gradients, self._quantiles = operations, inputs, gradients, quantiles
        self.first = Workspace(operations, inputs, 1, {}, quantiles)  # which shows the shapes
        self._workspaces = {(False, quantiles): self.first}
        weights = sum(parameter.numel() for parameter in self.first.parameters)
        self.shared_work = weights if self.first.is_wide else 0  # for each row, that threads could split

    def workspace(self, rows: int, learns: bool = False, draws: Draws = NO_DRAWS) -> Workspace:
        """Return memory for so many rows, and for such draws. Passes that learn have their own, which lasts."""
        quantiles = self._quantiles if draws.fractions is None else draws.fractions.shape[1]
        if (known := self._workspaces.get((learns, quantiles))) is None or rows > known.rows:
            known = Workspace(self._operations, self._inputs, rows, self._gradients if learns else {}, quantiles)
            self._workspaces[learns, quantiles] = known
        return known

    def forward(self, workspace: Workspace, rows: np.ndarray, background: np.ndarray, to_head: bool = False) -> None:
        """Fill the workspace's `results`, or only go as far as the head's `outputs`."""
        if rows.shape[1] != workspace.input_width:
            raise ValueError(f"The network takes {workspace.input_width} inputs, and got {rows.shape[1]}.")
        layers = workspace.layers[:-1] if to_head and workspace.has_head else workspace.layers
        workspace.latest = layers, workspace.convs, background, np.ascontiguousarray(rows), workspace.scratches
        team.run(kernels("passes").forward, self.shared_work * len(rows), *workspace.latest)

    def backward(self, workspace: Workspace, count: int) -> None:
        """Set the `gradients` from that of where the workspace's latest pass ended, in its first `count` rows."""
        layers, convs, background, rows, scratches = workspace.latest
        work = self.shared_work * count
        team.run(kernels("passes").backward, work, layers, convs, background, rows[:count], scratches)
