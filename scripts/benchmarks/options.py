"""The command-line options that several benchmarks share."""

from collections.abc import Callable, Collection
from typing import Any

import click

Decorator = Callable[[Any], Any]

length_option = click.option(
    "--length", type=click.FloatRange(0, min_open=True), default=1.0, help="A factor on the steps and the games."
)
zoo_argument = click.argument("zoo_words", nargs=-1, metavar="[-- ZOO_ARGUMENTS]")


def seeds_option(*default: int) -> Decorator:
    return click.option("--seed", "seeds", type=int, multiple=True, default=default, help="Repeat it for more.")


def envs_option(choices: Collection[str]) -> Decorator:
    return click.option("--env", "env_ids", type=click.Choice(list(choices)), multiple=True, default=list(choices))


def games_option(default: int) -> Decorator:
    return click.option("--games", type=click.IntRange(1), default=default, help="The games that score each model.")


def jobs_option(default: int) -> Decorator:
    return click.option(
        "--jobs", type=click.IntRange(1), default=default, help="Runs at a time, which share the cores."
    )


def rounds_option(default: int) -> Decorator:
    return click.option("--rounds", type=click.IntRange(1), default=default, help="The turns of each contender.")


def scaled(count: int, length: float) -> int:
    return max(round(count * length), 1)
