"""What a model records of its env, and building that env again. docs/formats.md lists a recipe's keys."""

import copy
import importlib
import json
import warnings
from collections import UserDict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from stable_baselines3.common.atari_wrappers import AtariWrapper
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    SubprocVecEnv,
    VecEnv,
    VecFrameStack,
    VecNormalize,
    VecTransposeImage,
)

from sb3_ndqn.common.aliases import Settings, StateDict
from sb3_ndqn.common.spaces import by_key, describe, from_keys
from sb3_ndqn.envs.bonus_wrappers import switch_bonuses_off
from sb3_ndqn.envs.episode_cap import cap_inside
from sb3_ndqn.envs.masks import attach_masks
from sb3_ndqn.envs.whole_games import attach_real_resets

Recipe = Settings
VecEnvClass = type[DummyVecEnv | SubprocVecEnv]
_ATARI_WRAPPER = f"{AtariWrapper.__module__}.{AtariWrapper.__name__}"


def recipe_of(env: VecEnv) -> Recipe | None:
    """The one that the Zoo left on the env. Failing that, a registered env with no wrapper to repeat has one."""
    base: Any = env.unwrapped
    if (recipe := vars(base).get("ndqn_recipe")) is not None or not isinstance(base, DummyVecEnv):
        return recipe
    layer: Any = env
    stack = layer.venv if isinstance(layer, VecTransposeImage) else layer
    layer = stack.venv if isinstance(stack, VecFrameStack) else stack
    layer = layer.venv if isinstance(layer, VecNormalize) else layer
    spec = base.envs[0].spec
    if layer is not base or spec is None or any(wrapper.name != "Monitor" for wrapper in spec.additional_wrappers):
        return None
    # What the id implies is left out, so that another id can take its place.
    registered = gym.registry.get(spec.id, EnvSpec(spec.id))
    implied = registered.kwargs | {"max_episode_steps": registered.max_episode_steps}
    given = spec.kwargs | {"max_episode_steps": spec.max_episode_steps}
    kwargs = {key: value for key, value in given.items() if key not in implied or repr(value) != repr(implied[key])}
    kwargs.pop("render_mode", None)
    frames = {"frame_stack": stack.stacked_obs.n_stack} if isinstance(stack, VecFrameStack) else {}
    return {"env_id": spec.id, "env_kwargs": kwargs} | frames


def with_packages_of(earlier: Recipe | None, recipe: Recipe) -> Recipe:
    """An env cannot tell which import registered it. The earlier ones stay, unless the env is from elsewhere now."""
    if earlier is None or not (packages := list(earlier.get("gym_packages", ()))):
        return recipe
    if recipe["env_id"] != earlier["env_id"]:
        sources = {_package_of(earlier["env_id"]), *(package.partition(".")[0] for package in packages)}
        if _package_of(recipe["env_id"]) not in sources:
            return recipe
    return recipe | {"gym_packages": list(dict.fromkeys([*packages, *recipe.get("gym_packages", ())]))}


def _package_of(env_id: str) -> str:
    entry_point = gym.registry.get(env_id, EnvSpec(env_id)).entry_point
    module = entry_point if isinstance(entry_point, str) else getattr(entry_point, "__module__", "")
    return module.partition(":")[0].partition(".")[0]


def keeping_types(recipe: Recipe | None) -> Any:
    """SB3 saves what it can as JSON, which would turn tuples into lists. This makes it pickle such a recipe."""
    with suppress(TypeError, ValueError):
        if json.loads(json.dumps(recipe)) == recipe:
            return recipe
    return UserDict(recipe)


def on_other_env(recipe: Recipe, env_id: str) -> Recipe:
    """`ALE/*-v5` ids skip 4 frames themselves, which under AtariWrapper would make 16."""
    wrappers = repr(recipe.get("env_wrapper"))
    wrapper_skips = AtariWrapper.__name__ in wrappers and "'frame_skip': 1" not in wrappers
    skip = {"frameskip": 1} if wrapper_skips and is_atari(env_id) else {}
    return recipe | {"env_id": env_id, "env_kwargs": skip | recipe["env_kwargs"]}


def warn_of_lost_statistics(recipe: Recipe) -> None:
    if "NormalizeObservation" in repr(recipe.get("env_wrapper")):
        warnings.warn(
            "No model or evaluation keeps the statistics of NormalizeObservation, so they act on other inputs than "
            "in training. Train with the key normalize in its place.",
            stacklevel=2,
        )


