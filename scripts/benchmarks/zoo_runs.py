"""Training with the Zoo's command and scoring with `ndqn eval`, each in a new process, as a user does."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import mkdtemp
from typing import NamedTuple

import click

from benchmarks.settings import OUTPUT, ROOT
from benchmarks.tables import Row
from sb3_ndqn import NDQN

ONE_THREAD_NO_EVALUATIONS = ("--num-threads", "1", "--eval-freq", "-1")


class ZooRun(NamedTuple):
    folder: Path
    env_id: str
    started: float  # by `time.time`
    seconds: float

    def steps(self) -> int:
        return NDQN.load(self.folder / f"{self.env_id.replace('/', '-')}.zip", trust=True).num_timesteps


def evaluate(folder: Path, games: int, *flags: str) -> Row:
    """Return what `ndqn eval --json` says of a run's final model."""
    command = [str(Path(sys.executable).with_name("ndqn")), "eval", str(folder), "--json", "--trust"]
    command += ["--episodes", str(games), "--seed", "10000", *flags]
    return json.loads(subprocess.check_output(command, env=_variables() | {"OMP_NUM_THREADS": "1"}))


def train(env_id: str, seed: int, *words: str, algo: str = "ndqn") -> ZooRun:
    """Run the Zoo's command with these further words. Its folder and its output stay under `OUTPUT`."""
    (OUTPUT / "runs").mkdir(parents=True, exist_ok=True)
    logs = Path(mkdtemp(prefix=f"{env_id.replace('/', '-')}-{seed}-", dir=OUTPUT / "runs"))
    command = [sys.executable, "-m", "rl_zoo3.train", "--algo", algo, "--env", env_id, "--seed", str(seed)]
    started = time.time()
    with (logs / "output.txt").open("w") as output:
        ended = subprocess.run([*command, "-f", str(logs), *words], stdout=output, env=_variables())
    if ended.returncode:
        raise click.ClickException(f"The Zoo failed on {env_id}. Its output is in {output.name}.")
    return ZooRun(next((logs / algo).glob("*_1")), env_id, started, time.time() - started)


def with_param(words: tuple[str, ...], param: str) -> tuple[str, ...]:
    """Add a setting to the words' `-params`, as a second `-params` would replace the first."""
    if "-params" not in words:
        return (*words, "-params", param)
    after = words.index("-params") + 1
    return (*words[:after], param, *words[after:])


def compile_kernels(env_id: str, *words: str) -> None:
    """Train briefly with the same settings, so that no timed run pays for compiling."""
    train(env_id, 0, *words, "-n", "4200")


def _variables() -> dict[str, str]:
    """The processes import the working tree's package, and the benchmarks' callbacks."""
    paths = [str(ROOT), str(ROOT / "scripts"), os.getenv("PYTHONPATH", "")]
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
