"""The `ndqn` command."""

import os
import sys
from pathlib import Path

import click
import gymnasium as gym
import yaml

import sb3_ndqn
from sb3_ndqn.cli.check import check
from sb3_ndqn.cli.cluster import sweep, tune
from sb3_ndqn.cli.evaluate import evaluate
from sb3_ndqn.cli.export import export
from sb3_ndqn.cli.play import play
from sb3_ndqn.cli.report import report
from sb3_ndqn.persistence.snapshot_folder import FolderInUseError


class _Commands(click.Group):
    def invoke(self, context: click.Context) -> object:
        try:
            return super().invoke(context)
        except (OSError, ValueError, ImportError, FolderInUseError, gym.error.Error, yaml.YAMLError) as error:
            if os.environ.get("NDQN_TRACEBACK"):
                raise
            raise click.ClickException(" ".join(str(error).split())) from error


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(package_name="sb3-ndqn")
def main() -> None:
    """What RL Zoo lacks. To train, run: python -m rl_zoo3.train --algo ndqn --env ENV

    Set NDQN_TRACEBACK=1 to see where an error came from.
    """
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # for the user's envs and wrappers, as `python -m rl_zoo3.train` finds them


@main.command()
@click.argument("run_dir", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--actors", type=click.IntRange(0), help="The number of actors from now on.  [default: as before]")
def resume(run_dir: Path, actors: int | None) -> None:
    """Finish the interrupted Zoo run in RUN_DIR.

    RUN_DIR is a folder such as logs/ndqn/PongNoFrameskip-v4_1.

    A resume runs the program that the folder records, pickles and all, so the folder must be your own.
    """
    sb3_ndqn.resume(run_dir, actors)


for command in (check, evaluate, play, export, report, sweep, tune):
    main.add_command(command)
