"""The callbacks of a Zoo run. With these, a file is whole or absent, and a log that fails only warns.

Those that replace one of the Zoo's or of SB3's keep its name, by which snapshots know them.
"""

import io
import sys
from pathlib import Path
from typing import Any

from rl_zoo3 import callbacks as zoo_callbacks
from rl_zoo3.exp_manager import ExperimentManager
from stable_baselines3.common import callbacks

from sb3_ndqn.callbacks import ControlFile, EpisodeLog, StopAtMean, StopWhenSolved
from sb3_ndqn.callbacks.signals import StopRequest
from sb3_ndqn.cores import usable_cores
from sb3_ndqn.envs.state.vec_state import forgive_monitors
from sb3_ndqn.log_failures import forgive
from sb3_ndqn.ndqn import NDQN
from sb3_ndqn.overrides import replaced
from sb3_ndqn.persistence.callback_state import write_evaluations
from sb3_ndqn.zoo.entry import Entry, OwnKeys
from sb3_ndqn.zoo.normalizer_file import save_normalizer

_ZOO_EVAL_FREQ = 25_000  # the default of --eval-freq, which the Zoo passes on as if it had been typed
_MAX_SOLVED_ENVS = 8
_SEQUENTIAL_ENVS = 2  # a test that fails costs one game on each, unless each has a core


def typed_eval_freq(manager: ExperimentManager) -> Entry:
    """Return `--eval-freq` as an entry's key if it was typed with the Zoo's default, which only `sys.argv` shows."""
    is_typed = any(word.startswith("--eval-f") for word in sys.argv)  # argparse takes abbreviations
    return {"eval_freq": _ZOO_EVAL_FREQ} if is_typed and manager.eval_freq == _ZOO_EVAL_FREQ else {}


def callbacks_for(manager: ExperimentManager, keys: OwnKeys) -> list[callbacks.BaseCallback]:
    """Build the callbacks that evaluate, stop, log and control a run."""
    folder, made = Path(manager.save_path), _evaluation(manager, keys)
    if keys.stop_at_mean is not None:
        made.append(StopAtMean(**keys.stop_at_mean, save_path=folder / "best_mean_model.zip"))
    if name := keys.episode_log:
        made.append(EpisodeLog(folder / ("episodes.csv" if name is True else name)))
    if name := keys.control_file:
        made.append(ControlFile(folder / ("control.yml" if name is True else name)))
    return made


def _evaluation(manager: ExperimentManager, keys: OwnKeys) -> list[callbacks.BaseCallback]:
    steps, rule, n_envs = manager.eval_freq, keys.stop_when_solved, manager.n_eval_envs
    if steps == _ZOO_EVAL_FREQ and keys.eval_freq is not None:
        steps = min(keys.eval_freq, manager.n_timesteps)  # so that a short run has a best model too
    elif steps == _ZOO_EVAL_FREQ and rule is not None:
        steps = 0  # evaluations on a timer would take a third of a Pong run
    common: dict[str, Any] = {
        "eval_freq": max(steps // manager.n_envs, 1) if steps > 0 else 0,
        "n_eval_episodes": manager.n_eval_episodes,
        "callback_on_new_best": SaveVecNormalizeCallback(save_freq=1, save_path=manager.params_path),
        "best_model_save_path": manager.save_path,
        "log_path": manager.save_path,
    }
    if rule is not None:
        most = _SEQUENTIAL_ENVS if rule.get("sequential") else _MAX_SOLVED_ENVS
        if keys.native_atari and n_envs == 1:
            most = max(most, usable_cores())
        n_envs = max(n_envs, min(manager.n_eval_episodes, most))
        return [StopWhenSolved(manager.create_envs(n_envs, eval_env=True), **rule, **common)]
    common["deterministic"] = manager.deterministic_eval
    return [EvalCallback(manager.create_envs(n_envs, eval_env=True), **common)] if steps > 0 else []


class SaveVecNormalizeCallback(zoo_callbacks.SaveVecNormalizeCallback):
    def _on_step(self) -> bool:
        save_normalizer(self.model, self.save_path)
        return True


class EvalCallback(callbacks.EvalCallback):
    def _on_step(self) -> bool:
        if self.n_calls % self.eval_freq:
            return True
        with replaced(self, "log_path", io.BytesIO()):  # SB3 keeps the results only if it can write them somewhere
            goes_on = super()._on_step()
        write_evaluations(self)
        return goes_on


class CallbackList(callbacks.CallbackList):
    """Holds a run's callbacks. It is the first to see the logger, which `learn` makes."""

    def _init_callback(self) -> None:
        forgive_monitors(self.training_env)
        for output in self.logger.output_formats:
            forgive(output, f"The log's {type(output).__name__}", "write", "write_sequence")
        super()._init_callback()


class StopAtSignal(callbacks.BaseCallback):
    """Raises TrainingInterrupted after a signal, between rollouts or while waiting for actors."""

    model: NDQN

    def _init_callback(self) -> None:
        self._request = StopRequest()
        self._request.listen_during(self.model.training_run, self._request.obey)

    def _on_rollout_start(self) -> None:
        self._request.obey()

    _on_training_end = _on_rollout_start

    def _on_step(self) -> bool:
        return True
