"""`ndqn play`."""

from contextlib import ExitStack, closing, suppress
from itertools import islice
from pathlib import Path
from typing import Annotated

import click
from tqdm import tqdm

from sb3_ndqn.aliases import Settings
from sb3_ndqn.cli.shared import Checked, env_to_play, model_argument, playing_options
from sb3_ndqn.config.values import (
    Count,
    Range,
)
from sb3_ndqn.use import outputs
from sb3_ndqn.use.models import open_model
from sb3_ndqn.use.playback import Painter, moments
from sb3_ndqn.use.scoring import GreedyPolicy

_ATARI_DELAY = 1000 / 15  # ms: four frames, at 60 a second


@click.command()
@model_argument
@click.option("--video", type=click.Path(path_type=Path), help="Record to an .mp4 or .gif, or as frames in a folder.")
@click.option(
    "--dump", type=click.Path(dir_okay=False, path_type=Path), help="Write Q-values, RAM and frames to an .npz."
)
@click.option("--episodes", type=Checked(Count), default=1, help="Games to play.")
@click.option("--steps", type=Checked(Count), help="Stop after this many steps.")
@click.option(
    "--delay",
    type=Checked(Annotated[float, Range(0, 60_000)]),
    help="Milliseconds per step.  [default: the env's own pace]",
)
@click.option("--overlay/--no-overlay", default=True, help="Show the value, and each action's advantage.")
@playing_options
def play(
    model_path: Path,
    trust: bool,
    video: Path | None,
    dump: Path | None,
    episodes: int,
    steps: int | None,
    delay: float | None,
    overlay: bool,
    epsilon: float | None,
    sticky: float | None,
    max_frames: int,
    seed: int,
    env_id: str | None,
    env_kwargs: Settings,
    wrappers: list[str | Settings],
    gym_packages: tuple[str, ...],
) -> None:
    """Watch a model in a window, or record it.

    MODEL is a zip, or a run's folder. --video and --dump need no display. Ctrl-C keeps what has been recorded.
    """
    if dump is not None and dump.suffix not in ("", ".npz"):
        raise ValueError(f"--dump writes an .npz, and would overwrite or misname {dump}. Give it that suffix.")
    model = open_model(model_path, env_id, gym_packages, wrappers, trust)
    env = env_to_play(model, 1, seed, sticky, max_frames, None, env_kwargs | {"render_mode": "rgb_array"})
    if delay is None:
        delay = (
            _ATARI_DELAY
            if model.training_run.record.is_atari
            else 1000 / (env.get_attr("metadata")[0].get("render_fps") or 30)
        )
    paint = Painter(model.training_run.actions.names(env), overlay)
    with closing(env), ExitStack() as stack:
        keep = dump and stack.enter_context(outputs.dump(dump))
        show = video and stack.enter_context(outputs.recording(video, delay))
        if not (video or dump):
            show = stack.enter_context(outputs.window(model_path.name, delay))
        played = islice(moments(model, env, GreedyPolicy(model, epsilon, seed), episodes), steps)
        with suppress(KeyboardInterrupt):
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
