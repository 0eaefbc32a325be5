"""From observations as they are stored to the floats that a features extractor takes."""

from typing import Any, cast

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space, preprocess_obs
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import Tensor, nn
from torch.nn import functional as F

from sb3_ndqn.aliases import Settings
from sb3_ndqn.networks.augment import Move
from sb3_ndqn.networks.cell_codes import coded_space, grids_of
from sb3_ndqn.networks.coders import space_after
from sb3_ndqn.networks.layers import ShapedTorso
from sb3_ndqn.networks.scales import InputScale
from sb3_ndqn.spaces.images import shrunk_space
from sb3_ndqn.spaces.masks import KEY as MASK_KEY
from sb3_ndqn.spaces.observations import by_key, from_keys

_CENTERED_SCALE = 64.0  # grey levels per unit: about the contrast of a small sprite


class Centering(nn.Module):
    """Subtracts the background, which otherwise drowns the few pixels that move."""

    background: Tensor
    fitted: Tensor

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.register_buffer("background", th.zeros(1, *shape).contiguous(memory_format=th.channels_last))
        self.register_buffer("fitted", th.tensor(False))

    def fit(self, pixels: Tensor) -> None:
        self.background.copy_(pixels.mean(dim=0))  # sticky Pong learns more slowly with the median
        self.fitted.fill_(True)

    def forward(self, pixels: Tensor) -> Tensor:
        return pixels.sub_(self.background).mul_(1 / _CENTERED_SCALE)

    def moved(self, pixels: Tensor, move: Move) -> Tensor:
        """Move what differs from the background, and return whole grey levels from 0 to 255."""
        still = self.background.round()
        return (still + move(pixels - still)).clamp(0, 255)


class InputLayer(nn.Module):
    """SB3's preprocessing, with images in the layout that convolutions run fastest on."""

    def __init__(
        self, space: spaces.Space, normalize_images: bool, options: Settings, torso: nn.Module | None = None
    ) -> None:
        super().__init__()
        self.memory_format = th.channels_last
        self.spaces = by_key(space)
        self.coders = grids_of(space) if options["cell_codes"] else {}
        if isinstance(torso, ShapedTorso):
            self.coders = torso.coders(options["autoscale"])
        for index, coder in enumerate(self.coders.values()):  # a key may not be a valid name
            self.add_module(f"coder_{index}", coder)
        small = space_after(self.coders, space) if self.coders else shrunk_space(space, options["downscale"])
        self.shapes = {key: part.shape or () for key, part in by_key(small).items()}
        self.image_keys = {key for key, part in by_key(small).items() if is_image_space(part)}
        self._normalize_images = normalize_images
        self.downscale = options["downscale"]
        self._full_shape = space.shape
        self.image_shape, self.flat_width = small.shape or (), spaces.flatdim(small)
        self.centering = Centering(self.image_shape) if options["center_frames"] else None
        rest = {key: part for key, part in by_key(small).items() if key not in self.image_keys}
        unscaled = {*self.coders, MASK_KEY}
        scaled = [key for key, part in rest.items() if isinstance(part, spaces.Box) and key not in unscaled]
        self.scale = InputScale(rest, scaled) if options["autoscale"] and scaled else None

    def forward(self, obs: PyTorchObs, move: Move | None = None) -> PyTorchObs:
        if move is not None and self.centering is not None:
            pixels = self.pixels(cast(Tensor, obs))  # `center_frames` takes no Dict
            return self.centering(self.centering.moved(pixels, move))
        converted = from_keys({key: self._convert(key, part) for key, part in by_key(obs).items()})
        return converted if move is None else move(converted)

    @property
    def scales(self) -> list[InputScale]:
        """All that `autoscale` fits here."""
        return [module for module in self.modules() if isinstance(module, InputScale)]

    def fit(self, batch: dict[str, np.ndarray]) -> None:
        """Move the `scales` toward the statistics of a batch."""
        if self.scale is not None:
            self.scale.fit({key: batch[key] for key in self.scale.places})
        for key, coder in self.coders.items():
            coder.fit(batch[key])

    def pixels(self, images: Tensor) -> Tensor:
        """Return the grey levels as floats. Images at full size are shrunk as the replay shrinks them."""
        pixels = images.contiguous(memory_format=self.memory_format).to(th.float32, copy=True)
        if self.downscale > 1 and images.shape[1:] == self._full_shape:
            return F.avg_pool2d(pixels, self.downscale).add_(0.5).floor_()
        return pixels

    def centre_and_scale(self) -> tuple[Tensor | None, float]:
        """For an image, `forward` gives (pixels - centre) * scale. The centre is [H, W, C], or None for 0."""
        if self.centering is not None:
            return self.centering.background[0].permute(1, 2, 0), 1 / _CENTERED_SCALE
        return None, 1 / 255 if self._normalize_images else 1.0

    def _convert(self, key: str, obs: Tensor) -> Any:
        if key in self.coders:
            return self.coders[key](obs)
        if self.scale is not None and key in self.scale.places:
            return self.scale(obs, key)
        if key not in self.image_keys:
            return preprocess_obs(obs, self.spaces[key], normalize_images=False)
        pixels = self.pixels(obs)
        if self.centering is not None:
            return self.centering(pixels)
        return pixels.div_(255.0) if self._normalize_images else pixels


def extractor_space(space: spaces.Space, options: Settings) -> spaces.Space:
    """Return the space for which a features extractor is built."""
    return coded_space(space) if options["cell_codes"] else shrunk_space(space, options["downscale"])


def blank_batch(space: spaces.Space, rows: int, device: th.device) -> PyTorchObs:
    """Return observations of zeros, in the shapes and types that the replay gives."""
    blanks = {key: np.zeros((rows, *(part.shape or (1,))), part.dtype) for key, part in by_key(space).items()}
    return from_keys({key: th.from_numpy(blank).to(device) for key, blank in blanks.items()})
