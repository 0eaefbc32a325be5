"""`ndqn eval` and `ndqn play`, in which a saved model plays its env."""

import json
import math
import sys
from contextlib import ExitStack, closing, redirect_stdout, suppress
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any

import click
import gymnasium as gym
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv
from tqdm import tqdm

from sb3_ndqn.aliases import Settings
from sb3_ndqn.cli.shared import FILE, Checked, env_options, model_argument, stacked
from sb3_ndqn.config.values import Count, Fraction, Range
from sb3_ndqn.ndqn import NDQN
from sb3_ndqn.use import outputs
from sb3_ndqn.use.atari_scores import human_normalized
from sb3_ndqn.use.models import find_zip, open_model, use_evaluation_env
from sb3_ndqn.use.playback import Painter, moments
from sb3_ndqn.use.scoring import MAX_FRAMES, GreedyPolicy, count_distinct, interval, play_games

_EPISODES, _ENVS = 30, 10
_ATARI_STEPS_PER_SECOND = 15
_Delay = Annotated[float, Range(0, 60_000)]
_playing_options = stacked(
    model_argument,
    click.option("--epsilon", type=Checked(Fraction), help="Chance of a random action.  [default: 0, Atari 0.001]"),
    click.option("--sticky", type=Checked(Fraction), help="Atari's chance of repeating the last action in a frame."),
    click.option("--max-frames", type=click.IntRange(1), default=MAX_FRAMES, help="Cut a game short after this many."),
    click.option("--seed", type=click.IntRange(0, 2**31), default=10_000, help="Of the envs and the random actions."),
    click.option("--env", "env_id", help="The env's id, if the model does not record it, or to try another."),
    env_options,
)


def _open(path: Path, options: Settings) -> tuple[NDQN, GreedyPolicy]:
    model = open_model(path, options["env_id"], options["gym_packages"], options["wrappers"], options["trust"])
    return model, GreedyPolicy(model, options["epsilon"], options["seed"])


def _frames_per_step(model: NDQN, env_kwargs: Settings) -> int:
    """Return the frames that an Atari env skips itself, of which Monitor counts one."""
    if not model.training_run.record.is_atari or (recipe := model.training_run.record.recipe) is None:
        return 1
    skip = (gym.spec(recipe["env_id"]).kwargs | recipe["env_kwargs"] | env_kwargs).get("frameskip", 1)
    return skip if isinstance(skip, int) else (sum(skip) - 1) // 2


