"""Schedules given as points: a value at each of some steps, with straight lines between them."""

from collections.abc import Mapping

import numpy as np

from sb3_ndqn.config.values import Whole, check

Points = tuple[tuple[int, float], ...]
_MAX_POINTS = 1000


def as_points(kind: object, name: str, value: object) -> Points:
    """From a number of that `kind`, a dict from step to such a number, or a list of [step, number]."""
    pairs = list(value.items()) if isinstance(value, Mapping) else value
    if not isinstance(pairs, list | tuple):
        return ((0, check(kind, name, value)),)
    if not 0 < len(pairs) <= _MAX_POINTS or not all(isinstance(p, list | tuple) and len(p) == 2 for p in pairs):
        raise ValueError(f"A schedule for {name} needs 1 to {_MAX_POINTS:,} points, as in {{0: 0.1, 50000: 0.01}}.")
    steps = [check(Whole, f"A step in the schedule for {name}", step) for step, _ in pairs]
    if steps != sorted(set(steps)):
        raise ValueError(f"The steps in the schedule for {name} must rise. Got {steps}.")
    return tuple((step, check(kind, name, own)) for step, (_, own) in zip(steps, pairs, strict=True))


def value_at(schedule: Points, step: int) -> float:
    steps, values = zip(*schedule, strict=True)
    return float(np.interp(step, steps, values))
