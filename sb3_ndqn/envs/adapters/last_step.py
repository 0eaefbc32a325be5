"""Keeping what an episode's last step showed, from the reset that a vector env makes at once."""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium.vector import SyncVectorEnv
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_ndqn.aliases import Info
from sb3_ndqn.envs.adapters.gym_vector import GymVecEnv
from sb3_ndqn.spaces.masks import FINAL_KEY, METHOD, flags_in, mask_in


class ReportFinalMask(gym.Wrapper):
    """Keeps the action mask and the observation of a step that ends at a time limit, from the reset that follows.

    Wrap each env in it that runs in another process, as in a `SubprocVecEnv`, if it has masks or writes each
    observation into the same array. It adds the mask to the step's info, as `info["final_action_mask"]`.
    """

    def step(self, action: Any) -> Any:
        return _step_and_keep(self.env, self.env.step, action)


def members_in_process(env: VecEnv) -> list[gym.Env]:
    """The envs inside a vector env, or none if they run elsewhere."""
    base = env.unwrapped
    holder = base.vector_env.unwrapped if isinstance(base, GymVecEnv) else base
    return list(holder.envs) if isinstance(holder, DummyVecEnv | SyncVectorEnv) else []


def step_keeping_last(members: list[gym.Env], step: Callable[[], Any]) -> Any:
    """Take a vector env's step, in which these envs of its act as `ReportFinalMask` does.

    They are not wrapped, as a user's vector wrapper may reach into them.
    """
    own_steps = [vars(member).get("step") for member in members]
    for member in members:
        vars(member)["step"] = partial(_step_and_keep, member, member.step)
    try:
        return step()
    finally:
        for member, own in zip(members, own_steps, strict=True):
            if own is None:
                vars(member).pop("step", None)
            else:
                vars(member)["step"] = own


def _step_and_keep(env: gym.Env, step: Callable[[Any], Any], action: Any) -> Any:
    outcome = step(action)
    obs, reward, terminated, truncated, info = outcome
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
