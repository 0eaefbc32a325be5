"""Stepping the envs and storing what happened."""

from typing import Any

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import RolloutReturn, TrainFreq
from stable_baselines3.common.utils import should_collect_more_steps
from stable_baselines3.common.vec_env import VecEnv

from sb3_ndqn.common.phases import PhaseClock
from sb3_ndqn.common.spaces import Observation, by_key
from sb3_ndqn.envs.steps import final_observations


class RolloutAlgorithm(OffPolicyAlgorithm):
    """SB3's collection loop, but a step on which a callback stops training is stored, and a NaN never is."""

    _clock: PhaseClock

    def collect_rollouts(
        self,
        env: VecEnv,
        callback: BaseCallback,
        train_freq: TrainFreq,
        replay_buffer: ReplayBuffer,
        action_noise: ActionNoise | None = None,
        learning_starts: int = 0,
        log_interval: int | None = None,
    ) -> RolloutReturn:
        # Callbacks read these locals, so they have SB3's names.
        num_collected_steps, num_collected_episodes = 0, 0
        continue_training = True
        callback.on_rollout_start()
        self._clock.lap("callbacks")
        while continue_training and should_collect_more_steps(train_freq, num_collected_steps, num_collected_episodes):
            actions, buffer_actions = self._sample_action(learning_starts, action_noise, env.num_envs)
            self._clock.lap("act")
            new_obs, rewards, dones, infos = self._step(env, actions)
            self._clock.lap("env")
            self.num_timesteps += env.num_envs
            num_collected_steps += 1

            callback.update_locals(locals())
            continue_training = bool(callback.on_step())
            self._clock.lap("callbacks")

            self._update_info_buffer(infos, dones)
            self._store_transition(replay_buffer, buffer_actions, new_obs, rewards, dones, infos)
            self._on_step()
            for _ in range(np.count_nonzero(dones)):
                num_collected_episodes += 1
                self._episode_num += 1
                if log_interval and self._episode_num % log_interval == 0:
                    self.dump_logs()
            self._clock.lap("store")
        if continue_training:
            callback.on_rollout_end()
            self._clock.lap("callbacks")
        return RolloutReturn(num_collected_steps * env.num_envs, num_collected_episodes, continue_training)

    def _step(self, env: VecEnv, actions: np.ndarray) -> Any:
        return env.step(actions)

    def _store_transition(
        self,
        replay_buffer: ReplayBuffer,
        buffer_action: np.ndarray,
        new_obs: Any,
        reward: np.ndarray,
        dones: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        normalizer = self._vec_normalize_env
        if normalizer is not None:
            reward = normalizer.get_original_reward()
        raw = normalizer is not None and self._stores_raw_observations()
        arrived: Any = normalizer.get_original_obs() if normalizer is not None and raw else new_obs
        unnormalize = normalizer.unnormalize_obs if normalizer is not None and raw else None
        next_obs = final_observations(arrived, dones, infos, unnormalize)
        if next_obs is not arrived:
            self._require_finite("observation", arrived)
        self._require_finite("observation", next_obs)
        self._require_finite("reward", reward)

        self._add_to_replay(replay_buffer, self._last_obs_as_stored(), next_obs, buffer_action, reward, dones, infos)
        self._last_obs, self._last_original_obs = new_obs, arrived

    def _add_to_replay(self, replay_buffer: ReplayBuffer, *transition: Any) -> None:
        replay_buffer.add(*transition)

    def _stores_raw_observations(self) -> bool:
        """They are normalised when sampled, unless a later wrapper, such as a frame stack, has reshaped them."""
        normalizer = self._vec_normalize_env
        return normalizer is not None and normalizer.norm_obs and normalizer.observation_space == self.observation_space

    def _last_obs_as_stored(self) -> Any:
        return self._last_original_obs if self._stores_raw_observations() else self._last_obs

    def _require_finite(self, what: str, batch: Observation) -> None:
        for key, values in by_key(batch).items():
            if values.dtype.kind == "f" and not np.isfinite(values).all():
                where = f" (key {key!r})" if isinstance(batch, dict) else ""
                raise ValueError(
                    f"Env {np.argwhere(~np.isfinite(values))[0, 0]} returned a NaN or infinite {what}{where} at step "
                    f"{self.num_timesteps}, which would turn every weight into NaN. Fix the env or its wrappers."
                )
