"""Getting an env's masks, from its `action_masks()` method or its infos, to where they are needed.

SB3 keeps each env's info from its last reset in `reset_infos`. The mask in it is kept up to date from step to step,
so that masks from infos can be asked for at any time, as those of the method can, whoever reset the env.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import WeakSet

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv

from sb3_ndqn.common.actions import Actions
from sb3_ndqn.common.aliases import Info
from sb3_ndqn.common.masks import FINAL_KEY, KEY, METHOD, Masks, flags_in, flat_mask, has_mask_key, with_masks
from sb3_ndqn.common.masks import ArrayWithMasks as _ArrayWithMasks  # noqa: F401 (earlier releases pickled them here)
from sb3_ndqn.common.masks import DictWithMasks as _DictWithMasks  # noqa: F401
from sb3_ndqn.common.spaces import by_key
from sb3_ndqn.envs.gym_vector import GymVecEnv
from sb3_ndqn.envs.whole_games import real_reset

_IN_TRAINING: WeakSet[VecEnv] = WeakSet()


def has_mask_method(env: VecEnv) -> bool:
    # Some vector envs answer None for any attribute. A worker would send its whole env along with a method.
    has_workers = isinstance(env.unwrapped, SubprocVecEnv | GymVecEnv)
    return env.has_attr(METHOD) and (has_workers or callable(env.get_attr(METHOD)[0]))


def has_info_masks(env: VecEnv) -> bool:
    """It shows only once the env has been reset. A mask in the observations is preferred."""
    return any(mask is not None for mask in info_masks(env)) and not has_mask_key(env.observation_space)


def find_masks(masks: Masks, env: VecEnv, was_reset: bool = True) -> None:
    """Note where this env has its masks. Before its first reset, what is known of its infos stands."""
    has_method = has_mask_method(env)
    masks.in_info = not has_method and (has_info_masks(env) if was_reset else masks.in_info)
    masks.has_method = has_method or masks.in_info
    unstacked = env.unwrapped.observation_space
    if has_mask_key(unstacked):
        masks.width = gym.spaces.flatdim(by_key(unstacked)[KEY])


def info_masks(env: VecEnv) -> list[Any]:
    """Each env's mask where it stands, or None."""
    return [info.get(KEY) if isinstance(info, dict) else None for info in getattr(env.unwrapped, "reset_infos", ())]


def set_info_masks(env: VecEnv, masks: Sequence[object]) -> None:
    base = env.unwrapped
    base.reset_infos = [info | {KEY: mask} for info, mask in zip(base.reset_infos, masks, strict=True)]


def follow_infos(env: VecEnv, dones: np.ndarray, infos: Sequence[Info]) -> None:
    """Call it after each step."""
    after_reset = info_masks(env)
    set_info_masks(env, [after_reset[index] if dones[index] else info.get(KEY) for index, info in enumerate(infos)])


def current_masks(env: VecEnv, in_info: bool) -> np.ndarray:
    """The flags as the envs give them, [envs, flags]."""
    given = info_masks(env) if in_info else env.env_method(METHOD)
    if in_info and any(mask is None for mask in given):
        warnings.warn(
            f"Some of the env's infos have no {KEY!r}, so all actions count as legal there. "
            "Give it in the info of every reset and step.",
            stacklevel=1,
        )
        width = next((flat_mask(mask).size for mask in given if mask is not None), 0)
        given = [np.ones(width or Actions(env.action_space).count, bool) if mask is None else mask for mask in given]
    return np.array([flat_mask(mask) for mask in given])


def why_unfit(env: VecEnv) -> str | None:
    """What is wrong with the masks in the env's infos. It may have that key for ends of its own."""
    try:
        for mask in info_masks(env):
            if mask is not None:
                flags_in(tuple(mask) if isinstance(mask, list) else mask)
        Actions(env.action_space).masks(current_masks(env, in_info=True), env.num_envs)
    except ValueError as error:
        return f"it does not fit the actions ({str(error).rstrip('.')})"
    return None


class ReportFinalMask(gym.Wrapper):
    """Adds the action mask to the info of a step that ends at a time limit, as `info["final_action_mask"]`.

    Wrap each env of a `SubprocVecEnv` in it if they have an `action_masks` method. Otherwise an env is reset before
    NDQN can ask which actions were legal in its last state.
    """

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(action)
        if truncated and not terminated:
            info = info | {FINAL_KEY: flat_mask(self.env.get_wrapper_attr(METHOD)())}
        return obs, reward, terminated, truncated, info


class _KeepFinalMask(gym.Wrapper):
    """An env may write its next mask into the same array, or even the same dict, before SB3 copies the last info."""

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(action)
        if truncated and info.get(KEY) is not None:
            info = info | {FINAL_KEY: flat_mask(info[KEY])}
        return obs, reward, terminated, truncated, info


@contextmanager
def reporting_final_masks(env: VecEnv, in_info: bool = False) -> Iterator[None]:
    """Wrap the envs of this process for one step, so that callbacks find them as they were."""
    base = env.unwrapped
    if not isinstance(base, DummyVecEnv):
        yield
        return
    own, base.envs = base.envs, [(_KeepFinalMask if in_info else ReportFinalMask)(member) for member in base.envs]
    try:
        yield
    finally:
        base.envs = own


def attach_masks(env: VecEnv) -> Callable[[], None]:
    """Make observations carry the env's masks to `predict`, through loops that pass none. Returns the undoing.

    The env is changed in place, as SB3 pairs an evaluation env's wrappers one by one with the training env's.
    """
    if "reset" in vars(env):
        return lambda: None
    vars(env)["reset"] = partial(_reset, env)
    if has_mask_method(env):
        vars(env)["step_wait"] = partial(_step_wait, env)
    return partial(_detach, env)


def offer_masks(env: VecEnv) -> None:
    """`attach_masks` for a training env, which has no use for it while it trains."""
    if env not in _IN_TRAINING:
        attach_masks(env)


@contextmanager
def in_training(env: VecEnv) -> Iterator[None]:
    if "step_wait" in vars(env):
        _detach(env)
    _IN_TRAINING.add(env)
    try:
        yield
    finally:
        _IN_TRAINING.discard(env)


def _detach(env: VecEnv) -> None:
    for name, own in (("reset", _reset), ("step_wait", _step_wait)):
        if getattr(vars(env).get(name), "func", None) is own:
            delattr(env, name)


def _reset(env: VecEnv) -> object:
    obs, has_method = real_reset(env), has_mask_method(env)
    if not has_method and not (has_info_masks(env) and why_unfit(env) is None):
        return obs
    vars(env)["step_wait"] = partial(_step_wait, env, not has_method)
    return with_masks(obs, current_masks(env, not has_method))


def _step_wait(env: VecEnv, in_info: bool = False) -> object:
    obs, rewards, dones, infos = type(env).step_wait(env)
    if in_info:
        follow_infos(env, dones, infos)
    return with_masks(obs, current_masks(env, in_info)), rewards, dones, infos
