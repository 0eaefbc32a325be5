"""Acting with a recurrent network, whose state must see every observation."""

from collections.abc import Callable

import numpy as np

from sb3_ndqn.acting.actor import Actor, Exploring
from sb3_ndqn.acting.guides import Guide
from sb3_ndqn.aliases import StateDict
from sb3_ndqn.spaces.actions import Actions
from sb3_ndqn.spaces.observations import Observation, all_finite
from sb3_ndqn.transition import Transition

# From observations and states, [envs, width], to the Q-values, [envs, 1, A], and the next states.
Step = Callable[[Observation, np.ndarray, np.random.Generator], tuple[np.ndarray, np.ndarray]]


class RecurrentActor(Actor):
    """The state moves on when a step is observed, so asking twice for an action does no harm."""

    def __init__(
        self, step: Step, width: int, actions: Actions, n_envs: int, max_repeat: int, guides: list[Guide]
    ) -> None:
        super().__init__(self._values_seen, actions, n_envs, max_repeat, guides)
        self._step = step
        self._states = self._next_states = np.zeros((n_envs, width), np.float32)

    @property
    def steers(self) -> bool:
        return True

    def restart(self) -> None:
        super().restart()
        self._states = np.zeros_like(self._states)

    def act(self, obs: Observation, stored_obs: Observation, masks: np.ndarray | None, now: Exploring) -> np.ndarray:
        self._present_values, self._next_states = self._step(obs, self._states, self.rng)
        return super().act(obs, stored_obs, masks, now)

    def _values_seen(self, obs: Observation, rng: np.random.Generator) -> np.ndarray:
        return self._present_values

    def observe(self, transition: Transition) -> Transition:
        if transition.states is None:  # or it was played by another process, which has its own
            transition = transition._replace(states=self._states)
            self._states = self._next_states * ~transition.dones[:, None].astype(bool)
        return super().observe(transition)

    def state_dict(self) -> StateDict:
        return super().state_dict() | {"states": self._states}

    def load_state_dict(self, state: StateDict) -> None:
        super().load_state_dict(state)
        self._states = state["states"]


def joined(state: tuple[np.ndarray, ...] | None, starts: np.ndarray | None, rows: int, width: int) -> np.ndarray:
    """From RecurrentPPO's form, which is two arrays of [1, rows, size], to ours. An episode starts from zeros."""
    if starts is not None and np.size(starts) not in (1, rows):
        raise ValueError(f"episode_start needs a flag for each of {rows} observations. Got {np.size(starts)}.")
    if state is None:
        if starts is not None and not np.all(starts):
            raise ValueError(
                "This recurrent model got state=None in mid-episode, so it would play without its memory. Pass the "
                "state that the last call of predict returned. sb3-contrib's masked evaluate_policy drops it: use "
                "stable_baselines3.common.evaluation.evaluate_policy, on sb3_ndqn.envs.pass_masks(env) for masks."
            )
        return np.zeros((rows, width), np.float32)
    if len(state) != 2 or any(np.shape(part) != (1, rows, width // 2) for part in state):
        raise ValueError(
            f"For {rows} observations, state must be two arrays of shape {(1, rows, width // 2)}. Pass what the last "
            "call of predict returned for the same envs, or None."
        )
    states = np.concatenate([part[0] for part in state], axis=1, dtype=np.float32)
    if starts is not None:
        states = np.where(np.reshape(starts, (-1, 1)), np.float32(0), states)
    if not all_finite(states):
        raise ValueError("state holds NaN or infinity. Pass what the last call of predict returned, or None.")
    return states


def parted(states: np.ndarray) -> tuple[np.ndarray, ...]:
    return tuple(np.split(states[None], 2, axis=2))
