"""Observations as the kernels take them: a flat row for each, of bytes for images and otherwise of floats.

A board is any other observation that goes through convolutions. Its row is the bytes of its floats.
"""

import numpy as np
from gymnasium import spaces

from sb3_ndqn.native.team import kernels
from sb3_ndqn.networks.inputs import InputLayer
from sb3_ndqn.networks.scales import INPUT_LIMIT
from sb3_ndqn.spaces.observations import by_key, from_keys, is_row_of_floats

NO_BACKGROUND = np.zeros(0, np.uint8)
_FEW_STATES = 1024
_STATES = np.arange(_FEW_STATES)


class RowMaker:
    """Does in NumPy what an InputLayer does in torch, but for the scaling of pixels, which the kernels do."""

    def __init__(self, inputs: InputLayer, has_convs: bool = False) -> None:
        self.are_images = bool(inputs.image_keys)
        self.are_boards = has_convs and not self.are_images
        self.are_bytes = self.are_images or self.are_boards
        self.width = inputs.flat_width * (4 if self.are_boards else 1)
        self.are_floats = (
            is_row_of_floats(from_keys(inputs.spaces)) and not inputs.coders
        )  # so that only the `units` change them
        self._inputs = inputs
        self.units = None if inputs.scale is None else (inputs.scale.mean.numpy(), inputs.scale.gain.numpy())

    def __call__(self, batch: object) -> np.ndarray | None:
        """Take arrays or CPU tensors. Return None if they are not in the space's usual form."""
        if self.are_images:
            return self._pixels(np.asarray(batch))
        parts = [self._floats(key, np.asarray(by_key(batch)[key])) for key in self._inputs.spaces]
        rows = parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)
        if rows.shape[1] != self._inputs.flat_width:
            return None
        if self.units is not None:
            rows = rows - self.units[0]  # before any rounding to float32
            rows *= self.units[1]
            np.maximum(np.minimum(rows, INPUT_LIMIT, out=rows), -INPUT_LIMIT, out=rows)
        rows = _writable(rows.astype(np.float32, copy=False))
        return rows.view(np.uint8) if self.are_boards else rows

    def background(self, rows: np.ndarray) -> np.ndarray:
        """Return what most of the images show at each pixel."""
        if self.are_boards:
            return np.zeros(self.width, np.uint8)
        if not self.are_images:
            return NO_BACKGROUND
        return find_background(rows) if len(rows) > 1 else rows[0]

    def shifted(self, rows: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """Move each image by its offsets. The background of `center_frames` stays where it is."""
        shape, centering = self._inputs.image_shape, self._inputs.centering
        still = np.zeros(shape) if centering is None else centering.background.numpy().round()
        shifted = np.empty_like(rows)
        kernels("shifts").shift(rows, still.astype(np.uint8).ravel(), *shape[1:], offsets, shifted)
        return shifted

    def _floats(self, key: str, part: np.ndarray) -> np.ndarray:
        rows, space = part.reshape(len(part), -1), self._inputs.spaces[key]
        if key in self._inputs.coders:
            return self._inputs.coders[key].in_numpy(rows)
        if isinstance(space, (spaces.Box, spaces.MultiBinary)):
            return rows
        if isinstance(space, spaces.Discrete) and space.n <= _FEW_STATES and rows.shape[1] == 1:
            flags = rows == _STATES[: space.n]  # which takes a quarter of the calls below
            if np.count_nonzero(flags) == len(rows):
                return flags
        sizes = np.ravel(space.nvec if isinstance(space, spaces.MultiDiscrete) else space.n)
        codes = rows.astype(np.int64)
        if np.count_nonzero(codes.view(np.uint64) >= sizes.astype(np.uint64)):
            found = f"{rows.min()} to {rows.max()}"
            raise ValueError(f"Observations must be whole numbers from 0, within {space}. Got {found}.")
        ends = np.add.accumulate(sizes)
        one_hot = np.zeros((len(rows), ends[-1]), np.float32)
        one_hot[np.arange(len(rows))[:, None], codes + (ends - sizes)] = 1
        return one_hot

    def _pixels(self, images: np.ndarray) -> np.ndarray | None:
        (channels, height, width), factor = self._inputs.image_shape, self._inputs.downscale
        if images.dtype != np.uint8:
            return None
        if factor > 1 and images.shape[1:] == (channels, height * factor, width * factor):
            bands = _writable(images).reshape(-1, factor, width * factor)
            images = np.empty((len(images), channels, height, width), np.uint8)
            kernels("pixels").shrink(bands, images.reshape(-1, width), np.empty(width * factor, np.int32))
        return _writable(images).reshape(len(images), -1) if images.shape[1:] == (channels, height, width) else None


def find_background(images: np.ndarray) -> np.ndarray:
    background, votes = np.empty((2, images.shape[1]), np.uint8)
    kernels("pixels").find_background(images, background, votes)
    return background


def _writable(array: np.ndarray) -> np.ndarray:
    """Return a writable array in C order, as Numba would compile the kernels again for any other kind."""
    return array if array.flags.carray else array.copy()
