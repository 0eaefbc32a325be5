"""Random shifts of image batches, as in "Image Augmentation Is All You Need" (2021)."""

import numpy as np
import torch as th
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import Tensor
from torch.nn import functional as F

from sb3_ndqn.networks import torch_private
from sb3_ndqn.spaces.observations import by_key, from_keys


def shift(images: Tensor, offsets: np.ndarray, limit: int) -> Tensor:
    """Move each image up and left by its offsets, and repeat the edge. [B, C, H, W], [B, 2] -> [B, C, H, W]."""
    height, width = images.shape[2:]
    padded = F.pad(images, (limit,) * 4, mode="replicate")
    corners = (offsets + limit).tolist()
    crops = [image[:, y : y + height, x : x + width] for image, (y, x) in zip(padded, corners, strict=True)]
    shifted = th.empty_like(images)  # in the same memory layout
    torch_private.copy_each(shifted.unbind(), crops)
    return shifted


def draw_offsets(count: int, limit: int, rng: np.random.Generator) -> np.ndarray:
    return rng.integers(-limit, limit + 1, (count, 2))


def random_shifts(inputs: PyTorchObs, keys: list[str], limit: int, rng: np.random.Generator) -> PyTorchObs:
    """Shift the images under `keys` by up to `limit` pixels each way. The frames of a stack move together."""
    parts = by_key(inputs)
    shifted = {key: shift(parts[key], draw_offsets(len(parts[key]), limit, rng), limit) for key in keys}
    return from_keys(parts | shifted)
