"""The command `scripts/bench`."""

import click

from benchmarks.actors import actors
from benchmarks.atari import atari
from benchmarks.auto import auto
from benchmarks.classic import classic
from benchmarks.compare import compare
from benchmarks.compiling import compiling
from benchmarks.decisions import decisions
from benchmarks.equal_work import equal_work
from benchmarks.exploration import exploration
from benchmarks.gauntlet import gauntlet
from benchmarks.offline import offline
from benchmarks.pong import pong
from benchmarks.predict import predict
from benchmarks.recurrent import recurrent
from benchmarks.replay import replay
from benchmarks.self_play import self_play
from benchmarks.table_size import table_size

SPEED = [compare, equal_work, predict, compiling, replay, table_size, actors]
LEARNING = [pong, atari, classic, auto, gauntlet, recurrent, offline, decisions, self_play, exploration]


@click.group(commands=SPEED + LEARNING, context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
def bench() -> None:
    """Measure a figure of docs/performance.md, or what a change does to the speed. Use an idle machine.

    The benchmarks of learning keep each finished run in scripts/benchmarks/results, and skip it the next time.
    """
