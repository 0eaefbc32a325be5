"""`ndqn eval`."""

import json
import math
import statistics
import sys
from contextlib import closing, redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import click
from stable_baselines3.common.vec_env import SubprocVecEnv
from tqdm import tqdm

from sb3_ndqn.aliases import Settings
from sb3_ndqn.cli.shared import Checked, env_to_play, frames_per_step, model_argument, playing_options
from sb3_ndqn.config.values import (
    Count,
    Range,
)
from sb3_ndqn.use.atari_scores import human_normalized
from sb3_ndqn.use.models import find_zip, open_model, use_evaluation_env
from sb3_ndqn.use.scoring import GreedyPolicy, count_distinct, interval, play_games

_EPISODES, _ENVS = 30, 10


@click.command("eval")
@model_argument
@click.option(
    "--episodes", type=Checked(Annotated[int, Range(1, 10**7)]), help=f"Games to play.  [default: {_EPISODES}]"
)
@click.option("--frames", type=Checked(Count), help="Start games until this many frames are used, and finish them.")
@click.option("--envs", type=click.IntRange(1, 1024), help=f"Games at a time.  [default: up to {_ENVS}]")
@click.option("--subproc", is_flag=True, help="Run each of them in a process of its own.")
@playing_options
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
def evaluate(
    model_path: Path,
    trust: bool,
    episodes: int | None,
    frames: int | None,
    envs: int | None,
    subproc: bool,
    epsilon: float | None,
    sticky: float | None,
    max_frames: int,
    seed: int,
    env_id: str | None,
    env_kwargs: Settings,
    wrappers: list[str | Settings],
    gym_packages: tuple[str, ...],
    as_json: bool,
) -> None:
    """Score a model on whole games, with raw rewards.

    MODEL is a zip, or a run's folder. A run that had --eval-env-kwargs is scored with those.
    """
    if episodes is not None and frames is not None:
        raise click.UsageError("Give --episodes or --frames, not both.")
    wanted = math.inf if frames else episodes or _EPISODES
    with redirect_stdout(sys.stderr):
        model_path = find_zip(model_path)
        model = open_model(model_path, env_id, gym_packages, wrappers, trust)
        use_evaluation_env(model, model_path, trust)
        player, games = GreedyPolicy(model, epsilon, seed), []
        n_envs = int(min(envs or (_ENVS if frames is None else 4), wanted))
        env = env_to_play(model, n_envs, seed, sticky, max_frames, SubprocVecEnv if subproc else None, env_kwargs)
        with closing(env), tqdm(total=frames or wanted, unit="frame" if frames else "game", disable=None) as bar:
            game_name = env.get_attr("_game", 0)[0] if model.training_run.record.is_atari else None
            skip = frames_per_step(model, env_kwargs)
            for game in play_games(env, player.act, wanted, frames or math.inf, skip, with_checksums=True):
                games.append(game)
                bar.update(game.frames if frames else 1)
    scores = [game.score for game in games]
    recipe = model.training_run.record.recipe or {}
    result = {
        "model": str(model_path),
        "env": recipe["env_id"],
        "env_kwargs": recipe["env_kwargs"] | env_kwargs,
        "mean": statistics.fmean(scores),
        "interval": interval(scores),
        "human_normalized": human_normalized(game_name, statistics.fmean(scores)),
        "scores": scores,
        "frames": [game.frames for game in games],
        "truncated": sum(game.is_cut for game in games),
        "distinct": count_distinct(games),
        **{"epsilon": player.epsilon, "sticky": sticky, "max_frames": max_frames, "seed": seed},
    }
    click.echo(json.dumps(result, default=repr) if as_json else _in_words(result, is_atari=game_name is not None))


def _in_words(result: dict[str, Any], is_atari: bool) -> str:
    scores = result["scores"]
    lines = [f"{result['env']}: mean {result['mean']:.2f} over {len(scores)} games, at epsilon {result['epsilon']:g}"]
    if result["interval"] is not None:
        low, high = result["interval"]
        lines.append(f"95% interval {low:.2f} to {high:.2f}; lowest {min(scores):g}, highest {max(scores):g}")
    if result["distinct"] < len(scores):
        advice = " Add --sticky 0.25 to vary them." if is_atari and not result["sticky"] else ""
        lines.append(f"Distinct games: {result['distinct']} of {len(scores)}. The rest are exact repeats.{advice}")
    if result["human_normalized"] is not None:
        lines.append(f"Human-normalised: {result['human_normalized']:.1%}")
    if result["truncated"]:
        lines.append(f"{result['truncated']} ended at a time limit or the frame cap")
    arguments = ", ".join(f"{key}={value!r}" for key, value in result["env_kwargs"].items())
    return "\n".join([*lines, f"Model: {result['model']}", f"Arguments of the env: {arguments or 'none'}"])
