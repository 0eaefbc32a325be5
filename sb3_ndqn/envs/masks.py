"""Getting the masks of an env's `action_masks()` method to where they are needed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv

from sb3_ndqn.common.masks import METHOD
from sb3_ndqn.envs.whole_games import real_reset

FINAL_KEY = "final_action_mask"


def has_mask_method(env: VecEnv) -> bool:
    # Some vector envs answer None for any attribute. A worker would send its whole env along with a method.
    return env.has_attr(METHOD) and (isinstance(env.unwrapped, SubprocVecEnv) or callable(env.get_attr(METHOD)[0]))


class ReportFinalMask(gym.Wrapper):
    """Adds the action mask to the info of a step that ends at a time limit, as `info["final_action_mask"]`.

    Wrap each env of a `SubprocVecEnv` in it if they have an `action_masks` method. Otherwise an env is reset before
    NDQN can ask which actions were legal in its last state.
    """

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(action)
        if truncated and not terminated:
            info = info | {FINAL_KEY: np.array(self.env.get_wrapper_attr(METHOD)())}
        return obs, reward, terminated, truncated, info


@contextmanager
def reporting_final_masks(env: VecEnv) -> Iterator[None]:
    """Wrap the envs of this process for one step, so that callbacks find them as they were."""
    base = env.unwrapped
    if not isinstance(base, DummyVecEnv):
        yield
        return
    own, base.envs = base.envs, [ReportFinalMask(member) for member in base.envs]
    try:
        yield
    finally:
        base.envs = own


class _ArrayWithMasks(np.ndarray):
    action_masks: object = None


class _DictWithMasks(dict):
    action_masks: object = None


def attach_masks(env: VecEnv) -> Callable[[], None]:
    """Make observations carry the env's masks to `predict`, through loops that pass none. Returns the undoing.

    The env is changed in place, as SB3 pairs an evaluation env's wrappers one by one with the training env's.
    """
    if "reset" in vars(env) or not has_mask_method(env):
        return lambda: None
    vars(env).update(reset=partial(_reset, env), step_wait=partial(_step_wait, env))

    def detach() -> None:
        del env.reset, env.step_wait

    return detach


def _reset(env: VecEnv) -> object:
    return _with_masks(env, real_reset(env))


def _step_wait(env: VecEnv) -> object:
    obs, *rest = type(env).step_wait(env)
    return _with_masks(env, obs), *rest


def _with_masks(env: VecEnv, obs: Any) -> Any:
    carrier = _DictWithMasks(obs) if isinstance(obs, dict) else obs.view(_ArrayWithMasks)
    carrier.action_masks = np.stack(env.env_method(METHOD))
    return carrier
