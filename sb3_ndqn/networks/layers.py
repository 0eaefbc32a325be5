"""What torsos are built of: their choices of normalisation, activation and initial weights, and common blocks."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch as th
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import Tensor, nn
from torch.nn import functional as F

from sb3_ndqn.networks.coders import Coder

ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {"relu": partial(nn.ReLU, inplace=True), "prelu": nn.PReLU}
INITS: dict[str, Callable[[Tensor], object] | None] = {
    "default": None,
    "kaiming": partial(nn.init.kaiming_normal_, nonlinearity="relu"),
    "orthogonal": partial(nn.init.orthogonal_, gain=2**0.5),
    "xavier": nn.init.xavier_uniform_,
}
_FIRST_POWER_ITERATIONS = 20


class ShapedTorso(BaseFeaturesExtractor):
    """A torso that follows the problem's shape. It is built from the observations and the flat actions."""

    def coders(self, is_scaled: bool) -> dict[str, Coder]:
        """Make the coders that prepare its inputs, by their keys. `is_scaled` is the option `autoscale`."""
        raise NotImplementedError


def dense_block(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, outputs), nn.LayerNorm(outputs), nn.ReLU())


class SpectralConv2d(nn.Conv2d):
    """Divides its weights by their largest singular value, found by one power iteration per training pass.

    Unlike torch's parametrization, its estimate reaches the target network as batch statistics do, by its name.
    """

    running_direction: Tensor

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.register_buffer("running_direction", F.normalize(th.randn(self.out_channels), dim=0))

    @th.no_grad()
    def iterate(self) -> None:
        matrix = self.weight.flatten(1)
        self.running_direction.copy_(F.normalize(matrix @ (self.running_direction @ matrix), dim=0))

    def forward(self, images: Tensor) -> Tensor:
        with th.autocast(images.device.type, enabled=False):
            if self.training:
                self.iterate()
            largest = (self.running_direction.clone() @ self.weight.flatten(1)).norm()
        return self._conv_forward(images, self.weight / largest, self.bias)


def conv(norm: str, channels: int, out_channels: int, kernel: int, stride: int, padding: int = 0) -> list[nn.Module]:
    layer = (SpectralConv2d if norm == "spectral" else nn.Conv2d)(channels, out_channels, kernel, stride, padding)
    return [layer, nn.GroupNorm(1, out_channels)] if norm == "layer" else [layer]  # one group spans the layer


@th.no_grad()
def initialise(layers: Iterable[nn.Module], init: str) -> None:
    for layer in layers:
        if isinstance(layer, nn.Conv2d | nn.Linear) and (fill := INITS[init]) is not None:
            fill(layer.weight)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
        if isinstance(layer, SpectralConv2d):
            for _ in range(_FIRST_POWER_ITERATIONS):
                layer.iterate()
