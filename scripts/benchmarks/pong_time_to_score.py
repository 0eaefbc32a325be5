"""Wall time of the default Pong command, start-up and evaluation included, and the saved model's scores."""

import argparse
import json
import multiprocessing
import statistics
import time
import zlib
from pathlib import Path
from typing import Any

import pandas as pd
import torch as th
import yaml
from common import PONG, RESULTS, atari_scores, baseline_rate, final_model, kept, report, zoo_train
from matplotlib.figure import Figure
from stable_baselines3.common.monitor import load_results

from sb3_ndqn.learning.phases import PHASES
from sb3_ndqn.zoo.config import SHIPPED


def curve(folder: Path, started: float) -> dict[str, list[float]]:
    """The mean of the last 8 training games, against minutes since the command was given."""
    games = load_results(str(folder))
    headers = [json.loads(path.read_text().splitlines()[0][1:]) for path in folder.glob("*monitor.csv")]
    first_game = min(header["t_start"] for header in headers)
    minutes = (games["t"] + first_game - started) / 60
    return {"minutes": minutes.tolist(), "score": games["r"].rolling(8, min_periods=1).mean().tolist()}


def timed_run(seed: int, zoo_arguments: list[str]) -> dict[str, Any]:
    rate_before, started = baseline_rate(), time.time()
    folder, wall = zoo_train(RESULTS / "pong" / str(seed), "ndqn", PONG, seed, *zoo_arguments)
    rate = (rate_before + baseline_rate()) / 2  # a shared machine's speed drifts
    steps = final_model(folder, PONG).num_timesteps
    row = {"seed": seed, "steps": steps, "seconds": round(wall), "SB3 steps/s": round(rate, 1)}
    row |= {"baseline steps": round(wall * rate)}
    return {"row": row, "curve": curve(folder, started), "folder": str(folder), "phases": phases(folder, wall)}


def phases(folder: Path, wall: float) -> dict[str, float]:
    """Seconds of the main thread up to the last training game's end, and those outside `learn`'s clock."""
    last = pd.read_csv(folder / "episodes.csv").iloc[-1]
    seconds = {phase: float(last[f"{phase}_seconds"]) for phase in PHASES}
    return seconds | {"start-up, last test and saving": wall - sum(seconds.values())}


def scores(folder: str, games: int, other_games: int) -> dict[str, float]:
    th.set_num_threads(1)
    model = final_model(Path(folder), PONG)
    protocols: dict[str, Any] = {
        "score": (games, 0.001),
        "epsilon 0.01": (other_games, 0.01),
        "sticky": (other_games, 0.001, 0.25),
    }
    return {name: round(statistics.mean(atari_scores(model, PONG, *how)), 2) for name, how in protocols.items()}


def plot(rows: list[dict[str, Any]], curves: list[dict[str, list[float]]]) -> None:
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    for row, points in zip(rows, curves, strict=True):
        (line,) = axes.plot(points["minutes"], points["score"], label=f"seed {row['seed']}")
        axes.plot(row["seconds"] / 60, row["score"], "o", color=line.get_color())
    axes.set(xlabel="minutes", ylabel="Pong score", xlim=(0, None), ylim=(-22, 22))
    axes.set_title("Lines: mean of the last 8 training games. Dots: the saved model.", fontsize=10)
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    figure.savefig(RESULTS / "pong.png", dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to the Zoo.")
    parser.add_argument("--seeds", nargs="+", type=int, default=[41, 42, 43, 44, 45])
    parser.add_argument("--games", type=int, default=100, help="with epsilon 0.001")
    parser.add_argument("--other-games", type=int, default=5, help="with epsilon 0.01, and with sticky actions")
    parser.add_argument("--train-only", action="store_true", help="leave the scoring to a later call")
    args, zoo_arguments = parser.parse_known_args()

    entry = yaml.safe_load((SHIPPED / "ndqn.yml").read_text())[PONG]
    settings = f"{zlib.crc32(repr([zoo_arguments, entry]).encode()):08x}"
    runs = [kept(f"pong/run-{seed}-{settings}", timed_run, seed, zoo_arguments) for seed in args.seeds]
    rows, curves = [run["row"] for run in runs], [run["curve"] for run in runs]
    if not args.train_only:
        games = args.games, args.other_games
        jobs = [
            (f"pong/scores-{seed}-{settings}-{games[0]}-{games[1]}", scores, run["folder"], *games)
            for seed, run in zip(args.seeds, runs, strict=True)
        ]
        with multiprocessing.get_context("spawn").Pool() as pool:  # after the timings, so as not to disturb them
            rows = [row | means for row, means in zip(rows, pool.starmap(kept, jobs, chunksize=1), strict=True)]
        plot(rows, curves)
    report(
        "pong_time_to_score", rows, curves=curves, phases=[run["phases"] for run in runs], zoo_arguments=zoo_arguments
    )
