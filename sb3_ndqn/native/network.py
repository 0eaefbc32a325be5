"""A torch network as the kernels see it, kept in step with whatever users do to it."""

from collections.abc import Mapping
from functools import cache
from importlib import import_module
from types import ModuleType

import numpy as np
from torch import Tensor, nn

from sb3_ndqn.native.plan import Plan, UnsupportedError, read_plan
from sb3_ndqn.native.workspace import Workspace
from sb3_ndqn.networks.watch import Watch

NO_BACKGROUND = np.zeros(0, np.uint8)


class Compiled:
    """It reads the weights where they lie, so it needs rebuilding only when the network's structure changes."""

    def __init__(self, network: nn.Module) -> None:
        self.network = network
        self.watch = Watch(network)
        self.weights = 0
        self.plan: Plan | None = None
        self.lacking: str | None = None  # why there is no plan
        try:
            plan = read_plan(network)
            self._workspace = Workspace(plan, 1)
            if self._workspace.q_values.shape[1] != plan.actions:
                raise UnsupportedError("outputs that are not one for each action")
            self.plan, self.weights = plan, sum(parameter.numel() for parameter in network.parameters())
        except UnsupportedError as error:
            self.lacking = str(error)
        self._gradients: Mapping[Tensor, Tensor] | None = None

    def workspace(self, rows: int, gradients: Mapping[Tensor, Tensor] | None = None) -> Workspace:
        if rows > self._workspace.rows or gradients is not self._gradients:
            assert self.plan is not None
            self._workspace, self._gradients = Workspace(self.plan, rows, gradients), gradients
        return self._workspace


def compiled(network: nn.Module, known: Compiled | None) -> Compiled:
    return known if known is not None and known.watch.follows(network) else Compiled(network)


@cache
def kernels(name: str) -> ModuleType:
    """A module of kernels. Numba takes a second to import, which only those who use it should pay."""
    return import_module(f"sb3_ndqn.native.kernels.{name}")


def find_background(images: np.ndarray) -> tuple[np.ndarray, float]:
    """What most of these flat images show at each pixel, and the share of their pixels that differ from that."""
    background, votes = np.empty((2, images.shape[1]), np.uint8)
    return background, kernels("pixels").find_background(images, background, votes)
