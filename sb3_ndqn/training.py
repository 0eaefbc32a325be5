"""Training: when updates happen, what they are fed, and the schedules."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from itertools import islice
from typing import Any, Self

import numpy as np
from gymnasium.spaces import flatdim
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import MaybeCallback, RolloutReturn, Schedule
from stable_baselines3.common.utils import FloatSchedule
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_ndqn import settings as options
from sb3_ndqn.acting.guides import Guide
from sb3_ndqn.checks import step_budget
from sb3_ndqn.common.phases import PhaseClock
from sb3_ndqn.common.schedules import value_at
from sb3_ndqn.learning.learner import Batch, Learner, Notes, UpdateRule
from sb3_ndqn.learning.runners import Afterwards, InlineRunner
from sb3_ndqn.networks.inputs import fit_background
from sb3_ndqn.replay.buffer import CompressedReplayBuffer
from sb3_ndqn.replay.rewards import RewardShaping
from sb3_ndqn.replay.samplers import Draw, UniformSampler
from sb3_ndqn.rollouts import RolloutAlgorithm

_UPDATES_PER_DEVICE_READ = 100
_ROWS_PREPARED_TOGETHER = 1024
_SMALL_OBSERVATION = 256  # numbers


class TrainingAlgorithm(RolloutAlgorithm):
    """NDQN sets these attributes."""

    policy: DQNPolicy
    target_update_interval: int
    max_grad_norm: float
    double: bool
    loss: str
    huber_delta: float
    munchausen: Any
    augment: Any
    noisy: Any
    prioritized: Any
    epsilon: Any
    reward_scale: float
    reward_clip: float | None
    exploration_schedule: Schedule
    _guides: list[Guide]
    _learner: Learner
    _runner: InlineRunner
    _update_rng: np.random.Generator
    _until_learn_ends: ExitStack
    _background_checked: bool
    _last_metrics: dict[str, float]
    _n_calls: int
    _exploration_horizon: int | None
    _keeps_schedules: bool
    _updates_paused_until: int
    _final_step = 0

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 4,
        tb_log_name: str = "NDQN",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        with self._runner.running(), self._until_learn_ends:
            super().learn(total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar)
        self._record_metrics()
        return self

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        progress_bar: bool = False,
    ) -> tuple[int, BaseCallback]:
        options.check_env_count(self)
        total_timesteps = step_budget("total_timesteps", total_timesteps)
        if reset_num_timesteps or self._last_obs is None:
            self._episodes_restarted()
        self._learner.metrics.clear()
        planned = self._total_timesteps
        continues = not reset_num_timesteps and planned > 0 and (self._keeps_schedules or self.num_timesteps < planned)
        if reset_num_timesteps:
            self._updates_paused_until = 0
        total, callback = super()._setup_learn(
            total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar
        )
        self._require_finite("observation", self._last_obs)  # type: ignore[arg-type]
        # A run that was cut short stays on its schedules, however many steps this call asks for.
        self._exploration_horizon = (self._exploration_horizon or planned) if continues else total
        self._total_timesteps = max(planned, total) if continues else total
        self._keeps_schedules = False
        if total > 0:
            self._follow_schedules()
        self._clock = PhaseClock()
        self._final_step = total
        return total, callback

    def _episodes_restarted(self) -> None:
        if isinstance(self.replay_buffer, CompressedReplayBuffer):
            self.replay_buffer.end_episodes()

    def collect_rollouts(self, *args: Any, **kwargs: Any) -> RolloutReturn:
        rollout = super().collect_rollouts(*args, **kwargs)
        if not rollout.continue_training:
            self._runner.wait()  # `on_training_end` must see the final weights
        return rollout

    def _follow_schedules(self) -> None:
        self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)
        horizon = self._exploration_horizon or self._total_timesteps
        if self.epsilon is None:
            self.exploration_rate = self.exploration_schedule(1.0 - self.num_timesteps / horizon)
        else:
            self.exploration_rate = value_at(self.epsilon, self.num_timesteps)

    def _setup_lr_schedule(self) -> None:
        rate: Any = self.learning_rate
        self.lr_schedule = FloatSchedule(value_at(rate, self.num_timesteps) if isinstance(rate, tuple) else rate)

    def _update_learning_rate(self, optimizers: Any) -> None:
        if isinstance(self.learning_rate, tuple):  # points go by steps, and SB3's schedules by progress
            self._setup_lr_schedule()
        super()._update_learning_rate(optimizers)

    def _on_step(self) -> None:
        self._n_calls += 1
        if self._n_calls % max(self.target_update_interval // self.n_envs, 1) == 0:
            self._runner.wait()
            self._learner.sync_target(self.tau)
            self._clock.lap("update")
        self._follow_schedules()
        self.logger.record("rollout/exploration_rate", self.exploration_rate)

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        if self.num_timesteps < self._updates_paused_until:
            return
        buffer = self.replay_buffer
        assert buffer is not None
        sampler = UniformSampler()
        if isinstance(buffer, CompressedReplayBuffer):
            buffer.n_steps, buffer.gamma, sampler = self.n_steps, self.gamma, buffer.sampler
            buffer.shaping = RewardShaping(self.reward_scale, self.reward_clip)
        sampler.anneal(1 - self._current_progress_remaining)
        if not self._background_checked:
            fit_background(self.policy, buffer)
            self._background_checked = True
        rule = UpdateRule._make(getattr(self, name) for name in UpdateRule._fields)
        prepared = self._batches(gradient_steps, batch_size, rule, sampler)
        for done in range(0, gradient_steps, self._runner.batches_ahead):
            batches = list(islice(prepared, self._runner.batches_ahead))
            if done == 0:
                self._begin_updates()
            self._runner.start(partial(self._update, batches, rule, sampler))
            self._clock.lap("update")
        self._n_updates += gradient_steps
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        if self.num_timesteps >= self._final_step:
            self._runner.wait()
        if self.device.type == "cpu" and not self._runner.is_busy:  # here, reading them waits for nothing
            self._record_metrics()

    def _batches(
        self, count: int, batch_size: int, rule: UpdateRule, sampler: UniformSampler
    ) -> Iterator[tuple[Batch, Draw | None]]:
        buffer: Any = self.replay_buffer
        together = max(_ROWS_PREPARED_TOGETHER // batch_size, 1) if count > 1 and self._batches_can_merge() else 1
        for done in range(0, count, together):
            merged = min(together, count - done)
            samples = buffer.sample(batch_size * merged, env=self._vec_normalize_env)
            draw = sampler.last_draw
            self._clock.lap("sample")
            batch = self._learner.prepare(samples, _notes(buffer, draw), rule, self._update_rng)
            batches = batch.split(merged) if merged > 1 else [batch]
            self._clock.lap("update")
            yield from ((part, draw) for part in batches)

    def _batches_can_merge(self) -> bool:
        """Small batches cost mostly overhead, and neither the replay nor the target changes between a rollout's.

        Each still needs its own turn if it has its own noise or priorities, or a user's `sample` may depend on it.
        """
        sample = getattr(self.replay_buffer.sample, "__func__", None)  # type: ignore[union-attr]
        has_own_turn = self.noisy or self.prioritized or sample is not CompressedReplayBuffer.sample
        return not has_own_turn and flatdim(self.observation_space) <= _SMALL_OBSERVATION

    def _begin_updates(self) -> None:
        self._runner.wait()
        if len(self._learner.metrics) >= _UPDATES_PER_DEVICE_READ:
            self._record_metrics()
        self.policy.set_training_mode(True)
        self._update_learning_rate(self.policy.optimizer)

    def _update(self, batches: list[tuple[Batch, Draw | None]], rule: UpdateRule, sampler: Any) -> Afterwards:
        results = [(batch, draw, self._learner.update(batch, rule)) for batch, draw in batches]

        def report_priorities() -> None:
            for batch, draw, (losses, errors) in results:
                if draw is not None:
                    sampler.update(draw, self._learner.priorities(batch, losses, errors))

        return report_priorities

    def _record_metrics(self) -> None:
        self._runner.wait()
        if means := self._learner.metrics.take():
            self._learner.head.check_range(means["train/mean_max_q"])
            self._last_metrics = means
        for key, value in means.items():
            self.logger.record(key, value)

    def dump_logs(self) -> None:
        self._record_metrics()
        for phase, seconds in self._clock.seconds.items():
            self.logger.record(f"time/{phase}_seconds", seconds)
        super().dump_logs()


def _notes(buffer: Any, draw: Draw | None) -> Notes:
    if not isinstance(buffer, CompressedReplayBuffer):
        return Notes()
    weights = None if draw is None else draw.weights[:, None]
    if (left_out := buffer.sampled_notes("left_out")) is not None:
        weights = ~left_out * (np.float32(1) if weights is None else weights)
    count, packed = buffer.action_space.n, map(buffer.sampled_notes, ("illegal", "next_illegal"))  # type: ignore
    return Notes(weights, *(None if bits is None else np.unpackbits(bits, 1, count).view(bool) for bits in packed))
