"""The options that guide exploration. Each may steer the choice of actions, and add notes to the replay."""

from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import DTypeLike
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.preprocessing import is_image_space

from sb3_ndqn.acting.counts import HashedCounts, PseudoCounts
from sb3_ndqn.acting.e_values import EValues
from sb3_ndqn.aliases import StateDict
from sb3_ndqn.spaces.observations import Observation
from sb3_ndqn.transition import Transition

_COUNT_FLOOR = 0.01


class Guide:
    """The base class of guides. One that counts visits keeps all its state in `counter`."""

    name: str  # a saved state is loaded only into a guide of the same name
    steers = False
    counter: Any

    def columns(self) -> dict[str, tuple[tuple[int, ...], DTypeLike]]:
        """Return the shape and type of each note that `observe` makes on a transition."""
        return {}

    def steer(self, q_values: np.ndarray, obs: Observation, progress: float) -> np.ndarray:
        """Return the values to act on. [envs, heads, A] -> [envs, 1, A]."""
        return q_values

    def observe(self, step: Transition, rng: np.random.Generator) -> Transition:
        """Learn from a step. Return the step with this guide's notes."""
        raise NotImplementedError

    def log(self, logger: Logger, step: Transition, progress: float) -> None:
        """Record what users may want to follow."""

    def restart(self, n_envs: int, rng: np.random.Generator) -> None:
        """Note that every env was reset."""

    def state_dict(self) -> StateDict:
        return self.counter.state_dict()

    def load_state_dict(self, state: StateDict) -> None:
        self.counter.load_state_dict(state)


class Bootstrap(Guide):
    """Each episode follows one head, as in "Deep Exploration via Bootstrapped DQN" (2016)."""

    name, steers = "ensemble", True

    def __init__(self, heads: int, mask_probability: float) -> None:
        self._heads, self._mask_probability = heads, mask_probability
        self.followed = np.zeros(0, np.int64)

    def columns(self) -> dict[str, tuple[tuple[int, ...], DTypeLike]]:
        return {"left_out": ((self._heads,), bool)} if self._mask_probability < 1 else {}

    def steer(self, q_values: np.ndarray, obs: Observation, progress: float) -> np.ndarray:
        return q_values[np.arange(len(q_values)), self.followed, None]

    def observe(self, step: Transition, rng: np.random.Generator) -> Transition:
        if step.dones.any():
            self.followed = np.where(step.dones, rng.integers(self._heads, size=len(step.dones)), self.followed)
        return step._replace(left_out=self.left_out(len(step.dones), rng))

    def left_out(self, count: int, rng: np.random.Generator) -> np.ndarray | None:
        """Draw which heads skip each of `count` transitions. None means that all heads learn from all."""
        return None if self._mask_probability == 1 else rng.random((count, self._heads)) >= self._mask_probability

    def restart(self, n_envs: int, rng: np.random.Generator) -> None:
        self.followed = rng.integers(self._heads, size=n_envs)

    def state_dict(self) -> StateDict:
        return {"followed": self.followed}

    def load_state_dict(self, state: StateDict) -> None:
        self.followed = state["followed"]


class _WithEValues(Guide):
    counter: EValues

    def restart(self, n_envs: int, rng: np.random.Generator) -> None:
        self.counter.restart()


class LLL(_WithEValues):
    """Acts on Q - T log(-log E)."""

    steers = True

    def __init__(
        self, space: spaces.Space, actions: int, temperature: float, final_temperature: float, **settings: Any
    ) -> None:
        self.name = f"lll, {settings['bins']} bins"
        self.counter = EValues(space, actions, **settings)
        self._temperatures = temperature, final_temperature
        self._one_visit = -np.log1p(-settings["learning_rate"])

    def temperature(self, progress: float) -> float:
        return float(np.interp(progress, (0, 1), self._temperatures))

    def steer(self, q_values: np.ndarray, obs: Observation, progress: float) -> np.ndarray:
        temperature, steered = self.temperature(progress), np.empty(q_values.shape)
        # Envs in the same state would all make the same choice, so each counts those before it as visits.
        claimed: dict[bytes, np.ndarray] = {}
        for env, counts in enumerate(self.counter.counts(obs)):
            counts = claimed.setdefault(q_values[env].tobytes() + counts.tobytes(), counts)
            steered[env] = q_values[env] - temperature * np.log(counts)
            counts[steered[env].argmax()] += self._one_visit
        return steered

    def observe(self, step: Transition, rng: np.random.Generator) -> Transition:
        self.counter.visit(step.obs, step.actions, step.dones, step.timeouts)
        return step

    def log(self, logger: Logger, step: Transition, progress: float) -> None:
        logger.record("rollout/temperature", self.temperature(progress))


class Bonus(Guide):
    beta: float

    def counts(self, step: Transition) -> np.ndarray:
        raise NotImplementedError

    def bonuses(self, step: Transition) -> np.ndarray:
        return (self.beta / np.sqrt(self.counts(step) + _COUNT_FLOOR)).astype(np.float32)

    def columns(self) -> dict[str, tuple[tuple[int, ...], DTypeLike]]:
        return {"bonuses": ((), np.float32)}

    def observe(self, step: Transition, rng: np.random.Generator) -> Transition:
        return step._replace(bonuses=self.bonuses(step))

    def log(self, logger: Logger, step: Transition, progress: float) -> None:
        logger.record_mean("rollout/bonus", float(np.mean(step.bonuses)))  # type: ignore[arg-type]


class CountBonus(Bonus):
    """Pays for the state that a step arrives in."""

    def __init__(self, space: spaces.Space, beta: float, bins: int) -> None:
        self.name, self.beta = f"counts, {bins} bins", beta
        self.counter = PseudoCounts(space) if is_image_space(space) else HashedCounts(space, bins)

    def counts(self, step: Transition) -> np.ndarray:
        return self.counter.visit(step.next_obs)


class EValueBonus(Bonus, _WithEValues):
    """Pays for the action that a step took. Without `actions`, it pays for the state that the step arrives in."""

    def __init__(self, space: spaces.Space, actions: int | None, beta: float, **settings: Any) -> None:
        self.name, self.beta = f"e_values, {settings['bins']} bins", beta
        self.counter = EValues(space, actions or 1, **settings)
        self._by_state = actions is None

    def counts(self, step: Transition) -> np.ndarray:
        obs, actions = (step.next_obs, np.zeros(len(step.dones), int)) if self._by_state else (step.obs, step.actions)
        return self.counter.visit(obs, actions, step.dones, step.timeouts)
