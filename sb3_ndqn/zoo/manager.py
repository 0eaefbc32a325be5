"""The Zoo's experiment manager, as runs of ndqn get it."""

import inspect
import shutil
import warnings
from argparse import Namespace
from collections import OrderedDict
from contextlib import ExitStack, suppress
from pathlib import Path
from pprint import pprint
from typing import Any

import optuna
from rl_zoo3.exp_manager import ExperimentManager
from rl_zoo3.utils import ALGOS
from stable_baselines3.common.callbacks import ProgressBarCallback
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_ndqn.callbacks import SnapshotCallback, TrainingInterrupted
from sb3_ndqn.callbacks.signals import StopRequest
from sb3_ndqn.envs.recipes.recipe import restore_statistics
from sb3_ndqn.envs.vec_source import came_from_env
from sb3_ndqn.overrides import replaced
from sb3_ndqn.persistence.atomic import remove_partial_files
from sb3_ndqn.persistence.snapshot_folder import SnapshotFolder
from sb3_ndqn.zoo import envs, trials
from sb3_ndqn.zoo.callbacks import CallbackList, StopAtSignal, callbacks_for, typed_eval_freq
from sb3_ndqn.zoo.config_file import find_config, read_entry
from sb3_ndqn.zoo.entry import Entry, OwnKeys, clean, refuse_replaced_decay
from sb3_ndqn.zoo.normalizer_file import read_normalizer, save_normalizer
from sb3_ndqn.zoo.overlay import overlay, overlay_trial, with_auto_settings
from sb3_ndqn.zoo.python_values import with_code_as_text, with_objects
from sb3_ndqn.zoo.resuming import FINISHED, SNAPSHOTS, STARTING_MODEL, for_shell, record_launch


