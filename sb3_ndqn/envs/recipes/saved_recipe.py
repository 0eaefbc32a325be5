"""Letting in the recipe from a file, which names modules to import and wrappers to call."""

from typing import Any

import gymnasium as gym
from stable_baselines3.common.vec_env import VecEnvWrapper

from sb3_ndqn.encoding.gate import Gate, Kinds, RefusedError
from sb3_ndqn.envs.recipes.recipe import Recipe

_WRAPPER_KINDS: dict[str, Kinds] = {"env_wrapper": (gym.Wrapper,), "vec_env_wrapper": (VecEnvWrapper,)}
_REMEDY = "custom_objects cannot replace that, so build the env yourself, for predict or Agent(model, env=env)."


def admit_recipe(recipe: Recipe, gate: Gate) -> Recipe:
    """Return the recipe with its wrappers as classes of the right kind, and no reference among its arguments."""
    admitted = {}
    for key, value in recipe.items():
        try:
            if key in _WRAPPER_KINDS and value is not None:
                items = value if isinstance(value, list) else [value]
                admitted[key] = [_wrapper(item, gate, _WRAPPER_KINDS[key]) for item in items]
            else:
                admitted[key] = gate.admit(value)
        except RefusedError as error:
            raise gate.explained(error, f"the {key} of its env", _REMEDY) from error
    return admitted


def import_saved_packages(recipe: Recipe, gate: Gate) -> None:
    try:
        for package in recipe.get("gym_packages", ()):
            gate.import_module(str(package))
    except RefusedError as error:
        raise gate.explained(error, "the gym_packages of its env", _REMEDY) from error


def _wrapper(item: Any, gate: Gate, kinds: Kinds) -> Any:
    """A wrapper is an import path or a class, alone or as the key to its arguments."""
    if isinstance(item, dict):
        return {_wrapper(name, gate, kinds): gate.admit(arguments) for name, arguments in item.items()}
    if not isinstance(item, str):
        return gate.admit(item, kinds)
    found = gate.find(item, kinds)
    return found if isinstance(found, type) else item  # the Zoo takes a function only by its path
