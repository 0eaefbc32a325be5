"""Wrappers that give an env's observations in the model's layout."""

from typing import Annotated, Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper

from sb3_ndqn.config.values import OR_OFF, Range, check
from sb3_ndqn.envs.vec_envs import layers_of, members_have
from sb3_ndqn.spaces.layout import Layout
from sb3_ndqn.spaces.observations import by_key, from_keys

LAYOUT = "ndqn_layout"
MAX_ROWS = 100_000


def in_space(obs: Any, layout: Layout | None, space: spaces.Space) -> Any:
    """Convert the env's observations into new arrays of the model's space. An env may reuse its own."""
    parts = by_key(obs if layout is None else layout(obs))
    return from_keys({key: np.array(parts[key], part.dtype) for key, part in by_key(space).items()})


class PlainSpaces(gym.ObservationWrapper):
    """Gives observations as NDQN's networks take them: nested spaces as one flat Dict, without any text.

    NDQN applies it by itself. You need it where SB3 gets the env first and cannot hold its observations, as in
    `make_vec_env("MiniGrid-Empty-5x5-v0", 4, wrapper_class=PlainSpaces)`. It leaves other observations as they are.

    :param max_rows: The most items that a `Sequence` may hold. Each becomes a table of so many rows.
    """

    def __init__(self, env: gym.Env, max_rows: int | None = None) -> None:
        super().__init__(env)
        max_rows = check(Annotated[int, Range(1, MAX_ROWS), OR_OFF], "max_rows", max_rows)
        self.ndqn_layout, self.observation_space = Layout.of(env.observation_space, max_rows)

    def observation(self, observation: Any) -> Any:
        layout = self.ndqn_layout
        return observation if layout is None else in_space(observation, layout, self.observation_space)


class VecPlainSpaces(VecEnvWrapper):
    """Does what `PlainSpaces` does, around a vector env that is built already."""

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
        return in_space(obs, self.ndqn_layout, self.observation_space)


def plain(env: gym.Env, before_vector_wrapper: bool = False) -> gym.Env:
    """Wrap the env in `PlainSpaces` if it needs that. A user's vector wrapper gets any space that SB3 can hold."""
    space = env.observation_space
    parts = space.spaces if isinstance(space, spaces.Tuple) else by_key(space).values()
    if before_vector_wrapper and all(part.shape is not None for part in parts):
        return env
    wrapped = PlainSpaces(env)
    return env if wrapped.ndqn_layout is None else wrapped


def plain_vector(env: VecEnv) -> VecEnv:
    layout, space = Layout.of(env.observation_space)
    return env if layout is None else VecPlainSpaces(env, layout, space)


def layout_of(env: gym.Env | VecEnv) -> Layout | None:
    """Return the layout in which a wrapper gives the env's observations, unless a later one has replaced its keys."""
    layers = layers_of(env)
    found = next((vars(layer)[LAYOUT] for layer in layers if vars(layer).get(LAYOUT)), None)
    if found is None and isinstance(env, VecEnv) and members_have(layers[-1], LAYOUT):
        found = layers[-1].get_attr(LAYOUT)[0]
    return found if isinstance(found, Layout) and found.fields.keys() == by_key(env.observation_space).keys() else None
