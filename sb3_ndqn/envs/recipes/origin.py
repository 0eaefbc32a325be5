"""Reading as much of a recipe as can be told from an env that was built in Python."""

import copy
import inspect
import math
from typing import Any

import gymnasium as gym
import yaml
from gymnasium.envs.registration import EnvSpec
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    SubprocVecEnv,
    VecEnv,
    VecFrameStack,
    VecNormalize,
    VecTransposeImage,
)

from sb3_ndqn.aliases import Settings
from sb3_ndqn.config.extensions import path_of
from sb3_ndqn.envs.adapters.gym_vector import GymVecEnv
from sb3_ndqn.envs.adapters.plain_spaces import VecPlainSpaces
from sb3_ndqn.envs.recipes.recipe import Recipe, wrapper_name
from sb3_ndqn.envs.vec_envs import layers_of

_NEUTRAL_WRAPPERS = {"Monitor", "RecordEpisodeStatistics", "PlainSpaces", "ReportFinalMask", "ResumableEnv"}
_VECTOR_ARGUMENTS = ("num_envs", "vectorization_mode", "vector_kwargs", "wrappers", "autoreset_mode")


def origin_of(env: VecEnv) -> Recipe:
    """Describe the env. The result has an id only if the env is registered, and `wrappers` if any would need repeating.

    Each wrapper is an import path, alone or as the key to the arguments that the wrapper has recorded.
    """
    layer: Any = env
    origin: Recipe = {}
    for kind in (VecTransposeImage, VecFrameStack, VecNormalize, VecPlainSpaces):  # what a recipe rebuilds, in order
        if isinstance(layer, kind):
            origin |= {"frame_stack": layer.stacked_obs.n_stack} if isinstance(layer, VecFrameStack) else {}
            layer = layer.venv
    wrappers: list[Any]
    if isinstance(layer, DummyVecEnv) and (spec := layer.envs[0].spec) is not None:
        given = spec.kwargs | _configured(layer.envs[0].unwrapped)
        paths = [(each.entry_point.replace(":", "."), each.kwargs) for each in spec.additional_wrappers]
        wrappers = [{path: kwargs} if kwargs else path for path, kwargs in paths]
    elif isinstance(layer, GymVecEnv) and (spec := _spec_of_members(layer.vector_env)) is not None:
        given = {key: value for key, value in spec.kwargs.items() if key not in _VECTOR_ARGUMENTS}
        wrappers = [path_of(wrapper) for wrapper in spec.kwargs.get("wrappers", ())]
    else:
        return origin if isinstance(layer, DummyVecEnv | SubprocVecEnv | GymVecEnv) else {}
    # What the id implies is left out, so that another id can take its place.
    registered = gym.registry.get(spec.id, EnvSpec(spec.id))
    implied = registered.kwargs | {"max_episode_steps": registered.max_episode_steps}
    kwargs = _differing({"max_episode_steps": spec.max_episode_steps} | given, implied, ignored="render_mode")
    wrappers = [each for each in wrappers if wrapper_name(each) not in _NEUTRAL_WRAPPERS]
    return {"env_id": spec.id, "env_kwargs": kwargs} | origin | ({"wrappers": wrappers} if wrappers else {})


def with_packages_of(earlier: Recipe | None, recipe: Recipe) -> Recipe:
    """Keep an earlier recipe's imports, unless the env is from elsewhere now. An env cannot tell what registered it."""
    if earlier is None or not (packages := list(earlier.get("gym_packages", ()))):
        return recipe
    sources = {_package_of(earlier["env_id"]), *(package.partition(".")[0] for package in packages)}
    if _package_of(recipe["env_id"]) not in sources:
        return recipe
    return recipe | {"gym_packages": list(dict.fromkeys([*packages, *recipe.get("gym_packages", ())]))}


def storable(origin: Recipe) -> Recipe:
    """Leave out arguments that are objects, which only a pickle could hold and no command line could give."""
    kept: Recipe = origin | ({} if _as_yaml(origin.get("env_kwargs")) else {"env_kwargs": {}})
    if "wrappers" in origin:
        kept["wrappers"] = [each if _as_yaml(each) else next(iter(each)) for each in origin["wrappers"]]
    return kept


def command_flags(origin: Recipe) -> str:
    """Describe a registered env and its wrappers as flags of the ndqn command, quoted for the shell."""
    wrappers = [f'"{_as_yaml(each)[1:-1]}"' if isinstance(each, dict) else each for each in origin.get("wrappers", ())]
    return " --wrapper ".join([f"--env {origin['env_id']}", *wrappers])


class _FlagDumper(yaml.SafeDumper):
    """Writes a tuple with the tag by which `parse_yaml` knows one."""


_FlagDumper.add_representer(tuple, lambda dumper, value: dumper.represent_scalar("!tuple", repr(value)))


def _as_yaml(value: object) -> str:
    """Write plain data on one line. Any other value gives an empty text."""
    try:
        yaml.safe_dump(value)  # which also looks inside tuples
    except yaml.YAMLError:
        return ""
    return yaml.dump(value, Dumper=_FlagDumper, default_flow_style=True, sort_keys=False, width=math.inf).strip()


def _spec_of_members(env: gym.vector.VectorEnv) -> EnvSpec | None:
    """Return the spec, if single envs of it play alike. ALE's own vector env, for one, shrinks and stacks frames."""
    spec = env.spec
    if spec is None or not {type(layer).__name__ for layer in layers_of(env)[:-1]} <= _NEUTRAL_WRAPPERS:
        return None
    is_own_version = spec.kwargs.get("vectorization_mode") == "vector_entry_point"
    is_alike = not is_own_version or _module_of(spec.entry_point) == _module_of(spec.vector_entry_point)
    return spec if spec.entry_point and is_alike else None


def _configured(env: Any) -> Settings:
    """Return what `configure` has changed in an env of highway-env's kind, as the argument that does the same."""
    if not all(hasattr(env, name) for name in ("config", "configure", "default_config")):
        return {}
    if not isinstance(env.config, dict) or "config" not in inspect.signature(type(env)).parameters:
        return {}
    changed = _differing(env.config, env.default_config(), ignored="offscreen_rendering")  # which render_mode sets
    return {"config": copy.deepcopy(changed)} if changed else {}


def _differing(settings: Settings, usual: Settings, ignored: str) -> Settings:
    same = {key for key in settings.keys() & usual.keys() if repr(settings[key]) == repr(usual[key])}
    return {key: value for key, value in settings.items() if key not in same and key != ignored}


def _package_of(env_id: str) -> str:
    return _module_of(gym.registry.get(env_id, EnvSpec(env_id)).entry_point).partition(".")[0]


def _module_of(entry_point: object) -> str:
    return entry_point.partition(":")[0] if isinstance(entry_point, str) else getattr(entry_point, "__module__", "")
