"""How fast each side has been over the last batches, for the log."""

from collections import deque
from statistics import fmean
from typing import NamedTuple

_WINDOW = 32  # batches


class Timing(NamedTuple):
    """Of one batch."""

    transitions: int
    playing: float  # seconds
    learning: float  # seconds of the learner, apart from waiting for actors
    age: int  # of its weights, in updates


class Rates:
    def __init__(self) -> None:
        self._recent: deque[Timing] = deque(maxlen=_WINDOW)

    def add(self, timing: Timing) -> None:
        self._recent.append(timing)

    def figures(self, actors: int) -> dict[str, object]:
        """Each rate is what that side could do if the other never made it wait."""
        if not self._recent:
            return {}
        transitions, playing, learning, age = map(fmean, zip(*self._recent, strict=True))
        rates = {"actors": actors * transitions / playing, "learner": transitions / learning}
        figures: dict[str, object] = {f"{side}_fps": round(rate) for side, rate in rates.items()}
        return figures | {"weights_age": round(age), "limit": min(rates, key=rates.__getitem__)}
