"""The built-in features extractors."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import Tensor, nn

from sb3_ndqn.networks.board import BoardTorso
from sb3_ndqn.networks.items import ItemsTorso
from sb3_ndqn.networks.layers import ACTIVATIONS, conv, initialise
from sb3_ndqn.networks.operations import Operations
from sb3_ndqn.spaces.observations import by_key

Convs = Sequence[Sequence[int]]
_IMPALA_CHANNELS = (16, 32, 32)


class Torso(BaseFeaturesExtractor):
    """The base of the built-in torsos for images: convolutions, flattening, and then any dense layers."""

    hidden: ClassVar[list[int]] = [512]  # the layers of each stream that follows, unless `net_arch` is given
    output_gain: ClassVar[float] = 1.0
    initialises_outputs: ClassVar[bool] = False  # whether `init` reaches the last layer of each stream

    def __init__(self, space: spaces.Box, layers: list[nn.Module], features_dim: int, init: str) -> None:
        super().__init__(space, features_dim)
        self.convs = nn.Sequential(*layers)
        self.linear = nn.Sequential()
        self.init = init

    def forward(self, images: Tensor) -> Tensor:
        # In this order, flattening a channels-last tensor copies nothing.
        return self.linear(self.convs(images).permute(0, 2, 3, 1).flatten(1))


class ConvTorso(Torso):
    """`torso="nature"`: the convolutions of the Nature DQN, or others of your choice.

    :param observation_space: Images, with their channels first
    :param convs: The layers, each as (channels, kernel, stride)
    :param norm: "none", "layer" or "spectral"
    :param activation: "relu" or "prelu"
    :param init: The initial weights: "default" for torch's, "kaiming", "orthogonal" or "xavier"
    """

    default_convs: ClassVar[Convs] = ((32, 8, 4), (64, 4, 2), (64, 3, 1))
    is_padded: ClassVar[bool] = False

    def __init__(
        self,
        observation_space: spaces.Box,
        convs: Convs | None = None,
        norm: str = "none",
        activation: str = "relu",
        init: str = "default",
    ) -> None:
        convs = self.default_convs if convs is None else convs
        channels, height, width = _image_shape(observation_space)
        layers: list[nn.Module] = []
        for out_channels, kernel, stride in convs:
            if self.is_padded:
                rows, columns = _margins(height, kernel, stride), _margins(width, kernel, stride)
                layers.append(nn.ZeroPad2d((*columns, *rows)))
                height, width = height + sum(rows), width + sum(columns)
            layers += [*conv(norm, channels, out_channels, kernel, stride), ACTIVATIONS[activation]()]
            channels, height, width = out_channels, (height - kernel) // stride + 1, (width - kernel) // stride + 1
            if min(height, width) < 1:
                raise ValueError(
                    f"Channel-first images of shape {observation_space.shape} are too small for the convolutions "
                    f"{[list(sizes) for sizes in convs]}. Use larger images, or smaller kernels and strides. "
                    'For a grid such as MiniGrid\'s, use the policy "auto".'
                )
        super().__init__(observation_space, layers, channels * height * width, init)
        self.activation = ACTIVATIONS[activation]
        initialise(self.modules(), init)

    def state_operations(self, operations: Operations, source: str) -> str:
        flat = operations.add("flatten_channels_last", operations.chain(self.convs, source))
        return operations.chain(self.linear, flat)


class DataEfficientTorso(ConvTorso):
    """`torso="data_efficient"`: the two convolutions of data-efficient Rainbow. It takes `ConvTorso`'s settings."""

    default_convs = ((32, 5, 5), (64, 5, 5))
    hidden: ClassVar[list[int]] = [256]


class CompactTorso(ConvTorso):
    """`torso="compact"`: a small network for small images, normalised and initialised to learn at a high rate.

    :param features_dim: The width of the layer after the convolutions, which the streams share
    :param settings: `ConvTorso`'s other settings
    """

    default_convs = ((16, 6, 3), (32, 3, 2))
    hidden: ClassVar[list[int]] = []
    output_gain = 0.1  # normalised features are large, and would start the Q-values far from zero

    def __init__(self, space: spaces.Box, features_dim: int = 256, init: str = "kaiming", **settings: Any) -> None:
        super().__init__(space, **settings)
        linear = nn.Linear(self.features_dim, features_dim)
        self.linear = nn.Sequential(linear, nn.LayerNorm(features_dim), self.activation())
        self._features_dim, self.init = features_dim, init
        initialise(self.modules(), init)


