"""Ape-X's ladder: each actor explores at a rate of its own, from 0.4 down to 0.4⁸."""

from typing import NamedTuple

_TOP, _STEEPNESS = 0.4, 7
_NEARLY_GREEDY = 0.01


class Rung(NamedTuple):
    epsilon: float
    explores: bool  # so much more than the schedule that its games say little about the model


def rung(rank: int, count: int, scheduled: float) -> Rung:
    """No actor explores less than the schedule says, and one that is alone follows it."""
    own = _TOP ** (1 + _STEEPNESS * rank / (count - 1)) if count > 1 else 0.0
    return Rung(max(own, scheduled), own > max(scheduled, _NEARLY_GREEDY))
