"""A rollout: the steps between two rounds of updates, as SB3's callbacks see them."""

from typing import Protocol

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback
from stable_baselines3.common.type_aliases import RolloutReturn, TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.vec_env import VecEnv

from sb3_ndqn.envs.source import Outcome
from sb3_ndqn.run.attributes import Model, read_unassigned_changes
from sb3_ndqn.run.online import follow_findings
from sb3_ndqn.run.plain_steps import PlainSteps
from sb3_ndqn.run.play import Choice


class Stepper(Protocol):
    """The two verbs of a step. They are the Run's, unless a subclass of NDQN overrides a part of them."""

    def act(self, warm_up: int) -> Choice: ...

    def observe(self, buffer_actions: np.ndarray, outcome: Outcome, buffer: ReplayBuffer) -> None: ...


class Rollout:
    """`learn` collects one whole. The user's own loop takes the same steps, call by call."""

    def __init__(
        self, model: Model, stepper: Stepper, callback: BaseCallback, length: TrainFreq, log_interval: int | None
    ) -> None:
        read_unassigned_changes(model)
        follow_findings(model)
        self._model = model
        self._stepper = stepper
        self._callback = callback
        self._has_callbacks = type(callback) is not ConvertCallback or callback.callback is not None
        self._length = length
        self._log_interval = log_interval
        self._run = run = model.training_run
        self.steps, self.episodes = run.progress.unfinished_rollout or (0, 0)
        run.progress.unfinished_rollout = None
        self.was_stopped = False
        self._locals: dict[str, object] = {"train_freq": length, "log_interval": log_interval, "action_noise": None}

    def collect(self, env: VecEnv, buffer: ReplayBuffer, warm_up: int) -> RolloutReturn:
        """Play the whole rollout. Unlike in SB3, the step on which a callback stops training is stored."""
        lap = self._run.clock.lap
        self._callback.on_rollout_start()
        lap("callbacks")
        source = self._run.play_on(env).source
        if self._stepper is self._run and self._run.has_plain_steps:
            self._stepper = PlainSteps(self._run, self._has_callbacks)
        while not self.was_stopped and not self.is_whole:
            choice = self.act(warm_up)
            try:
                outcome = source.step(choice.actions)
                lap("env")
                self.show(choice, outcome, env, buffer)
                self.store(choice, outcome, buffer)
            except BaseException:
                self._run.progress.obs = None  # any env may have moved on unseen, so the next `learn` resets them
                raise
        if self.was_stopped:
            self._run.wait()  # `on_training_end` must see the final weights
        else:
            self._callback.on_rollout_end()
            lap("callbacks")
        return RolloutReturn(self.steps * env.num_envs, self.episodes, not self.was_stopped)

    def act(self, warm_up: int) -> Choice:
        self._locals["learning_starts"] = warm_up
        choice = self._stepper.act(warm_up)
        self._run.clock.lap("act")
        return choice

    def show(self, choice: Choice, outcome: Outcome, env: VecEnv, buffer: ReplayBuffer) -> None:
        """Count a step and show it to the callbacks, which may change its arrays before they are stored."""
        self._run.progress.steps += env.num_envs
        self.steps += 1
        if not self._has_callbacks:
            return
        names = self._locals
        names["actions"], names["buffer_actions"] = choice
        names["new_obs"], names["rewards"], names["dones"], names["infos"] = outcome
        names["num_collected_steps"], names["num_collected_episodes"] = self.steps, self.episodes
        names["env"], names["replay_buffer"] = env, buffer
        self._callback.update_locals(names)
        self.was_stopped |= not self._callback.on_step()
        self._run.clock.lap("callbacks")

    def store(self, choice: Choice, outcome: Outcome, buffer: ReplayBuffer) -> None:
        progress = self._run.progress
        self._stepper.observe(choice.buffer_actions, outcome, buffer)
        if ended := len(outcome.dones.nonzero()[0]):
            self.episodes += ended
            progress.episodes += ended
            if self._log_interval and progress.episodes % self._log_interval < ended:
                self._model.dump_logs()  # once, as a second entry would be the same
        self._run.clock.lap("store")

    @property
    def is_whole(self) -> bool:
        count, unit = self._length
        return (self.steps if unit is TrainFrequencyUnit.STEP else self.episodes) >= count
