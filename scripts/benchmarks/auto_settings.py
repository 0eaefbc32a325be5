"""What "auto" alone scores on standard envs, in their own units and in others, and beside highway-env's DQN."""

import argparse
from functools import partial
from typing import Any

import gymnasium as gym
import torch as th
from common import kept, mean_score, report, timed_learning
from own_envs import in_units
from stable_baselines3 import DQN

from sb3_ndqn import NDQN

HIGHWAY = "highway_env:highway-fast-v0"
# The steps of training, the games of the evaluation, and the score to reach.
TASKS: dict[str, tuple[int, int, float | None]] = {
    "CartPole-v1": (60_000, 100, 475),
    "Acrobot-v1": (60_000, 100, -100),
    "LunarLander-v3": (200_000, 100, 200),
    "Taxi-v4": (80_000, 1000, 7.5),
    "minigrid:MiniGrid-DoorKey-5x5-v0": (100_000, 100, 0.9),
    HIGHWAY: (3_000, 30, None),
}
# Those of the "Getting started" page of highway-env, which trains for 20,000 steps.
HIGHWAY_DQN: dict[str, Any] = {
    "policy_kwargs": {"net_arch": [256, 256]},
    "learning_rate": 5e-4,
    "buffer_size": 15_000,
    "learning_starts": 200,
    "batch_size": 32,
    "gamma": 0.8,
    "train_freq": 1,
    "target_update_interval": 50,
}


def make_env(env_id: str, factor: float = 1) -> gym.Env:
    return gym.make(env_id) if factor == 1 else in_units(gym.make(env_id), factor)


def run(env_id: str, factor: float, seed: int) -> dict[str, Any]:
    steps, games, goal = TASKS[env_id]
    model = NDQN("auto", make_env(env_id, factor), seed=seed, device="cpu")
    cost = timed_learning(model, steps)
    score = mean_score(model, partial(make_env, env_id, factor), games) / factor
    return {"env": env_id, "agent": "auto", "factor": factor, "seed": seed, **cost, "score": score, "goal": goal}


def run_highway_dqn(ours: dict[str, Any]) -> dict[str, Any]:
    """It gets the time that ours took. Its epsilon falls over a tenth of the steps that ours took in that time."""
    model = DQN("MlpPolicy", make_env(HIGHWAY), seed=ours["seed"], exploration_fraction=0.05, **HIGHWAY_DQN)
    cost = timed_learning(model, 2 * ours["steps"], ours["CPU seconds"])
    return ours | cost | {"agent": "DQN", "score": mean_score(model, partial(make_env, HIGHWAY), TASKS[HIGHWAY][1])}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--envs", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument(
        "--factors", nargs="+", type=float, default=[1, 1000, 0.001], help="of observations and rewards"
    )
    parser.add_argument("--seeds", nargs="+", type=int, default=[101, 102, 103])
    args, rows = parser.parse_args(), []
    th.set_num_threads(1)
    NDQN("auto", "CartPole-v1", device="cpu").learn(200)  # loads the kernels
    for env_id in args.envs:
        for factor in [1] if env_id == HIGHWAY else args.factors:
            for seed in args.seeds:
                name = f"auto/{env_id.rpartition(':')[2]}-{factor:g}-{seed}"
                rows.append(kept(name, run, env_id, factor, seed))
                if env_id == HIGHWAY:
                    rows.append(kept(f"{name}-dqn", run_highway_dqn, rows[-1]))
    report("auto_settings", rows)
