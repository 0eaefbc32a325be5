"""The Learner part: what the Trainer asks of a way to compute updates."""

from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple, Protocol

import numpy as np

from sb3_ndqn.common.spaces import Observation
from sb3_ndqn.learning.objective import Objective
from sb3_ndqn.replay.replay import Replay
from sb3_ndqn.settings import Augment

Afterwards = Callable[[], None]  # what is left to do on the thread that owns the replay
Update = Callable[[], Afterwards | None]


class UpdateRule(NamedTuple):
    objective: Objective
    max_grad_norm: float
    augment: Augment | Literal[False]


class Learner(Protocol):
    def updates(
        self, replay: Replay, count: int, batch_size: int, rule: UpdateRule, rng: np.random.Generator
    ) -> Iterator[Update]:
        """Draw the batches of `count` gradient steps, and yield functions that take those steps.

        Drawing never touches the online weights, and stepping never the replay, so two threads can share the work.
        """

    def sync_target(self, tau: float) -> None:
        """Move the target network the share `tau` of the way to the online one."""

    def publish(self) -> None:
        """Until the next call or `unpublish`, act on a copy of the weights as they are now."""

    def unpublish(self) -> None:
        """Act on the online weights themselves."""

    def acting_values(self, obs: Observation, rng: np.random.Generator) -> np.ndarray:
        """Each head's Q-values for the envs' observations, [envs, heads, A]."""
