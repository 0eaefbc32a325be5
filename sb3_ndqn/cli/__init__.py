"""The `ndqn` command, and those of its commands that only call the package."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path

import click
import gymnasium as gym
import yaml
from tqdm import tqdm

import sb3_ndqn
from sb3_ndqn.cli.check import check
from sb3_ndqn.cli.cluster import sweep, tune
from sb3_ndqn.cli.playing import evaluate, play
from sb3_ndqn.cli.shared import FILE, model_argument
from sb3_ndqn.cli.tables import estimate, fit
from sb3_ndqn.persistence.atomic import atomic_write
from sb3_ndqn.persistence.snapshot_folder import FolderInUseError
from sb3_ndqn.use.models import open_model

_FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)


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
@click.argument("run_dir", type=_FOLDER)
@click.option("--actors", type=click.IntRange(0), help="The number of actors from now on.  [default: as before]")
def resume(run_dir: Path, actors: int | None) -> None:
    """Finish the interrupted Zoo run in RUN_DIR, such as logs/ndqn/PongNoFrameskip-v4_1.

    A resume runs the program that the folder records, pickles and all, so the folder must be your own.
    """
    sb3_ndqn.resume(run_dir, actors)


@main.command()
@model_argument
@click.option("--onnx", "path", required=True, type=FILE, help="The file to write.")
def export(model_path: Path, trust: bool, path: Path) -> None:
    """Write a model as ONNX, for use without torch.

    MODEL is a zip, or a run's folder. The file takes a batch of any size, scales and normalises it, and gives
    q_values and action. It is checked against onnxruntime before it is written.
    """
    if not all(map(find_spec, ("onnx", "onnxruntime", "onnxscript"))):
        raise ImportError("Exporting needs the onnx extra. Run: pip install 'sb3-ndqn[onnx]'")
    if path.suffix == ".zip":
        raise ValueError(f"{path} is named like a model, and might replace one. End the name with .onnx.")
    from sb3_ndqn.use.onnx_export import export_onnx

    result = export_onnx(open_model(model_path, trust=trust), path)
    click.echo(f"Wrote {path}. onnxruntime's Q-values are within {result['error']:.1e} of the model's.")
    for name, (kind, shape) in result["inputs"].items():
        click.echo(f"Input {name}: {kind} {shape}")


@main.command()
@click.argument("folders", metavar="DIR...", nargs=-1, required=True, type=_FOLDER)
@click.option("--out", default="report.html", type=FILE, help="The page to write.")
def report(folders: tuple[Path, ...], out: Path) -> None:
    """Draw the curves of runs on one HTML page.

    Each DIR is a run's folder, or any folder above some. Runs may be live, and of any algorithm with Monitor files.
    """
    from sb3_ndqn.report.page import render  # pandas and Matplotlib are slow to import
    from sb3_ndqn.report.runs import find_runs, read_run

    if out.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"The report is a web page, so end its name with .html. Got {out}.")
    with atomic_write(out) as file:
        found = tqdm(find_runs(folders).items(), unit="run", disable=None)
        runs = [read_run(folder, click.format_filename(name)) for folder, name in found]
        file.write(render(runs).encode())
    for note in (note for run in runs for note in run.notes):
        click.echo(f"Warning: {note}", err=True)
    click.echo(f"Wrote {out}, with {len(runs)} run{'s' * (len(runs) > 1)}.")


for command in (check, estimate, evaluate, fit, play, sweep, tune):
    main.add_command(command)
