"""The Player: the weights that play and the exploration around them, which together choose the actions of training."""

from typing import NamedTuple, cast

import numpy as np

from sb3_ndqn.acting.epsilon import Explorer
from sb3_ndqn.acting.guides import Guide
from sb3_ndqn.acting.weights import PlayingWeights
from sb3_ndqn.aliases import StateDict
from sb3_ndqn.networks.q_network import state_width
from sb3_ndqn.spaces.actions import Actions
from sb3_ndqn.spaces.images import shrink
from sb3_ndqn.spaces.observations import Observation
from sb3_ndqn.transition import Transition


class Exploring(NamedTuple):
    """Where the schedules of exploration stand."""

    epsilon: float
    progress: float  # from 0 to 1 over the share of the run that `exploration_fraction` gives, and beyond 1 after it


class Player:
    """Acts in `n_envs` envs. A recurrent network's state moves on in `observe`, so acting twice does no harm."""

    def __init__(
        self, weights: PlayingWeights, actions: Actions, n_envs: int, max_repeat: int, guides: list[Guide]
    ) -> None:
        self.weights = weights
        self.guides = guides
        self.last_values: np.ndarray | None = None  # of this step's legal actions, unless all envs acted at random
        self._actions, self._n_envs = actions, n_envs
        self.explorer = Explorer(actions, n_envs, max_repeat, np.random.default_rng(0))
        self._downscale = getattr(weights.network, "options", {}).get("downscale", 1)
        width = state_width(weights.network)
        self._states = self._next_states = np.zeros((n_envs, width), np.float32) if width else None

    @property
    def rng(self) -> np.random.Generator:
        return self.explorer.rng

    @property
    def max_q(self) -> np.ndarray | None:
        """Each env's best value in `last_values`."""
        if (values := self.last_values) is None:
            return None
        return self._actions.best_values(values[:, 0] if values.shape[1] == 1 else values.mean(axis=1))

    @property
    def steers(self) -> bool:
        """Whether more than the observation and epsilon decide on an action."""
        return self._states is not None or any(guide.steers for guide in self.guides)

    def seed(self, rng: np.random.Generator) -> None:
        self.explorer.start_over(rng)
        self.restart()

    def restart(self) -> None:
        """Note that every env was reset."""
        for guide in self.guides:
            guide.restart(self._n_envs, self.rng)
        if self._states is not None:
            self._states = np.zeros_like(self._states)

    def act(self, obs: Observation, stored_obs: Observation, masks: np.ndarray | None, now: Exploring) -> np.ndarray:
        """Choose a flat action for each env. The network sees `obs`, and the guides what the replay stores of it."""

        def greedy() -> np.ndarray:
            values = self.last_values = self.legal_values(obs, masks) if self.last_values is None else self.last_values
            for guide in self.guides:
                values = guide.steer(values, stored_obs, now.progress)
            return self._actions.from_index(self._actions.best(values[:, 0]))

        self.last_values = None if self._states is None else self.legal_values(obs, masks)  # a memory sees every step
        return self.explorer.act(greedy, now.epsilon, masks)

    def legal_values(self, obs: Observation, masks: np.ndarray | None) -> np.ndarray:
        """Return each head's Q-values, [envs, K, A], with minus infinity for each illegal action."""
        if self._downscale > 1:
            obs = shrink(cast(np.ndarray, obs), self._downscale)  # as the replay does
        values, self._next_states = self.weights.values(obs, self.rng, self._states)
        return values if masks is None else np.where(masks[:, None], values, -np.inf)

    def observe(self, transition: Transition) -> Transition:
        """Learn where the envs have been. Return the transition with its states, bonuses and bootstrap masks."""
        if self._next_states is not None and transition.states is None:  # a Ray worker's steps bring their own
            transition = transition._replace(states=self._states)
            self._states = self._next_states * ~transition.dones[:, None].astype(bool)
        for guide in self.guides:
            transition = guide.observe(transition, self.rng)
        return transition

    def state_dict(self) -> StateDict:
        guides = {each.name: each.state_dict() for each in self.guides}
        return {"explorer": self.explorer.state_dict(), "guides": guides, "states": self._states}

    def load_state_dict(self, state: StateDict) -> None:
        self.explorer.load_state_dict(state["explorer"])
        self._states = state.get("states")
        for guide in self.guides:
            if guide.name in state["guides"]:  # one that the saved run did not have starts afresh
                guide.load_state_dict(state["guides"][guide.name])
