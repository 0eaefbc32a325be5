"""The part of the manager that reads a run's hyperparameters."""

import io
import warnings
from contextlib import redirect_stdout

from rl_zoo3.exp_manager import ExperimentManager

from sb3_ndqn.zoo import config
from sb3_ndqn.zoo.trials import short_warm_up


class EntryReader(ExperimentManager):
    def _resolve_entry(self) -> config.Entry:
        """The checked entry for this env, under the trial's settings and the command line's."""
        print(f"Loading hyperparameters from: {self.config}")
        entry = self._read_entry()
        if self.trial_id is not None:
            entry = config.overlay(entry, self._read_trial()) | (self.custom_hyperparams or {})
        if self.n_timesteps > 0:
            entry["n_timesteps"] = self.n_timesteps
        entry = config.clean(entry)
        if self.optimize_hyperparameters or self.trial_id is not None:
            entry |= short_warm_up(entry, self.custom_hyperparams or {})
        elif entry.get("learning_starts", 0) >= entry["n_timesteps"] and not self.continue_training:
            warnings.warn(
                f"This run ends after {entry['n_timesteps']} steps, before learning_starts={entry['learning_starts']}, "
                "so it will not train. Lower that with -params learning_starts:N.",
                stacklevel=2,
            )
        return entry

    @staticmethod
    def _preprocess_schedules(hyperparams: config.Entry) -> config.Entry:
        """The Zoo refuses a learning rate that is given as points."""
        is_points = isinstance(hyperparams.get("learning_rate"), dict | list | tuple)
        return hyperparams if is_points else ExperimentManager._preprocess_schedules(hyperparams)

    def _read_entry(self) -> config.Entry:
        trial_id, self.trial_id = self.trial_id, None  # the Zoo would skip trial 0, and drop the entry's policy_kwargs
        given, self.env_kwargs = self.env_kwargs, {}  # and let one --env-kwargs drop all of the entry's
        try:
            with redirect_stdout(io.StringIO()):  # it prints the entry before we have finished it
                entry = dict(ExperimentManager.read_hyperparameters(self)[0])
            return entry | {"env_kwargs": (entry["env_kwargs"] or {}) | given} if "env_kwargs" in entry else entry
        except UnicodeDecodeError as error:
            raise ValueError(f"{self.config} is not UTF-8 text. Save it as UTF-8.") from error
        except (AttributeError, KeyError, TypeError) as error:
            raise ValueError(
                f"{self.config} has no usable entry for {self.env_name.gym_id}. It needs the env's id, or "
                f"{'atari' if self._is_atari else 'default'}, as a key with the settings indented below it."
            ) from error
        finally:
            self.trial_id, self.env_kwargs = trial_id, given

    def _read_trial(self) -> config.Entry:
        if not (self.storage and self.study_name):
            raise ValueError("--trial-id needs the study too. Add --storage and --study-name.")
        try:
            return self.load_trial(self.storage, self.study_name, self.trial_id)
        except (IndexError, KeyError) as error:
            raise ValueError(
                f"{self.storage} has no trial {self.trial_id} in a study named {self.study_name!r}. Check all three."
            ) from error
