"""Epsilon-greedy action choice."""

from collections.abc import Callable

import numpy as np
from gymnasium import spaces

from sb3_ndqn.aliases import StateDict
from sb3_ndqn.networks.network import Random


def epsilon_greedy(
    greedy: Callable[[], np.ndarray],
    epsilon: float,
    count: int,
    action_space: spaces.Discrete,
    rng: Random,
    masks: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Return an action for each of `count` envs, each with its own coin, and which of the actions are random.

    `greedy` runs only if some env needs it. `rng` is a NumPy generator, or the `numpy.random` module.
    """
    draws = rng.random((2, count))
    explores = draws[0] < epsilon
    if not (exploring := np.count_nonzero(explores)):
        return greedy(), explores
    if masks is None:
        random_actions = (draws[1] * action_space.n).astype(np.int64) + action_space.start
    else:
        legal_so_far = masks.cumsum(axis=1)
        random_actions = (legal_so_far > draws[1, :, None] * legal_so_far[:, -1:]).argmax(axis=1) + action_space.start
    return random_actions if exploring == count else np.where(explores, random_actions, greedy()), explores


class Explorer:
    """Epsilon-greedy for training, which may hold a random action for several steps.

    Holds follow the zeta distribution with exponent 2, as in "Temporally-Extended ε-Greedy Exploration"
    (Dabney and others, 2020): most last one step, and a few last long enough to get somewhere new.
    """

    def __init__(self, action_space: spaces.Discrete, n_envs: int, max_repeat: int, rng: np.random.Generator) -> None:
        self._action_space, self._n_envs, self._max_repeat = action_space, n_envs, max_repeat
        self.start_over(rng)

    def start_over(self, rng: np.random.Generator) -> None:
        self.rng = rng
        self._actions = np.zeros(self._n_envs, np.int64)
        self._repeats_left = np.zeros(self._n_envs, np.int64)

    def act(self, greedy: Callable[[], np.ndarray], epsilon: float, masks: np.ndarray | None = None) -> np.ndarray:
        count = self._n_envs
        if count == self._max_repeat == 1 and masks is None:  # the same draws, without the cost of arrays
            coin, pick = self.rng.random(), self.rng.random()
            space = self._action_space
            return np.array([int(pick * space.n) + space.start], np.int64) if coin < epsilon else greedy()
        actions, explores = epsilon_greedy(greedy, epsilon, count, self._action_space, self.rng, masks)
        if self._max_repeat == 1:
            return actions
        holds = self._repeats_left > 0
        if masks is not None:
            holds &= masks[np.arange(count), (self._actions - self._action_space.start) * holds]
        durations = np.minimum(self.rng.zipf(2.0, count), self._max_repeat)
        self._repeats_left = np.where(holds, self._repeats_left - 1, explores * (durations - 1))
        self._actions = np.where(holds, self._actions, actions)
        return self._actions

    def state_dict(self) -> StateDict:
        return {"rng": self.rng.bit_generator.state, "actions": self._actions, "repeats_left": self._repeats_left}

    def load_state_dict(self, state: StateDict) -> None:
        self.rng.bit_generator.state = state["rng"]
        self._actions, self._repeats_left = state["actions"], state["repeats_left"]
