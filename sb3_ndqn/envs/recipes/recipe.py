"""What a model records of its env, and building that env again. docs/formats.md lists a recipe's keys."""

import copy
import importlib
import inspect
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec, WrapperSpec
from gymnasium.wrappers import NormalizeObservation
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

from sb3_ndqn.aliases import Settings, StateDict
from sb3_ndqn.config.extensions import path_of
from sb3_ndqn.envs.adapters.gym_vector import GymVecEnv
from sb3_ndqn.envs.adapters.plain_spaces import VecPlainSpaces, plain, plain_vector
from sb3_ndqn.envs.atari.whole_games import attach_real_resets
from sb3_ndqn.envs.bonus_wrappers import switch_bonuses_off
from sb3_ndqn.envs.episode_cap import cap_inside
from sb3_ndqn.envs.masks import attach_masks
from sb3_ndqn.spaces.observations import by_key, describe, from_keys

Recipe = Settings
VecEnvClass = type[DummyVecEnv | SubprocVecEnv]
_ATARI_WRAPPER = f"{AtariWrapper.__module__}.{AtariWrapper.__name__}"
_NEUTRAL_WRAPPERS = ("Monitor", "RecordEpisodeStatistics", "PlainSpaces", "ReportFinalMask", "ResumableEnv")
_VECTOR_ARGUMENTS = ("num_envs", "vectorization_mode", "vector_kwargs", "wrappers", "autoreset_mode")


def recipe_of(env: VecEnv) -> Recipe | None:
    """The one that the Zoo left on the env. Failing that, a registered env with no wrapper to repeat has one."""
    if (recipe := vars(env.unwrapped).get("ndqn_recipe")) is not None:
        return recipe
    origin = origin_of(env)
    return origin if origin is not None and "env_id" in origin and "wrappers" not in origin else None


def origin_of(env: VecEnv) -> Recipe | None:
    """As much of a recipe as can be told from an env that was built in Python.

    It has an id only if the env is registered. Each of its `wrappers` is an import path, alone or as the key to the
    arguments that the wrapper has recorded.
    """
    layer: Any = env
    stack = layer.venv if isinstance(layer, VecTransposeImage) else layer
    layer = stack.venv if isinstance(stack, VecFrameStack) else stack
    layer = layer.venv if isinstance(layer, VecNormalize) else layer
    layer = layer.venv if isinstance(layer, VecPlainSpaces) else layer
    origin: Recipe = {"frame_stack": stack.stacked_obs.n_stack} if isinstance(stack, VecFrameStack) else {}
    if isinstance(layer, DummyVecEnv):
        spec, settings = layer.envs[0].spec, _configured(layer.envs[0].unwrapped)
        wrappers = [] if spec is None else [_as_in_an_entry(each) for each in spec.additional_wrappers]
    elif isinstance(layer, GymVecEnv) and (spec := layer.vector_env.spec) is not None:
        if not _is_vector_of_single_envs(spec) or not _has_neutral_wrappers(layer.vector_env):
            return origin
        settings, wrappers = {}, [path_of(wrapper) for wrapper in spec.kwargs.get("wrappers", ())]
    else:
        return origin if isinstance(layer, SubprocVecEnv) else None
    if spec is None:
        return origin
    # What the id implies is left out, so that another id can take its place.
    registered = gym.registry.get(spec.id, EnvSpec(spec.id))
    implied = registered.kwargs | {"max_episode_steps": registered.max_episode_steps}
    given = {"max_episode_steps": spec.max_episode_steps} | spec.kwargs | settings
    kwargs = {key: value for key, value in given.items() if key not in implied or repr(value) != repr(implied[key])}
    for key in ("render_mode", *(_VECTOR_ARGUMENTS if isinstance(layer, GymVecEnv) else ())):
        kwargs.pop(key, None)
    wrappers = [each for each in wrappers if wrapper_name(each) not in _NEUTRAL_WRAPPERS]
    return {"env_id": spec.id, "env_kwargs": kwargs} | origin | ({"wrappers": wrappers} if wrappers else {})


