"""Whether bf16 learns as well as fp32: the start of the Pong entry's run, at equal steps. It needs a CPU with bf16."""

import argparse
import multiprocessing
import statistics

import torch as th
from common import PONG, RESULTS, atari_scores, kept, report, zoo_train

from sb3_ndqn import NDQN

PRECISIONS = ("fp32", "bf16")
# The entry's own schedule, which would otherwise shrink with the run. Only torch has bf16.
SETTINGS = ["epsilon:{0:1,16500:0.005}", "backend:'torch'"]


def run(precision: str, seed: int, steps: int) -> dict[str, float]:
    th.set_num_threads(1)
    flags = ["-n", str(steps), "--num-threads", "1", "--eval-freq", "-1"]
    flags += ["-params", f"precision:{precision!r}", "parallel:False", "stop_when_solved:None", *SETTINGS]
    folder, _ = zoo_train(RESULTS / "precision" / f"{precision}-{seed}", "ndqn", PONG, seed, *flags)
    return {"score": statistics.mean(atari_scores(NDQN.load(folder / PONG), PONG, 10, epsilon=0.001))}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[31, 32, 33, 34])
    parser.add_argument("--steps", type=int, default=100_000)
    args = parser.parse_args()
    cases = [(precision, seed, args.steps) for seed in args.seeds for precision in PRECISIONS]
    with multiprocessing.get_context("spawn").Pool() as pool:
        jobs = [(f"precision/{'-'.join(map(str, case))}", run, *case) for case in cases]
        results = dict(zip(cases, pool.starmap(kept, jobs, chunksize=1), strict=True))
    rows = [
        {"precision": precision}
        | {f"seed {seed}": results[precision, seed, args.steps]["score"] for seed in args.seeds}
        for precision in PRECISIONS
    ]
    report("precision", rows)
