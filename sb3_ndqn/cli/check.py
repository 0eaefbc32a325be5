"""`ndqn check`."""

import shlex
import statistics
import sys
import textwrap
from collections.abc import Callable
from contextlib import closing, redirect_stdout
from functools import partial

import click
import gymnasium as gym

from sb3_ndqn.aliases import Settings
from sb3_ndqn.cli.shared import Checked, key_values, wrapper_paths
from sb3_ndqn.config.values import Count, Positive
from sb3_ndqn.envs.recipes.recipe import import_packages, is_atari
from sb3_ndqn.run import auto
from sb3_ndqn.use.env_findings import Finding, findings_of, from_message
from sb3_ndqn.use.env_survey import Survey, blaming

_WIDTH = 100


@click.command()
@click.argument("env_id", metavar="ENV")
@click.option("--gym-packages", multiple=True, metavar="MODULE", help="Import this first, to register the env.")
@click.option("--env-kwarg", "env_kwargs", multiple=True, callback=key_values, metavar="KEY=VALUE", help="For the env.")
@click.option(
    "--wrapper",
    "wrappers",
    multiple=True,
    callback=wrapper_paths,
    metavar="MODULE.NAME",
    help="Wrap the env in this. Repeat it for more, innermost first.",
)
@click.option("--seed", type=click.IntRange(0, 2**31), default=0, help="Of the env and the random actions.")
@click.option("--steps", type=Checked(Count), default=20_000, help="Play at most this many.")
@click.option("--seconds", type=Checked(Positive), default=20, help="Start no step after this long.")
@click.option("-n", "--n-timesteps", "budget", type=Checked(Count), default=100_000, help="The training to plan for.")
def check(
    env_id: str,
    gym_packages: tuple[str, ...],
    env_kwargs: Settings,
    wrappers: list[str | Settings],
    seed: int,
    steps: int,
    seconds: float,
    budget: int,
) -> None:
    """Say what will go wrong with an env, and how to train on it.

    It plays random games on ENV, a Gymnasium id. The exit status is 1 if it finds an error, after which training
    would fail or be wrong. Warnings and notes leave it at 0.
    """
    with redirect_stdout(sys.stderr):  # whatever the env prints stays out of the report
        if ":" in env_id:  # Gymnasium's own way to name the module
            package, env_id = env_id.split(":", 1)
            gym_packages = (*gym_packages, package)
        import_packages({"env_id": env_id, "gym_packages": gym_packages})
        make = partial(_make, env_id, env_kwargs, wrappers)
        summary, findings, chosen = _examine(make, seed, steps, seconds, budget)
    click.echo(f"{env_id}: {summary}")
    for level, problem, fix in findings:
        lines = [_wrapped(f"{level.capitalize()}: {problem}", "")] + [_wrapped(f"Fix: {fix}", "  ")] * bool(fix)
        click.echo("\n" + "\n".join(lines))
    if chosen is None or any(finding.level == "error" for finding in findings):
        raise click.ClickException("Training would fail or be wrong. Mend the errors above, and check again.")
    if not any(finding.level == "warning" for finding in findings):
        click.echo('\nNo problems found for "auto".' if findings else "\nNo problems found.")
    if is_atari(env_id):
        click.echo("\nFor Atari, the Zoo has a preset with the usual wrappers. Train with:")
    else:
        click.echo(f'\nFor {budget:,} steps, NDQN("auto", env) would choose:')
        click.echo("\n".join(auto.in_words(chosen).splitlines()[1:]))
        click.echo('\nThe Zoo uses "auto" too, unless it has an entry for this env. Train with:')
    click.echo("  " + _command(env_id, gym_packages, env_kwargs, wrappers, None if is_atari(env_id) else budget))


def _make(env_id: str, env_kwargs: Settings, wrappers: list[str | Settings]) -> gym.Env:
    from rl_zoo3.utils import get_wrapper_class

    env = gym.make(env_id, **{"disable_env_checker": True} | env_kwargs)  # which would speak first, and say less
    wrap = get_wrapper_class({"env_wrapper": wrappers}) if wrappers else None
    return env if wrap is None else wrap(env)


def _examine(
    make: Callable[[], gym.Env], seed: int, steps: int, seconds: float, budget: int
) -> tuple[str, list[Finding], Settings | None]:
    """Return a summary of the random games, the findings, and what "auto" would choose if training can start."""
    try:
        with blaming("Making the env", "Mend it, or check its arguments."):
            env = make()
        for name in ("observation_space", "action_space"):
            if not isinstance(getattr(env, name, None), gym.Space):
                raise ValueError(f"The env has no {name}. Set it to one of gymnasium.spaces.")
        with closing(Survey(env)) as found, blaming("Training", "Mend it there.", passing=ValueError):
            model = found.play(seed, steps, seconds)
    except ValueError as error:
        return "training would stop.", [from_message("error", str(error))], None
    masks = model.training_run.masks
    lines = [f"{len(found.rewards):,} random steps and {len(found.scores):,} games."]
    if found.scores:
        score, length = statistics.fmean(found.scores), statistics.fmean(found.lengths)
        lines.append(f"On average, a random game scores {score:.4g} in {length:,.1f} steps.")
    if masks.apply:
        lines.append(f"Legal actions are read from the env's {masks.source or 'observation'}.")
    return "\n".join(lines), findings_of(found, masks.apply), auto.choose(model.observation_space, budget)


def _wrapped(text: str, indent: str) -> str:
    return textwrap.fill(
        text, _WIDTH, initial_indent=indent, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
    )


def _command(
    env_id: str, packages: tuple[str, ...], env_kwargs: Settings, wrappers: list[str | Settings], budget: int | None
) -> str:
    words = ["python", "-m", "rl_zoo3.train", "--algo", "ndqn", "--env", env_id]
    words += ["--gym-packages", *packages] * bool(packages)
    words += ["--env-kwargs", *(f"{key}:{value!r}" for key, value in env_kwargs.items())] * bool(env_kwargs)
    words += ["-params", f"env_wrapper:{wrappers!r}"] * bool(wrappers)
    words += [] if budget is None else ["-n", str(budget)]
    # In double quotes, Python's own quotes stay readable.
    return " ".join(
        f'"{word}"' if "'" in word and not set(word) & set('"$`\\!') else shlex.quote(word) for word in words
    )
