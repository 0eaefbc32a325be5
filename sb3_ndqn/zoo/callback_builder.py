"""The part of the manager that turns an entry's keys into callbacks."""

import sys
from functools import cached_property
from pathlib import Path

from rl_zoo3 import exp_manager

from sb3_ndqn.callbacks import ControlFile, EpisodeLog, StopAtMean, StopWhenSolved
from sb3_ndqn.overrides import replaced
from sb3_ndqn.zoo.config import Entry
from sb3_ndqn.zoo.env_builder import EnvBuilder
from sb3_ndqn.zoo.whole_files import EvalCallback, SaveVecNormalizeCallback

_ZOO_EVAL_FREQ = 25_000  # the default of --eval-freq
_MAX_SOLVED_ENVS = 8
_SEQUENTIAL_ENVS = 2  # a test that fails costs one game on each
_FILES = {"episode_log": (EpisodeLog, "episodes.csv"), "control_file": (ControlFile, "control.yml")}


class CallbackBuilder(EnvBuilder):
    @cached_property
    def _is_eval_freq_typed(self) -> bool:
        """The Zoo passes its default on as if it had been typed, so only the command line can tell them apart."""
        return any(word.startswith("--eval-f") for word in sys.argv)  # argparse takes abbreviations

    def _take_callback_settings(self, entry: Entry) -> None:
        self._stop_rule, self._mean_rule = entry.pop("stop_when_solved", None), entry.pop("stop_at_mean", None)
        self._files = {key: entry.pop(key, True) for key in _FILES}
        self._entry_eval_freq = entry.pop("eval_freq", None)

    def create_callbacks(self) -> None:
        is_given = self._is_eval_freq_typed or self.eval_freq != _ZOO_EVAL_FREQ or not hasattr(self.args, "eval_freq")
        is_timer_asked_for = is_given or self._entry_eval_freq is not None
        if not is_given and self._entry_eval_freq is not None:
            self.eval_freq = min(self._entry_eval_freq, self.n_timesteps)  # so that a short run has a best model too
        if self._stop_rule is None or self.optimize_hyperparameters:
            with (
                replaced(exp_manager, "EvalCallback", EvalCallback),
                replaced(exp_manager, "SaveVecNormalizeCallback", SaveVecNormalizeCallback),
            ):
                super().create_callbacks()
        else:
            self._create_callbacks_with_stop_rule(self._stop_rule, is_timer_asked_for)
        if self._mean_rule is not None:
            self.callbacks.append(StopAtMean(**self._mean_rule, save_path=Path(self.save_path, "best_mean_model.zip")))
        for key, (callback, name) in _FILES.items():
            if given := self._files[key]:
                self.callbacks.append(callback(Path(self.save_path, name if given is True else given)))

    def _create_callbacks_with_stop_rule(self, rule: Entry, is_timer_asked_for: bool) -> None:
        # Unless asked for, evaluations on a timer are left out: they would take a third of a Pong run.
        period = max(self.eval_freq // self.n_envs, 1) if is_timer_asked_for and self.eval_freq > 0 else 0
        self.eval_freq = 0
        super().create_callbacks()
        most = _SEQUENTIAL_ENVS if rule.get("sequential") else _MAX_SOLVED_ENVS
        n_envs = max(self.n_eval_envs, min(self.n_eval_episodes, most))
        stop = StopWhenSolved(
            self.create_envs(n_envs, eval_env=True),
            **rule,
            eval_freq=period,
            n_eval_episodes=self.n_eval_episodes,
            callback_on_new_best=SaveVecNormalizeCallback(save_freq=1, save_path=self.params_path),
            best_model_save_path=self.save_path,
            log_path=self.save_path,
        )
        self.callbacks.append(stop)
