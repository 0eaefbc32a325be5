"""A callback for runs that are given a time, and not a number of steps."""

import time

from stable_baselines3.common.callbacks import BaseCallback


class Deadline(BaseCallback):
    """Stops training this many seconds after it was built. With `cpu`, they are seconds of CPU time."""

    def __init__(self, seconds: float, cpu: bool = False) -> None:
        super().__init__()
        self.cpu = cpu
        self.end = self._now() + seconds

    def _now(self) -> float:
        return time.process_time() if self.cpu else time.monotonic()

    def _on_step(self) -> bool:
        return self._now() < self.end
