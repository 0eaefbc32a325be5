"""Getting an env's masks, from its `action_masks()` method or its infos, to where they are needed.

SB3 keeps each env's info from its last reset in `reset_infos`. The mask in it is kept up to date from step to step,
so that masks from infos can be asked for at any time, as those of the method can, whoever reset the env.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from typing import Any
from weakref import WeakSet

import gymnasium as gym
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv

from sb3_ndqn.envs.adapters.adapting import AnyEnv, as_vec_env
from sb3_ndqn.envs.adapters.gym_vector import GymVecEnv
from sb3_ndqn.envs.atari.whole_games import real_reset
from sb3_ndqn.envs.vec_envs import layers_of, members_have
from sb3_ndqn.spaces.masks import KEY, METHOD, Masks, mask_in, mask_keys, with_masks
from sb3_ndqn.spaces.observations import by_key

_IN_TRAINING: WeakSet[VecEnv] = WeakSet()


def vector_mask_method(env: VecEnv) -> Callable[[], Any] | None:
    """The outermost method of the vector env itself or of its wrappers. It gives a mask for each env."""
    for layer in layers_of(env):
        if callable(vars(layer).get(METHOD) or getattr(type(layer), METHOD, None)):
            return getattr(layer, METHOD)
    return None


def _members_have_method(env: VecEnv) -> bool:
    # Some vector envs answer None for any attribute. A worker would send its whole env along with a method.
    has_workers = isinstance(env.unwrapped, SubprocVecEnv | GymVecEnv)
    return members_have(env, METHOD) and (has_workers or callable(env.get_attr(METHOD)[0]))


def has_mask_method(env: VecEnv) -> bool:
    return vector_mask_method(env) is not None or _members_have_method(env)


def members_have_masks(env: VecEnv) -> bool:
    """Whether the envs inside offer masks from a method or in their infos, whatever the wrappers around them do."""
    return _members_have_method(env) or any(mask is not None for mask in info_masks(env))


def has_info_masks(env: VecEnv) -> bool:
    """Whether the env's masks are those in its infos, which shows only once it has been reset."""
    if mask_keys(env.observation_space) or has_mask_method(env):
        return False
    return any(mask is not None for mask in info_masks(env))


def find_masks(masks: Masks, env: VecEnv, was_reset: bool = True) -> None:
    """Note where this env has its masks. Until it is reset for training, a model that had masks still needs them."""
    masks.is_settled = was_reset
    if has_mask_method(env):
        masks.has_method, masks.in_info = True, False
    elif was_reset:
        masks.has_method = masks.in_info = has_info_masks(env)
        if not masks.apply:
            _refuse_unread_masks(env)
    unstacked = layers_of(env)[-1].observation_space
    if keys := mask_keys(unstacked):
        masks.width = gym.spaces.flatdim(by_key(unstacked)[keys[0]])


def _refuse_unread_masks(env: VecEnv) -> None:
    """Raise if an env in this process offers masks in a way that would otherwise pass unnoticed."""
    base = layers_of(env)[-1]
    for member in base.envs if isinstance(base, DummyVecEnv) else ():
        for name in (METHOD, KEY):
            offered = member.get_wrapper_attr(name) if member.has_wrapper_attr(name) else None
            if offered is not None and (name == METHOD or _takes_no_arguments(offered)):
                raise ValueError(
                    f"An env has an attribute {name}, but NDQN reads only a method {METHOD}() that every env has. "
                    "Give it to all of them in that form, or rename the attribute if it is no mask."
                )


def _takes_no_arguments(method: object) -> bool:
    return inspect.ismethod(method) and not inspect.signature(method).parameters


def info_masks(env: VecEnv) -> list[Any]:
    """Each env's mask where it stands, or None."""
    infos = getattr(layers_of(env)[-1], "reset_infos", ())
    return [mask_in(info) if isinstance(info, dict) else None for info in infos]


