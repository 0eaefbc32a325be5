"""Wall time of the default command for ALE/Pong-v5, start-up and tests included, and the saved model's score."""

import argparse
import statistics
from functools import partial

from common import RESULTS, baseline_rate, compile_kernels, final_model, game_scores, report, zoo_train
from ledger import Ledger, Row, fingerprint

ENV = "ALE/Pong-v5"


def run(seed: int, games: int) -> Row:
    rate_before = baseline_rate()
    folder, wall = zoo_train(RESULTS / "sticky_pong" / str(seed), "ndqn", ENV, seed)
    rate = (rate_before + baseline_rate()) / 2  # a shared machine's speed drifts
    model = final_model(folder, ENV)
    outcome = {"steps": model.num_timesteps, "solved": vars(model).get("_is_solved", False)}
    return outcome | {"seconds": round(wall), "SB3 steps/s": round(rate, 1), "scores": game_scores(model, ENV, games)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[601, 602, 603])
    parser.add_argument("--games", type=int, default=100)
    args = parser.parse_args()
    compile_kernels()
    protocol = {"games": args.games, "settings": fingerprint("ndqn", ENV)}
    runs = [
        Ledger("sticky_pong").kept({"seed": seed} | protocol, partial(run, seed, args.games)) for seed in args.seeds
    ]
    rows = [
        {key: row[key] for key in ("seed", "cpu", "steps", "solved", "seconds", "SB3 steps/s")}
        | {"cost": round(row["seconds"] * row["SB3 steps/s"]), "score": round(statistics.fmean(row["scores"]), 2)}
        for row in runs
    ]
    report("sticky_pong", rows)