def usual_recipe(env_id: str, space: spaces.Space) -> Recipe:
    """For a model that records none: SB3's wrappers for Atari pixels, and otherwise the env as it is."""
    if is_atari(env_id) and is_image_space(space):
        frames, side, _ = space.shape or ()
        wrapper = {_ATARI_WRAPPER: {"screen_size": side}}
        return {"env_id": env_id, "env_kwargs": {"frameskip": 1}, "env_wrapper": [wrapper], "frame_stack": frames}
    return {"env_id": env_id, "env_kwargs": {}}


def is_atari(env_id: str) -> bool:
    return "AtariEnv" in str(gym.spec(env_id).entry_point)


def normalization_of(normalizer: VecNormalize | None) -> StateDict | None:
    if normalizer is None or not normalizer.norm_obs:
        return None
    raw = by_key(normalizer.venv.observation_space)
    parts = {
        key: copy.deepcopy(vars(statistic)) | {"dtype": str(raw[key].dtype)}
        for key, statistic in by_key(normalizer.obs_rms).items()
    }
    return {"clip": normalizer.clip_obs, "epsilon": normalizer.epsilon, "parts": parts}


def import_packages(recipe: Recipe) -> None:
    importlib.import_module("rl_zoo3.utils")  # which registers the envs that the Zoo knows
    for package in recipe.get("gym_packages", ()):
        importlib.import_module(package)
    if recipe["env_id"] not in gym.registry:
        raise ValueError(
            f"Gymnasium has no env {recipe['env_id']}. Check the id, or import the module that registers it, "
            "as with --gym-packages."
        )


def build_env(
    recipe: Recipe,
    normalization: StateDict | None,
    n_envs: int,
    seed: int | None,
    vec_env_cls: VecEnvClass | None = None,
    cap: dict[str, float] | None = None,
    /,
    **env_kwargs: object,
) -> VecEnv:
    """The layers go on in the Zoo's order."""
    import_packages(recipe)
    warn_of_lost_statistics(recipe)
    from rl_zoo3.utils import get_wrapper_class

    make, wrap = gym.spec(recipe["env_id"]).make, partial(_wrap, cap, get_wrapper_class(recipe))
    env_kwargs = recipe["env_kwargs"] | env_kwargs
    env = make_vec_env(make, n_envs, seed, wrapper_class=wrap, env_kwargs=env_kwargs, vec_env_cls=vec_env_cls)
    if (wrap_vector := get_wrapper_class(recipe, "vec_env_wrapper")) is not None:
        env = switch_bonuses_off(wrap_vector(env))  # type: ignore[arg-type]
    if normalization is not None:
        env = _normalized(env, **normalization)
    if recipe.get("frame_stack"):
        env = VecFrameStack(env, recipe["frame_stack"])
    attach_masks(env)
    attach_real_resets(env)
    return env


def _wrap(cap: dict[str, float] | None, wrap: Callable[[gym.Env], gym.Env] | None, env: gym.Env) -> gym.Env:
    env = cap_inside(env, cap)
    return env if wrap is None else wrap(env)


def _normalized(env: VecEnv, clip: float, epsilon: float, parts: StateDict) -> VecNormalize:
    keys = list(parts) if from_keys(parts) is parts else None
    normalizer = VecNormalize(env, False, norm_reward=False, clip_obs=clip, epsilon=epsilon, norm_obs_keys=keys)
    restore_statistics(normalizer, parts)
    return normalizer


def restore_statistics(normalizer: VecNormalize, parts: StateDict) -> None:
    for key, statistic in by_key(normalizer.obs_rms).items():
        vars(statistic).update({name: copy.copy(parts[key][name]) for name in ("mean", "var", "count")})


def require_fit(env: VecEnv, observation_space: spaces.Space, action_space: spaces.Space) -> None:
    seen: Any = env.observation_space
    for key, wanted in by_key(observation_space).items():
        part = by_key(seen).get(key)
        transposed = part is not None and is_image_space(part) and wanted.shape == (part.shape[2], *part.shape[:2])
        if part is None or (describe(part) != describe(wanted) and not transposed):
            raise ValueError(
                f"The model takes {describe(observation_space)}, but this env gives {describe(seen)}. "
                "Use the env, and the wrappers, that it was trained with."
            )
    if env.action_space != action_space:
        raise ValueError(f"The model acts in {action_space}, but this env in {env.action_space}. Check its id.")
