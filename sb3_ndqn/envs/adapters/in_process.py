"""A quicker step of SB3's DummyVecEnv, whose deep copies take longer than a small env does."""

from copy import deepcopy

import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_ndqn.envs.source import Outcome
from sb3_ndqn.overrides import is_stock

_STOCK_METHODS = {name: getattr(DummyVecEnv, name) for name in ("step", "step_async", "step_wait", "_save_obs")}
_IMMUTABLE = frozenset({bool, int, float, str, np.bool_, np.int64, np.float32, np.float64})


def is_stock_dummy(env: VecEnv) -> bool:
    """Whether `step_dummy` does what the env's own `step` would."""
    return type(env) is DummyVecEnv and env.keys == [None] and is_stock(env, _STOCK_METHODS)


def step_dummy(env: DummyVecEnv, actions: np.ndarray) -> Outcome:
    observations, infos = env.buf_obs[None], []  # type: ignore[index]
    env.actions = actions
    for index, member in enumerate(env.envs):
        obs, env.buf_rews[index], terminated, truncated, info = member.step(actions[index])
        env.buf_dones[index], env.buf_infos[index] = terminated or truncated, info
        info["TimeLimit.truncated"] = truncated and not terminated
        if terminated or truncated:
            info["terminal_observation"] = deepcopy(obs)  # the reset may write into the same array
            obs, env.reset_infos[index] = member.reset()
        observations[index] = obs
        is_flat = type(info) is dict and _IMMUTABLE.issuperset(map(type, info.values()))
        infos.append(info.copy() if is_flat else deepcopy(info))
    return Outcome(observations.copy(), env.buf_rews.copy(), env.buf_dones.copy(), infos)
