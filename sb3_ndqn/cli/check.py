"""`ndqn check`, which plays random games on an env to find its faults."""

import sys
from contextlib import closing, redirect_stdout
from statistics import fmean
from textwrap import TextWrapper
from typing import Any

import click
import gymnasium as gym

from sb3_ndqn.aliases import Settings
from sb3_ndqn.cli.shared import Checked, env_options
from sb3_ndqn.config.values import Count, Positive
from sb3_ndqn.envs.recipes.recipe import import_packages, is_atari
from sb3_ndqn.run import auto
from sb3_ndqn.run.problem import Problem
from sb3_ndqn.use.env_findings import Finding, findings_of, from_message
from sb3_ndqn.use.env_survey import Survey, blaming
from sb3_ndqn.zoo.python_values import classes_in
from sb3_ndqn.zoo.resuming import for_shell

_PARAGRAPH = TextWrapper(100, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False)


@click.command()
@click.argument("env_id", metavar="ENV")
@env_options
@click.option("--seed", type=click.IntRange(0, 2**31), default=0, help="Of the env and the random actions.")
@click.option("--steps", type=Checked(Count), default=20_000, help="Play at most this many.")
@click.option("--seconds", type=Checked(Positive), default=20, help="Start no step after this long.")
@click.option("-n", "--n-timesteps", "budget", type=Checked(Count), default=100_000, help="The training to plan for.")
def check(env_id: str, gym_packages: tuple[str, ...], budget: int, **options: Any) -> None:
    """Say what will go wrong with an env, and how to train on it.

    It plays random games on ENV, a Gymnasium id. The exit status is 1 if it finds an error, after which training
    would fail or be wrong. Warnings and notes leave it at 0.
    """
    *modules, env_id = env_id.split(":", 1)  # Gymnasium's own way to name the module
    packages = [*gym_packages, *modules]
    with redirect_stdout(sys.stderr):  # whatever the env prints stays out of the report
        import_packages({"env_id": env_id, "gym_packages": packages})
        summary, findings, shape = _examine(env_id, options)
    click.echo(f"{env_id}: {summary}")
    for level, problem, fix in findings:
        click.echo("\n" + _PARAGRAPH.fill(f"{level.capitalize()}: {problem}"))
        if fix:
            click.echo(_PARAGRAPH.fill(f"  Fix: {fix}"))
    levels = {finding.level for finding in findings}
    if shape is None or "error" in levels:
        raise click.ClickException("Training would fail or be wrong. Mend the errors above, and check again.")
    if "warning" not in levels:
        click.echo('\nNo problems found for "auto".' if findings else "\nNo problems found.")
    command = _training_command(env_id, packages, options["env_kwargs"], options["wrappers"])
    if is_atari(env_id):
        click.echo(f"\nFor Atari, the Zoo has a preset with the usual wrappers. Train with:\n  {command}")
    else:
        click.echo(f'\nFor {budget:,} steps, NDQN("auto", env) would choose:')
        click.echo(auto.in_words(auto.choose(shape, budget)).partition("\n")[2])
        click.echo('\nThe Zoo uses "auto" too, unless it has an entry for this env. Train with:')
        click.echo(f"  {command} -n {budget}")


def _examine(env_id: str, options: Settings) -> tuple[str, list[Finding], Problem | None]:
    """Return a summary of the random games, the findings, and the problem's shape if training can start."""
    try:
        with blaming("Making the env", "Mend it, or check its arguments."):
            env = gym.make(env_id, **{"disable_env_checker": True} | options["env_kwargs"])  # which would say less
            for wrap, arguments in classes_in(options, "wrappers"):
                env = wrap(env, **arguments)
        for name in ("observation_space", "action_space"):
            if not isinstance(getattr(env, name, None), gym.Space):
                raise ValueError(f"The env has no {name}. Set it to one of gymnasium.spaces.")
        with closing(Survey(env)) as found, blaming("Training", "Mend it there.", passing=ValueError):
            model = found.play(options["seed"], options["steps"], options["seconds"])
    except ValueError as error:
        return "training would stop.", [from_message("error", str(error))], None
    masks = model.training_run.masks
    lines = [f"{len(found.rewards):,} random steps and {len(found.scores):,} games."]
    if found.scores:
        lines.append(f"A random game averages {fmean(found.scores):.4g} points and {fmean(found.lengths):,.1f} steps.")
    if masks.apply:
        lines.append(f"Legal actions are read from the env's {masks.source or 'observation'}.")
    return "\n".join(lines), findings_of(found), Problem.of(model.observation_space, model.action_space, model.env)


def _training_command(env_id: str, packages: list[str], env_kwargs: Settings, wrappers: list[str | Settings]) -> str:
    words = ["python", "-m", "rl_zoo3.train", "--algo", "ndqn", "--env", env_id]
    words += ["--gym-packages", *packages] * bool(packages)
    words += ["--env-kwargs", *(f"{key}:{value!r}" for key, value in env_kwargs.items())] * bool(env_kwargs)
    words += ["-params", f"env_wrapper:{wrappers!r}"] * bool(wrappers)
    return " ".join(map(for_shell, words))
