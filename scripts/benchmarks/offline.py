"""Learning from the logs of a middling policy, beside d3rlpy's DiscreteCQL, and demonstrations on a sparse task.

d3rlpy pins another Gymnasium, so it goes into a folder of its own, and runs in a process of its own:

    pip install --target d3rlpy-libs --no-deps d3rlpy==2.8.1 gym gym-notices structlog colorama dataclasses-json \\
        "marshmallow<4" typing-inspect mypy-extensions scikit-learn joblib threadpoolctl narwhals h5py
    python scripts/benchmarks/offline.py --d3rlpy d3rlpy-libs

Without `--d3rlpy`, its rows are left out. Times cover reading the log and training, but not imports, nor the first
compilation of the kernels.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from itertools import count
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from common import RESULTS, kept, report, spread
from gymnasium.envs.box2d.lunar_lander import heuristic

from sb3_ndqn import NDQN

Policy = Callable[[np.ndarray], int]
KEYS = ("observations", "actions", "rewards", "next_observations", "terminations", "truncations")
LOG_ROWS, UPDATES = 50_000, 10_000
GAMES = list(range(10**6, 10**6 + 20))  # the seeds of the games that are scored
SPARSE, SPARSE_STEPS, SHOWN_GAMES = "SparseMountainCar-v0", 20_000, 10


class PaidAtTheFlag(gym.Wrapper):
    """MountainCar's cost per step drives an agent to new places. Without it, only the flag tells it anything."""

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        obs, _, terminated, truncated, info = self.env.step(action)
        return obs, 100.0 * terminated, terminated, truncated, info


gym.register(SPARSE, lambda **kwargs: PaidAtTheFlag(gym.make("MountainCar-v0", **kwargs)))


def balance(obs: np.ndarray) -> int:
    return int(obs @ [0.05, 0.2, 3.0, 1.0] > 0)


def land(obs: np.ndarray) -> int:
    return int(heuristic(LANDER, obs))


def swing(obs: np.ndarray) -> int:
    return 2 * int(obs[1] >= 0)


LANDER = gym.make("LunarLander-v3")
# A scripted policy, and the share of its actions that are random.
MIDDLING: dict[str, tuple[Policy, float]] = {"CartPole-v1": (balance, 0.6), "LunarLander-v3": (land, 0.35)}


def play(env: gym.Env, policy: Policy, seed: int) -> Iterator[tuple[Any, ...]]:
    (obs, _), is_over = env.reset(seed=seed), False
    while not is_over:
        next_obs, reward, terminated, truncated, _ = env.step(action := policy(obs))
        yield obs, action, reward, next_obs, terminated, truncated
        obs, is_over = next_obs, terminated or truncated


def as_log(steps: list[tuple[Any, ...]]) -> dict[str, Any]:
    return {key: np.array(column) for key, column in zip(KEYS, zip(*steps, strict=True), strict=True)}


def score(model: NDQN, env_id: str) -> float:
    def greedy(obs: np.ndarray) -> int:
        return int(model.predict(obs, deterministic=True)[0])

    env = gym.make(env_id)
    return float(sum(step[2] for game in GAMES for step in play(env, greedy, game)) / len(GAMES))


def log_path(env_id: str, seed: int) -> Path:
    return RESULTS / "offline" / f"{env_id}-{seed}.npz"


def write_log(env_id: str, seed: int) -> dict[str, Any]:
    (policy, noise), env, rng = MIDDLING[env_id], gym.make(env_id), np.random.default_rng(seed)

    def noisy(obs: np.ndarray) -> int:
        return int(rng.integers(env.action_space.n)) if rng.random() < noise else policy(obs)  # type: ignore[attr-defined]

    steps: list[tuple[Any, ...]] = []
    games = count()
    while len(steps) < LOG_ROWS:
        steps += play(env, noisy, seed * 10**7 + next(games))
    np.savez(log_path(env_id, seed), **(log := as_log(steps)))
    return {"score": float(log["rewards"].sum() / next(games))}


def ours(env_id: str, seed: int) -> dict[str, Any]:
    NDQN("auto", env_id).add_data(log_path(env_id, seed)).learn_offline(100)  # compiles, or loads, the kernels
    wall, cpu = time.perf_counter(), time.process_time()
    model = NDQN("auto", env_id, seed=seed, device="cpu").add_data(log_path(env_id, seed)).learn_offline(UPDATES)
    times = {"seconds": time.perf_counter() - wall, "cpu_seconds": time.process_time() - cpu}
    return times | {"score": score(model, env_id)}


def theirs(env_id: str, seed: int, folder: Path) -> dict[str, Any]:
    job = json.dumps({"seed": seed, "updates": UPDATES, "games": GAMES})
    command = [sys.executable, str(Path(__file__).with_name("d3rlpy_peer.py")), str(log_path(env_id, seed)), env_id]
    variables = os.environ | {"PYTHONPATH": str(folder.resolve()), "OMP_NUM_THREADS": "1"}
    output = subprocess.run([*command, job], env=variables, stdout=subprocess.PIPE, text=True, check=True).stdout
    return json.loads(output.splitlines()[-1])


def sparse(seed: int, has_demonstrations: bool) -> dict[str, Any]:
    """Both get the same steps and updates. The score is the percentage of games that reach the flag."""
    model, env = NDQN("auto", SPARSE, seed=seed, device="cpu"), gym.make(SPARSE)
    wall, cpu = time.perf_counter(), time.process_time()
    shown = as_log([step for game in range(SHOWN_GAMES) for step in play(env, swing, seed * 1000 + game)])
    if has_demonstrations:
        model.add_data(shown, demonstrations=True)
    model.learn(SPARSE_STEPS)
    times = {"seconds": time.perf_counter() - wall, "cpu_seconds": time.process_time() - cpu}
    return times | {"score": score(model, SPARSE), "expert": float(shown["rewards"].sum() / SHOWN_GAMES)}


def row(env_id: str, method: str, runs: list[dict[str, Any]]) -> dict[str, str]:
    times = {
        name: spread([run[key] for run in runs]) if key in runs[0] else ""
        for name, key in (("seconds", "seconds"), ("CPU seconds", "cpu_seconds"))
    }
    return {"env": env_id, "method": method, "scores": ", ".join(f"{run['score']:.0f}" for run in runs)} | times


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", nargs="+", type=int, default=[101, 102, 103])
    parser.add_argument("--d3rlpy", type=Path, help="the folder that it was installed in")
    args = parser.parse_args()
    th.set_num_threads(1)
    (RESULTS / "offline").mkdir(parents=True, exist_ok=True)
    methods: dict[str, tuple[Any, ...]] = {"the logged policy": (write_log,), "learn_offline": (ours,)}
    methods |= {"d3rlpy, defaults": (theirs, args.d3rlpy)} if args.d3rlpy else {}
    rows = [
        row(env, name, [kept(f"offline/{env}-{name}-{seed}", measure, env, seed, *rest) for seed in args.seeds])
        for env in MIDDLING
        for name, (measure, *rest) in methods.items()
    ]
    for name, is_shown in {"learn alone": False, f"learn with {SHOWN_GAMES} demonstrated games": True}.items():
        runs = [kept(f"offline/{SPARSE}-{name}-{seed}", sparse, seed, is_shown) for seed in args.seeds]
        rows.append(row(SPARSE, name, runs))
    rows.append(row(SPARSE, "the demonstrations", [{"score": run["expert"]} for run in runs]))
    report("offline", rows, log_rows=LOG_ROWS, updates=UPDATES, games=len(GAMES), sparse_steps=SPARSE_STEPS)
