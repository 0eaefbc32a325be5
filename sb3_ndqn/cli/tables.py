"""The commands for a table of past decisions."""

from pathlib import Path
from typing import Any

import click

from sb3_ndqn import NDQN, read_table
from sb3_ndqn.aliases import Settings
from sb3_ndqn.cli.shared import Checked, key_values, model_argument, stacked
from sb3_ndqn.config.values import Count
from sb3_ndqn.persistence.atomic import atomic_write
from sb3_ndqn.run.from_table import HELD_OUT
from sb3_ndqn.use.models import TABLE_MODEL, open_model

_PAGE = "report.html"
_NEEDED = "observations", "action", "reward"


def _names(_: click.Context, option: click.Parameter, given: tuple[str, ...]) -> list[str] | None:
    return [name.strip() for text in given for name in text.split(",") if name.strip()] or None


def _column_or_flag(_: click.Context, option: click.Parameter, given: str | None) -> str | bool | None:
    return {"all": True, "none": False}.get(given or "", given)


def _column(name: str, text: str) -> Any:
    return click.option(name, metavar="COLUMN", help=text)


table_options = stacked(
    click.argument("table", type=click.Path(exists=True, dir_okay=False, path_type=Path)),
    click.option("--observations", multiple=True, callback=_names, metavar="A,B", help="What was known beforehand."),
    _column("--action", "What was done."),
    _column("--reward", "What it earned."),
    _column("--episode", "Whose row it is. Without it, each row stands alone."),
    _column("--order", "Numbers or dates that put an episode's rows in order."),
    _column("--propensity", "The chance that the action had."),
    click.option(
        "--ended", callback=_column_or_flag, metavar="COLUMN|all|none", help="Which episodes were not cut off."
    ),
    click.option("--categories", multiple=True, callback=_names, metavar="A,B", help="Whose numbers name things."),
    click.option("--decimal", type=click.Choice([".", ","]), help="If the numbers leave it open."),
    click.option("--date-format", metavar="FORMAT", help="If the dates leave it open, as in %d/%m/%Y."),
    click.option("--encoding", type=click.Choice(["utf-8", "utf-16", "latin-1"]), help="[default: utf-8]"),
)


def _read(path: Path, given: Settings, earlier: Settings) -> Any:
    arguments: Settings = earlier | {name: value for name, value in given.items() if value is not None}
    arguments |= {name: None for name, value in given.items() if value == ""}
    if missing := [name for name in _NEEDED if not arguments.get(name)]:
        raise click.UsageError(f"Name the table's columns with --{' and --'.join(missing)}.")
    data = read_table(path, **arguments)
    click.echo(f"Read {data}.")
    return data


@click.command()
@table_options
@click.option("-f", "--folder", required=True, type=click.Path(file_okay=False, path_type=Path), help="To write to.")
@click.option("--updates", default=10_000, type=Checked(Count), help="The length of the training.")
@click.option("--held-out", default=HELD_OUT, type=click.FloatRange(0.05, 0.9), help="The share for the estimate.")
@click.option("--seed", default=0, type=click.IntRange(0, 2**32 - 1))
@click.option("--set", "options", multiple=True, callback=key_values, metavar="KEY=VALUE", help="An option of NDQN.")
def fit(table: Path, folder: Path, updates: int, held_out: float, seed: int, options: Settings, **columns: Any) -> None:
    """Learn a policy from a TABLE of past decisions, in CSV or Parquet.

    Writes model.zip, and report.html with an estimate of what the model would have earned.
    """
    from sb3_ndqn.report.decisions import render  # Matplotlib is slow to import

    for path in filter(Path.exists, (folder / TABLE_MODEL, folder / _PAGE)):
        raise ValueError(f"{path} exists already. Choose another folder, or delete it.")
    folder.mkdir(parents=True, exist_ok=True)
    data = _read(table, columns, {})
    model = NDQN.from_data(data, **{"held_out": held_out, "seed": seed} | options)
    model.learn_offline(updates, progress_bar=True).save(folder / TABLE_MODEL)
    page, estimate = render(model, data, click.format_filename(table.name))
    with atomic_write(folder / _PAGE) as file:
        file.write(page.encode())
    click.echo(f"{estimate}\nWrote {folder / TABLE_MODEL} and {folder / _PAGE}.")


@click.command()
@model_argument
@table_options
def estimate(model_path: Path, trust: bool, table: Path, **columns: Any) -> None:
    """Estimate what a MODEL would have earned in the episodes of a TABLE.

    A model from `ndqn fit` knows its columns, so name only those that differ, with '' for one that is absent. The
    exit status is 3 if the table cannot tell.
    """
    model = open_model(model_path, trust=trust)
    provenance = model.training_run.provenance
    result = model.estimate_return(_read(table, columns, provenance.arguments if provenance else {}))
    click.echo(str(result))
    if result.mean is None:
        raise SystemExit(3)
