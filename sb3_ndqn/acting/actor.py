"""The Actor part: choosing actions in training."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from sb3_ndqn.acting.epsilon import Explorer
from sb3_ndqn.acting.guides import Guide
from sb3_ndqn.aliases import StateDict
from sb3_ndqn.spaces.actions import Actions
from sb3_ndqn.spaces.observations import Observation
from sb3_ndqn.transition import Transition

# Each head's Q-values for the envs' observations, [envs, heads, A]. The generator is for noise.
Values = Callable[[Observation, np.random.Generator], np.ndarray]


class Exploring(NamedTuple):
    """Where the schedules of exploration stand."""

    epsilon: float
    progress: float  # from 0 to 1 over the share of the run that `exploration_fraction` gives, and beyond 1 after it


class Actor:
    def __init__(self, values: Values, actions: Actions, n_envs: int, max_repeat: int, guides: list[Guide]) -> None:
        self.guides = guides
        self.last_values: np.ndarray | None = None  # of this step's legal actions, unless all envs acted at random
        self._values, self._actions, self._n_envs = values, actions, n_envs
        self._explorer = Explorer(actions.flat, n_envs, max_repeat, np.random.default_rng(0))

    @property
    def rng(self) -> np.random.Generator:
        return self._explorer.rng

    @property
    def max_q(self) -> np.ndarray | None:
        """Each env's best value in `last_values`."""
        if (values := self.last_values) is None:
            return None
        return (values[:, 0] if values.shape[1] == 1 else values.mean(axis=1)).max(axis=1)

    @property
    def steers(self) -> bool:
        """Whether more than epsilon decides on an action."""
        return any(guide.steers for guide in self.guides)

    def seed(self, rng: np.random.Generator) -> None:
        self._explorer.start_over(rng)
        self.restart()

    def restart(self) -> None:
        """Note that every env was reset."""
        for guide in self.guides:
            guide.restart(self._n_envs, self.rng)

    def act(self, obs: Observation, stored_obs: Observation, masks: np.ndarray | None, now: Exploring) -> np.ndarray:
        """A flat action for each env. The network sees `obs`, and the guides what the replay would store of it."""

        def greedy() -> np.ndarray:
            values = self.last_values = self.legal_values(obs, masks)
            for guide in self.guides:
                values = guide.steer(values, stored_obs, now.progress)
            return self._actions.from_index(values[:, 0].argmax(1))

        self.last_values = None
        return self._explorer.act(greedy, now.epsilon, masks)

    def legal_values(self, obs: Observation, masks: np.ndarray | None) -> np.ndarray:
        """For the observations of the latest `act`. An illegal action's value is minus infinity."""
        values = self._values(obs, self.rng)
        return values if masks is None else np.where(masks[:, None], values, -np.inf)

    def observe(self, transition: Transition) -> Transition:
        """Learn where the envs have been. Returns the transition with its bonuses and bootstrap masks."""
        for guide in self.guides:
            transition = guide.observe(transition, self.rng)
        return transition

    def state_dict(self) -> StateDict:
        return {
            "explorer": self._explorer.state_dict(),
            "guides": {each.name: each.state_dict() for each in self.guides},
        }

    def load_state_dict(self, state: StateDict) -> None:
        self._explorer.load_state_dict(state["explorer"])
        for guide in self.guides:
            if guide.name in state["guides"]:  # one that the saved run did not have starts afresh
                guide.load_state_dict(state["guides"][guide.name])
