"""What each part of the `fast` preset gives: the first quarter of its run, with that part changed, by `ndqn sweep`."""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path

from atari_100k import normalized
from common import RESULTS, report
from ledger import Ledger, Row, fingerprint

from sb3_ndqn.report.statistics import Estimate, Scores, chance_of_improvement, interquartile_mean

LEDGER = Ledger("atari_ablation")
# The preset's own schedules, which would otherwise shrink with the run.
SCHEDULES = ["learning_rate:{0:0.0009,400000:0}", "epsilon:{0:1,14000:0.005}"]
VARIANTS = {
    "fast": [],
    "two convolutions": ["torso:'compact'"],
    "double, for munchausen": ["munchausen:False", "double:True"],
    "n_steps=3": ["n_steps:3"],
    "no average_weights": ["average_weights:0"],
}


def case_of(variant: str, game: str, seed: int) -> Row:
    return {
        "params": " ".join(SCHEDULES + VARIANTS[variant]),
        "game": game,
        "seed": seed,
        "settings": fingerprint("fast"),
    }


def sweep(variant: str, games: list[str], seed: int, workers: int) -> None:
    folder = RESULTS / "atari_ablation" / "-".join([fingerprint("fast"), variant, str(seed), *games])
    jobs = ["--env", *(f"ALE/{game}-v5" for game in games), "--first-seed", str(seed), "--seeds", "1"]
    jobs += ["-f", str(folder), "--workers", str(workers), "--episodes", "10"]
    zoo = ["-conf", "fast", "-n", "100000", "--eval-freq", "-1", "-params", *SCHEDULES, *VARIANTS[variant]]
    subprocess.run([Path(sys.executable).with_name("ndqn"), "sweep", *jobs, "--", *zoo], check=True)
    for game in games:
        result = json.loads((folder / f"ndqn/ALE-{game}-v5_{seed}/result.json").read_text())
        LEDGER.add(case_of(variant, game, seed), {"seconds": round(result["seconds"]), "scores": result["scores"]})


def with_interval(estimate: Estimate) -> str:
    return "{:.2f} ({:.2f} to {:.2f})".format(*estimate)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--games", nargs="+", default=["Qbert", "Boxing", "Breakout", "Pong"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[401, 402, 403])
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args()
    for seed in args.seeds:
        for variant in VARIANTS:
            if missing := [game for game in args.games if LEDGER.find(case_of(variant, game, seed)) is None]:
                sweep(variant, missing, seed, args.workers)

    def measured(variant: str, game: str) -> list[Row]:
        return [row for seed in args.seeds if (row := LEDGER.find(case_of(variant, game, seed)))]

    def means(variant: str, game: str) -> list[float]:
        return [statistics.fmean(row["scores"]) for row in measured(variant, game)]

    def on_human_scale(variant: str) -> Scores:
        return [normalized(game, means(variant, game)) for game in args.games]

    def total_seconds(variant: str) -> float:
        return sum(row["seconds"] for game in args.games for row in measured(variant, game))

    rows = [
        {"variant": variant}
        | {game: round(statistics.fmean(means(variant, game)), 1) for game in args.games}
        | {"IQM": with_interval(interquartile_mean(on_human_scale(variant)))}
        | {"fast wins": with_interval(chance_of_improvement(on_human_scale("fast"), on_human_scale(variant)))}
        | {"time": round(total_seconds(variant) / total_seconds("fast"), 2)}
        for variant in VARIANTS
    ]
    report("atari_ablation", rows)
