"""Scores of the shipped classic control entries, beside the Zoo's published DQN results."""

import argparse
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch as th
from common import RESULTS, final_model, kept, report, zoo_train
from stable_baselines3.common.evaluation import evaluate_policy

PUBLISHED = {"CartPole-v1": 500, "Acrobot-v1": -77, "MountainCar-v0": -101, "LunarLander-v3": 154}


def run(env_id: str, seed: int) -> dict[str, Any]:
    flags = "--num-threads", "1", "--eval-freq", "-1"
    model = final_model(zoo_train(RESULTS / "classic" / f"{env_id}-{seed}", "ndqn", env_id, seed, *flags)[0], env_id)
    mean, deviation = evaluate_policy(model, model.make_env(20, seed=10_000), 200)
    return {
        "env": env_id,
        "seed": seed,
        "mean of 200 episodes": round(mean, 1),  # type: ignore[arg-type]
        "standard deviation": round(deviation, 1),  # type: ignore[arg-type]
        "published DQN": PUBLISHED[env_id],
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--envs", nargs="+", choices=PUBLISHED, default=list(PUBLISHED))
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time, of one thread each")
    args = parser.parse_args()
    th.set_num_threads(1)
    with ThreadPoolExecutor(args.jobs) as pool:
        runs = [pool.submit(kept, f"classic/{env}-{seed}", run, env, seed) for env in args.envs for seed in args.seeds]
    report("classic_control", [finished.result() for finished in runs])