def _as_in_an_entry(wrapper: WrapperSpec) -> str | Settings:
    path = wrapper.entry_point.replace(":", ".")
    return {path: wrapper.kwargs} if wrapper.kwargs else path


def wrapper_name(wrapper: str | Settings) -> str:
    """The name of a recorded wrapper's class."""
    return str(next(iter(wrapper)) if isinstance(wrapper, dict) else wrapper).rpartition(".")[2]


def _is_vector_of_single_envs(spec: EnvSpec) -> bool:
    """A vector env that has a module of its own may be another env, as ALE's is, which shrinks and stacks frames."""
    if spec.kwargs.get("vectorization_mode") != "vector_entry_point":
        return bool(spec.entry_point)
    return _module_of(spec.entry_point) == _module_of(spec.vector_entry_point)


def _has_neutral_wrappers(env: Any) -> bool:
    return env is env.unwrapped or (type(env).__name__ in _NEUTRAL_WRAPPERS and _has_neutral_wrappers(env.env))


def _configured(env: Any) -> Settings:
    """What `configure` has changed in an env of highway-env's kind, as the argument that does the same."""
    if not all(hasattr(env, name) for name in ("config", "configure", "default_config")):
        return {}
    if not isinstance(env.config, dict) or "config" not in inspect.signature(type(env)).parameters:
        return {}
    usual = env.default_config() | {"offscreen_rendering": env.config.get("offscreen_rendering")}  # by render_mode
    changed = {key: value for key, value in env.config.items() if key not in usual or repr(value) != repr(usual[key])}
    return {"config": copy.deepcopy(changed)} if changed else {}


def with_wrappers(recipe: Recipe, wrappers: Sequence[str | Settings]) -> Recipe:
    """They go on after the recipe's own. One that it has already is not applied twice."""
    own = recipe.get("env_wrapper") or []
    own = own if isinstance(own, list) else [own]
    known = {path_of(next(iter(wrapper)) if isinstance(wrapper, dict) else wrapper) for wrapper in own}
    added = [each for each in wrappers if path_of(next(iter(each)) if isinstance(each, dict) else each) not in known]
    return recipe | {"env_wrapper": [*own, *added]} if added else recipe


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
    return _module_of(gym.registry.get(env_id, EnvSpec(env_id)).entry_point).partition(".")[0]


def _module_of(entry_point: object) -> str:
    return entry_point.partition(":")[0] if isinstance(entry_point, str) else getattr(entry_point, "__module__", "")


def on_other_env(recipe: Recipe, env_id: str) -> Recipe:
    """`ALE/*-v5` ids skip 4 frames themselves, which under AtariWrapper would make 16."""
    wrappers = repr(recipe.get("env_wrapper"))
    wrapper_skips = AtariWrapper.__name__ in wrappers and "'frame_skip': 1" not in wrappers
    skip = {"frameskip": 1} if wrapper_skips and is_atari(env_id) else {}
    return recipe | {"env_id": env_id, "env_kwargs": skip | recipe["env_kwargs"]}


def warn_of_lost_statistics(recipe: Recipe) -> None:
    if "NormalizeObservation" in repr(recipe.get("env_wrapper")) and not recipe.get("wrapper_statistics"):
        warnings.warn(
            "The statistics of NormalizeObservation do not reach the Zoo's evaluations and enjoy, nor a model that "
            "was trained in subprocesses, so these act on other inputs than training did. Train with the key "
            "normalize in its place.",
            stacklevel=2,
        )


def wrapper_statistics_of(env: VecEnv) -> Recipe:
    """What the first env's NormalizeObservation wrappers have learnt, as a recipe's key. Workers are not asked."""
    normalizers = _normalizers_in(env.unwrapped.envs[0]) if isinstance(env.unwrapped, DummyVecEnv) else []
    return {"wrapper_statistics": [copy.deepcopy(vars(each.obs_rms)) for each in normalizers]} if normalizers else {}


