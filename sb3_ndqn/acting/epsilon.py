"""Epsilon-greedy action choice."""

from collections.abc import Callable

import numpy as np

from sb3_ndqn.aliases import StateDict
from sb3_ndqn.networks.network import Random
from sb3_ndqn.spaces.actions import Actions


def epsilon_greedy(
    greedy: Callable[[], np.ndarray],
    epsilon: float,
    count: int,
    actions: Actions,
    rng: Random,
    masks: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Return a flat action for each of `count` envs, and which are random. Each env and each branch has its own coin.

    `greedy` runs only if some env needs it. `rng` is a NumPy generator, or the `numpy.random` module.
    """
    coins, picks = rng.random((2, count, *actions.index_shape))
    explores = coins < epsilon
    if not (exploring := np.count_nonzero(explores)):
        return greedy(), explores
    random_actions = actions.from_index(actions.drawn(picks, masks))
    return random_actions if exploring == explores.size else np.where(explores, random_actions, greedy()), explores


class Explorer:
    """Epsilon-greedy for training, which may hold a random action for several steps.

    Holds follow the zeta distribution with exponent 2, as in "Temporally-Extended ε-Greedy Exploration"
    (Dabney and others, 2020): most last one step, and a few last long enough to get somewhere new.
    """

    def __init__(self, actions: Actions, n_envs: int, max_repeat: int, rng: np.random.Generator) -> None:
        self._actions = actions
        self._shape = (n_envs, *actions.index_shape)
        self._max_repeat = max_repeat
        self.start_over(rng)

    def start_over(self, rng: np.random.Generator) -> None:
        self.rng = rng
        self._held = np.full(self._shape, self._actions.first, np.int64)
        self._repeats_left = np.zeros(self._shape, np.int64)

    def act(self, greedy: Callable[[], np.ndarray], epsilon: float, masks: np.ndarray | None = None) -> np.ndarray:
        actions, shape = self._actions, self._shape
        if shape == (1,) and self._max_repeat == 1 and masks is None:  # the same draws, without the cost of arrays
            coin, pick = self.rng.random(), self.rng.random()
            return np.array([int(pick * actions.count) + actions.first], np.int64) if coin < epsilon else greedy()
        chosen, explores = epsilon_greedy(greedy, epsilon, shape[0], actions, self.rng, masks)
        if self._max_repeat == 1:
            return chosen
        holds = self._repeats_left > 0
        if masks is not None:
            outputs = actions.outputs_of(actions.to_index(self._held) * holds)
            holds &= np.take_along_axis(masks, outputs, axis=1).reshape(shape)
        durations = np.minimum(self.rng.zipf(2.0, shape), self._max_repeat)
        self._repeats_left = np.where(holds, self._repeats_left - 1, explores * (durations - 1))
        self._held = np.where(holds, self._held, chosen)
        return self._held

    def state_dict(self) -> StateDict:
        return {"rng": self.rng.bit_generator.state, "actions": self._held, "repeats_left": self._repeats_left}

    def load_state_dict(self, state: StateDict) -> None:
        self.rng.bit_generator.state = state["rng"]
        self._held, self._repeats_left = state["actions"], state["repeats_left"]
