"""A callback for Zoo runs that are given a time, and not a number of steps."""

import time

from stable_baselines3.common.callbacks import BaseCallback


class Deadline(BaseCallback):
    def __init__(self, minutes: float) -> None:
        super().__init__()
        self._end = time.monotonic() + 60 * minutes

    def _on_step(self) -> bool:
        return time.monotonic() < self._end
