"""Random shifts of image batches, as in "Image Augmentation Is All You Need" (2021)."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch as th
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import Tensor
from torch.nn import functional as F

from sb3_ndqn.config.kinds import Augment
from sb3_ndqn.networks import torch_private
from sb3_ndqn.spaces.observations import by_key, from_keys

Move = Callable[[Any], Any]  # `Shifts.apply`, with its keys and generator given


def shift(images: Tensor, offsets: np.ndarray, limit: int) -> Tensor:
    """Move each image up and left by its offsets, and repeat the edge. [B, C, H, W], [B, 2] -> [B, C, H, W]."""
    height, width = images.shape[2:]
    padded = F.pad(images, (limit,) * 4, mode="replicate")
    corners = (offsets + limit).tolist()
    crops = [image[:, y : y + height, x : x + width] for image, (y, x) in zip(padded, corners, strict=True)]
    shifted = th.empty_like(images)  # in the same memory layout
    torch_private.copy_each(shifted.unbind(), crops)
    return shifted


class Shifts(NamedTuple):
    """Moves a `share` of a batch's images by up to `limit` pixels each way. The frames of a stack move together."""

    limit: int
    share: float

    def offsets(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Draw the offsets of `count` images. [count, 2]."""
        is_moved = rng.random((count, 1)) < self.share
        return is_moved * rng.integers(-self.limit, self.limit + 1, (count, 2))

    def apply(self, inputs: PyTorchObs, keys: list[str], rng: np.random.Generator) -> PyTorchObs:
        """Shift the images under `keys`."""
        parts = by_key(inputs)
        shifted = {key: shift(parts[key], self.offsets(len(parts[key]), rng), self.limit) for key in keys}
        return from_keys(parts | shifted)


def shifts_of(augment: Augment) -> Shifts | None:
    """Return the shifts that the option `augment` asks for, or None if it is off."""
    return Shifts(augment["shift"], augment["share"]) if augment else None