def _make_env(model: NDQN, options: Settings, n_envs: int, subproc: bool = False, **more_kwargs: object) -> VecEnv:
    record, env_kwargs = model.training_run.record, options["env_kwargs"] | more_kwargs
    if options["sticky"] is not None:
        if not record.is_atari:
            raise ValueError("--sticky is for Atari games. Leave it out.")
        env_kwargs["repeat_action_probability"] = options["sticky"]
    cap = {"steps": max(options["max_frames"] // _frames_per_step(model, env_kwargs), 1)}
    set_random_seed(options["seed"])  # for an env that draws from the global generators
    try:
        return record.make_env(n_envs, options["seed"], SubprocVecEnv if subproc else None, cap, **env_kwargs)
    except (TypeError, RuntimeError, LookupError, AttributeError, AssertionError) as error:
        raise ValueError(f"The env could not be built, so check its arguments and wrappers: {error}") from error


@click.command("eval")
@click.option("--episodes", type=Checked(Count), help=f"Games to play.  [default: {_EPISODES}]")
@click.option("--frames", type=Checked(Count), help="Start games until this many frames are used, and finish them.")
@click.option("--envs", type=click.IntRange(1, 1024), help=f"Games at a time.  [default: up to {_ENVS}]")
@click.option("--subproc", is_flag=True, help="Run each of them in a process of its own.")
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
@_playing_options
def evaluate(episodes: int | None, frames: int | None, envs: int | None, as_json: bool, **options: Any) -> None:
    """Score a model on whole games, with raw rewards.

    MODEL is a zip, or a run's folder. A run that had --eval-env-kwargs is scored with those.
    """
    if episodes and frames:
        raise click.UsageError("Give --episodes or --frames, not both.")
    wanted, games = math.inf if frames else episodes or _EPISODES, []
    with redirect_stdout(sys.stderr):  # whatever an env prints must not spoil --json
        model, policy = _open(path := find_zip(options["model_path"]), options)
        use_evaluation_env(model, path, options["trust"])
        env = _make_env(model, options, int(min(envs or (4 if frames else _ENVS), wanted)), options["subproc"])
        with closing(env), tqdm(total=frames or wanted, unit="frame" if frames else "game", disable=None) as bar:
            game_name = env.get_attr("_game", 0)[0] if model.training_run.record.is_atari else None
            skip = _frames_per_step(model, options["env_kwargs"])
            for game in play_games(env, policy.act, wanted, frames or math.inf, skip, with_checksums=True):
                games.append(game)
                bar.update(game.frames if frames else 1)
    scores, recipe = [game.score for game in games], model.training_run.record.recipe or {}
    result = {
        "model": str(path),
        "env": recipe["env_id"],
        "env_kwargs": recipe["env_kwargs"] | options["env_kwargs"],
        "mean": fmean(scores),
        "interval": interval(scores),
        "human_normalized": human_normalized(game_name, fmean(scores)),
        "scores": scores,
        "frames": [game.frames for game in games],
        "truncated": sum(game.is_cut for game in games),
        "distinct": count_distinct(games),
        "epsilon": policy.epsilon,
    } | {name: options[name] for name in ("sticky", "max_frames", "seed")}
    click.echo(json.dumps(result, default=repr) if as_json else _in_words(result, is_atari=game_name is not None))


def _in_words(result: Settings, is_atari: bool) -> str:
    scores = result["scores"]
    lines = [f"{result['env']}: mean {result['mean']:.2f} over {len(scores)} games, at epsilon {result['epsilon']:g}"]
    if ends := result["interval"]:
        lines.append(f"95% interval {ends[0]:.2f} to {ends[1]:.2f}; lowest {min(scores):g}, highest {max(scores):g}")
    if result["distinct"] < len(scores):
        advice = " Add --sticky 0.25 to vary them." if is_atari and not result["sticky"] else ""
        lines.append(f"Distinct games: {result['distinct']} of {len(scores)}. The rest are exact repeats.{advice}")
    if result["human_normalized"] is not None:
        lines.append(f"Human-normalised: {result['human_normalized']:.1%}")
    if result["truncated"]:
        lines.append(f"{result['truncated']} ended at a time limit or the frame cap")
    arguments = ", ".join(f"{key}={value!r}" for key, value in result["env_kwargs"].items())
    return "\n".join([*lines, f"Model: {result['model']}", f"Arguments of the env: {arguments or 'none'}"])


@click.command()
@click.option("--video", type=click.Path(path_type=Path), help="Record to an .mp4 or .gif, or as frames in a folder.")
@click.option("--dump", type=FILE, help="Write Q-values, RAM and frames to an .npz.")
@click.option("--episodes", type=Checked(Count), default=1, help="Games to play.")
@click.option("--steps", type=Checked(Count), help="Stop after this many steps.")
@click.option("--delay", type=Checked(_Delay), help="Milliseconds per step.  [default: the env's own pace]")
@click.option("--overlay/--no-overlay", default=True, help="Show the value, and each action's advantage.")
@_playing_options
def play(video: Path | None, dump: Path | None, steps: int | None, delay: float | None, **options: Any) -> None:
    """Watch a model in a window, or record it.

    MODEL is a zip, or a run's folder. --video and --dump need no display. Ctrl-C keeps what has been recorded.
    """
    if dump is not None and dump.suffix not in ("", ".npz"):
        raise ValueError(f"--dump writes an .npz, and would overwrite or misname {dump}. Give it that suffix.")
    model, policy = _open(options["model_path"], options)
    run, env = model.training_run, _make_env(model, options, 1, render_mode="rgb_array")
    if delay is None:
        pace = _ATARI_STEPS_PER_SECOND if run.record.is_atari else env.get_attr("metadata")[0].get("render_fps")
        delay = 1000 / (pace or 30)
    paint = Painter(run.actions.names(env), options["overlay"])
    with closing(env), ExitStack() as stack, suppress(KeyboardInterrupt):
        keep = dump and stack.enter_context(outputs.dump(dump))
        show = video and stack.enter_context(outputs.recording(video, delay))
        if not (video or dump):
            show = stack.enter_context(outputs.window(options["model_path"].name, delay))
        played = islice(moments(model, env, policy, options["episodes"]), steps)
        for moment in tqdm(played, total=steps, unit="step", disable=None):
            if keep:
                keep(moment)
            if moment.game is not None:
                tqdm.write(f"Game {moment.episode + 1}: score {moment.game['r']:g}")
            if show and show(paint(moment)):
                if video:
                    tqdm.write(f"A GIF holds {outputs.MAX_GIF_FRAMES:,} steps at most. Record an .mp4 for more.")
                break
    for path in filter(None, (video, dump)):
        click.echo(f"Wrote {path}")
