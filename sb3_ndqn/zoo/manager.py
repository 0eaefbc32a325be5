"""The Zoo's experiment manager, as runs of ndqn get it."""

import inspect
import os
import shutil
import warnings
from argparse import Namespace
from collections import OrderedDict
from contextlib import ExitStack, nullcontext, suppress
from pathlib import Path
from pprint import pprint
from typing import Any, cast

import cloudpickle
import gymnasium as gym
import optuna
import torch as th
from rl_zoo3.utils import ALGOS, get_latest_run_id
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import ProgressBarCallback
from stable_baselines3.common.vec_env import VecEnv

from sb3_ndqn.callbacks import SnapshotCallback, TrainingInterrupted
from sb3_ndqn.callbacks.signals import StopRequest
from sb3_ndqn.envs.recipes.recipe import restore_statistics
from sb3_ndqn.envs.vec_source import came_from_env
from sb3_ndqn.ndqn import NDQN
from sb3_ndqn.overrides import replaced
from sb3_ndqn.persistence.atomic import remove_partial_files
from sb3_ndqn.persistence.snapshot_folder import SnapshotFolder
from sb3_ndqn.zoo import config
from sb3_ndqn.zoo.callback_builder import CallbackBuilder
from sb3_ndqn.zoo.entry_reader import EntryReader
from sb3_ndqn.zoo.python_values import with_code_as_text
from sb3_ndqn.zoo.run_folder import RunFolder, for_shell
from sb3_ndqn.zoo.stop_at_signal import StopAtSignal, raise_if_asked
from sb3_ndqn.zoo.trials import run_trial
from sb3_ndqn.zoo.whole_files import CallbackList, save_normalizer


