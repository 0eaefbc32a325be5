"""The `fast` preset beside SB3's DQN, with the same minutes each. The two run side by side, on one thread each."""

import argparse
import os
import statistics
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch as th
from common import RESULTS, atari_scores, kept, report, zoo_train
from stable_baselines3 import DQN

from sb3_ndqn import NDQN

# The Zoo's Atari entry for DQN, but learning from step 1,000, and with epsilon at its floor by step 10,000.
ARGUMENTS = {
    "ndqn": ["-conf", "fast", "-params"],
    "dqn": ["-n", "1000000", "-params", "learning_starts:1000", "exploration_fraction:0.01"],
}


def train(algo: str, env_id: str, seed: int, minutes: float) -> Path:
    deadline = f"callback:[{{'deadline.Deadline': {{'minutes': {minutes}}}}}]"
    flags = ["--num-threads", "1", "--eval-freq", "-1", *ARGUMENTS[algo], deadline]
    return zoo_train(RESULTS / "equal_time" / f"{algo}-{env_id}", algo, env_id, seed, *flags)[0] / env_id


def score(algo: str, path: Path, games: int) -> dict[str, Any]:
    model = (NDQN if algo == "ndqn" else DQN).load(f"{path}.zip", buffer_size=1)
    scores = atari_scores(model, path.name, games, epsilon=0.01)
    row = {
        "game": path.name,
        "algo": algo,
        "steps": model.num_timesteps,
        "CPU seconds": round(vars(model)["cpu_seconds"]),
    }
    row |= {"mean": round(statistics.mean(scores), 1), "standard deviation": round(statistics.stdev(scores), 1)}
    print(row, flush=True)
    return row


def compare(game: str, seed: int, minutes: float, eval_games: int) -> dict[str, Any]:
    with ThreadPoolExecutor() as pool:
        runs = {algo: pool.submit(train, algo, f"{game}NoFrameskip-v4", seed, minutes) for algo in ARGUMENTS}
    return {algo: score(algo, run.result(), eval_games) for algo, run in runs.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--games", nargs="+", default=["Freeway", "Boxing", "Breakout"])
    parser.add_argument("--minutes", type=float, default=15)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--eval-games", type=int, default=10)
    args = parser.parse_args()
    os.environ["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parent), *filter(None, [os.getenv("PYTHONPATH")])])
    th.set_num_threads(1)

    cases = [(game, args.seed, args.minutes, args.eval_games) for game in args.games]
    pairs = [kept(f"equal_time/{'-'.join(map(str, case))}", compare, *case) for case in cases]
    report("equal_time", [row for pair in pairs for row in pair.values()])
