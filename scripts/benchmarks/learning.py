"""Training and scoring in the benchmark's own process, on one thread, where CPU time is a fair clock."""

import time
from collections.abc import Callable
from contextlib import closing

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from benchmarks.settings import CARTPOLE
from benchmarks.tables import Row
from sb3_ndqn import NDQN
from sb3_ndqn.envs import PlainSpaces, pass_masks


def prepare() -> None:
    """Take one thread, and load the kernels, so that no timed run pays for that."""
    th.set_num_threads(1)
    NDQN("auto", CARTPOLE, device="cpu").learn(200)


def timed_learning(model: BaseAlgorithm, steps: int, callback: BaseCallback | None = None) -> Row:
    start = time.process_time()
    model.learn(steps, callback)
    return {"steps done": model.num_timesteps, "CPU seconds": round(time.process_time() - start, 1)}


def mean_score(model: BaseAlgorithm, make_env: Callable[[], gym.Env], games: int, first_seed: int = 10_000) -> float:
    """Return the mean score of the best legal actions, over one whole game from each of `games` seeds."""
    with closing(pass_masks(make_vec_env(make_env, games, first_seed, wrapper_class=PlainSpaces))) as env:
        return float(np.mean(evaluate_policy(model, env, games)[0]))
