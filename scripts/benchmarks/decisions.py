"""From tables of past decisions to policies: what those truly earn, and how near the estimate comes."""

import json
import os
import statistics
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, redirect_stdout
from functools import partial
from io import StringIO
from itertools import product
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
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
from sb3_ndqn.estimation.inputs import inputs_of, standardised
from sb3_ndqn.logged.tables.table import Table
from sb3_ndqn.run.from_table import choosing, unseen_part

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


def peers_estimate(model: NDQN, data: Table, updates: int, folder: str) -> Row:
    """d3rlpy gets the same episodes and scaled inputs, with the step, and rewards in units of a return's spread."""
    unseen = unseen_part(model.training_run, data)
    episodes = unseen.load()
    inputs = np.column_stack([inputs_of(episodes.features, data.coding), standardised(episodes.steps[:, None])])
    log: Any = {key: getattr(episodes, key) for key in ("actions", "rewards", "are_last", "first_rows")}
    log |= {"unit": episodes.returns.std() or 1}
    with TemporaryDirectory() as scratch:
        np.savez(f"{scratch}/log", inputs=inputs, choices=choosing(model, unseen, episodes.features).choices, **log)
        command = [sys.executable, "-P", str(Path(__file__).with_name("d3rlpy_fqe_peer.py")), "log.npz", str(updates)]
        variables = os.environ | {"PYTHONPATH": folder, "OMP_NUM_THREADS": "1"}
        return json.loads(subprocess.check_output(command, cwd=scratch, env=variables, text=True).splitlines()[-1])


def run_log(name: str, seed: int, length: float, d3rlpy: str | None) -> Row:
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
    row |= peers_estimate(model, data, scaled(UPDATES, length), d3rlpy) if d3rlpy else {}
    return row | estimate._asdict() | {"logged": float(data.load().rewards.sum() / data.episodes)}


def kept_run(case: tuple[int, str], length: float, d3rlpy: str | None, first_seed: int) -> Row:
    seed, name = case
    return kept(run_log, name=name, seed=seed, length=length, d3rlpy=d3rlpy if seed == first_seed else None)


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
@click.option(
    "--d3rlpy",
    type=click.Path(exists=True, resolve_path=True),
    help="Its folder, as for `offline`. It then estimates the first seed's models too.",
)
@seeds_option(*range(311, 321))
@length_option
@jobs_option(2)
def decisions(names: list[str], d3rlpy: str | None, seeds: list[int], length: float, jobs: int) -> None:
    """What "auto" learns from tables of past decisions, and how honest its estimates are."""
    with ProcessPoolExecutor(jobs, get_context("spawn"), _prepare_quietly) as pool:
        run = partial(kept_run, length=length, d3rlpy=d3rlpy, first_seed=seeds[0])
        runs = list(pool.map(run, product(seeds, names)))
    rows = [summary(name, [run for run in runs if run["name"] == name]) for name in names]
    print_table([*rows, summary("all", runs) | dict.fromkeys(("logged", "earned", "least"))])
    if d3rlpy:
        print_table(
            runs[: len(names)], "name", "truth", "mean", "d3rlpy's mean", "estimate's seconds", "d3rlpy's seconds"
        )
