"""The part of the manager that reads a run's hyperparameters."""

import warnings
from pathlib import Path
from typing import Any

from rl_zoo3.exp_manager import ExperimentManager
from stable_baselines3.common.vec_env import VecEnv

from sb3_ndqn.zoo import config
from sb3_ndqn.zoo.auto_settings import with_auto_settings
from sb3_ndqn.zoo.config_file import read_entry
from sb3_ndqn.zoo.overlay import overlay, overlay_trial
from sb3_ndqn.zoo.python_values import with_objects
from sb3_ndqn.zoo.trials import short_warm_up


class EntryReader(ExperimentManager):
    def _resolve_entry(self) -> config.Entry:
        """The checked entry for this env, under the trial's settings and the command line's."""
        print(f"Loading hyperparameters from: {self.config}")
        pinned = self.custom_hyperparams or {}
        name, entry = read_entry(self.config, self.env_name.gym_id, self._is_atari)
        print(f"Using its entry {name!r}")
        if self.trial_id is not None:
            entry = overlay_trial(entry, self._read_trial())
        length = {"n_timesteps": self.n_timesteps} if self.n_timesteps > 0 else {}
        entry = config.clean(overlay(entry, pinned) | length)
        if "env_kwargs" in entry:  # the Zoo would let one --env-kwargs drop all of the entry's
            entry["env_kwargs"] = {**entry["env_kwargs"], **self.env_kwargs}
        config.refuse_replaced_decay(entry, pinned)
        if Path(self.config).stem == "qrdqn" and "head" not in entry:
            raise ValueError(
                f"The entry {name!r} of {self.config} has no n_quantiles, so it would train the scalar head. "
                "For QR-DQN, add -params \"head:'qr'\"."
            )
        if self.optimize_hyperparameters or self.trial_id is not None:
            entry |= short_warm_up(entry, pinned)
        elif entry.get("learning_starts", 0) >= entry["n_timesteps"] and not self.continue_training:
            warnings.warn(
                f"This run ends after {entry['n_timesteps']} steps, before learning_starts={entry['learning_starts']}, "
                "so it will not train. Lower that with -params learning_starts:N.",
                stacklevel=2,
            )
        return entry

    def _preprocess_hyperparams(self, hyperparams: config.Entry) -> Any:
        entry = with_objects(hyperparams)
        # The Zoo takes a policy only as text.
        policy = {"policy": entry.pop("policy")} if isinstance(entry.get("policy"), type) else {}
        arguments, *wrappers_and_callbacks = super()._preprocess_hyperparams(entry)
        return arguments | policy, *wrappers_and_callbacks

    def _preprocess_action_noise(self, hyperparams: config.Entry, saved: config.Entry, env: VecEnv) -> config.Entry:
        """The Zoo calls this once the env is built, for the arguments of the model."""
        arguments = super()._preprocess_action_noise(hyperparams, saved, env)
        if arguments.pop("auto_settings", False) and not self.continue_training:
            return with_auto_settings(arguments, env, self.n_timesteps, self.n_envs)
        return arguments

    @staticmethod
    def _preprocess_schedules(hyperparams: config.Entry) -> config.Entry:
        """The Zoo refuses a learning rate that is given as points, or as a function."""
        is_known = isinstance(hyperparams.get("learning_rate"), str | int | float)
        return ExperimentManager._preprocess_schedules(hyperparams) if is_known else hyperparams

    def _read_trial(self) -> config.Entry:
        if not (self.storage and self.study_name):
            raise ValueError("--trial-id needs the study too. Add --storage and --study-name.")
        try:
            return self.load_trial(self.storage, self.study_name, self.trial_id)
        except (IndexError, KeyError) as error:
            raise ValueError(
                f"{self.storage} has no trial {self.trial_id} in a study named {self.study_name!r}. Check all three."
            ) from error
