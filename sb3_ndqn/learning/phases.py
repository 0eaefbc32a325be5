"""Where the time of training goes."""

from time import perf_counter

PHASES = ("act", "env", "callbacks", "store", "sample", "update")


class PhaseClock:
    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self.seconds = dict.fromkeys(PHASES, 0.0)
        self._last = perf_counter()

    def lap(self, phase: str) -> None:
        """Charge `phase` with the time since the previous lap."""
        now = perf_counter()
        self.seconds[phase] += now - self._last
        self._last = now
