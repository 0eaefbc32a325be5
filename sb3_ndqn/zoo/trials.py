"""Training and scoring one Optuna trial."""

import math
import os
import threading
import warnings
from contextlib import closing
from typing import Any

import optuna
from rl_zoo3.exp_manager import ExperimentManager
from rl_zoo3.hyperparams_opt import HYPERPARAMS_SAMPLER
from rl_zoo3.utils import ALGOS, get_callback_list
from stable_baselines3.common.vec_env import VecEnv

from sb3_ndqn.callbacks.evaluation import Evaluation
from sb3_ndqn.config.options import DEFAULT
from sb3_ndqn.config.rules import NoBranchesError
from sb3_ndqn.learning.metrics import DivergenceError
from sb3_ndqn.run import auto
from sb3_ndqn.zoo.entry import Entry
from sb3_ndqn.zoo.overlay import overlay_trial

_EVALUATION_EPSILON = 0.005  # for Atari. If each trial played at its own, the lowest would simply win.
# A new model seeds the global generators, then draws its weights and its own generators' seeds from them.
_GLOBAL_GENERATORS = threading.Lock()
_THREADS_WARNING = (
    "With --n-jobs, trials are threads, so the search is not repeatable: which settings are drawn and pruned depends "
    "on timing. A trial repeats from its recorded seed only if its env, wrappers and network draw nothing from the "
    "global generators while it trains, as dropout does. For trials in processes of their own, use `ndqn tune`."
)


class _TrialEvaluation(Evaluation):
    """Reports each evaluation to the trial, and stops training if the trial is to be pruned."""

    def __init__(self, trial: optuna.Trial, eval_env: VecEnv, epsilon: float, **kwargs: object) -> None:
        super().__init__(eval_env, epsilon, verbose=0, **kwargs)
        self.trial, self.is_pruned = trial, False

    def _on_step(self) -> bool:
        if self.n_calls % self.eval_freq == 0:
            self.evaluate(self.eval_env)
            self.trial.report(self.last_mean_reward, self.evaluations)
            self.is_pruned = self.trial.should_prune()
        return not self.is_pruned


def short_warm_up(entry: Entry, pinned: Entry) -> dict[str, int]:
    """Cut the warm-up to a tenth of the trial, as Atari's usual one is longer than a whole short trial."""
    is_auto = entry["policy"] == auto.NAME or entry.get("auto_settings")
    if "learning_starts" in pinned or (is_auto and "learning_starts" not in entry):
        return {}
    return {"learning_starts": min(entry.get("learning_starts", DEFAULT.learning_starts), entry["n_timesteps"] // 10)}


def read_trial(manager: ExperimentManager) -> Entry:
    """Return the settings of the trial that `--trial-id` names."""
    storage, study, number = manager.storage, manager.study_name, manager.trial_id
    if not (storage and study):
        raise ValueError("--trial-id needs the study too. Add --storage and --study-name.")
    try:
        return manager.load_trial(storage, study, number)
    except LookupError as error:
        raise ValueError(f"{storage} has no trial {number} in a study named {study!r}. Check all three.") from error


def _failed(trial: optuna.Trial, error: Exception) -> float:
    """Return the score at which Optuna records a failure, and goes on."""
    warnings.warn(f"Trial {trial.number} failed. {error}", stacklevel=3)
    return math.nan


def run_trial(manager: ExperimentManager, trial: optuna.Trial) -> float:
    """Train a trial, and return its last evaluation. Unlike in the Zoo, an error is never passed off as pruning."""
    context = {"entry": manager._hyperparams, "pinned": manager.custom_hyperparams or {}}
    drawn = HYPERPARAMS_SAMPLER[manager.algo](trial, manager.n_actions, manager.n_envs, context)
    if manager.n_jobs != 1:
        if manager._hyperparams.get("actors"):
            raise ValueError("actors cannot be used with --n-jobs, whose trials would share one Ray. Drop one of them.")
        warnings.warn(_THREADS_WARNING, stacklevel=1)
        drawn["parallel"] = False  # the trials would fight over torch's thread count
    seed = (manager.seed + trial.number) % 2**32
    trial.set_user_attr("seed", seed)
    folder = manager.optimization_log_path and os.path.join(manager.optimization_log_path, f"trial_{trial.number}")
    with (
        closing(manager.create_envs(manager.n_envs, no_log=True)) as env,
        closing(manager.create_envs(manager.n_eval_envs, eval_env=True)) as eval_env,
    ):
        verbose = manager.verbose if manager.verbose >= 2 else 0
        settings = overlay_trial(manager._hyperparams, drawn)
        try:
            with _GLOBAL_GENERATORS:
                model: Any = ALGOS[manager.algo](env=env, seed=seed, verbose=verbose, device=manager.device, **settings)
        except NoBranchesError as error:
            if "head" not in drawn:  # the entry itself is at fault
                raise
            return _failed(trial, error)
        evaluation = _TrialEvaluation(
            trial,
            eval_env,
            0.0 if manager.deterministic_eval else _EVALUATION_EPSILON,
            n_eval_episodes=manager.n_eval_episodes,
            eval_freq=max(manager.n_timesteps // manager.n_evaluations // manager.n_envs, 1),
            best_model_save_path=folder,
            log_path=folder,
        )
        try:
            model.learn(
                manager.n_timesteps, [*get_callback_list({"callback": manager.specified_callbacks}), evaluation]
            )
        except DivergenceError as error:
            return _failed(trial, error)
        trial.set_user_attr("updates", model.training_run.progress.updates)
        trial.set_user_attr("steps", model.num_timesteps)
        if evaluation.is_pruned:
            raise optuna.TrialPruned
        if model.num_timesteps < manager.n_timesteps:  # a callback ended it between evaluations
            evaluation.eval_freq = 1
            evaluation.on_step()
        return evaluation.last_mean_reward
