"""Wall time of the default command for ALE/Pong-v5, start-up and tests included, and the saved model's score."""

import argparse
import multiprocessing
import statistics

import torch as th
from common import RESULTS, baseline_rate, game_scores, report, zoo_train
from ledger import Ledger, Row, fingerprint

from sb3_ndqn import NDQN

ENV, LEDGER = "ALE/Pong-v5", Ledger("sticky_pong")


def timed_run(seed: int) -> Row:
    rate_before = baseline_rate()
    folder, wall = zoo_train(RESULTS / "sticky_pong" / str(seed), "ndqn", ENV, seed)
    rate = (rate_before + baseline_rate()) / 2  # a shared machine's speed drifts
    return {"seconds": round(wall), "SB3 steps/s": round(rate, 1), "model": str(folder / "ALE-Pong-v5.zip")}


def score(case: Row, run: Row) -> None:
    th.set_num_threads(1)
    model = NDQN.load(run.pop("model"))
    outcome = {"steps": model.num_timesteps, "stopped": vars(model).get("_is_solved", False)}
    LEDGER.add(case, run | outcome | {"scores": game_scores(model, ENV, case["games"])})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[601, 602, 603])
    parser.add_argument("--games", type=int, default=100)
    args = parser.parse_args()
    cases = [{"seed": seed, "games": args.games, "settings": fingerprint("ndqn", ENV)} for seed in args.seeds]
    runs = [(case, timed_run(case["seed"])) for case in cases if LEDGER.find(case) is None]
    with multiprocessing.get_context("spawn").Pool() as pool:  # after the timings, so as not to disturb them
        pool.starmap(score, runs, chunksize=1)
    rows = [
        {key: row[key] for key in ("seed", "steps", "stopped", "seconds", "SB3 steps/s")}
        | {"cost": round(row["seconds"] * row["SB3 steps/s"]), "score": round(statistics.fmean(row["scores"]), 2)}
        for row in filter(None, map(LEDGER.find, cases))
    ]
    report("sticky_pong", rows)
