"""The options and output that several commands share."""

import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import click
import gymnasium as gym
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import VecEnv

from sb3_ndqn.aliases import Settings
from sb3_ndqn.config.extensions import imported
from sb3_ndqn.config.values import (
    Fraction,
    check,
)
from sb3_ndqn.config.yaml_text import parse_yaml
from sb3_ndqn.envs.recipes.recipe import VecEnvClass
from sb3_ndqn.ndqn import NDQN
from sb3_ndqn.use.scoring import MAX_FRAMES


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
    try:
        return {key: parse_yaml(value, key) for key, value in (text.split("=", 1) for text in given)}
    except ValueError as error:
        raise click.BadParameter("Write each as KEY=VALUE, with the value in YAML.") from error


def wrapper_paths(_: click.Context, option: click.Parameter, given: tuple[str, ...]) -> list[str | Settings]:
    """Each is an import path, or as in an entry's `env_wrapper`, `PATH: {KEY: VALUE}`."""
    wrappers: list[str | Settings] = []
    for text in given:
        match parse_yaml(text, "--wrapper"):
            case str(path):
                arguments: Settings = {}
            case dict(entry) if len(entry) == 1 and all(isinstance(value, dict) for value in entry.values()):
                ((path, arguments),) = entry.items()
            case _:
                raise click.BadParameter("Write each as module.Name, or as 'module.Name: {KEY: VALUE}'.")
        if not callable(imported("--wrapper", path)):
            raise click.BadParameter(f"{path} must be a wrapper's class, or a function from an env to an env.")
        wrappers.append({path.replace(":", "."): arguments})
    return wrappers


def stacked(*options: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def decorate(command: Any) -> Any:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


model_argument = stacked(
    click.argument("model_path", metavar="MODEL", type=click.Path(path_type=Path)),
    click.option("--trust", is_flag=True, help="Run any code that the model's files hold or name."),
)
playing_options = stacked(
    click.option(
        "--epsilon", type=Checked(Fraction), help="Chance of a random action.  [default: 0.001 for Atari, else 0]"
    ),
    click.option("--sticky", type=Checked(Fraction), help="Atari's chance of repeating the last action in a frame."),
    click.option("--max-frames", type=click.IntRange(1), default=MAX_FRAMES, help="Cut a game short after this many."),
    click.option("--seed", type=click.IntRange(0, 2**31), default=10_000, help="Of the envs and the random actions."),
    click.option("--env", "env_id", help="The env's id, if the model does not record it, or to try another."),
    click.option(
        "--env-kwarg", "env_kwargs", multiple=True, callback=key_values, metavar="KEY=VALUE", help="For the env."
    ),
    click.option(
        "--wrapper",
        "wrappers",
        multiple=True,
        callback=wrapper_paths,
        metavar="MODULE.NAME",
        help="Wrap the env in this, as in training. Repeat it for more, innermost first.",
    ),
    click.option("--gym-packages", multiple=True, metavar="MODULE", help="Import this first, to register an env."),
)


def frames_per_step(model: NDQN, env_kwargs: Settings) -> int:
    """The frames that an Atari env skips itself, of which Monitor counts one."""
    if not model.training_run.record.is_atari or (recipe := model.training_run.record.recipe) is None:
        return 1
    settings = gym.spec(recipe["env_id"]).kwargs | recipe["env_kwargs"] | env_kwargs
    skip = settings.get("frameskip", 1)
    return skip if isinstance(skip, int) else (sum(skip) - 1) // 2


def env_to_play(
    model: NDQN,
    n_envs: int,
    seed: int,
    sticky: float | None,
    max_frames: int,
    vec_env_cls: VecEnvClass | None,
    env_kwargs: Settings,
) -> VecEnv:
    if sticky is not None:
        if not model.training_run.record.is_atari:
            raise ValueError("--sticky is for Atari games. Leave it out.")
        env_kwargs = env_kwargs | {"repeat_action_probability": sticky}
    cap: dict[str, float] = {"steps": max(max_frames // frames_per_step(model, env_kwargs), 1)}
    set_random_seed(seed)  # for an env that draws from the global generators
    try:
        with redirect_stdout(sys.stderr):  # whatever an env prints must not spoil --json
            return model.training_run.record.make_env(n_envs, seed, vec_env_cls, cap, **env_kwargs)
    except TypeError as error:
        raise ValueError(f"The env does not take these arguments, or a wrapper needs others: {error}") from error
    except (RuntimeError, LookupError, AttributeError, AssertionError) as error:
        raise ValueError(f"The env could not be built, so check its arguments and wrappers: {error}") from error