def set_info_masks(env: VecEnv, masks: Sequence[object]) -> None:
    base = layers_of(env)[-1]
    base.reset_infos = [info | {KEY: mask} for info, mask in zip(base.reset_infos, masks, strict=True)]


def step_following_infos(env: VecEnv, step: Callable[[], Any]) -> Any:
    """Take the step, and bring `info_masks` up to date."""
    set_info_masks(env, [None] * env.num_envs)  # a vector env that keeps no infos of its resets must leave no old mask
    outcome = step()
    _, _, dones, infos = outcome
    after_reset = info_masks(env)
    set_info_masks(env, [after_reset[index] if dones[index] else mask_in(info) for index, info in enumerate(infos)])
    return outcome


def mask_reader(env: VecEnv, in_info: bool) -> Callable[[], Any]:
    """A function that returns a mask for each env where it stands, as the env gives it."""
    if in_info:
        return partial(_whole_info_masks, env)
    return vector_mask_method(env) or (lambda: env.env_method(METHOD))


def _whole_info_masks(env: VecEnv) -> list[Any]:
    masks = info_masks(env)
    if any(mask is None for mask in masks):
        raise missing_from_infos()
    return masks


def missing_from_infos() -> ValueError:
    return ValueError(
        f"Some of the env's infos have an {KEY!r}, and some have none. Give it in the info of every `reset` and every "
        f"`step`, all true where every action is legal. Or give it in the observation, or from a method {METHOD}()."
    )


def pass_masks(env: AnyEnv) -> VecEnv:
    """The env as a `VecEnv` whose observations bring their action masks to `predict`.

    Use it for loops that pass no masks, as in `evaluate_policy(model, pass_masks(env))`. Apply it after all wrappers.

    :param env: A single env, or a vector env. One of SB3's is changed in place.
    """
    vector = as_vec_env(env)
    attach_masks(vector)
    return vector


def attach_masks(env: VecEnv) -> Callable[[], None]:
    """Make observations carry the env's masks to `predict`, through loops that pass none. Returns the undoing.

    The env is changed in place, as SB3 pairs an evaluation env's wrappers one by one with the training env's.
    """
    own_reset = vars(env).get("reset")
    if own_reset is not None and getattr(own_reset, "func", None) is not real_reset:  # which `_reset` calls too
        return lambda: None
    vars(env)["reset"] = partial(_reset, env)
    if has_mask_method(env):
        vars(env)["step_wait"] = partial(_step_wait, env)
    return partial(_detach, env, own_reset)


def offer_masks(env: VecEnv) -> None:
    """`attach_masks` for a training env, which has no use for it while it trains."""
    if env not in _IN_TRAINING:
        attach_masks(env)


@contextmanager
def in_training(env: VecEnv) -> Iterator[None]:
    if had_masks := "step_wait" in vars(env):
        _detach(env)
    _IN_TRAINING.add(env)
    try:
        yield
    finally:
        _IN_TRAINING.discard(env)
        if had_masks:
            attach_masks(env)


def _detach(env: VecEnv, earlier_reset: object = None) -> None:
    for name, own in (("reset", _reset), ("step_wait", _step_wait)):
        if getattr(vars(env).get(name), "func", None) is own:
            delattr(env, name)
    if earlier_reset is not None:
        vars(env)["reset"] = earlier_reset


def _reset(env: VecEnv) -> object:
    obs = real_reset(env)
    in_info = has_info_masks(env)
    if not (in_info or has_mask_method(env)):
        return obs
    vars(env)["step_wait"] = partial(_step_wait, env, in_info)
    return with_masks(obs, deepcopy(mask_reader(env, in_info)()))


def _step_wait(env: VecEnv, in_info: bool = False) -> object:
    step = partial(type(env).step_wait, env)
    obs, rewards, dones, infos = step_following_infos(env, step) if in_info else step()
    return with_masks(obs, deepcopy(mask_reader(env, in_info)())), rewards, dones, infos
