"""The interface of whatever plays the steps that a run learns from."""

from typing import NamedTuple, Protocol

import numpy as np
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import VecEnv

from sb3_ndqn.spaces.observations import Observation
from sb3_ndqn.transition import Infos, Transition


class Outcome(NamedTuple):
    """What a step gave. Envs whose episode ended have been reset, and show their new first observation."""

    obs: Observation
    rewards: np.ndarray
    dones: np.ndarray
    infos: Infos


class Turn(NamedTuple):
    """A step that another process has played: the observation at its start, and the actions that were chosen."""

    obs: Observation
    stored_obs: Observation
    actions: np.ndarray  # counted from 0
    values: np.ndarray | None  # as in `Player.last_values`
    is_after_gap: bool  # whether the step before was of other episodes


class EnvFailedError(RuntimeError):
    """A process that plays the env has died, or its copies in other processes keep failing."""


class Source(Protocol):
    """Plays steps. `step` and `collect` are apart, as SB3's callbacks see each outcome first and may change it."""

    env: VecEnv

    @property
    def stores_raw(self) -> bool:
        """Whether transitions hold the observations from before normalisation."""

    def turn(self) -> Turn | None:
        """Return the next step, if the source chooses its own actions. `step` then gives its outcome."""
        return None

    def masks(self, obs: Observation) -> np.ndarray | None:
        """Return the legal actions where the envs stand, [envs, A], if they have masks."""

    def step(self, actions: np.ndarray) -> Outcome:
        """Step the envs with actions in the form of their own action space."""

    def collect(
        self, obs: Observation, actions: np.ndarray, outcome: Outcome, step: int
    ) -> tuple[Transition, Observation]:
        """Return the transition from `obs`, and the `obs` of the next one. `step` is for error messages."""

    def log(self, logger: Logger) -> None:
        """Record what users may want to follow."""
        return
