"""Raw copies of the frames that a replay still needs, so that a batch is read with one call."""

import numpy as np

_FIRST_FRAMES = 256
_GROWTH = 1.25


class DecodedFrames:
    """A ring for each env. Frames have the numbers that their log gives them."""

    def __init__(self, n_envs: int, frame_bytes: int) -> None:
        # Envs come second, so that the part that is in use lies together, and the rest takes no memory.
        self._ring = np.zeros((_FIRST_FRAMES, n_envs, frame_bytes), np.uint8)
        self._oldest = [0] * n_envs

    def put(self, env: int, number: int, frame: bytes) -> None:
        if number - self._oldest[env] >= len(self._ring):
            self._grow()
        self._ring[number % len(self._ring), env].data[:] = frame

    def release(self, oldest: list[int]) -> None:
        """Each env's frames before these may be overwritten."""
        self._oldest = oldest

    def read(self, envs: np.ndarray, starts: np.ndarray, count: int) -> np.ndarray:
        """[len(envs), count, frame_bytes]."""
        length, n_envs, size = self._ring.shape
        slots = (starts[:, None] + np.arange(count)) % length * n_envs + envs[:, None]
        return self._ring.reshape(-1, size).take(slots, axis=0)

    def _grow(self) -> None:
        old = self._ring
        self._ring = np.zeros((int(len(old) * _GROWTH), *old.shape[1:]), np.uint8)
        for env, oldest in enumerate(self._oldest):
            numbers = np.arange(oldest, oldest + len(old))
            self._ring[numbers % len(self._ring), env] = old[numbers % len(old), env]
