"""Wrappers that give an env's observations in the model's layout."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper

from sb3_ndqn.envs.vec_envs import layers_of, members_have
from sb3_ndqn.spaces.layout import Layout
from sb3_ndqn.spaces.observations import by_key

LAYOUT = "ndqn_layout"


def in_space(obs: dict[str, np.ndarray], space: spaces.Space) -> dict[str, np.ndarray]:
    return {key: np.array(obs[key], part.dtype) for key, part in by_key(space).items()}


class PlainSpaces(gym.ObservationWrapper):
    """Gives observations as NDQN's networks take them: nested spaces as one flat Dict, without any text.

    NDQN applies it by itself. You need it where SB3 gets the env first and cannot hold its observations, as in
    `make_vec_env("MiniGrid-Empty-5x5-v0", 4, wrapper_class=PlainSpaces)`. It leaves other observations as they are.
    """

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.ndqn_layout, self.observation_space = Layout.of(env.observation_space)

    def observation(self, observation: Any) -> Any:
        if self.ndqn_layout is None:
            return observation
        return in_space(self.ndqn_layout(observation), self.observation_space)


class VecPlainSpaces(VecEnvWrapper):
    """The same around a vector env that is built already."""

    def __init__(self, venv: VecEnv, layout: Layout, space: spaces.Space) -> None:
        self.ndqn_layout = layout
        super().__init__(venv, space)

    def reset(self) -> Any:
        return self._converted(self.venv.reset())

    def step_wait(self) -> Any:
        obs, rewards, dones, infos = self.venv.step_wait()
        for info in infos:
            if "terminal_observation" in info:
                info["terminal_observation"] = self._converted(info["terminal_observation"])
        return self._converted(obs), rewards, dones, infos

    def _converted(self, obs: object) -> dict[str, np.ndarray]:
        return in_space(self.ndqn_layout(obs), self.observation_space)


def plain(env: gym.Env, before_vector_wrapper: bool = False) -> gym.Env:
    """The env, in `PlainSpaces` if it needs that. A user's vector wrapper gets all that SB3 can pass on to it."""
    if before_vector_wrapper and _can_be_stacked(env.observation_space):
        return env
    wrapped = PlainSpaces(env)
    return env if wrapped.ndqn_layout is None else wrapped


def plain_vector(env: VecEnv) -> VecEnv:
    layout, space = Layout.of(env.observation_space)
    return env if layout is None else VecPlainSpaces(env, layout, space)


def layout_of(env: gym.Env | VecEnv) -> Layout | None:
    """That of one of these wrappers, if the env has one and no later wrapper has replaced its keys."""
    found: object
    if isinstance(env, VecEnv):
        layers = layers_of(env)
        layer = next((each for each in layers if LAYOUT in vars(each)), layers[-1])
        found = vars(layer).get(LAYOUT) or (members_have(layer, LAYOUT) and layer.get_attr(LAYOUT)[0])
    else:
        found = isinstance(env, gym.Env) and env.has_wrapper_attr(LAYOUT) and env.get_wrapper_attr(LAYOUT)
    return found if isinstance(found, Layout) and found.fields.keys() == by_key(env.observation_space).keys() else None


def _can_be_stacked(space: spaces.Space) -> bool:
    parts = space.spaces if isinstance(space, spaces.Tuple) else by_key(space).values()
    return all(part.shape is not None for part in parts)
