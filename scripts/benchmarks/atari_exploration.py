"""Ways to explore on Freeway, where random actions never score, with the `fast` preset at equal steps."""

import argparse
import multiprocessing
import statistics
from typing import Any

import torch as th
from common import RESULTS, atari_scores, final_model, kept, report, zoo_train
from stable_baselines3.common.monitor import load_results

GAME = "FreewayNoFrameskip-v4"
SINGLE_STEPS = "exploration_repeat:1"
METHODS = {
    "epsilon-greedy": [SINGLE_STEPS],
    "counts": [SINGLE_STEPS, "bonus:'counts'"],
    "ensemble": [SINGLE_STEPS, "ensemble:10"],
    "exploration_repeat": [],
}


def run(method: str, seed: int, steps: int) -> dict[str, Any]:
    th.set_num_threads(1)
    flags = ["-conf", "fast", "-n", str(steps), "--num-threads", "1", "--eval-freq", "-1"]
    flags += ["-params", "parallel:False", "exploration_fraction:0.2", *METHODS[method]]
    folder, _ = zoo_train(RESULTS / "atari_exploration" / f"{method}-{seed}", "ndqn", GAME, seed, *flags)
    return {
        "training": float(load_results(str(folder))["r"].mean()),
        "final": statistics.mean(atari_scores(final_model(folder, GAME), GAME, 4, epsilon=0.001)),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--steps", type=int, default=40_000)
    args = parser.parse_args()
    cases = [(method, seed, args.steps) for seed in args.seeds for method in METHODS]
    with multiprocessing.get_context("spawn").Pool() as pool:
        jobs = [(f"atari_exploration/{'-'.join(map(str, case))}", run, *case) for case in cases]
        results = dict(zip(cases, pool.starmap(kept, jobs, chunksize=1), strict=True))

    def by_seed(method: str, name: str) -> str:
        return ", ".join(f"{results[method, seed, args.steps][name]:.1f}" for seed in args.seeds)

    rows = [
        {"method": method, "training games": by_seed(method, "training"), "final model": by_seed(method, "final")}
        for method in METHODS
    ]
    report("atari_exploration", rows)
