"""What "auto" alone scores on standard envs, in their own units and in others, and beside highway-env's DQN."""

from functools import partial
from itertools import product
from typing import Any, NamedTuple

import click
import gymnasium as gym
import numpy as np
from stable_baselines3 import DQN

from benchmarks.deadline import Deadline
from benchmarks.learning import mean_score, prepare, timed_learning
from benchmarks.ledger import kept
from benchmarks.options import envs_option, length_option, scaled, seeds_option
from benchmarks.tables import Row, print_table
from sb3_ndqn import NDQN


class Task(NamedTuple):
    steps: int
    games: int
    goal: float | None


HIGHWAY = "highway_env:highway-fast-v0"
TASKS = {
    "CartPole-v1": Task(60_000, 100, 475),
    "Acrobot-v1": Task(60_000, 100, -100),
    "LunarLander-v3": Task(200_000, 100, 200),
    "Taxi-v4": Task(80_000, 1000, 7.5),
    "minigrid:MiniGrid-DoorKey-5x5-v0": Task(100_000, 100, 0.9),
    HIGHWAY: Task(3_000, 30, None),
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


def in_units(env_id: str, factor: float) -> gym.Env:
    """Multiply the rewards by the factor, and the observations too if they are measurements and not codes."""
    env = gym.make(env_id)
    if factor == 1:
        return env
    if isinstance(env.observation_space, gym.spaces.Box):
        space = gym.spaces.Box(-np.inf, np.inf, env.observation_space.shape)
        env = gym.wrappers.TransformObservation(env, lambda obs: obs * np.float32(factor), space)
    return gym.wrappers.TransformReward(env, lambda reward: float(reward) * factor)


def run_auto(env_id: str, seed: int, steps: int, games: int, factor: float) -> Row:
    model = NDQN("auto", in_units(env_id, factor), seed=seed, device="cpu")
    cost = timed_learning(model, steps)
    score = mean_score(model, partial(in_units, env_id, factor), games) / factor
    return cost | {"agent": "auto", "score": score, "goal": TASKS[env_id].goal}


def run_highway_dqn(env_id: str, seed: int, steps: int, games: int, limit: float) -> Row:
    """DQN gets the CPU time that "auto" took. Its ε falls over a tenth of the steps that "auto" had."""
    model = DQN("MlpPolicy", gym.make(env_id), seed=seed, exploration_fraction=0.05, **HIGHWAY_DQN)
    cost = timed_learning(model, 2 * steps, Deadline(limit, cpu=True))
    return cost | {"agent": "DQN", "score": mean_score(model, partial(gym.make, env_id), games)}


@click.command()
@envs_option(TASKS)
@click.option("--factor", "factors", type=float, multiple=True, default=[1, 1000, 0.001], help="On the env's units.")
@seeds_option(101, 102, 103)
@length_option
def auto(env_ids: list[str], factors: list[float], seeds: list[int], length: float) -> None:
    """What "auto" scores on standard envs, in any units."""
    prepare()
    runs = []
    for env_id, seed in product(env_ids, seeds):
        task = TASKS[env_id]
        case = {
            "env_id": env_id,
            "seed": seed,
            "steps": scaled(task.steps, length),
            "games": scaled(task.games, length),
        }
        if env_id == HIGHWAY:
            ours = kept(run_auto, **case, factor=1)
            runs += [ours, kept(run_highway_dqn, **case, limit=ours["CPU seconds"])]
        else:
            runs += [kept(run_auto, **case, factor=factor) for factor in factors]
    print_table(runs, "env_id", "agent", "factor", "seed", "steps done", "CPU seconds", "score", "goal")
