"""Choosing actions in training."""

from functools import partial
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.utils import obs_as_tensor
from stable_baselines3.dqn import policies as dqn

from sb3_ndqn.acting.epsilon import Explorer
from sb3_ndqn.acting.guides import LLL, Step
from sb3_ndqn.common.images import shrink
from sb3_ndqn.envs.steps import timeouts
from sb3_ndqn.networks.q_network import QNetwork, head_q_values
from sb3_ndqn.prediction import PredictingAlgorithm

_STOCK_CHOOSERS = {
    *(PredictingAlgorithm.predict, dqn.DQNPolicy.predict, dqn.DQNPolicy._predict),
    *(QNetwork._predict, dqn.QNetwork._predict),
    *(spaces.Discrete.sample, spaces.MultiDiscrete.sample, spaces.MultiBinary.sample),
}


class ActingAlgorithm(PredictingAlgorithm):
    downscale: int
    exploration_fraction: float
    _explorer: Explorer
    _acting_max_q: np.ndarray | None = None  # of each env at this step, unless all acted at random

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        self._acting_max_q, masks = None, self._masks_for_acting()
        if self._user_chooses_actions():
            actions, _ = super()._sample_action(learning_starts, action_noise, n_envs)
            return actions, self._actions.encode(actions)
        epsilon = 1.0 if self.num_timesteps < learning_starts else self.exploration_rate
        flat = self._explorer.act(partial(self._greedy_actions, masks), epsilon, masks)
        return self._actions.decode(flat), flat

    def _user_chooses_actions(self) -> bool:
        """Overriding one of these is how DQN's users change exploration, so acting must then go through them."""
        policy = self.policy
        methods = (self.predict, policy.predict, policy._predict, policy.q_net._predict, self.action_space.sample)
        is_custom = any(getattr(method, "__func__", None) not in _STOCK_CHOOSERS for method in methods)
        if is_custom and (self._is_masked or any(guide.steers for guide in self._guides)):
            raise ValueError(
                "Training would choose actions through your own predict or sample, which knows nothing of action "
                "masks, ensemble or exploration='lll'. Drop the override, or those."
            )
        return is_custom

    @th.no_grad()
    def _greedy_actions(self, masks: np.ndarray | None) -> np.ndarray:
        obs: Any = self._last_obs
        tensor = obs_as_tensor(obs if self.downscale == 1 else shrink(obs, self.downscale), self.device)
        values = head_q_values(self._runner.actor(), tensor, self._explorer.rng).numpy(force=True)
        if masks is not None:
            values = np.where(masks[:, None], values, -np.inf)
        self._acting_max_q = values[:, 0].max(axis=1) if self.ensemble == 1 else values.mean(axis=1).max(axis=1)
        for guide in self._guides:
            values = guide.steer(values, self._last_obs_as_stored(), self._exploration_progress())
        return values[:, 0].argmax(axis=1) + self._actions.first

    def _exploration_progress(self) -> float:
        """From 0 to 1 over the share of the run that `exploration_fraction` gives, and beyond 1 after it."""
        horizon = self._exploration_horizon or self._total_timesteps
        return self.num_timesteps / max(horizon * self.exploration_fraction, 1)

    def _add_to_replay(self, replay_buffer: ReplayBuffer, *transition: Any) -> None:
        super()._add_to_replay(replay_buffer, *transition)
        if not self._guides:
            return
        obs, next_obs, actions, _, dones, infos = transition
        step = Step(obs, np.ravel(actions) - self._actions.first, next_obs, dones, timeouts(infos))
        for guide in self._guides:
            if notes := guide.observe(step, self._explorer.rng):
                replay_buffer.annotate(**notes)  # type: ignore[attr-defined]
            if "bonuses" in notes:
                self.logger.record_mean("rollout/bonus", float(notes["bonuses"].mean()))
            if isinstance(guide, LLL):
                self.logger.record("rollout/temperature", guide.temperature(self._exploration_progress()))

    def _episodes_restarted(self) -> None:
        super()._episodes_restarted()
        for guide in self._guides:
            guide.restart(self.n_envs, self._explorer.rng)
