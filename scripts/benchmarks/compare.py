"""The working tree's training speed beside a commit's.

Each side's process imports this module before it has chosen its tree, so `sb3_ndqn` is imported only in functions.
"""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import chdir, redirect_stdout
from functools import partial
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import click
import gymnasium as gym
from stable_baselines3.common.callbacks import BaseCallback

from benchmarks.options import rounds_option
from benchmarks.settings import CARTPOLE, OUTPUT, PONG, ROOT, ZOO_CARTPOLE
from benchmarks.tables import Row, print_table, spread
from benchmarks.turns import Turn, ratios, seconds, take_turns


class Stopwatch(BaseCallback):
    """Times a Zoo run from the first step after its warm-up to its last step."""

    latest_rate = 0.0  # kept by the class, as the Zoo builds the callback
    model: Any

    def __init__(self) -> None:
        super().__init__()
        self.first_step = 0
        self.start = 0.0
        self.end = 0.0

    def _on_step(self) -> bool:
        self.end = time.perf_counter()
        if not self.first_step and self.num_timesteps > self.model.learning_starts:
            self.first_step = self.num_timesteps
            self.start = self.end
        return True

    def _on_training_end(self) -> None:
        Stopwatch.latest_rate = (self.num_timesteps - self.first_step) / (self.end - self.start)


def rate_in_python(steps: int, policy: str = "MlpPolicy", vector_envs: int = 0, **options: Any) -> float:
    """Return the steps per second of a new model's whole `learn` on CartPole."""
    from sb3_ndqn import NDQN

    env: Any = gym.make_vec(CARTPOLE, vector_envs) if vector_envs else CARTPOLE
    with redirect_stdout(StringIO()):  # "auto" prints its choices
        model = NDQN(policy, env, seed=0, device="cpu", **options)
        wall = seconds(partial(model.learn, steps))
    return model.num_timesteps / wall


def rate_in_the_zoo(env_id: str, steps: int, preset: str = "ndqn") -> float:
    """Return the steps per second of the Zoo's command, with the tree's own entry and without evaluations."""
    from rl_zoo3.train import train

    sys.argv = ["train", "--algo", "ndqn", "--env", env_id, "-conf", preset, "-n", str(steps), "--seed", "0"]
    sys.argv += ["--device", "cpu", "--eval-freq", "-1", "-params", f"callback:['{__name__}.Stopwatch']"]
    with TemporaryDirectory() as folder, chdir(folder), redirect_stdout(StringIO()):
        train()
    return Stopwatch.latest_rate


class Case(NamedTuple):
    rate: Callable[[int], float]  # of a training of that many steps
    steps: int


CASES = {
    "cartpole-defaults": Case(rate_in_python, 20_000),
    "cartpole-zoo": Case(partial(rate_in_python, **ZOO_CARTPOLE), 10_240),
    "cartpole-auto": Case(partial(rate_in_python, policy="auto"), 6000),
    "cartpole-entry": Case(partial(rate_in_the_zoo, CARTPOLE), 64_000),
    "pong-entry": Case(partial(rate_in_the_zoo, PONG), 8000),
}
FURTHER_CASES = {
    "cartpole-torch": Case(partial(rate_in_python, backend="torch"), 5000),
    "cartpole-1024-envs": Case(partial(rate_in_python, vector_envs=1024, train_freq=1, batch_size=512), 200_000),
    "cartpole-qr": Case(partial(rate_in_python, head="qr"), 3000),
    "cartpole-rainbow": Case(partial(rate_in_python, head="c51", noisy=True, prioritized=True), 3000),
    "cartpole-recurrent": Case(partial(rate_in_python, recurrent=True), 1500),
    "pong-rainbow": Case(partial(rate_in_the_zoo, PONG, preset="data_efficient_rainbow"), 1800),
}


def side(tree: Path, rate: Callable[[int], float], steps: int) -> Turn:
    """Import the package from `tree`, and return one round of its training."""
    sys.path.insert(0, str(tree))
    import sb3_ndqn

    if not Path(sb3_ndqn.__file__).is_relative_to(tree):
        raise ImportError(f"sb3_ndqn should come from {tree}, but came from {sb3_ndqn.__file__}.")
    sb3_ndqn.register()
    return partial(rate, steps)


def exported(commit: str) -> Path:
    """Return a folder with the commit's package. The folder stays, so that its kernels are compiled only once."""
    found = subprocess.run(["git", "rev-parse", "--verify", f"{commit}^0"], cwd=ROOT, capture_output=True, text=True)
    if found.returncode:
        raise click.BadParameter(f"This repository has no commit {commit}.")
    tree = OUTPUT / "commits" / found.stdout.strip()
    if not tree.exists():
        archive = subprocess.check_output(["git", "archive", commit, "sb3_ndqn", "hyperparams"], cwd=ROOT)
        tree.mkdir(parents=True)
        subprocess.run(["tar", "-x"], input=archive, cwd=tree, check=True)
    return tree


@click.command()
@click.argument("commit", default="HEAD")
@click.option("--case", "names", type=click.Choice([*CASES, *FURTHER_CASES]), multiple=True, default=list(CASES))
@rounds_option(9)
@click.option("--length", type=click.FloatRange(0.3), default=1.0, help="A factor on the steps of each round.")
def compare(commit: str, names: list[str], rounds: int, length: float) -> None:
    """Steps per second of the working tree beside those of COMMIT.

    In each round, each side trains a new model briefly, from the same seed. A first round is not counted.
    """
    os.environ["SB3_NDQN_NO_HOOK"] = "1"  # each side registers itself, as the installed hook may not suit its package
    trees = {commit: exported(commit), "working tree": ROOT}
    rows: list[Row] = []
    for name in names:
        case = (CASES | FURTHER_CASES)[name]
        sides = {label: partial(side, tree, case.rate, round(case.steps * length)) for label, tree in trees.items()}
        rates = take_turns(sides, rounds)
        gain = spread(ratios(rates["working tree"], rates[commit]), 2)
        rows.append({"case": name} | {label: spread(own, 0) for label, own in rates.items()} | {"ratio": gain})
        click.echo(f"{name}: {gain} times as fast", err=True)
    print_table(rows)
