"""The part of the manager that reads a run's hyperparameters."""

import warnings
from pathlib import Path
from typing import Any

from rl_zoo3.exp_manager import ExperimentManager

from sb3_ndqn.persistence.model_file import ModelFile
from sb3_ndqn.settings import NETWORK_OPTIONS
from sb3_ndqn.zoo import config
from sb3_ndqn.zoo.config_file import read_entry
from sb3_ndqn.zoo.python_values import with_objects
from sb3_ndqn.zoo.trials import short_warm_up

# With these, a command brings an env, a network or a replay of its own.
_BEYOND_TUNED_PONG = {
    *("env_kwargs", "env_wrapper", "vec_env_wrapper", "monitor_kwargs", "frame_stack"),
    *("policy", "policy_kwargs", "downscale", "cell_codes", "replay_buffer_class", "train_freq"),
}


class EntryReader(ExperimentManager):
    def _resolve_entry(self) -> config.Entry:
        """The checked entry for this env, under the trial's settings and the command line's."""
        print(f"Loading hyperparameters from: {self.config}")
        pinned = self.custom_hyperparams or {}
        name, entry = self._choose_entry(pinned)
        print(f"Using its entry {name!r}")
        if self.trial_id is not None:
            entry = config.overlay(entry, self._read_trial())
        entry = config.clean(entry | pinned | ({"n_timesteps": self.n_timesteps} if self.n_timesteps > 0 else {}))
        if "env_kwargs" in entry:  # the Zoo would let one --env-kwargs drop all of the entry's
            entry["env_kwargs"] = {**entry["env_kwargs"], **self.env_kwargs}
        config.warn_of_replaced_decay(entry, pinned)
        if Path(self.config).stem == "qrdqn" and "head" not in entry:
            warnings.warn(
                f"The entry {name!r} of {self.config} has no n_quantiles, so it trains the scalar head. "
                "For QR-DQN, add -params \"head:'qr'\".",
                stacklevel=2,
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

    def _choose_entry(self, pinned: config.Entry) -> tuple[str, config.Entry]:
        """Sticky Pong once took the `atari` entry, and its own must not fail a command that ran on that."""
        name, entry = read_entry(self.config, self.env_name.gym_id, self._is_atari, pinned.get("policy"))
        if Path(self.config) == config.SHIPPED / "ndqn.yml" and name == "ALE/Pong-v5":
            is_other_task = self.env_kwargs or pinned.keys() & _BEYOND_TUNED_PONG
            if is_other_task or not self._fits_model(entry | pinned):
                return read_entry(self.config, "atari", is_atari=True)
        return name, entry

    def _fits_model(self, entry: config.Entry) -> bool:
        """Whether the model that `-i` names, if any, has the entry's network."""
        if not self.continue_training:
            return True
        network = {key: value for key, value in with_objects(entry).items() if key in NETWORK_OPTIONS}
        with open(self.trained_agent, "rb") as file:
            return ModelFile(file, self.trained_agent).misfit(network) is None

    def _preprocess_hyperparams(self, hyperparams: config.Entry) -> Any:
        entry = with_objects(hyperparams)
        # The Zoo takes a policy only as text.
        policy = {"policy": entry.pop("policy")} if isinstance(entry.get("policy"), type) else {}
        arguments, *wrappers_and_callbacks = super()._preprocess_hyperparams(entry)
        return arguments | policy, *wrappers_and_callbacks

    @staticmethod
    def _preprocess_schedules(hyperparams: config.Entry) -> config.Entry:
        """The Zoo refuses a learning rate that is given as points."""
        is_points = isinstance(hyperparams.get("learning_rate"), dict | list | tuple)
        return hyperparams if is_points else ExperimentManager._preprocess_schedules(hyperparams)

    def _read_trial(self) -> config.Entry:
        if not (self.storage and self.study_name):
            raise ValueError("--trial-id needs the study too. Add --storage and --study-name.")
        try:
            return self.load_trial(self.storage, self.study_name, self.trial_id)
        except (IndexError, KeyError) as error:
            raise ValueError(
                f"{self.storage} has no trial {self.trial_id} in a study named {self.study_name!r}. Check all three."
            ) from error
