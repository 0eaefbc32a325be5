"""One torch network, as the kernels run it."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np
import torch as th
from gymnasium import spaces
from torch import Tensor, nn

from sb3_ndqn.native.inputs import RowMaker
from sb3_ndqn.native.program import Program
from sb3_ndqn.native.support import UnsupportedError, can_compile, require, require_stock
from sb3_ndqn.native.workspace import Workspace
from sb3_ndqn.networks.heads import CategoricalHead, Head, ImplicitQuantileHead, QuantileHead
from sb3_ndqn.networks.network import NO_DRAWS, Draws, Random, as_network
from sb3_ndqn.networks.noisy import draw_noise
from sb3_ndqn.networks.operations import Operations
from sb3_ndqn.networks.watch import Watch

# Those whose Q-values and loss have kernels. Any other head runs in torch above the compiled layers.
_COMPILED_HEADS = {Head, CategoricalHead, QuantileHead, ImplicitQuantileHead}


class CompiledNetwork:
    """Reads a network's weights where they lie, and so needs rebuilding only when `watch` sees its structure change.

    If `lacking` names something, it cannot be used. If it `learns`, it has a tensor in `gradients` for each parameter.
    Its `program` starts from the observations. A recurrent network's starts from the features of its `memory`.
    If it `shares_noise`, all rows of a pass must have the same.
    """

    def __init__(self, network: nn.Module, learns: bool = False, shares_noise: bool = False) -> None:
        self.network, self.watch = as_network(network), Watch(network)
        self.lacking: str | None = None
        self.gradients: Mapping[Tensor, Tensor] = {}
        self.memory: Program | None = None
        try:
            require_stock(network)
            if learns:
                self.gradients = {parameter: th.zeros_like(parameter) for parameter in network.parameters()}
            self._compile(shares_noise)
        except UnsupportedError as error:
            self.lacking = str(error)

    def _compile(self, shares_noise: bool) -> None:
        network, inputs, head = self.network, self.network.inputs, self.network.head
        is_dict = isinstance(network.observation_space, spaces.Dict)
        require(not (is_dict and inputs.image_keys), "images within a Dict")
        operations, compiled = Operations(shares_noise), []
        outputs = operations.apply(network, next(iter(inputs.spaces)))
        if network.memory is not None:
            self.memory = Program(operations, inputs, self.gradients)
            operations, compiled = Operations(shares_noise), self.memory.first.parameters
            features = operations.add("features", layer=self.memory.first.results.width)
            outputs = network.state_from_features(operations, features)
        self.knows_head = type(head) in _COMPILED_HEADS  # so that the program ends in Q-values
        if self.knows_head:
            head.state_operations(operations, outputs)
        quantiles = 1 if network.embedding is None else head.acting_quantiles  # type: ignore[attr-defined]
        self.program = Program(operations, inputs, self.gradients, quantiles)
        first, self.actions, self.heads = self.program.first, network.output_count, network.heads
        compiled = compiled + first.parameters
        require(sorted(map(id, compiled)) == sorted(map(id, network.parameters())), "unused or shared parameters")
        is_per_action = first.outputs.width == self.actions * (head.size or quantiles)
        require(is_per_action and first.outputs.repeats == self.heads, "outputs that do not fit the actions")
        require(first.noise_width == network.noise_width, "noisy layers that were added or replaced")
        require(can_compile(), "their compiler while NUMBA_DISABLE_JIT is set")
        self.takes_draws = bool(network.noise_width) or network.embedding is not None
        self.size = sum(parameter.numel() for parameter in compiled)
        self.rows = RowMaker(inputs, has_convs=(self.memory or self.program).first.convs is not None)
        self.value_units = None if network.value_scale is None else network.value_scale.moments.numpy()

    @cached_property
    def shape(self) -> tuple[object, ...]:
        """All that an online and a target network must have alike."""
        head, first = self.network.head, self.program.first
        widths = self.rows.width, first.input_width, first.outputs.width, first.noise_width
        return *widths, self.actions, self.heads, type(head), head.size

    def draw_for_acting(self, rows: int, rng: Random | None) -> Draws:
        """Draw what the network itself would, as arrays."""
        width = self.program.first.noise_width
        return Draws(draw_noise(rng, rows, width)) if width and rng is not None else NO_DRAWS

    def q_values(self, rows: np.ndarray, background: np.ndarray, draws: Draws = NO_DRAWS) -> np.ndarray:
        """Return each head's Q-values in the env's units, [B, K, A]."""
        workspace = self.program.workspace(len(rows))
        if self.takes_draws:
            workspace.set_draws(0, len(rows), draws)
        self.program.forward(workspace, rows, background)
        q_values = workspace.results.rows(len(rows))
        if not self.knows_head:
            with th.no_grad():
                q_values = self.network.q_values_of(self.for_head(th.from_numpy(q_values.copy()))).numpy()
        elif (units := self.value_units) is not None:
            q_values = q_values * units[1] + units[0]
        return q_values.reshape(len(rows), self.heads, -1).copy()

    def remember(
        self, rows: np.ndarray, times: np.ndarray | None, states: np.ndarray, learns: bool = False
    ) -> Workspace:
        """Run the memory, and return the workspace whose `results` are the features.

        :param times: Each row's step within its run of consecutive rows, or None if each is a run
        :param states: [runs, width], from before the first step of each run
        """
        assert self.memory is not None
        workspace = self.memory.workspace(len(rows), learns)
        workspace.set_runs(len(rows), times, states)
        self.memory.forward(workspace, rows, self.rows.background(rows))
        return workspace

    def for_head(self, outputs: Tensor) -> Tensor:
        """Give a workspace's `outputs` the shape that the head takes."""
        is_flat = self.network.head.size is None and self.network.embedding is None
        return outputs if is_flat else outputs.unflatten(1, (-1, self.actions))