def _normalizers_in(env: gym.Env) -> list[NormalizeObservation]:
    inner = _normalizers_in(env.env) if isinstance(env, gym.Wrapper) else []
    return [*inner, env] if isinstance(env, NormalizeObservation) else inner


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

    wrap_vector = get_wrapper_class(recipe, "vec_env_wrapper")
    make = gym.spec(recipe["env_id"]).make
    wrap = partial(_wrap, cap, get_wrapper_class(recipe), recipe.get("wrapper_statistics", []), bool(wrap_vector))
    env_kwargs = recipe["env_kwargs"] | env_kwargs
    env = make_vec_env(make, n_envs, seed, wrapper_class=wrap, env_kwargs=env_kwargs, vec_env_cls=vec_env_cls)
    if wrap_vector is not None:
        env = switch_bonuses_off(wrap_vector(env))  # type: ignore[arg-type]
    env = plain_vector(normalized_and_stacked(env, normalization, recipe.get("frame_stack")))
    attach_masks(env)
    attach_real_resets(env)
    return env


def normalized_and_stacked(env: VecEnv, normalization: StateDict | None, frames: int | None) -> VecEnv:
    if normalization is not None:
        env = _normalized(env, **normalization)
    return VecFrameStack(env, frames) if frames else env


def _wrap(
    cap: dict[str, float] | None,
    wrap: Callable[[gym.Env], gym.Env] | None,
    statistics: list[StateDict],
    has_vector_wrapper: bool,
    env: gym.Env,
) -> gym.Env:
    env = cap_inside(env, cap)
    env = env if wrap is None else wrap(env)
    for normalizer, saved in zip(_normalizers_in(env), statistics, strict=False):
        _restore(normalizer.obs_rms, saved)
        normalizer.update_running_mean = False
    return plain(env, has_vector_wrapper)


def _normalized(env: VecEnv, clip: float, epsilon: float, parts: StateDict) -> VecNormalize:
    seen = by_key(env.observation_space)
    if any(key not in seen or seen[key].shape != part["mean"].shape for key, part in parts.items()):
        raise ValueError(
            f"The model's normalisation does not fit {describe(env.observation_space)}, which this env gives. "
            "Use the env, and the wrappers, that it was trained with."
        )
    keys = list(parts) if from_keys(parts) is parts else None
    normalizer = VecNormalize(env, False, norm_reward=False, clip_obs=clip, epsilon=epsilon, norm_obs_keys=keys)
    restore_statistics(normalizer, parts)
    return normalizer


def restore_statistics(normalizer: VecNormalize, parts: StateDict) -> None:
    for key, statistic in by_key(normalizer.obs_rms).items():
        _restore(statistic, parts[key])


def _restore(statistic: object, saved: StateDict) -> None:
    vars(statistic).update({name: copy.copy(saved[name]) for name in ("mean", "var", "count")})


def require_fit(
    env: VecEnv,
    observation_space: spaces.Space,
    action_space: spaces.Space,
    advice: str = "Use the env, and the wrappers, that it was trained with.",
) -> None:
    seen, wanted = by_key(env.observation_space), by_key(observation_space)
    if seen.keys() != wanted.keys() or not all(_fits(seen[key], part) for key, part in wanted.items()):
        raise ValueError(
            f"The model takes {describe(observation_space)}, but this env gives {describe(env.observation_space)}. "
            + advice
        )
    if env.action_space != action_space:
        raise ValueError(f"The model acts in {action_space}, but this env in {env.action_space}. {advice}")


def _fits(seen: Any, wanted: spaces.Space) -> bool:
    is_transposed = is_image_space(seen) and wanted.shape == (seen.shape[2], *seen.shape[:2])
    return is_transposed or describe(seen) == describe(wanted)
