"""Choosing the adapter that makes a user's env one that SB3 can hold."""

from typing import Any

import gymnasium as gym
from gymnasium.vector import VectorEnv
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_ndqn.envs.adapters.gym_vector import GymVecEnv
from sb3_ndqn.envs.adapters.plain_spaces import layout_of, plain, plain_vector
from sb3_ndqn.envs.games.pettingzoo_games import refuse_pettingzoo

AnyEnv = gym.Env | VecEnv | VectorEnv


def adapted(env: Any) -> Any:
    """Return the env in a form that SB3 can hold, which for most is the env itself."""
    refuse_pettingzoo(env)
    if isinstance(env, VectorEnv):
        return GymVecEnv(env)
    if isinstance(env, VecEnv):
        return plain_vector(env)
    return plain(env) if isinstance(env, gym.Env) else env


def policy_for_layout(policy: Any, env: gym.Env | VecEnv) -> Any:
    """Choose MultiInputPolicy for converted observations, as users need not know that those are a Dict."""
    return "MultiInputPolicy" if policy in ("MlpPolicy", "CnnPolicy") and layout_of(env) is not None else policy


def as_vec_env(env: AnyEnv) -> VecEnv:
    """Return any env that NDQN trains on as a `VecEnv` for SB3's own tools, such as `EvalCallback` and `VecNormalize`.

    :param env: A single env, or a vector env of Gymnasium's or SB3's
    """
    ready = adapted(env)
    return ready if isinstance(ready, VecEnv) else DummyVecEnv([lambda: ready])
