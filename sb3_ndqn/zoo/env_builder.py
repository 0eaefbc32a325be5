"""The part of the manager that builds envs."""

import atexit
import copy
import os
import signal
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec
from rl_zoo3.exp_manager import ExperimentManager
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, VecNormalize

from sb3_ndqn.callbacks.signals import STOP_SIGNALS
from sb3_ndqn.envs import NativeAtariVecEnv, ReportFinalMask, ResumableEnv
from sb3_ndqn.envs.adapters.plain_spaces import plain
from sb3_ndqn.envs.copying import FACTORY
from sb3_ndqn.envs.episode_cap import cap_inside
from sb3_ndqn.envs.recipes.recipe import Recipe, warn_of_lost_statistics
from sb3_ndqn.zoo import config
from sb3_ndqn.zoo.normalizer_file import read_normalizer


def _wrap(
    env: gym.Env,
    own: Callable[[gym.Env], gym.Env] | None,
    cap: dict[str, float] | None,
    in_worker: bool,
    resumable: bool,
    outlives_signals: bool,
    has_vector_wrapper: bool,
) -> gym.Env:
    env = cap_inside(env, cap)
    env = plain(env if own is None else own(env), has_vector_wrapper)
    if in_worker:
        env = ReportFinalMask(env)
    if outlives_signals:  # terminals and schedulers signal the workers too, which must live until the run is saved
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
    return ResumableEnv(env) if resumable else env


def _build_again(packages: list[str], spec: EnvSpec, **arguments: Any) -> VecEnv:
    for package in packages:
        import_module(package)
    return make_vec_env(spec.make, **arguments)


class EnvBuilder(ExperimentManager):
    _native_kwargs: config.Entry | None = None  # AtariWrapper's arguments, if the native env stands in for it
    _snapshot_settings: config.Entry | None = None
    _episode_cap: dict[str, float] | None = None
    _recipe: Recipe | None = None

    def create_envs(self, n_envs: int, eval_env: bool = False, no_log: bool = False) -> VecEnv:
        builder: Any = copy.copy(self)  # trials may call this from several threads
        in_worker = self.vec_env_class is SubprocVecEnv and self._native_kwargs is None
        outlives_signals = in_worker and not self.optimize_hyperparameters
        if self._native_kwargs is not None:
            self._use_native_atari(builder, n_envs, eval_env, no_log)
        builder.env_wrapper = partial(
            _wrap,
            own=self.env_wrapper,
            cap=self._episode_cap,
            in_worker=in_worker,
            resumable=in_worker and self._snapshot_settings is not None,
            outlives_signals=outlives_signals,
            has_vector_wrapper=self.vec_env_wrapper is not None,
        )
        env = ExperimentManager.create_envs(builder, n_envs, eval_env, no_log)
        base: Any = env.unwrapped
        base.ndqn_recipe = self._recipe
        if type(base) is DummyVecEnv:
            arguments = {"env_kwargs": self.eval_env_kwargs if eval_env else self.env_kwargs, "n_envs": n_envs}
            arguments |= {"wrapper_class": builder.env_wrapper, "monitor_kwargs": builder.monitor_kwargs}
            packages = list(getattr(self.args, "gym_packages", ()))
            setattr(base, FACTORY, partial(_build_again, packages, gym.spec(self.env_name.gym_id), **arguments))
        for worker in base.processes if outlives_signals else ():
            atexit.register(worker.kill)  # Python would wait for ever on a worker that ignores its SIGTERM
        return env

    def _maybe_normalize(self, env: VecEnv, eval_env: bool) -> VecEnv:
        """Do as the Zoo does, but run no code from the statistics beside the model that `-i` names."""
        saved = Path(self.trained_agent).parent / self.env_name / "vecnormalize.pkl"
        if self.continue_training and saved.exists():
            print("Loading saved VecNormalize stats")
            normalizer = read_normalizer(saved, env)
        elif self.normalize:
            normalizer = VecNormalize(env, **self.normalize_kwargs)
        else:
            return env
        if eval_env:
            normalizer.training = normalizer.norm_reward = False
        return normalizer

    def _take_env_settings(self, entry: config.Entry) -> None:
        """Note how to build the envs, and take the keys that the Zoo does not know out of the entry."""
        native = entry.pop("native_atari", False)
        self._native_kwargs = config.atari_wrapper_kwargs(entry) if native else None
        self._episode_cap = entry.pop("episode_cap", None)
        env_kwargs = dict(entry.get("env_kwargs", self.env_kwargs))
        if env_kwargs.get("obs_type") == "ram" and config.atari_wrapper_kwargs(entry) is not None:
            raise ValueError("AtariWrapper shrinks pictures, and obs_type is ram. Use -conf ram.")
        if isinstance(env_kwargs.get("rom"), str):
            env_kwargs["rom"] = os.path.abspath(os.path.expanduser(env_kwargs["rom"]))
        env_kwargs.pop("render_mode", None)
        self._recipe = {
            "env_id": str(self.env_name.gym_id),
            "env_kwargs": env_kwargs,
            "gym_packages": list(getattr(self.args, "gym_packages", ())),
        } | {
            key: copy.deepcopy(entry[key]) for key in ("env_wrapper", "vec_env_wrapper", "frame_stack") if key in entry
        }
        warn_of_lost_statistics(self._recipe)

    def _use_native_atari(self, builder: Any, n_envs: int, eval_env: bool, no_log: bool) -> None:
        # The native env stacks far faster than VecFrameStack, but the Zoo stacks after these wrappers.
        stacks_itself = self.vec_env_wrapper is None and not self.normalize
        env = NativeAtariVecEnv(
            self.env_name.gym_id,
            n_envs,
            monitor_dir=None if eval_env or no_log else self.save_path,
            frame_stack=self.frame_stack if stacks_itself else None,
            env_kwargs=self.eval_env_kwargs if eval_env else self.env_kwargs,
            episode_cap=self._episode_cap,
            **self._native_kwargs or {},
        )
        builder.vec_env_class = lambda *_, **__: env
        builder.frame_stack = None if stacks_itself else self.frame_stack

    def _settle_env_kwargs(self, entry: config.Entry) -> None:
        own = entry.get("env_kwargs", self.env_kwargs)
        # The Zoo would evaluate and watch without the entry's env_kwargs.
        self.args.env_kwargs = own or None
        self.eval_env_kwargs = self._eval_env_kwargs_args or own
        # `ALE/*-v5` ids skip 4 frames themselves, which under AtariWrapper would make 16.
        skips = gym.spec(self.env_name.gym_id).kwargs.get("frameskip", 1) != 1 and "frameskip" not in own
        wrapper = config.atari_wrapper_kwargs(entry)
        if skips and wrapper is not None and wrapper.get("frame_skip") != 1:
            # Of the Zoo's tools, some read these from the saved arguments only.
            self.args.env_kwargs = self.env_kwargs = own | {"frameskip": 1}
            self.eval_env_kwargs = {"frameskip": 1} | self.eval_env_kwargs
            entry.pop("env_kwargs", None)
