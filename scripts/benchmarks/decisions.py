"""From tables of past decisions to policies: what those truly earn, and how near the estimate comes."""

import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, redirect_stdout
from functools import partial
from io import StringIO
from itertools import product
from multiprocessing import get_context
from types import SimpleNamespace
from typing import Any

import click
import gymnasium as gym
import numpy as np
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from benchmarks.learning import prepare
from benchmarks.ledger import kept
from benchmarks.options import jobs_option, length_option, scaled, seeds_option
from benchmarks.problems.logs import LOGS, Log
from benchmarks.tables import Row, print_table
from sb3_ndqn import NDQN, read_table
from sb3_ndqn.logged.tables.table import Table

UPDATES = 10_000
GAMES = 1500
TEST_SEED = 10**6


def written_by(log: Log, seed: int, episodes: int | None = None) -> Table:
    frame = log.table(seed, episodes)
    features = [name for name in frame if name.startswith("x")]
    has_cells = isinstance(log.make().observation_space, gym.spaces.Discrete)
    more: Any = {"categories": features * has_cells, "propensity": "propensity" if log.has_propensities else None}
    return read_table(frame, features, "action", "reward", "episode", "time", ended="ended", **more)


def true_returns(model: NDQN, log: Log, data: Table, games: int) -> list[float]:
    """Play the model in the env that wrote the table."""

    def predict(obs: np.ndarray, **_: object) -> tuple[np.ndarray, None]:
        for names in data.coding.categories.values():
            obs = np.array([[names.index(str(cell))] for cell in obs])
        return model.predict(data.coding.observations(obs), deterministic=True)[0], None

    with closing(make_vec_env(log.make, min(games, 100), TEST_SEED)) as env:
        player: Any = SimpleNamespace(predict=predict)
        return evaluate_policy(player, env, games, return_episode_rewards=True)[0]  # type: ignore[return-value]


def run_log(name: str, seed: int, length: float) -> Row:
    log = LOGS[name]
    data = written_by(log, seed, scaled(log.episodes, length))
    with redirect_stdout(StringIO()):
        start = time.process_time()
        model = NDQN.from_data(data, seed=seed, device="cpu").learn_offline(scaled(UPDATES, length))
        learnt = time.process_time()
    estimate = model.estimate_return(data)
    row: Row = {"CPU seconds": round(learnt - start, 1), "estimate's seconds": round(time.process_time() - learnt, 1)}
    row |= {"conservative": model.conservative, "n_steps": model.n_steps}
    row |= {"truth": statistics.fmean(true_returns(model, log, data, scaled(GAMES, length)))}
    return row | estimate._asdict() | {"logged": float(data.load().rewards.sum() / data.episodes)}


def kept_run(case: tuple[str, int], length: float) -> Row:
    return kept(run_log, name=case[0], seed=case[1], length=length)


def summary(name: str, runs: list[Row]) -> Row:
    """A declined estimate has no error and no interval, so it is counted apart."""
    given = [run for run in runs if run["mean"] is not None]
    errors = [abs(run["mean"] - run["truth"]) / abs(run["truth"] or 1) for run in given]
    row: Row = {"log": name, "logs": len(runs), "logged": statistics.median(run["logged"] for run in runs)}
    row |= {"earned": statistics.median(run["truth"] for run in runs), "least": min(run["truth"] for run in runs)}
    row |= {"declined": len(runs) - len(given), "median error": statistics.median(errors) if errors else None}
    row |= {"interval held": sum(run["low"] <= run["truth"] <= run["high"] for run in given)}
    return row | {key: statistics.median(run[key] for run in runs) for key in ("CPU seconds", "estimate's seconds")}


def _prepare_quietly() -> None:
    with redirect_stdout(StringIO()):
        prepare()


@click.command()
@click.option("--log", "names", type=click.Choice(list(LOGS)), multiple=True, default=list(LOGS))
@seeds_option(*range(301, 311))
@length_option
@jobs_option
def decisions(names: list[str], seeds: list[int], length: float, jobs: int) -> None:
    """What "auto" learns from tables of past decisions, and how honest its estimates are."""
    with ProcessPoolExecutor(jobs, get_context("spawn"), _prepare_quietly) as pool:
        runs = list(pool.map(partial(kept_run, length=length), ((name, seed) for seed, name in product(seeds, names))))
    rows = [summary(name, [run for run in runs if run["name"] == name]) for name in names]
    print_table([*rows, summary("all", runs) | dict.fromkeys(("logged", "earned", "least"))])