class NDQNManager(EntryReader, CallbackBuilder):
    claims_folder = True  # a sweep has made each job's folder already

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._arguments = inspect.signature(super().__init__).bind(*args, **kwargs).arguments
        self.config = config.find_config(self._arguments.get("config"))
        self._made_folder = False
        self._launch_entry: config.Entry | None = None  # set when resuming
        self._snapshots: SnapshotCallback | None = None
        self._held = ExitStack()  # the folder's lock, from before the envs are built until the model is saved

    def reopen(self, run: RunFolder, entry: config.Entry) -> None:
        """Go on in an earlier run's folder, with the entry that it started with."""
        self._launch_entry = entry
        self._is_eval_freq_typed = run.read_launch()["eval_freq_given"]
        self._use_folder(run.path)
        if run.starting_model.exists() and (SnapshotFolder(run.snapshots).files() or not self.continue_training):
            self.trained_agent, self.continue_training = str(run.starting_model), True  # the original may have changed

    def setup_experiment(self) -> Any:
        results = None
        try:
            results = super().setup_experiment()
        finally:
            if results is None:
                self._held.close()
                # After a search or a refused start it holds no model, yet the Zoo would take it for the latest run.
                if self._made_folder:
                    shutil.rmtree(self.save_path, ignore_errors=True)
        return results

    def read_hyperparameters(self) -> tuple[config.Entry, config.Entry]:
        entry = dict(self._launch_entry or self._resolve_entry())
        snapshots = entry.get("snapshots", True)
        if snapshots is not False and not self.optimize_hyperparameters:
            self._snapshot_settings = {} if snapshots is True else snapshots
            self._launch = cloudpickle.dumps(
                {
                    "arguments": dict(self._arguments),
                    "entry": entry,
                    "spec": gym.spec(self.env_name.gym_id),
                    "subclass": None if type(self) is NDQNManager else type(self),
                }
            )
        self._settle_env_kwargs(entry)
        saved = OrderedDict(sorted(entry.items()))
        pprint(saved)
        self._take_env_settings(entry)
        self._take_callback_settings(entry)
        entry.pop("snapshots", None)
        self._trusts_model = entry.pop("trust", False) or self._launch_entry is not None  # a resume runs code anyway
        return entry, saved

    def create_log_folder(self) -> None:
        if self._launch_entry is None and self.claims_folder:
            self._claim_folder()
        super().create_log_folder()
        if self._snapshot_settings is not None:
            self._open_snapshots(self._snapshot_settings)

    def _claim_folder(self) -> None:
        """Make the folder here, so that runs started at the same moment do not share one."""
        folder = Path(self.save_path)
        folder.parent.mkdir(parents=True, exist_ok=True)
        number = get_latest_run_id(self.log_path, self.env_name)
        while not self._made_folder:
            try:
                folder.mkdir()
                self._made_folder = True
            except FileExistsError:
                number += 1
                folder = folder.with_name(f"{self.env_name}_{number}")
        self._use_folder(folder)

    def _use_folder(self, folder: Path) -> None:
        self.save_path, self.params_path = str(folder), str(folder / self.env_name)

    def _open_snapshots(self, settings: config.Entry) -> None:
        run = RunFolder(self.save_path)
        self._snapshots = SnapshotCallback(run.snapshots, **settings, resume=True, handle_signals=True)
        self._held.enter_context(self._snapshots.folder.locked())
        for folder in (run.path, Path(self.params_path)):
            remove_partial_files(folder)
        self._snapshots.read()  # before the envs are built, which empties their Monitor files
        if self._launch_entry is None:
            if self.continue_training:
                run.keep_starting_model(self.trained_agent)
            launch = {"settings": self._launch, "cwd": os.getcwd(), "threads": th.get_num_threads()}
            run.write_launch(launch | {"eval_freq_given": self._is_eval_freq_typed, "actors": None})

    def create_callbacks(self) -> None:
        super().create_callbacks()
        if self._snapshots is not None:
            self.callbacks.insert(0, self._snapshots)

    def _load_pretrained_agent(self, hyperparams: config.Entry, env: VecEnv) -> NDQN:
        """Open what `-i` names as the Zoo does, which has no way to pass on `trust`."""
        print("Loading pretrained agent")
        options = {name: value for name, value in hyperparams.items() if name not in ("policy", "policy_kwargs")}
        flags = {name: getattr(self, name) for name in ("seed", "tensorboard_log", "verbose", "device")}
        algorithm = cast(type[NDQN], ALGOS[self.algo])
        model = algorithm.load(self.trained_agent, env, trust=self._trusts_model, **flags, **options)
        if (replay := Path(self.trained_agent).with_name("replay_buffer.pkl")).exists():
            print("Loading replay buffer")
            model.load_replay_buffer(replay, self.truncate_last_trajectory, trust=self._trusts_model)
        model.parts.pacer.keeps_schedules = True
        normalizer, saved = model.get_vec_normalize_env(), model.parts.record.normalization
        if saved is not None and normalizer is not None and normalizer.norm_obs:
            restore_statistics(normalizer, saved["parts"])  # the zip may have come without its folder
        return model

    def learn(self, model: BaseAlgorithm) -> None:
        logging: config.Entry = {}
        if self.log_interval != -1:
            logging["log_interval"] = self.log_interval if self.log_interval >= 0 else None
        stop = StopRequest()
        at_signal = [StopAtSignal(stop)] if self._snapshots is None else []  # snapshots listen for themselves
        callback = CallbackList([*self.callbacks, *at_signal])
        try:
            with stop.listening() if at_signal else nullcontext():
                model.learn(self.n_timesteps, callback, reset_num_timesteps=not self.continue_training, **logging)
        except BaseException as error:
            self._close_progress_bar()
            with self._held, StopRequest().listening():  # a repeated signal must not cut the saving short
                self._report_stop(model, error)
            raise
        cast(VecEnv, model.env).close()

    def _report_stop(self, model: BaseAlgorithm, error: BaseException) -> None:
        is_last_chance = self._snapshots is None and isinstance(error, KeyboardInterrupt)  # a second Ctrl-C
        try:
            if isinstance(error, TrainingInterrupted) or is_last_chance:
                self._save_unfinished(model)
                with suppress(EOFError, BrokenPipeError):
                    cast(VecEnv, model.env).close()
            elif came_from_env(error):
                self._save_after_env_failed(model)
        finally:
            self._tell_how_to_resume(model)

    def _save_after_env_failed(self, model: BaseAlgorithm) -> None:
        try:
            self._save_unfinished(model)
        except Exception as error:  # it must not hide the env's
            warnings.warn(f"The model could not be saved after the env failed ({error}).", stacklevel=1)

    def _save_unfinished(self, model: BaseAlgorithm) -> None:
        self._save(model, self.save_replay_buffer or self._snapshots is None)  # a snapshot holds the replay
        if self._snapshots is None:
            _tell(f"Stopped at step {model.num_timesteps}. To go on from there, repeat the command with:")
            _tell(f"  -i {for_shell(self._model_path)} -n {max(self._steps_left(model), 1)}")

    def _steps_left(self, model: BaseAlgorithm) -> int:
        return model._num_timesteps_at_start + self.n_timesteps - model.num_timesteps

    def _tell_how_to_resume(self, model: BaseAlgorithm) -> None:
        if self._snapshots is not None and (self._snapshots.folder.files() or model.num_timesteps):
            step = self._snapshots.folder.newest_step() or model._num_timesteps_at_start
            _tell(f"Stopped at step {model.num_timesteps}. To go on from step {step}, run:")
            _tell(f"  ndqn resume {for_shell(Path(self.save_path))}")

    def _close_progress_bar(self) -> None:
        for callback in self.callbacks:
            if isinstance(callback, ProgressBarCallback) and hasattr(callback, "pbar"):
                callback.on_training_end()  # gives the terminal its cursor back

    def _save_config(self, saved_hyperparams: config.Entry) -> None:
        if self._snapshots is None or not self._snapshots.folder.files():  # a resumed run has them already
            with replaced(self, "args", Namespace(**with_code_as_text(vars(self.args)))):
                super()._save_config(OrderedDict(with_code_as_text(saved_hyperparams)))

    def save_trained_model(self, model: BaseAlgorithm) -> None:
        stop = StopRequest()
        with self._held, stop.listening():  # a signal waits until the model is saved
            try:
                self._save(model, self.save_replay_buffer)
                if self._snapshots is not None:
                    RunFolder(self.save_path).mark_finished()
            except BaseException:
                self._tell_how_to_resume(model)
                raise
        raise_if_asked(stop)

    @property
    def _model_path(self) -> Path:
        return Path(self.save_path, f"{self.env_name}.zip")

    def _save(self, model: BaseAlgorithm, with_replay: bool) -> None:
        """The files of the Zoo's `save_trained_model`, each whole or absent."""
        _tell(f"Saving to {self.save_path}")
        model.save(str(self._model_path))
        if self.normalize:
            save_normalizer(model, self.params_path)
        if with_replay:
            _tell("Saving replay buffer")
            cast(NDQN, model).save_replay_buffer(os.path.join(self.save_path, "replay_buffer.pkl"))

    def objective(self, trial: optuna.Trial) -> float:
        return run_trial(self, trial)


def _tell(message: str) -> None:
    with suppress(OSError):  # what stopped the run may have closed its terminal, or filled the disk of its output
        print(message, flush=True)
