"""The shifts of `augment`, on images of bytes. An image is flat, with one channel after another."""

import numpy as np

from sb3_ndqn.native.kernels.compiling import entry_point, kernel


@entry_point
def shift(
    images: np.ndarray, still: np.ndarray, height: int, width: int, offsets: np.ndarray, shifted: np.ndarray
) -> None:
    """Move each image's differences from the image `still` up and left by its offsets, and repeat their edge."""
    for row in range(len(images)):
        image, to, up, left = images[row], shifted[row], offsets[row, 0], offsets[row, 1]
        step = up * width + left
        for at in range(max(-step, 0), len(image) - max(step, 0)):  # one long loop is fast, but wrong at the edges
            _move(image, still, at + step, to, at)
        _repeat_edges(image, still, height, width, up, left, to)


@kernel
def _repeat_edges(
    image: np.ndarray, still: np.ndarray, height: int, width: int, up: int, left: int, to: np.ndarray
) -> None:
    """Fill the pixels whose source would lie outside the image."""
    first, end = (0, -left) if left < 0 else (width - left, width)
    for plane in range(0, len(image), height * width):
        for y in range(height):
            line = min(max(y + up, 0), height - 1)
            for x in range(first, end) if line == y + up else range(width):
                column = min(max(x + left, 0), width - 1)
                _move(image, still, plane + line * width + column, to, plane + y * width + x)


@kernel
def _move(image: np.ndarray, still: np.ndarray, source: int, to: np.ndarray, at: int) -> None:
    difference = np.int16(np.int16(image[np.uint64(source)]) - np.int16(still[np.uint64(source)]))
    grey = np.int16(np.int16(still[np.uint64(at)]) + difference)
    to[np.uint64(at)] = min(max(grey, np.int16(0)), np.int16(255))
