"""Choosing the adapter that makes a user's env one that SB3 can hold."""

from copy import deepcopy
from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium.vector import VectorEnv
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_ndqn.envs.adapters.gym_vector import GymVecEnv
from sb3_ndqn.envs.adapters.plain_spaces import layout_of, plain, plain_vector
from sb3_ndqn.envs.games.both_seats import BothSeatsEnv, require_no_chance
from sb3_ndqn.envs.games.pettingzoo_games import Game, is_game, moves_at_once
from sb3_ndqn.envs.games.team import TeamVecEnv

AnyEnv = gym.Env | VecEnv | VectorEnv
_COPIES_OF_A_GAME = 16


def adapted(env: Any) -> Any:
    """Return the env in a form that SB3 can hold, which for most is the env itself."""
    if is_game(env):
        env = TeamVecEnv(env) if moves_at_once(env) else _from_both_seats(env)
    if isinstance(env, VectorEnv):
        return GymVecEnv(env)
    if isinstance(env, VecEnv):
        return plain_vector(env)
    return plain(env) if isinstance(env, gym.Env) else env


def _from_both_seats(game: Game) -> VecEnv:
    """Play several copies at once, as one move of one game costs less than the Python around it."""
    require_no_chance(game)
    copies = [game, *(deepcopy(game) for _ in range(_COPIES_OF_A_GAME - 1))]
    return DummyVecEnv([partial(Monitor, plain(BothSeatsEnv(each))) for each in copies])


def policy_for_layout(policy: Any, env: gym.Env | VecEnv) -> Any:
    """Choose MultiInputPolicy for converted observations, as users need not know that those are a Dict."""
    return "MultiInputPolicy" if policy in ("MlpPolicy", "CnnPolicy") and layout_of(env) is not None else policy


def as_vec_env(env: AnyEnv) -> VecEnv:
    """Return any env that NDQN trains on as a `VecEnv` for SB3's own tools, such as `EvalCallback` and `VecNormalize`.

    :param env: A single env, or a vector env of Gymnasium's or SB3's
    """
    ready = adapted(env)
    return ready if isinstance(ready, VecEnv) else DummyVecEnv([lambda: ready])
