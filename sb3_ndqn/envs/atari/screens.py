"""Turning an emulator's screens into SB3's frames: the maximum of two, in grey, shrunk."""

from functools import cache

import numpy as np
from ale_py import ALEInterface

from sb3_ndqn.aliases import StateDict
from sb3_ndqn.spaces.opencv import opencv

_COLOURS = 256
_BLOCK = 64  # the pixels that the kernels compare at once
_ALL = -1  # as the bits of a block
_TRIAL_SCREENS = 4


def screen_pair(ale: ALEInterface, size: int) -> "RgbPair | PalettePair":
    """Return two black screens. `take` copies ALE's screen to slot 0 or 1, and `frame` makes a frame of both."""
    return (PalettePair if _kernel_is_exact(*ale.getScreenDims(), size) else RgbPair)(ale, size)


def shrink(rgb: np.ndarray, size: int) -> np.ndarray:
    return _resize(_grey(rgb), size, size)


class RgbPair:
    """Converts whole screens, as SB3 does."""

    def __init__(self, ale: ALEInterface, size: int) -> None:
        self._ale, self._size = ale, size
        self._screens = np.zeros((2, *ale.getScreenDims(), 3), np.uint8)

    def take(self, slot: int) -> None:
        self._ale.getScreenRGB(self._screens[slot])

    def frame(self) -> np.ndarray:
        return shrink(np.maximum(*self._screens), self._size)

    def state_dict(self) -> StateDict:
        return {"screens": self._screens.copy()}

    def load_state_dict(self, state: StateDict) -> None:
        self._screens[:] = state["screens"]


class PalettePair:
    """Keeps screens as palette indices, which are far cheaper to fetch, and converts only the pixels that changed.

    ALE does not tell its palette, so each colour is read from the first screen that has it.
    """

    def __init__(self, ale: ALEInterface, size: int) -> None:
        from sb3_ndqn.native.kernels.screens import copy_changes  # which imports Numba

        height, width = ale.getScreenDims()
        self._ale, self._copy_changes = ale, copy_changes
        self._fetched = np.zeros((height, width), np.uint8)
        self._flat = self._fetched.reshape(-1)
        self._screens = np.zeros((2, height * width), np.uint8)
        self._palette = np.zeros((_COLOURS, 3), np.uint8)
        self._known = np.arange(_COLOURS) == 0  # index 0 is black
        self._shrinker = _Shrinker(height, width, size)

    def take(self, slot: int) -> None:
        self._ale.getScreen(self._fetched)
        if self._copy_changes(self._flat, self._screens, slot, self._known, self._shrinker.changed):
            new = ~self._known[self._fetched]
            colours, firsts = np.unique(self._fetched[new], return_index=True)
            self._learn(colours, self._ale.getScreenRGB()[new][firsts])

    def frame(self) -> np.ndarray:
        return self._shrinker.update(self._screens)

    def state_dict(self) -> StateDict:
        colours = np.flatnonzero(self._known)
        return {"screens": self._screens.copy(), "colours": colours, "rgb": self._palette[colours]}

    def load_state_dict(self, state: StateDict) -> None:
        self._screens[:] = state["screens"]
        self._learn(state["colours"], state["rgb"])
        self._shrinker.changed[:] = _ALL

    def _learn(self, colours: np.ndarray, rgb: np.ndarray) -> None:
        self._palette[colours], self._known[colours] = rgb, True
        greys = _grey(np.maximum(rgb[:, None], self._palette))
        self._shrinker.grey_of_pair[colours], self._shrinker.grey_of_pair[:, colours] = greys, greys.T


class _Shrinker:
    """A frame, and the arrays with which the kernel keeps it up to date."""

    def __init__(self, height: int, width: int, size: int) -> None:
        from sb3_ndqn.native.kernels.screens import update_frame

        self._update_frame = update_frame
        self.changed = np.zeros(height * width // _BLOCK, np.int64)  # a bit for each pixel of the screen
        self.grey_of_pair = np.zeros((_COLOURS, _COLOURS), np.uint8)
        self._frame = np.zeros((size, size), np.uint8)
        grey, stale = np.zeros((height, width), np.uint8), np.zeros((size, size + 1), bool)
        self._arrays = self.changed, self.grey_of_pair, grey, *_taps(height, size), *_taps(width, size), stale

    def update(self, screens: np.ndarray) -> np.ndarray:
        self._update_frame(screens, self._frame, *self._arrays)
        return self._frame


def _grey(rgb: np.ndarray) -> np.ndarray:
    return opencv().cvtColor(rgb, opencv().COLOR_RGB2GRAY)


def _resize(image: np.ndarray, width: int, height: int) -> np.ndarray:
    return opencv().resize(image, (width, height), interpolation=opencv().INTER_AREA)


@cache
def _taps(length: int, size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return, along one axis, each output's first input, its weights from there on, and each input's two outputs."""
    matrix = _resize(np.eye(length, dtype=np.float32), size, length)  # OpenCV's own weights, as [input, output]
    used = matrix > 0
    count = used.sum(axis=0).max()
    firsts = np.minimum(used.argmax(axis=0), length - count)
    weights = matrix[firsts[:, None] + np.arange(count), np.arange(size)[:, None]]
    outputs = np.stack([used.argmax(axis=1), size - 1 - used[:, ::-1].argmax(axis=1)], axis=1)
    return firsts.astype(np.uint32), np.ascontiguousarray(weights), outputs.astype(np.uint32)


@cache
def _kernel_is_exact(height: int, width: int, size: int) -> bool:
    """Try the kernel against OpenCV, which has other ways to enlarge and for whole factors, and may round otherwise."""
    if size > min(height, width) or height % size == width % size == 0 or height * width % _BLOCK:
        return False
    import numba

    if numba.config.DISABLE_JIT:
        return False
    shrinker = _Shrinker(height, width, size)
    shrinker.grey_of_pair[:] = np.arange(_COLOURS)
    for noise in np.random.default_rng(0).integers(_COLOURS, size=(_TRIAL_SCREENS, height, width), dtype=np.uint8):
        shrinker.changed[:] = _ALL
        if not np.array_equal(shrinker.update(np.stack([noise.ravel()] * 2)), _resize(noise, size, size)):
            return False
    return True
