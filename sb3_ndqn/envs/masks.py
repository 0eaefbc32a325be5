"""Fetching the masks that a vector env offers beside its observations."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv

from sb3_ndqn.envs.adapters.gym_vector import GymVecEnv
from sb3_ndqn.envs.vec_envs import layers_of, members_have, members_of
from sb3_ndqn.infos import TIMEOUT, eventful
from sb3_ndqn.spaces.masks import FINAL_KEY, KEY, METHOD, Flags, Masks, flag_rows, mask_in, mask_keys
from sb3_ndqn.spaces.observations import by_key
from sb3_ndqn.transition import Infos

SOME_INFOS_LACK_MASKS = (
    f"Some of the env's infos have an {KEY!r}, and some have none. Give it in the info of every `reset` and every "
    f"`step`, all true where every action is legal. Or give it in the observation, or from a method {METHOD}()."
)


def mask_source(env: VecEnv) -> str | None:
    """Return "method" or "info" if the env has masks beside its observations. Infos show only after a reset."""
    if _vector_method(env) is not None or _members_have_method(env):
        return "method"
    return "info" if not mask_keys(env.observation_space) and _infos_have_masks(env) else None


def _vector_method(env: VecEnv) -> Callable[[], Any] | None:
    """Return the outermost method of the vector env itself or of its wrappers. It gives a mask for each env."""
    owners = (each for each in layers_of(env) if callable(vars(each).get(METHOD) or getattr(type(each), METHOD, None)))
    return getattr(next(owners, None), METHOD, None)


def _members_have_method(env: VecEnv) -> bool:
    # Some vector envs answer None for any attribute. A worker would send its whole env along with a method.
    has_workers = isinstance(env.unwrapped, SubprocVecEnv | GymVecEnv)
    return members_have(env, METHOD) and (has_workers or callable(env.get_attr(METHOD)[0]))


def _infos_have_masks(env: VecEnv) -> bool:
    return any(mask is not None for mask in MaskReader(env, "info").info_masks)


class MaskReader:
    """Reads a mask for each env where it stands, from the env's `mask_source`.

    SB3 keeps each env's info from its last reset in `reset_infos`. `step` keeps the masks in those up to date, so that
    they can be read at any time, whoever reset the env. A `GymVecEnv` may have many envs, so it holds them in one list.
    """

    def __init__(self, env: VecEnv, source: str | None) -> None:
        self.source = source
        self._env = env
        self._base = layers_of(env)[-1]
        self._vector_method = _vector_method(env)

    @property
    def info_masks(self) -> list[Any]:
        """The mask in each env's latest info, or None."""
        if isinstance(self._base, GymVecEnv) and self._base.followed_masks is not None:
            return self._base.followed_masks
        return [mask_in(info) if isinstance(info, dict) else None for info in getattr(self._base, "reset_infos", ())]

    @info_masks.setter
    def info_masks(self, masks: list[Any]) -> None:
        self._base.reset_infos = [info | {KEY: mask} for info, mask in zip(self._base.reset_infos, masks, strict=True)]

    def step(self, take_step: Callable[[Any], Any], argument: object) -> Any:
        """Call `take_step(argument)`, which steps the env, and follow any masks in its infos."""
        if self.source != "info":
            return take_step(argument)
        if isinstance(self._base, GymVecEnv):
            return _step_batched(self._base, partial(take_step, argument))
        self.info_masks = [None] * self._env.num_envs  # an env that keeps no infos of its resets must leave no old mask
        _, _, dones, infos = outcome = take_step(argument)
        after_reset = self.info_masks
        self.info_masks = [after_reset[index] if dones[index] else mask_in(info) for index, info in enumerate(infos)]
        return outcome

    def read(self) -> Flags:
        if self.source == "method":
            masks = self._env.env_method(METHOD) if self._vector_method is None else self._vector_method()
            return flag_rows(masks, self._env.num_envs)
        masks = self.info_masks
        if any(mask is None for mask in masks):
            raise ValueError(SOME_INFOS_LACK_MASKS)
        return flag_rows(masks, self._env.num_envs)

    def final_masks(self, infos: Infos) -> dict[int, Any]:
        """Return the mask of the last state of each env that met a time limit or gave one, or None if it is unknown."""
        ends = {env: info for env, info in eventful(infos) if info.get(TIMEOUT) or FINAL_KEY in info}
        if not ends:
            return {}
        if self._vector_method is not None and (_members_have_method(self._env) or _infos_have_masks(self._env)):
            return dict.fromkeys(ends)  # what the env inside reported may allow more than the vector env's method does
        finals = {env: info.get(FINAL_KEY) for env, info in ends.items()}
        if self.source == "info":
            present = self.info_masks
            for env in [env for env, final in finals.items() if final is None]:
                mask = mask_in(ends[env])
                is_overwritten = isinstance(mask, np.ndarray) and mask is present[env]  # by a worker's reset
                finals[env] = None if is_overwritten else mask
        return finals


def _step_batched(base: GymVecEnv, take_step: Callable[[], Any]) -> Any:
    """Take a step, and follow the masks in its infos without building a dict for each env."""
    earlier_resets = list(base.reset_infos)
    _, _, dones, infos = outcome = take_step()
    column = base.step_infos.masks()
    masks = column or [None] * base.num_envs
    for env, info in eventful(infos) if column else enumerate(infos):
        if dones[env]:
            info = {} if base.reset_infos[env] is earlier_resets[env] else base.reset_infos[env]
        masks[env] = mask_in(info)
    base.followed_masks = masks
    return outcome


def find_masks(masks: Masks, env: VecEnv, was_reset: bool = True) -> None:
    """Note where this env has its masks. Until it is reset for training, a model that had masks still needs them."""
    source = mask_source(env)
    masks.is_settled = was_reset
    if was_reset or source == "method":
        masks.source = source
    if was_reset and not masks.apply:
        _refuse_unread_masks(env)
    unstacked = layers_of(env)[-1].observation_space
    if keys := mask_keys(unstacked):
        masks.width = gym.spaces.flatdim(by_key(unstacked)[keys[0]])


def _refuse_unread_masks(env: VecEnv) -> None:
    """Raise if an env in this process offers masks in a way that would otherwise pass unnoticed."""
    for member in members_of(env):
        for name in filter(member.has_wrapper_attr, (METHOD, KEY)):
            offered = member.get_wrapper_attr(name)
            is_getter = inspect.ismethod(offered) and not inspect.signature(offered).parameters
            if is_getter or (name == METHOD and offered is not None):
                raise ValueError(
                    f"An env has an attribute {name}, but NDQN reads only a method {METHOD}() that every env has. "
                    "Give it to all of them in that form, or rename the attribute if it is no mask."
                )
