"""E-values, as in "DORA The Explorer" (2018): counts of visits that also reflect what lies ahead."""

import math

import numpy as np
from gymnasium import spaces

from sb3_ndqn.acting.tilings import TILINGS, Tilings, new_table, packed, unpacked
from sb3_ndqn.aliases import StateDict
from sb3_ndqn.spaces.observations import Observation


class EValues:
    """A sigmoid head on tile-coded observations, whose zero weights make every E-value start at 0.5.

    It learns once per visit, on fixed features. On the Q-network's features it would count replays, and forget.
    """

    def __init__(self, space: spaces.Space, actions: int, gamma: float, learning_rate: float, bins: int) -> None:
        self._tilings = Tilings(space, bins)
        self._actions = actions
        self._log_kept = math.log1p(-learning_rate)
        self._log_passed_on = math.log(learning_rate * gamma) if gamma else -math.inf
        self._weights = new_table(np.float64)
        self._waiting: dict[int, np.ndarray] = {}  # each env's last pair, until its next action is known

    def counts(self, obs: Observation) -> np.ndarray:
        """Return -ln E, which grows with visits. -> [B, actions]."""
        return np.logaddexp(0, -self._weights[self._tilings.slots(obs, self._actions)].sum(axis=2))

    def visit(self, obs: Observation, actions: np.ndarray, dones: np.ndarray, timeouts: np.ndarray) -> np.ndarray:
        """Learn by SARSA from one step of each env. Returns -ln E of each pair, before this visit counts."""
        counts = np.empty(len(actions))
        for env, slots in enumerate(self._tilings.slots(obs, self._actions)[np.arange(len(actions)), actions]):
            log_e = _log_sigmoid(self._weights[slots].sum())
            counts[env] = -log_e
            if env in self._waiting:
                self._learn(self._waiting.pop(env), log_e)
            if dones[env]:  # after a time limit there is no next action, so the pair stands in for the next
                self._learn(slots, log_e if timeouts[env] else -math.inf)
            else:
                self._waiting[env] = slots
        return counts

    def restart(self) -> None:
        self._waiting = {}

    def state_dict(self) -> StateDict:
        return {"weights": packed(self._weights), "waiting": dict(self._waiting)}

    def load_state_dict(self, state: StateDict) -> None:
        self._weights, self._waiting = unpacked(state["weights"]), dict(state["waiting"])

    def _learn(self, slots: np.ndarray, next_log_e: float) -> None:
        """Step the weights as far as the tabular rule moves E. A gradient step would fade as the sigmoid flattens."""
        logit = self._weights[slots].sum()
        log_e = np.logaddexp(self._log_kept + _log_sigmoid(logit), self._log_passed_on + next_log_e)
        step = (log_e - math.log(-math.expm1(log_e)) - logit) / TILINGS
        # Beside a much-visited state, one large step would otherwise lift unvisited cells above their start.
        self._weights[slots] = np.minimum(self._weights[slots] + step, 0)


def _log_sigmoid(logit: float) -> float:
    return min(logit, 0.0) - math.log1p(math.exp(-abs(logit)))
