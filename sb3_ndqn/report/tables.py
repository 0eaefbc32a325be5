"""Reading a CSV file of numbers, which a run may still be writing, or a spreadsheet may have saved again."""

import csv
import io
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd


class CsvFile(NamedTuple):
    preamble: str  # the lines above the header
    numbers: pd.DataFrame
    notes: list[str]  # what could not be read. Each names the file.


def read_numbers(path: Path, required: list[str], optional: str = "") -> CsvFile:
    """Read the `required` columns, which every row must fill, and those whose names match the pattern `optional`."""
    try:
        lines = path.read_text("utf-8-sig").split("\n")
        headers = (row for row, line in enumerate(lines) if set(required) <= set(re.findall(r"\w+", line.lower())))
        start = next(headers, None)
        if start is None and all(line.startswith("#") for line in lines[:-1]):  # the run has just opened the file
            return CsvFile("\n".join(lines), pd.DataFrame(columns=required, dtype=float), [])
        cells = _cells(lines, start or 0).filter(regex=f"^({'|'.join([*required, optional or required[0]])})$")
        if not set(required) <= set(cells) or cells.columns.has_duplicates:
            raise ValueError(f"it needs a header with {', '.join(required)}, and no name twice")
    except (ValueError, csv.Error) as error:
        raise ValueError(f"{path} cannot be read: {error}. Save it as CSV in UTF-8, or move it away.") from error

    numbers = cells.apply(pd.to_numeric, errors="coerce").astype(float)
    is_read = (numbers.isna() == cells.isna()).all(axis=1) & np.isfinite(numbers[required]).all(axis=1)
    is_being_written = (cells.index == len(lines) - 1) & cells.iloc[:, -1].isna()  # it lacks its newline too
    notes = []
    if len(lost := cells.index[~is_read & ~is_being_written]):
        notes.append(
            f"{path}: left out {len(lost):,} of {len(cells):,} rows, which do not have a plain number such as 1200.5 "
            f"in each column. The first is line {lost[0] + 1}: {lines[lost[0]][:80]!r}."
        )
    return CsvFile("\n".join(lines[:start]), numbers[is_read & ~is_being_written].reset_index(drop=True), notes)


def _cells(lines: list[str], start: int) -> pd.DataFrame:
    """Return the rows below the header as text, indexed by line. Names are in lower case, but for an action's."""
    cells = pd.read_csv(
        io.StringIO("\n".join(lines[start:])),
        sep=None,
        engine="python",
        header=None,
        dtype=str,
        skipinitialspace=True,
        skip_blank_lines=False,
        on_bad_lines=lambda _: ["too many cells"],
    )
    names = cells.iloc[0].fillna("").str.strip().str.replace(r"\s+", "_", regex=True)
    names = [re.sub(r"(?i)^action_|^.*", lambda found: found[0].lower(), name) for name in names]
    return cells.set_axis(names, axis=1).rename(lambda row: row + start).iloc[1:].dropna(how="all")
