"""Learning from the logs of a middling policy, beside d3rlpy's DiscreteCQL, and demonstrations on a sparse task."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import click
import gymnasium as gym
import numpy as np

from benchmarks.learning import mean_score, prepare, timed_learning
from benchmarks.ledger import kept
from benchmarks.options import length_option, scaled, seeds_option
from benchmarks.settings import OUTPUT
from benchmarks.tables import Row, print_table
from sb3_ndqn import NDQN

Policy = Callable[[np.ndarray], int]
KEYS = ("observations", "actions", "rewards", "next_observations", "terminations", "truncations")
LOG_ROWS = 50_000
UPDATES = 10_000
GAMES = 20
FIRST_GAME_SEED = 10**6
SPARSE_STEPS = 20_000
SHOWN_GAMES = 10


class PaidAtTheFlag(gym.Wrapper):
    """MountainCar without its cost per step, which drives an agent to new places. Only the flag pays, with 100."""

    def __init__(self) -> None:
        super().__init__(gym.make("MountainCar-v0"))

    def step(self, action: int) -> Any:
        obs, _, terminated, truncated, info = self.env.step(action)
        return obs, 100.0 * terminated, terminated, truncated, info


def balance(env: gym.Env, obs: np.ndarray) -> int:
    return int(obs @ [0.05, 0.2, 3.0, 1.0] > 0)


def land(env: gym.Env, obs: np.ndarray) -> int:
    from gymnasium.envs.box2d.lunar_lander import heuristic  # the other benchmarks run without Box2D

    return int(heuristic(env, obs))


def swing(obs: np.ndarray) -> int:
    return 2 * int(obs[1] >= 0)


# A scripted policy, and the share of its actions that are random.
MIDDLING = {"CartPole-v1": (balance, 0.6), "LunarLander-v3": (land, 0.35)}


def play(env: gym.Env, policy: Policy, seed: int) -> Iterator[tuple[Any, ...]]:
    obs, _ = env.reset(seed=seed)
    is_over = False
    while not is_over:
        action = policy(obs)
        next_obs, reward, terminated, truncated, _ = env.step(action)
        yield obs, action, reward, next_obs, terminated, truncated
        obs = next_obs
        is_over = terminated or truncated


def as_log(steps: list[tuple[Any, ...]]) -> dict[str, Any]:
    return {key: np.array(column) for key, column in zip(KEYS, zip(*steps, strict=True), strict=True)}


def log_path(env_id: str, seed: int) -> Path:
    return OUTPUT / "offline" / f"{env_id}-{seed}.npz"


def write_log(env_id: str, seed: int, length: float) -> Row:
    policy, noise = MIDDLING[env_id]
    env: Any = gym.make(env_id)
    rng = np.random.default_rng(seed)

    def noisy(obs: np.ndarray) -> int:
        return int(rng.integers(env.action_space.n)) if rng.random() < noise else policy(env, obs)

    steps: list[tuple[Any, ...]] = []
    games = 0
    while len(steps) < scaled(LOG_ROWS, length):
        steps += play(env, noisy, seed * 10**7 + games)
        games += 1
    log = as_log(steps)
    log_path(env_id, seed).parent.mkdir(parents=True, exist_ok=True)
    np.savez(log_path(env_id, seed), **log)
    return {"env_id": env_id, "seed": seed, "method": "the logged policy", "score": log["rewards"].sum() / games}


def run_ours(env_id: str, seed: int, length: float) -> Row:
    path = log_path(env_id, seed)
    NDQN("auto", env_id, device="cpu").add_data(path).learn_offline(100)  # compiles, or loads, the kernels
    start = time.process_time()
    model = NDQN("auto", env_id, seed=seed, device="cpu").add_data(path).learn_offline(scaled(UPDATES, length))
    cost = round(time.process_time() - start, 1)
    score = mean_score(model, partial(gym.make, env_id), scaled(GAMES, length), FIRST_GAME_SEED)
    return {"method": "learn_offline", "CPU seconds": cost, "score": score}


def run_d3rlpy(env_id: str, seed: int, length: float, folder: str) -> Row:
    games = [FIRST_GAME_SEED + game for game in range(scaled(GAMES, length))]
    job = json.dumps({"seed": seed, "updates": scaled(UPDATES, length), "games": games})
    command = [sys.executable, "-P", str(Path(__file__).with_name("d3rlpy_peer.py")), str(log_path(env_id, seed))]
    variables = os.environ | {"PYTHONPATH": folder, "OMP_NUM_THREADS": "1"}
    output = subprocess.check_output([*command, env_id, job], env=variables, text=True)
    return json.loads(output.splitlines()[-1])


def run_sparse(seed: int, length: float, shown_games: int) -> Row:
    """The score is the percentage of games that reach the flag."""
    model = NDQN("auto", PaidAtTheFlag(), seed=seed, device="cpu")
    if shown := [step for game in range(shown_games) for step in play(PaidAtTheFlag(), swing, seed * 1000 + game)]:
        model.add_data(as_log(shown), demonstrations=True)
    cost = timed_learning(model, scaled(SPARSE_STEPS, length))
    score = mean_score(model, PaidAtTheFlag, scaled(GAMES, length), FIRST_GAME_SEED)
    return cost | {"env_id": "sparse MountainCar", "method": f"{shown_games} demonstrated games", "score": score}


@click.command()
@click.option("--d3rlpy", type=click.Path(exists=True, file_okay=False), help="The folder that d3rlpy is in.")
@seeds_option(101, 102, 103)
@length_option
def offline(d3rlpy: str | None, seeds: list[int], length: float) -> None:
    """Learning from a log and from demonstrations.

    Times cover reading the log and training. The peer, d3rlpy, pins another Gymnasium, so give it a folder of its own:

    \b
    pip install --target d3rlpy-libs --no-deps d3rlpy==2.8.1 gym gym-notices \\
        structlog colorama dataclasses-json "marshmallow<4" typing-inspect \\
        mypy-extensions scikit-learn joblib threadpoolctl narwhals h5py
    """
    prepare()
    runs = []
    for env_id, seed in product(MIDDLING, seeds):
        runs += [write_log(env_id, seed, length), kept(run_ours, env_id=env_id, seed=seed, length=length)]
        if d3rlpy:
            runs.append(kept(run_d3rlpy, env_id=env_id, seed=seed, length=length, folder=d3rlpy))
    for shown_games, seed in product((0, SHOWN_GAMES), seeds):
        runs.append(kept(run_sparse, seed=seed, length=length, shown_games=shown_games))
    print_table(runs, "env_id", "seed", "method", "CPU seconds", "score")
