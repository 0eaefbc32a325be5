"""`ndqn report`."""

from pathlib import Path

import click
from tqdm import tqdm

from sb3_ndqn.persistence.atomic import atomic_write


@click.command()
@click.argument(
    "folders", metavar="DIR...", nargs=-1, required=True, type=click.Path(exists=True, file_okay=False, path_type=Path)
)
@click.option(
    "--out", default="report.html", type=click.Path(dir_okay=False, path_type=Path), help="The page to write."
)
def report(folders: tuple[Path, ...], out: Path) -> None:
    """Draw the curves of runs on one HTML page.

    Each DIR is a run's folder, or any folder above some. Runs may be live, and of any algorithm with Monitor files.
    """
    from sb3_ndqn.report.page import render  # pandas and Matplotlib are slow to import
    from sb3_ndqn.report.runs import find_runs, read_run

    if out.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"The report is a web page, so end its name with .html. Got {out}.")
    with atomic_write(out) as file:
        runs = [read_run(folder, name) for folder, name in tqdm(find_runs(folders).items(), unit="run", disable=None)]
        file.write(render(runs).encode(errors="replace"))
    for note in (note for run in runs for note in run.notes):
        click.echo(f"Warning: {note}", err=True)
    click.echo(f"Wrote {out}, with {len(runs)} run{'s' * (len(runs) > 1)}.")
