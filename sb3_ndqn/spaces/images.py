"""Pixel operations on uint8 arrays, through OpenCV."""

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space_channels_first

from sb3_ndqn.spaces.opencv import opencv


def shrunk_space(space: spaces.Space, factor: int) -> spaces.Space:
    """Return the space of channel-first images after `shrink`."""
    if factor == 1:
        return space
    assert space.shape is not None
    channels, height, width = space.shape
    return spaces.Box(0, 255, (channels, height // factor, width // factor), np.uint8)


def shrink(images: np.ndarray, factor: int) -> np.ndarray:
    """Average each square of `factor` x `factor` pixels. [B, C, H, W] -> [B, C, H / factor, W / factor]."""
    cv2 = opencv()
    batch, channels, height, width = images.shape
    height, width = height // factor, width // factor
    # No square straddles two images, so one call shrinks them all as a single tall image.
    interleaved = images.transpose(0, 2, 3, 1)
    if interleaved.flags.c_contiguous and channels <= 4:
        tall: np.ndarray = interleaved.reshape(-1, width * factor, channels)
        small = cv2.resize(tall, (width, batch * height), interpolation=cv2.INTER_AREA)
        return small.reshape(batch, height, width, channels).transpose(0, 3, 1, 2)
    tall = images.reshape(-1, width * factor)
    small = cv2.resize(tall, (width, batch * channels * height), interpolation=cv2.INTER_AREA)
    return small.reshape(batch, channels, height, width)


def newest_frames(images: np.ndarray, space: spaces.Space, side: int) -> np.ndarray:
    """Return each stack's last frame, grey and resized. Channels in threes count as colours. -> [B, side, side]."""
    cv2 = opencv()
    stacks = images if is_image_space_channels_first(space) else images.transpose(0, 3, 1, 2)  # type: ignore[arg-type]
    frames = stacks[:, -1] if stacks.shape[1] % 3 else stacks[:, -3:].mean(axis=1, dtype=np.float32).astype(np.uint8)
    return np.stack([cv2.resize(frame, (side, side), interpolation=cv2.INTER_AREA) for frame in frames])


def channels_last(images: np.ndarray) -> np.ndarray:
    """Return the same [B, C, H, W], with the channels adjacent in memory as fast convolutions want."""
    batch, channels, height, width = images.shape
    if images.dtype == np.uint8 and 1 < channels <= 4:
        planes = images.reshape(batch, channels, -1).swapaxes(0, 1)
        merged = opencv().merge(list(planes))  # ten times NumPy's speed
    else:
        merged = np.ascontiguousarray(images.transpose(0, 2, 3, 1))
    return merged.reshape(batch, height, width, channels).transpose(0, 3, 1, 2)
