"""Keeping out of the replay the steps that a vector env spends on resets."""

from collections import deque
from copy import copy

import numpy as np

from sb3_ndqn.envs.adapters.gym_vector import PHASE, RESETTING, RUNNING, TRUNCATED
from sb3_ndqn.transition import Transition, joined, map_fields

_MAX_LEAD = 1000  # steps. An env that is further ahead of the slowest has its next episode left out.


class Realigner:
    """Holds each env's steps until all the others have one too, as the replay takes a step of every env at once."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        """Drop the steps that wait, as the envs have been reset."""
        self._waiting: list[deque[Transition]] = []
        self._too_far_ahead: set[int] = set()

    def to_store(self, transition: Transition) -> Transition | None:
        if PHASE not in transition.infos[0]:
            return transition
        self._waiting = self._waiting or [deque() for _ in transition.infos]
        for index, (info, queue) in enumerate(zip(transition.infos, self._waiting, strict=True)):
            if info[PHASE] == RESETTING:
                (self._too_far_ahead.add if len(queue) > _MAX_LEAD else self._too_far_ahead.discard)(index)
            elif index not in self._too_far_ahead:
                step = map_fields(copy, transition.take(slice(index, index + 1)))
                if info[PHASE] != RUNNING:
                    last = info | {"TimeLimit.truncated": info[PHASE] == TRUNCATED}
                    step = step._replace(dones=np.ones(1, bool), infos=[last])
                queue.append(step)
        if not all(self._waiting):
            return None
        row = joined([queue.popleft() for queue in self._waiting])
        return row._replace(infos=list(row.infos))
