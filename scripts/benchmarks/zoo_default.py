"""The Zoo's command on an env that has no entry, with its mask in the observation and in the info.

Another env can take its place, if it has the argument `mask_in` and counts its `illegal_actions`.
"""

import argparse
import os
import statistics
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from common import RESULTS, kept, report, zoo_train

from sb3_ndqn import Agent

GAMES = range(1000, 1020)  # their seeds


def play(env: Any, agent: Agent | None) -> float:
    """The mean score of the agent, or of random legal actions."""
    scores, rng = [], np.random.default_rng(0)
    for seed in GAMES:
        (obs, info), score, is_over = env.reset(seed=seed), 0.0, False
        while not is_over:
            mask = info.get("action_mask")
            legal = np.flatnonzero(obs["action_mask"] if mask is None else mask)
            obs, reward, *ends, info = env.step(rng.choice(legal) if agent is None else agent.act(obs, mask))
            score, is_over = score + reward, any(ends)
        scores.append(score)
    return round(statistics.fmean(scores))


def run(env_id: str, package: str, mask_in: str, seed: int) -> dict[str, Any]:
    flags = "--gym-packages", package, "-n", "50000", "--num-threads", "1", "--env-kwargs", f"mask_in:'{mask_in}'"
    folder, wall = zoo_train(RESULTS / "zoo_default" / f"{env_id}-{mask_in}-{seed}", "ndqn", env_id, seed, *flags)
    env: Any = gym.make(f"{package}:{env_id}", mask_in=mask_in)
    scores = {
        "score": play(env, Agent(folder)),
        "illegal actions": env.unwrapped.illegal_actions,
        "random": play(env, None),
    }
    return {"env": env_id, "mask in": mask_in, "seed": seed, "wall seconds": round(wall)} | scores


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", default="Reservoir-v0")
    parser.add_argument("--package", default="own_envs")
    parser.add_argument("--masks-in", nargs="+", default=["observation", "info"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[101, 102, 103])
    args = parser.parse_args()
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.getenv("PYTHONPATH")]))
    jobs = [(mask_in, seed) for mask_in in args.masks_in for seed in args.seeds]
    rows = [kept(f"zoo_default/{args.env}-{job[0]}-{job[1]}", run, args.env, args.package, *job) for job in jobs]
    report(f"zoo_default-{args.env}", rows)
