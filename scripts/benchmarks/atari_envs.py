"""The Atari envs and the Pong entry's model, for the benchmarks of speed."""

from typing import Any

import ale_py
import gymnasium as gym
from ruamel.yaml import YAML
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack

from benchmarks.settings import PONG, ROOT
from sb3_ndqn import NDQN
from sb3_ndqn.envs import NativeAtariVecEnv
from sb3_ndqn.zoo.python_values import with_objects

gym.register_envs(ale_py)

_KEYS_OF_THE_ZOO = {"env_wrapper", "frame_stack", "native_atari", "n_envs", "n_timesteps", "stop_when_solved"}


def standard_atari(env_id: str, n_envs: int = 1) -> VecEnv:
    return VecFrameStack(make_atari_env(env_id, n_envs, seed=0), 4)


def native_atari(env_id: str, n_envs: int = 1, **settings: Any) -> VecEnv:
    return NativeAtariVecEnv(env_id, n_envs, seed=0, frame_stack=4, **settings)


def pong_entry_model(n_envs: int = 8, **changes: Any) -> NDQN:
    """Return a model with the settings of the Pong entry, which takes its updates on the main thread."""
    entry = with_objects(YAML(typ="safe").load(ROOT / "hyperparams/ndqn.yml")[PONG])
    settings = {key: value for key, value in entry.items() if key not in _KEYS_OF_THE_ZOO}
    settings.update({"parallel": False}, **changes)
    return NDQN(env=native_atari(PONG, n_envs), **settings)