class PaddedTorso(ConvTorso):
    """`torso="padded"`: the Nature network as Dopamine builds it, with padded convolutions and Xavier weights.

    :param features_dim: The width of the layer after the convolutions, which the streams share
    :param settings: `ConvTorso`'s other settings
    """

    hidden: ClassVar[list[int]] = []
    is_padded = True
    initialises_outputs = True

    def __init__(self, space: spaces.Box, features_dim: int = 512, init: str = "xavier", **settings: Any) -> None:
        super().__init__(space, init=init, **settings)
        self.linear = nn.Sequential(nn.Linear(self.features_dim, features_dim), self.activation())
        self._features_dim = features_dim
        initialise(self.linear, init)


class _Residual(nn.Sequential):
    def forward(self, images: Tensor) -> Tensor:
        return images + super().forward(images)


class ImpalaTorso(Torso):
    """`torso="impala"`: the deep residual network of "IMPALA" (2018). Its other settings are as in `ConvTorso`.

    :param width: Multiplies the channels of every layer
    :param pool: If given, a last max pooling shrinks the image to `pool` x `pool`
    """

    def __init__(
        self,
        observation_space: spaces.Box,
        width: float = 1,
        pool: int | None = None,
        norm: str = "none",
        activation: str = "relu",
        init: str = "default",
    ) -> None:
        channels, *sides = _image_shape(observation_space)
        # Layer norm follows the first convolution of a stage. Spectral norm goes on the residual ones.
        stem_norm, residual_norm = ("none", norm) if norm == "spectral" else (norm, "none")
        activate = nn.ReLU if activation == "relu" else ACTIVATIONS[activation]  # not in place: the input is reused
        layers: list[nn.Module] = []
        for out in (math.ceil(count * width) for count in _IMPALA_CHANNELS):
            layers += [*conv(stem_norm, channels, out, 3, 1, 1), nn.MaxPool2d(3, 2, 1)]
            for _ in range(2):
                first, second = (conv(residual_norm, out, out, 3, 1, 1) for _ in range(2))
                layers.append(_Residual(activate(), *first, activate(), *second))
            channels, sides = out, [(side + 1) // 2 for side in sides]
        layers.append(activate())
        if pool is not None:
            layers.append(nn.AdaptiveMaxPool2d(pool))
            sides = [pool, pool]
        super().__init__(observation_space, layers, channels * math.prod(sides), init)
        initialise(self.modules(), init)


class MlpTorso(BaseFeaturesExtractor):
    """`torso="mlp"`: fully connected layers on all parts of an observation, which the streams share.

    :param observation_space: Any that the model takes
    :param layers: The width of each layer
    :param norm: "layer" for a LayerNorm before each ReLU, or "none"
    """

    hidden: ClassVar[list[int]] = []

    def __init__(
        self, observation_space: spaces.Space, layers: Sequence[int] = (128, 128), norm: str = "layer"
    ) -> None:
        super().__init__(observation_space, layers[-1])
        self.keys, self.linear = list(by_key(observation_space)), nn.Sequential()
        for width, next_width in zip([spaces.flatdim(observation_space), *layers], layers, strict=False):
            norms = [nn.LayerNorm(next_width)] if norm == "layer" else []
            self.linear += nn.Sequential(nn.Linear(width, next_width), *norms, nn.ReLU())

    def forward(self, observations: PyTorchObs) -> Tensor:
        parts = [by_key(observations)[key] for key in self.keys]
        return self.linear(th.cat([part.reshape(part.shape[0], -1) for part in parts], dim=1))

    def state_operations(self, operations: Operations, source: str) -> str:
        return operations.chain(self.linear, operations.add("join", *self.keys))


SHAPED_TORSOS = (ItemsTorso, BoardTorso)  # which are built from the actions too
TORSOS: dict[str, type[BaseFeaturesExtractor]] = {
    "mlp": MlpTorso,
    "items": ItemsTorso,
    "board": BoardTorso,
    "nature": ConvTorso,
    "data_efficient": DataEfficientTorso,
    "compact": CompactTorso,
    "padded": PaddedTorso,
    "impala": ImpalaTorso,
}


def _margins(side: int, kernel: int, stride: int) -> tuple[int, int]:
    """Return the zeros before and after that make a convolution leave `side / stride`, rounded up."""
    total = max((math.ceil(side / stride) - 1) * stride + kernel - side, 0)
    return total // 2, total - total // 2


def _image_shape(space: spaces.Box) -> tuple[int, ...]:
    if len(space.shape or ()) != 3:
        raise ValueError(f"A convolutional network needs images, not {space}. Use MlpPolicy, and no torso.")
    return space.shape
