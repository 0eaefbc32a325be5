"""The Source part."""

from typing import NamedTuple, Protocol

import numpy as np

from sb3_ndqn.common.spaces import Observation
from sb3_ndqn.common.transition import Infos, Transition


class Outcome(NamedTuple):
    """What a step gave. Envs whose episode ended have been reset, and show their new first observation."""

    obs: Observation
    rewards: np.ndarray
    dones: np.ndarray
    infos: Infos


class Source(Protocol):
    """Stepping and collecting are apart, as SB3's callbacks see each outcome first and may change it."""

    @property
    def stores_raw(self) -> bool:
        """Whether transitions hold the observations from before normalisation."""

    def masks(self, obs: Observation) -> np.ndarray | None:
        """The legal actions where the envs stand, [envs, A], if they have masks."""

    def step(self, actions: np.ndarray) -> Outcome:
        """Take the env's own actions."""

    def collect(
        self, obs: Observation, actions: np.ndarray, outcome: Outcome, step: int
    ) -> tuple[Transition, Observation]:
        """The transition from `obs`, and the `obs` of the next one. `step` is for error messages."""
