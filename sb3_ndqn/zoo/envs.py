"""Building the envs of a Zoo run."""

import atexit
import copy
import os
import signal
from collections.abc import Callable
from functools import partial, reduce
from importlib import import_module
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec
from rl_zoo3.exp_manager import ExperimentManager
from stable_baselines3.common.atari_wrappers import AtariWrapper
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.type_aliases import TrainFrequencyUnit
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv

from sb3_ndqn.aliases import Settings
from sb3_ndqn.callbacks.signals import STOP_SIGNALS
from sb3_ndqn.config.options import DEFAULT
from sb3_ndqn.envs import NativeAtariVecEnv, ReportFinalMask, ResumableEnv
from sb3_ndqn.envs.adapters.episode_cap import cap_inside
from sb3_ndqn.envs.adapters.plain_spaces import plain
from sb3_ndqn.envs.atari.ids import is_playable
from sb3_ndqn.envs.recipes.recipe import Recipe, warn_of_lost_statistics
from sb3_ndqn.envs.state.copying import FACTORY
from sb3_ndqn.zoo.entry import Entry, OwnKeys, has_only_atari_wrapper
from sb3_ndqn.zoo.python_values import classes_in

_PACE_OF_UPDATES = ("parallel", "batch_size", "gradient_steps", "train_freq")


def implied_env_kwargs(env_id: str, entry: Entry) -> Settings:
    """`ALE/*-v5` ids skip 4 frames themselves, which under AtariWrapper would make 16, so that is switched off."""
    wrapper = _atari_wrapper_kwargs(entry)
    wrapper_skips = wrapper is not None and wrapper.get("frame_skip") != 1
    return {"frameskip": 1} if wrapper_skips and _skips_frames(env_id, {}) else {}


def suits_native_atari(manager: Any, entry: Entry) -> bool:
    """Say whether native Atari can do all that the run asks of its envs."""
    if not has_only_atari_wrapper(entry) or entry.get("monitor_kwargs"):
        return False
    env_id = manager.env_name.gym_id
    both_kwargs = manager.env_kwargs, manager.eval_env_kwargs
    return all(is_playable(env_id, kwargs) and not _skips_frames(env_id, kwargs) for kwargs in both_kwargs)


def check_native_atari(manager: Any) -> None:
    """Refuse a run whose training or evaluation env asks for a frame skip, which native Atari would ignore."""
    env_id = manager.env_name.gym_id
    if any(_skips_frames(env_id, kwargs) for kwargs in (manager.env_kwargs, manager.eval_env_kwargs)):
        raise ValueError(
            f"{env_id} would skip frames by itself, which native Atari does not do. Leave the skipping to "
            "AtariWrapper's frame_skip, or add -params native_atari:False."
        )


def recipe_for(env_id: str, entry: Entry, env_kwargs: Settings, packages: list[str]) -> Recipe:
    """Return what a model must record, so that its env can be built again without the Zoo's folder."""
    if env_kwargs.get("obs_type") == "ram" and _atari_wrapper_kwargs(entry) is not None:
        raise ValueError("AtariWrapper shrinks pictures, and obs_type is ram. Use -conf ram.")
    kwargs = {key: value for key, value in env_kwargs.items() if key != "render_mode"}
    if isinstance(kwargs.get("rom"), str):
        kwargs["rom"] = os.path.abspath(os.path.expanduser(kwargs["rom"]))
    layers: Recipe = {key: entry[key] for key in ("env_wrapper", "vec_env_wrapper", "frame_stack") if key in entry}
    warn_of_lost_statistics(layers)
    return {"env_id": str(env_id), "env_kwargs": kwargs, "gym_packages": packages} | copy.deepcopy(layers)


def create_envs(manager: Any, entry: Entry, recipe: Recipe, n_envs: int, eval_env: bool, no_log: bool) -> VecEnv:
    """Have the Zoo build its vector env, with this package's wrappers around the entry's, or on native Atari."""
    keys = OwnKeys.model_construct(**entry)
    builder = copy.copy(manager)  # trials may call this from several threads
    env_kwargs = manager.eval_env_kwargs if eval_env else manager.env_kwargs
    cap: Any = keys.episode_cap
    in_workers = manager.vec_env_class is SubprocVecEnv and not keys.native_atari
    outlives_signals = in_workers and not manager.optimize_hyperparameters
    builder.env_wrapper = _in_order(
        partial(cap_inside, cap=cap),
        manager.env_wrapper,
        partial(plain, before_vector_wrapper=manager.vec_env_wrapper is not None),
        in_workers and ReportFinalMask,
        outlives_signals and _ignoring_signals,
        outlives_signals and keys.snapshots is not False and ResumableEnv,
    )
    if keys.native_atari:
        # The native env stacks far faster than VecFrameStack, but the Zoo stacks after these wrappers.
        stacks_itself = manager.vec_env_wrapper is None and not manager.normalize
        builder.frame_stack = None if stacks_itself else manager.frame_stack
        builder.vec_env_class = lambda *_, **__: NativeAtariVecEnv(
            recipe["env_id"],
            n_envs,
            monitor_dir=None if eval_env or no_log else manager.save_path,
            frame_stack=manager.frame_stack if stacks_itself else None,
            env_kwargs=env_kwargs,
            episode_cap=cap,
            workers=keys.atari_workers,
            parallel_batch=0 if eval_env else _parallel_batch(entry, n_envs),
            **_atari_wrapper_kwargs(recipe) or {},
        )
    env = ExperimentManager.create_envs(builder, n_envs, eval_env, no_log)
    base: Any = env.unwrapped
    base.ndqn_recipe = recipe
    if type(base) is DummyVecEnv:  # actors build their own
        again = partial(_build_again, recipe["gym_packages"], gym.spec(recipe["env_id"]), n_envs, env_kwargs=env_kwargs)
        setattr(base, FACTORY, partial(again, wrapper_class=builder.env_wrapper, monitor_kwargs=builder.monitor_kwargs))
    for worker in base.processes if outlives_signals else ():
        atexit.register(worker.kill)  # Python would wait for ever on a worker that ignores its SIGTERM
    return env


def _parallel_batch(entry: Entry, n_envs: int) -> int:
    """Count the transitions that the learner's thread trains on during one step of the vector env."""
    config = DEFAULT.changed(**{key: entry[key] for key in _PACE_OF_UPDATES if key in entry})
    steps, unit = config.train_freq
    if not config.parallel or unit is not TrainFrequencyUnit.STEP:
        return 0
    return config.batch_size * (config.gradient_steps if config.gradient_steps >= 0 else steps * n_envs) // steps


def _skips_frames(env_id: str, env_kwargs: Settings) -> bool:
    return (gym.spec(env_id).kwargs | env_kwargs).get("frameskip", 1) != 1


def _atari_wrapper_kwargs(entry: Entry) -> Settings | None:
    return dict(classes_in(entry, "env_wrapper")).get(AtariWrapper)


def _in_order(*wrappers: Any) -> Callable[[gym.Env], gym.Env]:
    """Join wrappers into one, innermost first. Any that is false or None is left out."""
    return partial(reduce, lambda env, wrap: wrap(env), list(filter(None, wrappers)))


def _ignoring_signals(env: gym.Env) -> gym.Env:
    """Terminals and schedulers signal the workers too, which must live until the run is saved."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    return env


def _build_again(packages: list[str], spec: EnvSpec, n_envs: int, **arguments: Any) -> VecEnv:
    for package in packages:
        import_module(package)
    return make_vec_env(spec.make, n_envs, **arguments)
