"""Stepping vector envs so that the reset at an episode's end cannot overwrite what the last step showed."""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_ndqn.aliases import Info
from sb3_ndqn.envs.adapters.gym_vector import GymVecEnv
from sb3_ndqn.envs.source import Outcome
from sb3_ndqn.envs.vec_envs import call_intercepting, members_of
from sb3_ndqn.overrides import is_stock
from sb3_ndqn.spaces.masks import FINAL_KEY, METHOD, flags_in, mask_in

_STOCK_METHODS = {name: getattr(DummyVecEnv, name) for name in ("step", "step_async", "step_wait", "_save_obs")}
_IMMUTABLE = frozenset({bool, int, float, str, np.bool_, np.int64, np.float32, np.float64})


class ReportFinalMask(gym.Wrapper):
    """Keeps the action mask and the observation of a step that ends at a time limit, from the reset that follows.

    Wrap each env in it that runs in another process, as in a `SubprocVecEnv`, if it has masks or writes each
    observation into the same array. It adds the mask to the step's info, as `info["final_action_mask"]`.
    """

    def step(self, action: Any) -> Any:
        return _step_and_keep(self.env, self.env.step, action)


def stepper_for(env: VecEnv, has_masks: bool) -> Callable[[np.ndarray], Outcome]:
    """Return a function that steps the env. Its members in this process then act as under `ReportFinalMask`."""
    step: Any = partial(step_dummy if is_stock_dummy(env) else _step_any, env)
    if is_stock_dummy(env) and not has_masks:
        return step
    base = env.unwrapped
    members = base.envs_in_process if isinstance(base, GymVecEnv) else members_of(env)
    return lambda actions: call_intercepting(partial(step, actions), members, "step", _step_and_keep)


def is_stock_dummy(env: VecEnv) -> bool:
    """Tell whether `step_dummy` does what the env's own `step` would."""
    return type(env) is DummyVecEnv and env.keys == [None] and is_stock(env, _STOCK_METHODS)


def step_dummy(env: Any, actions: np.ndarray) -> Outcome:
    """Step a DummyVecEnv without its deep copy of every info, which takes longer than a small env's step."""
    observations, infos = env.buf_obs[None], []
    env.actions = actions
    for index, member in enumerate(env.envs):
        obs, env.buf_rews[index], terminated, truncated, info = member.step(actions[index])
        env.buf_dones[index], env.buf_infos[index] = terminated or truncated, info
        info["TimeLimit.truncated"] = truncated and not terminated
        if terminated or truncated:
            info["terminal_observation"] = _copied(obs)  # the reset may write into the same array
            obs, env.reset_infos[index] = member.reset()
        observations[index] = obs
        infos.append(_copied(info))
    return Outcome(observations.copy(), env.buf_rews.copy(), env.buf_dones.copy(), infos)


def _copied(value: Any) -> Any:
    """Return a deep copy, which is quick for dicts of numbers and arrays."""
    if type(value) is dict:
        copy = value.copy()
        for key, entry in value.items():
            if type(entry) not in _IMMUTABLE:
                copy[key] = _copied(entry)
        return copy
    return value.copy() if type(value) is np.ndarray and not value.dtype.hasobject else deepcopy(value)


def _step_any(env: Any, actions: np.ndarray) -> Outcome:
    obs, rewards, dones, infos = env.step(actions)
    return Outcome(obs, rewards, np.asarray(dones, bool), infos)


def _step_and_keep(env: gym.Env, step: Callable[[Any], Any], action: Any) -> Any:
    obs, reward, terminated, truncated, info = outcome = step(action)
    if not (terminated or truncated):
        return outcome
    if not terminated and FINAL_KEY not in info:
        info = info | _final_mask(env, info)
    return deepcopy(obs), reward, terminated, truncated, info


def _final_mask(env: gym.Env, info: Info) -> Info:
    if env.has_wrapper_attr(METHOD) and callable(method := env.get_wrapper_attr(METHOD)):
        return {FINAL_KEY: flags_in(method())}
    try:
        return {FINAL_KEY: flags_in(mask_in(info))}
    except ValueError:  # there is none, or it is not the one in use, or the source will refuse it
        return {}
