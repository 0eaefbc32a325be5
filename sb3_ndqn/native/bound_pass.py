"""A forward pass that is set up once, as a small network computes for less time than the set-up takes."""

import numpy as np

from sb3_ndqn.native import team
from sb3_ndqn.native.inputs import NO_BACKGROUND
from sb3_ndqn.native.network import CompiledNetwork
from sb3_ndqn.networks.network import NO_DRAWS, Random


class BoundPass:
    """Gives the Q-values, [B, K, A], for batches of one shape. It needs `knows_head`, and no images or memory."""

    def __init__(self, compiled: CompiledNetwork, shape: tuple[int, ...]) -> None:
        count, maker = shape[0], compiled.rows
        self._rows = np.zeros((count, maker.width), np.float32)
        self._convert = None if maker.are_floats and maker.units is None and shape == self._rows.shape else maker
        self._compiled, self._units = compiled, compiled.value_units
        self._workspace = workspace = compiled.program.workspace(count)
        arguments = workspace.layers, workspace.convs, NO_BACKGROUND, self._rows, workspace.scratches
        self._forward = team.bind(team.kernels("passes").forward, compiled.size * count, *arguments)
        self._results = workspace.results.rows(count).reshape(count, compiled.heads, compiled.actions)  # a view
        workspace.set_draws(0, count, NO_DRAWS)

    def __call__(self, batch: np.ndarray, rng: Random | None) -> np.ndarray:
        self._rows[...] = batch if self._convert is None else self._convert(batch)
        if self._workspace.noise_width:
            self._workspace.set_draws(0, len(batch), self._compiled.draw_for_acting(len(batch), rng))
        self._forward()
        return self._results.copy() if self._units is None else self._results * self._units[1] + self._units[0]
