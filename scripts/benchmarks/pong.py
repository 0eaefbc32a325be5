"""The time that the default Zoo command takes to solve Pong, and the saved model's score."""

import json
import statistics
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

import click
import pandas as pd
import torch as th
from matplotlib.figure import Figure
from stable_baselines3 import DQN
from stable_baselines3.common.monitor import load_results

from benchmarks.atari_envs import standard_atari
from benchmarks.ledger import kept
from benchmarks.options import games_option, zoo_argument
from benchmarks.settings import OUTPUT, PONG, ZOO_ATARI
from benchmarks.tables import Row, print_table
from benchmarks.turns import Turn, seconds, take_turns
from benchmarks.zoo_runs import ZooRun, compile_kernels, evaluate, train

STICKY_PONG = "ALE/Pong-v5"
SEEDS = {PONG: (61, 62, 63, 64, 65), STICKY_PONG: (621, 622, 623, 624, 625)}  # none was used for tuning
OTHER_PROTOCOLS = {"ε 0.01": ("--epsilon", "0.01"), "sticky actions": ("--sticky", "0.25")}
OTHER_GAMES = 5
compile_once = cache(compile_kernels)


def baseline_turn() -> Turn:
    model = DQN(env=standard_atari(PONG), device="cpu", **ZOO_ATARI)
    return lambda: 200 / seconds(partial(model.learn, 200, reset_num_timesteps=False))


def baseline_rate() -> float:
    """Return the steps per second of SB3's DQN on Pong, which makes times on different machines comparable."""
    return statistics.median(take_turns({"dqn": baseline_turn}, rounds=4)["dqn"])


def curve(run: ZooRun) -> Row:
    """Return the mean of the last 8 training games, against the minutes since the command was given."""
    games = load_results(str(run.folder))
    headers = [json.loads(path.read_text().splitlines()[0][1:]) for path in run.folder.glob("*monitor.csv")]
    minutes = (games["t"] + min(header["t_start"] for header in headers) - run.started) / 60
    return {"minutes": minutes.round(3).tolist(), "score": games["r"].rolling(8, min_periods=1).mean().tolist()}


def phases(run: ZooRun) -> dict[str, float]:
    """Return the seconds of each phase up to the end of the last training game, and the rest of the run's time."""
    last_game = pd.read_csv(run.folder / "episodes.csv").filter(like="_seconds").tail(1)
    taken = {str(name).removesuffix("_seconds"): float(value) for name, value in last_game.sum().items()}
    return taken | {"start-up, last test and saving": run.seconds - sum(taken.values())}


def timed_run(env_id: str, seed: int, zoo_words: tuple[str, ...]) -> Row:
    compile_once(env_id, *zoo_words)
    rate_before = baseline_rate()
    run = train(env_id, seed, *zoo_words)
    rate = (rate_before + baseline_rate()) / 2  # a shared machine's speed drifts
    figures = {
        "steps": (steps := run.steps()),
        "minutes": round(run.seconds / 60, 1),
        "steps per second": round(steps / run.seconds),
        "SB3's steps per second": round(rate),
        "cost": round(run.seconds * rate),
    }
    return {
        "figures": figures,
        "curve": curve(run),
        "phases": phases(run),
        "folder": run.folder.relative_to(OUTPUT).as_posix(),
    }


def scored_run(env_id: str, folder: str, games: int) -> Row:
    scores = {"score": evaluate(OUTPUT / folder, games)["mean"]}
    for name, flags in OTHER_PROTOCOLS.items() if env_id == PONG else ():
        scores[name] = evaluate(OUTPUT / folder, min(games, OTHER_GAMES), *flags)["mean"]
    return {"scores": scores}


def plot(runs: list[Row]) -> None:
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    for run in runs:
        (line,) = axes.plot(run["curve"]["minutes"], run["curve"]["score"], label=f"seed {run['seed']}")
        axes.plot(run["figures"]["minutes"], run["figures"]["score"], "o", color=line.get_color())
    axes.set(xlabel="minutes", ylabel="Pong score", xlim=(0, None), ylim=(-22, 22))
    axes.set_title("Lines: mean of the last 8 training games. Dots: the saved model.", fontsize=10)
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    OUTPUT.mkdir(exist_ok=True)
    figure.savefig(OUTPUT / "pong.png", dpi=110)


@click.command()
@click.option("--sticky", is_flag=True, help=f"Train {STICKY_PONG}, which has sticky actions.")
@click.option("--seed", "seeds", type=int, multiple=True, help="By default 61 to 65, or with --sticky 621 to 625.")
@games_option(100)
@zoo_argument
def pong(sticky: bool, seeds: list[int], games: int, zoo_words: tuple[str, ...]) -> None:
    """The default Pong command's time and score.

    The time includes start-up and tests. The cost is the steps that SB3's DQN would train in that time. The curves go
    to benchmark-results/pong.png.
    """
    env_id = STICKY_PONG if sticky else PONG
    runs = [kept(timed_run, env_id=env_id, seed=seed, zoo_words=zoo_words) for seed in seeds or SEEDS[env_id]]
    with ThreadPoolExecutor(th.get_num_threads()) as pool:  # scoring is not timed, so it may share the machine
        scored = pool.map(lambda run: kept(scored_run, env_id=env_id, folder=run["folder"], games=games), runs)
        for run, row in zip(runs, scored, strict=True):
            run["figures"] |= row["scores"]
    print_table([{"seed": run["seed"], "cpu": run["cpu"]} | run["figures"] for run in runs])
    totals = pd.DataFrame([run["phases"] for run in runs]).sum()
    print_table([{"phase": phase, "share": f"{total / totals.sum():.0%}"} for phase, total in totals.items()])
    plot(runs)
