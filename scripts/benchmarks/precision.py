"""Whether bf16 learns as well as fp32: the start of the Pong entry's run, at equal steps. It needs a CPU with bf16."""

import argparse
import multiprocessing
import statistics
from functools import partial

import torch as th
from common import PONG, RESULTS, final_model, game_scores, report, zoo_train
from ledger import Ledger, Row, fingerprint

PRECISIONS = ("fp32", "bf16")
# The entry's own schedule, which would otherwise shrink with the run. Only torch has bf16.
SETTINGS = ["epsilon:{0:1,16500:0.005}", "backend:'torch'"]


def run(precision: str, seed: int, steps: int) -> Row:
    th.set_num_threads(1)
    flags = ["-n", str(steps), "--num-threads", "1", "--eval-freq", "-1"]
    flags += ["-params", f"precision:{precision!r}", "parallel:False", "stop_when_solved:None", *SETTINGS]
    folder, seconds = zoo_train(RESULTS / "precision" / f"{precision}-{seed}", "ndqn", PONG, seed, *flags)
    return {"seconds": round(seconds), "scores": game_scores(final_model(folder, PONG), PONG, 10)}


def result(precision: str, seed: int, steps: int) -> Row:
    case = {"precision": precision, "seed": seed, "steps": steps, "settings": fingerprint("ndqn", PONG)}
    return Ledger("precision").kept(case, partial(run, precision, seed, steps))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[31, 32, 33, 34, 35, 36])
    parser.add_argument("--steps", type=int, default=100_000)
    args = parser.parse_args()
    cases = [(precision, seed, args.steps) for seed in args.seeds for precision in PRECISIONS]
    with multiprocessing.get_context("spawn").Pool() as pool:
        results = pool.starmap(result, cases, chunksize=1)

    def summary(precision: str) -> Row:
        runs = [run for run in results if run["precision"] == precision]
        means = {f"seed {run['seed']}": statistics.fmean(run["scores"]) for run in runs}
        seconds = statistics.median(run["seconds"] for run in runs)
        return {"precision": precision} | means | {"mean": statistics.fmean(means.values()), "seconds": seconds}

    report("precision", [summary(precision) for precision in PRECISIONS])
