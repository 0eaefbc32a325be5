"""What each option gives on MinAtar, at equal steps, and what it costs in time."""

import argparse
import multiprocessing
import statistics
import time
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from common import kept, report
from minatar.gym import BaseEnv
from stable_baselines3.common.env_util import make_vec_env

from sb3_ndqn import NDQN
from sb3_ndqn.use.scoring import acting_for, interval, play_games

TORSO = {"kind": "nature", "convs": [[16, 3, 1]]}
BASE: dict[str, Any] = {
    "torso": TORSO,
    "policy_kwargs": {"net_arch": [64]},
    "learning_rate": 1e-3,
    "batch_size": 64,
    "buffer_size": 100_000,
    "learning_starts": 2000,
    "train_freq": 1,
    "target_update_interval": 1000,
    "exploration_fraction": 0.2,
    "exploration_final_eps": 0.02,
}
VARIANTS: dict[str, dict[str, Any]] = {
    "defaults": {},
    "n_steps=1": {"n_steps": 1},
    "double=False": {"double": False},
    "dueling=False": {"dueling": False},
    "prioritized": {"prioritized": True},
    "noisy, in place of epsilon": {"noisy": True, "exploration_initial_eps": 0, "exploration_final_eps": 0},
    "munchausen": {"munchausen": True},
    "augment, shift 1": {"augment": {"shift": 1}},
    "c51, 0 to 20": {"head": {"kind": "c51", "v_min": 0, "v_max": 20}},
    "qr, 16 quantiles": {"head": {"kind": "qr", "quantiles": 16}},
    "iqn, 4 and 8 quantiles": {"head": {"kind": "iqn", "quantiles": 4, "acting_quantiles": 8}},
    "layer norm": {"torso": TORSO | {"norm": "layer"}},
}


def minatar(game: str) -> gym.Env:
    env = BaseEnv(game, use_minimal_action_set=True)
    images = gym.spaces.Box(0, 255, env.observation_space.shape[::-1], np.uint8)
    as_images = gym.wrappers.TransformObservation(env, lambda grid: grid.T.astype(np.uint8) * 255, images)
    return gym.wrappers.TimeLimit(as_images, 2500)


def run(game: str, variant: str, seed: int, steps: int) -> dict[str, float]:
    th.set_num_threads(1)
    model = NDQN("CnnPolicy", make_vec_env(lambda: minatar(game), 16), seed=seed, **BASE | VARIANTS[variant])
    started = time.process_time()
    model.learn(steps)
    seconds = time.process_time() - started
    games = play_games(make_vec_env(lambda: minatar(game), 25, seed=10_000), acting_for(model, 0.001, 0), episodes=100)
    return {"score": statistics.fmean(each.score for each in games), "seconds": seconds}


def summary(scores: list[float]) -> str:
    mean, (_, high) = statistics.fmean(scores), interval(scores) or (0, np.nan)
    return f"{mean:.1f} ± {high - mean:.1f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--games", nargs="+", default=["breakout", "space_invaders"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--steps", type=int, default=100_000)
    args = parser.parse_args()
    cases = [(game, variant, seed, args.steps) for seed in args.seeds for game in args.games for variant in VARIANTS]
    with multiprocessing.get_context("spawn").Pool() as pool:
        jobs = [(f"ablation/{'-'.join(map(str, case))}", run, *case) for case in cases]
        results = dict(zip(cases, pool.starmap(kept, jobs, chunksize=1), strict=True))

    def measured(name: str, variant: str, games: list[str]) -> list[float]:
        return [results[game, variant, seed, args.steps][name] for game in games for seed in args.seeds]

    base_time = sum(measured("seconds", "defaults", args.games))
    rows = [
        {"variant": variant}
        | {game: summary(measured("score", variant, [game])) for game in args.games}
        | {"CPU time": round(sum(measured("seconds", variant, args.games)) / base_time, 2)}
        for variant in VARIANTS
    ]
    report("ablation", rows, seconds_per_default_run=base_time / len(args.games) / len(args.seeds))
