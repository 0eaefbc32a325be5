"""The options that several commands share."""

from collections.abc import Callable
from functools import partial, reduce
from pathlib import Path
from typing import Any

import click

from sb3_ndqn.aliases import Settings
from sb3_ndqn.config.extensions import imported
from sb3_ndqn.config.values import check
from sb3_ndqn.config.yaml_text import parse_yaml
from sb3_ndqn.zoo.python_values import ClassList

FILE = click.Path(dir_okay=False, path_type=Path)


class Checked(click.ParamType):
    """A number, checked as the same setting is in Python, so `1e5` works and `nan` does not."""

    name = "number"

    def __init__(self, kind: object) -> None:
        self._kind = kind

    def convert(self, value: object, param: click.Parameter | None, ctx: click.Context | None) -> float:
        try:
            return check(self._kind, "It", value)
        except ValueError as error:
            self.fail(str(error), param, ctx)


def key_values(_: click.Context, option: click.Parameter, given: tuple[str, ...]) -> Settings:
    if not all("=" in text for text in given):
        raise click.BadParameter("Write each as KEY=VALUE, with the value in YAML.")
    return {key: parse_yaml(value, key) for key, value in (text.split("=", 1) for text in given)}


def _wrappers(_: click.Context, option: click.Parameter, given: tuple[str, ...]) -> list[str | Settings]:
    pairs = check(ClassList, "--wrapper", [parse_yaml(text, "--wrapper") for text in given])
    for path, _arguments in pairs:
        imported("--wrapper", path)
    return [{path.replace(":", "."): arguments} for path, arguments in pairs]


def stacked(*options: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Join several of click's decorators into one."""
    return lambda command: reduce(lambda inner, option: option(inner), reversed(options), command)


_repeatable = partial(click.option, multiple=True)
env_options = stacked(
    _repeatable("--gym-packages", metavar="MODULE", help="Import this first, to register the env."),
    _repeatable("--env-kwarg", "env_kwargs", callback=key_values, metavar="KEY=VALUE", help="An argument of the env."),
    _repeatable("--wrapper", "wrappers", callback=_wrappers, metavar="MODULE.NAME", help="Each wrapper, inner first."),
)
model_argument = stacked(
    click.argument("model_path", metavar="MODEL", type=click.Path(path_type=Path)),
    click.option("--trust", is_flag=True, help="Run any code that the model's files hold or name."),
)