class NDQNManager(ExperimentManager):
    """Overrides the steps of the Zoo's manager. They stand here in the order in which the Zoo calls them."""

    claims_folder = True  # a sweep has made each job's folder already

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._arguments = dict(inspect.signature(super().__init__).bind(*args, **kwargs).arguments)
        self.config = find_config(self._arguments.get("config"))
        self._is_resumed = self._made_folder = False
        self._snapshots: SnapshotCallback | None = None
        self._held = ExitStack()  # the folder's lock, from before the envs are built until the model is saved

    def reopen(self, folder: Path, entry: Entry) -> None:
        """Go on in an earlier run's folder, with the entry that it started with."""
        self._entry, self._is_resumed = entry, True
        self._use_folder(folder)
        model, has_snapshots = folder / STARTING_MODEL, SnapshotFolder(folder / SNAPSHOTS).files()
        if model.exists() and (has_snapshots or not self.continue_training):
            self.trained_agent, self.continue_training = str(model), True  # the original may have changed

    def resolve_entry(self) -> Entry:
        """Return the checked entry for this env, under the trial's settings and the command line's."""
        pinned = self.custom_hyperparams or {}
        entry = read_entry(self.config, self.env_name.gym_id, self._is_atari)
        if self.trial_id is not None:
            entry = overlay_trial(entry, trials.read_trial(self))
        length = {"n_timesteps": self.n_timesteps} if self.n_timesteps > 0 else {}
        entry = clean(overlay(entry, pinned) | length | typed_eval_freq(self))
        refuse_replaced_decay(entry, pinned)
        if Path(self.config).stem == "qrdqn" and "head" not in entry:
            raise ValueError(f"This entry of {self.config} has no n_quantiles. For QR-DQN, add -params \"head:'qr'\".")
        if self.optimize_hyperparameters or self.trial_id is not None:
            return entry | trials.short_warm_up(entry, pinned)
        if entry.get("learning_starts", 0) >= entry["n_timesteps"] and not self.continue_training:
            problem = f"This run ends before learning_starts={entry['learning_starts']}, so it will not train."
            warnings.warn(f"{problem} Lower that with -params learning_starts:N.", stacklevel=2)
        return entry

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

    def read_hyperparameters(self) -> tuple[Entry, Entry]:
        env_id = self.env_name.gym_id
        entry = self._entry = self._entry if self._is_resumed else self.resolve_entry()
        # The Zoo would let one --env-kwargs drop all of the entry's, and would evaluate and watch without them.
        implied = envs.implied_env_kwargs(env_id, entry)
        self.env_kwargs = implied | entry.get("env_kwargs", {}) | self.env_kwargs
        self.eval_env_kwargs = implied | (self._eval_env_kwargs_args or self.env_kwargs)
        self.args.env_kwargs = self.env_kwargs or None
        if "env_kwargs" in entry:
            entry["env_kwargs"] = self.env_kwargs
        if entry.get("native_atari") == "auto":
            entry["native_atari"] = envs.suits_native_atari(self, entry)
        if entry.get("native_atari"):
            envs.check_native_atari(self)
        self._keys = OwnKeys.model_construct(**entry)
        self._recipe = envs.recipe_for(env_id, entry, self.env_kwargs, list(getattr(self.args, "gym_packages", ())))
        pprint(saved := OrderedDict(sorted(entry.items())))
        return {key: value for key, value in entry.items() if key not in OwnKeys.model_fields}, saved

    def _preprocess_hyperparams(self, hyperparams: Entry) -> Any:
        """The Zoo refuses a policy that is a class, and a learning rate that is points or a function."""
        entry = with_objects(hyperparams)
        refused = [key for key in ("policy", "learning_rate") if not isinstance(entry.get(key, ""), str | int | float)]
        held_back = {key: entry.pop(key) for key in refused}
        arguments, *wrappers_and_callbacks = super()._preprocess_hyperparams(entry)
        return arguments | held_back, *wrappers_and_callbacks

    def create_log_folder(self) -> None:
        Path(self.log_path).mkdir(parents=True, exist_ok=True)
        while self.claims_folder and not (self._is_resumed or self._made_folder):
            try:
                Path(self.save_path).mkdir()
                self._made_folder = True
            except FileExistsError:  # another run has started at the same moment
                name, _, number = self.save_path.rpartition("_")
                self._use_folder(Path(f"{name}_{int(number) + 1}"))
        super().create_log_folder()

    def _use_folder(self, folder: Path) -> None:
        self.save_path, self.params_path = str(folder), str(folder / self.env_name)

    def create_callbacks(self) -> None:
        if self.optimize_hyperparameters:  # each trial makes its own
            return
        if self._keys.snapshots is not False:
            self._open_snapshots(Path(self.save_path))
        with replaced(self, "eval_freq", 0):
            super().create_callbacks()
        self.callbacks = [self._snapshots or StopAtSignal(), *self.callbacks, *callbacks_for(self, self._keys)]

    def _open_snapshots(self, folder: Path) -> None:
        self._snapshots = SnapshotCallback(folder / SNAPSHOTS, **self._keys.snapshots, resume=True, handle_signals=True)
        self._held.enter_context(self._snapshots.folder.locked())
        remove_partial_files(folder)
        remove_partial_files(Path(self.params_path))
        self._snapshots.read()  # before the envs are built, which empties their Monitor files
        if not self._is_resumed:
            record_launch(folder, self._arguments, self._entry, None if type(self) is NDQNManager else type(self))

    def create_envs(self, n_envs: int, eval_env: bool = False, no_log: bool = False) -> VecEnv:
        return envs.create_envs(self, self._entry, self._recipe, n_envs, eval_env, no_log)

    def _maybe_normalize(self, env: VecEnv, eval_env: bool) -> VecEnv:
        """Do as the Zoo does, but run no code from the statistics beside the model that `-i` names."""
        saved = Path(self.trained_agent).parent / self.env_name / "vecnormalize.pkl"
        if self.continue_training and saved.exists():
            normalizer = read_normalizer(saved, env)
        elif self.normalize:
            normalizer = VecNormalize(env, **self.normalize_kwargs)
        else:
            return env
        if eval_env:
            normalizer.training = normalizer.norm_reward = False
        return normalizer

    def _preprocess_action_noise(self, hyperparams: Entry, saved_hyperparams: Entry, env: VecEnv) -> Entry:
        """The Zoo calls this once the env is built, for the arguments of the model."""
        if self._keys.auto_settings and not self.continue_training:
            return with_auto_settings(hyperparams, env, self.n_timesteps, self.n_envs)
        return hyperparams

    def _load_pretrained_agent(self, hyperparams: Entry, env: VecEnv) -> Any:
        """Open what `-i` names as the Zoo does, which has no way to pass on `trust`."""
        trust = self._keys.trust or self._is_resumed  # a resume runs code anyway
        options = {name: value for name, value in hyperparams.items() if name not in ("policy", "policy_kwargs")}
        flags = {name: getattr(self, name) for name in ("seed", "tensorboard_log", "verbose", "device")}
        model: Any = ALGOS[self.algo].load(self.trained_agent, env, trust=trust, **flags, **options)
        if (replay := Path(self.trained_agent).with_name("replay_buffer.pkl")).exists():
            print("Loading replay buffer")
            model.load_replay_buffer(replay, self.truncate_last_trajectory, trust=trust)
        model.training_run.budget.keeps_schedules = True
        normalizer, saved = model.get_vec_normalize_env(), model.training_run.record.normalization
        if saved is not None and normalizer is not None and normalizer.norm_obs:
            restore_statistics(normalizer, saved["parts"])  # the zip may have come without its folder
        return model

    def _save_config(self, saved_hyperparams: Entry) -> None:
        if self._snapshots is None or not self._snapshots.has_earlier_run:  # a resumed run has these files already
            with replaced(self, "args", Namespace(**with_code_as_text(vars(self.args)))):
                super()._save_config(OrderedDict(with_code_as_text(saved_hyperparams)))

    def learn(self, model: Any) -> None:
        interval = self.log_interval  # the Zoo's -1 means SB3's default, and less means no log
        logging = {} if interval == -1 else {"log_interval": interval if interval >= 0 else None}
        callback, self._first_step = CallbackList(self.callbacks), model.num_timesteps
        try:
            model.learn(self.n_timesteps, callback, reset_num_timesteps=not self.continue_training, **logging)
        except BaseException as error:
            with self._held, StopRequest().listening():  # a repeated signal must not cut the saving short
                self._after_stop(model, error)
            raise
        model.env.close()

    def _after_stop(self, model: Any, error: BaseException) -> None:
        """Save the model if it is whole, as after a signal or a failure of the env, and say how to go on."""
        for callback in self.callbacks:
            if isinstance(callback, ProgressBarCallback) and hasattr(callback, "pbar"):
                callback.on_training_end()  # gives the terminal its cursor back
        is_last_chance = self._snapshots is None and isinstance(error, KeyboardInterrupt)  # a second Ctrl-C
        is_signalled = is_last_chance or isinstance(error, TrainingInterrupted)
        try:
            if is_signalled or came_from_env(error):
                self._save(model, self.save_replay_buffer or self._snapshots is None)  # a snapshot holds the replay
                self._tell_how_to_train_further(model)
        except Exception as second:  # it must not hide the first
            warnings.warn(f"The model could not be saved ({second}).", stacklevel=1)
        self._tell_how_to_resume(model)
        if is_signalled:
            with suppress(EOFError, BrokenPipeError):
                model.env.close()

    def _tell_how_to_train_further(self, model: Any) -> None:
        if self._snapshots is None:
            left = max(self._first_step + self.n_timesteps - model.num_timesteps, 1)
            _tell(f"Stopped at step {model.num_timesteps}. To go on from there, repeat the command with:")
            _tell(f"  -i {for_shell(Path(self.save_path, self.env_name + '.zip'))} -n {left}")

    def _tell_how_to_resume(self, model: Any) -> None:
        if self._snapshots is not None and (self._snapshots.folder.files() or model.num_timesteps):
            step = self._snapshots.folder.newest_step() or self._first_step
            _tell(f"Stopped at step {model.num_timesteps}. To go on from step {step}, run:")
            _tell(f"  ndqn resume {for_shell(Path(self.save_path))}")

    def save_trained_model(self, model: Any) -> None:
        stop = StopRequest()
        with self._held, stop.listening():  # a signal waits until the model is saved
            try:
                self._save(model, self.save_replay_buffer)
            except BaseException:
                self._tell_how_to_resume(model)
                raise
            if self._snapshots is not None:
                Path(self.save_path, FINISHED).touch()
        stop.obey()

    def _save(self, model: Any, with_replay: bool) -> None:
        _tell(f"Saving to {self.save_path}")
        model.save(Path(self.save_path, f"{self.env_name}.zip"))
        if self.normalize:
            save_normalizer(model, self.params_path)
        if with_replay:
            model.save_replay_buffer(Path(self.save_path, "replay_buffer.pkl"))

    def objective(self, trial: optuna.Trial) -> float:
        return trials.run_trial(self, trial)


def _tell(message: str) -> None:
    with suppress(OSError):  # what stopped the run may have closed its terminal, or filled the disk of its output
        print(message, flush=True)
