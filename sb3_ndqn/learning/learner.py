"""The Learner part: what the Trainer asks of a way to compute updates."""

from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple, Protocol

import numpy as np
from torch import nn

from sb3_ndqn.aliases import StateDict
from sb3_ndqn.config.kinds import Augment
from sb3_ndqn.devices import Download
from sb3_ndqn.learning.objective import Objective
from sb3_ndqn.replay.replay import Replay
from sb3_ndqn.spaces.observations import Observation
from sb3_ndqn.transition import Cells


class Report(NamedTuple):
    """An update's errors, on their way to the sampler."""

    cells: Cells
    errors: np.ndarray | Download


Update = Callable[[], Report | None]


class UpdateRule(NamedTuple):
    objective: Objective
    max_grad_norm: float
    augment: Augment | Literal[False]


class Learner(Protocol):
    def why_torch(self, rule: UpdateRule) -> str | None:
        """Why updates by this rule would run on torch, or None if the compiled kernels take them.

        It looks at the networks and the optimiser afresh, so ask before each call of `updates`.
        """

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

    def quick_values(self, network: nn.Module, obs: Observation) -> tuple[np.ndarray, bool] | None:
        """If it has a quicker way than torch's: a user's Q-values as [B, A], and whether `obs` was a batch."""

    def state_dict(self) -> StateDict:
        """The published weights. The others are the policy's."""

    def load_state_dict(self, state: StateDict) -> None: ...
