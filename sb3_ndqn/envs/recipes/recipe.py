"""A recipe for an env: changing one, and building its env. docs/formats.md lists a recipe's keys."""

import copy
import importlib
import warnings
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
from gymnasium import spaces
from gymnasium.wrappers import NormalizeObservation
from stable_baselines3.common.atari_wrappers import AtariWrapper
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, VecFrameStack, VecNormalize

from sb3_ndqn.aliases import Settings, StateDict
from sb3_ndqn.config.extensions import path_of
from sb3_ndqn.envs.adapters.episode_cap import cap_inside
from sb3_ndqn.envs.adapters.plain_spaces import plain, plain_vector
from sb3_ndqn.envs.adapters.playing import prepare_to_play
from sb3_ndqn.envs.exploration.bonus_wrappers import switch_bonuses_off
from sb3_ndqn.envs.vec_envs import layers_of
from sb3_ndqn.spaces.observations import by_key, describe, from_keys

Recipe = Settings
VecEnvClass = type[DummyVecEnv | SubprocVecEnv]
USE_THE_SAME_ENV = "Use the env, and the wrappers, that it was trained with."


def wrapper_name(wrapper: str | Settings) -> str:
    """Return the name of a recorded wrapper's class, without importing it."""
    return str(_without_arguments(wrapper)).rpartition(".")[2]


def _without_arguments(wrapper: Any) -> Any:
    return next(iter(wrapper)) if isinstance(wrapper, dict) else wrapper


def with_wrappers(recipe: Recipe, wrappers: Sequence[str | Settings]) -> Recipe:
    """Add wrappers after the recipe's own. One that the recipe has already is not applied twice."""
    own = recipe.get("env_wrapper") or []
    own = own if isinstance(own, list) else [own]
    known = {path_of(_without_arguments(each)) for each in own}
    added = [each for each in wrappers if path_of(_without_arguments(each)) not in known]
    return recipe | {"env_wrapper": [*own, *added]} if added else recipe


def on_other_env(recipe: Recipe, env_id: str) -> Recipe:
    """Change the recipe's id. `ALE/*-v5` ids skip 4 frames themselves, which is switched off under AtariWrapper."""
    wrappers = repr(recipe.get("env_wrapper"))
    wrapper_skips = AtariWrapper.__name__ in wrappers and "'frame_skip': 1" not in wrappers
    skip = {"frameskip": 1} if wrapper_skips and is_atari(env_id) else {}
    return recipe | {"env_id": env_id, "env_kwargs": skip | recipe["env_kwargs"]}


def usual_recipe(env_id: str, space: spaces.Space) -> Recipe:
    """Guess the recipe of a model that records none: SB3's wrappers for Atari pixels, and otherwise the bare env."""
    if is_atari(env_id) and is_image_space(space):
        frames, side, _ = space.shape or ()
        wrapper = {path_of(AtariWrapper): {"screen_size": side}}
        return {"env_id": env_id, "env_kwargs": {"frameskip": 1}, "env_wrapper": [wrapper], "frame_stack": frames}
    return {"env_id": env_id, "env_kwargs": {}}


def is_atari(env_id: str) -> bool:
    return "AtariEnv" in str(gym.spec(env_id).entry_point)


def import_packages(recipe: Recipe) -> None:
    for package in ("rl_zoo3.utils", *recipe.get("gym_packages", ())):  # the first registers the Zoo's envs
        importlib.import_module(package)
    if recipe["env_id"] not in gym.registry:
        raise ValueError(
            f"Gymnasium has no env {recipe['env_id']}. Check the id, or import the module that registers it, "
            "as with --gym-packages."
        )


def warn_of_lost_statistics(recipe: Recipe) -> None:
    if "NormalizeObservation" in repr(recipe.get("env_wrapper")) and not recipe.get("wrapper_statistics"):
        warnings.warn(
            "The statistics of NormalizeObservation do not reach the Zoo's evaluations and enjoy, nor a model that "
            "was trained in subprocesses, so these act on other inputs than training did. Train with the key "
            "normalize in its place.",
            stacklevel=2,
        )


def normalizers_in(env: gym.Env) -> list[NormalizeObservation]:
    """List the env's NormalizeObservation wrappers, innermost first."""
    return [layer for layer in reversed(layers_of(env)) if isinstance(layer, NormalizeObservation)]


def build_env(recipe: Recipe, normalization: StateDict | None, cap: Settings | None, **arguments: Any) -> VecEnv:
    """Build the env, with its wrappers in the Zoo's order. The `arguments` are those of SB3's `make_vec_env`."""
    import_packages(recipe)
    warn_of_lost_statistics(recipe)
    from rl_zoo3.utils import get_wrapper_class

    wrap_member, wrap_vector = get_wrapper_class(recipe), get_wrapper_class(recipe, "vec_env_wrapper")

    def wrap(monitor: gym.Env) -> gym.Env:
        member = cap_inside(monitor, cap)
        member = member if wrap_member is None else wrap_member(member)
        for normalizer, saved in zip(normalizers_in(member), recipe.get("wrapper_statistics", ()), strict=False):
            _restore(normalizer.obs_rms, saved)
            normalizer.update_running_mean = False
        return plain(member, before_vector_wrapper=wrap_vector is not None)

    env = make_vec_env(gym.spec(recipe["env_id"]).make, wrapper_class=wrap, **arguments)
    if wrap_vector is not None:
        env = switch_bonuses_off(wrap_vector(env))  # type: ignore[arg-type]
    env = plain_vector(normalized_and_stacked(env, normalization, recipe.get("frame_stack")))
    prepare_to_play(env)
    return env


def normalization_of(normalizer: VecNormalize | None) -> StateDict | None:
    if normalizer is None or not normalizer.norm_obs:
        return None
    raw = by_key(normalizer.venv.observation_space)
    parts = {
        key: copy.deepcopy(vars(statistic)) | {"dtype": str(raw[key].dtype)}
        for key, statistic in by_key(normalizer.obs_rms).items()
    }
    return {"clip": normalizer.clip_obs, "epsilon": normalizer.epsilon, "parts": parts}


def normalized_and_stacked(env: VecEnv, normalization: StateDict | None, frames: int | None) -> VecEnv:
    if normalization is not None:
        env = _normalized(env, **normalization)
    return VecFrameStack(env, frames) if frames else env


def _normalized(env: VecEnv, clip: float, epsilon: float, parts: StateDict) -> VecNormalize:
    seen = by_key(env.observation_space)
    if any(key not in seen or seen[key].shape != part["mean"].shape for key, part in parts.items()):
        given = describe(env.observation_space)
        raise ValueError(f"The model's normalisation does not fit {given}, which this env gives. {USE_THE_SAME_ENV}")
    keys = list(parts) if from_keys(parts) is parts else None
    normalizer = VecNormalize(env, False, norm_reward=False, clip_obs=clip, epsilon=epsilon, norm_obs_keys=keys)
    restore_statistics(normalizer, parts)
    return normalizer


def restore_statistics(normalizer: VecNormalize, parts: StateDict) -> None:
    for key, statistic in by_key(normalizer.obs_rms).items():
        _restore(statistic, parts[key])


def _restore(statistic: object, saved: StateDict) -> None:
    vars(statistic).update({name: copy.copy(saved[name]) for name in ("mean", "var", "count")})
