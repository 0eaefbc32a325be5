"""Reading a CSV file of numbers, which a run may still be writing, or a spreadsheet may have saved again."""

import csv
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

_DELIMITERS = ",;\t|"
_NO_VALUE = ("", "nan")
_MAYBE_THOUSANDS = r"^[-+]?[1-9]\d{0,2}([.,]\d{3})+$"


class CsvFile(NamedTuple):
    preamble: str  # the lines above the header
    numbers: pd.DataFrame
    notes: list[str]  # what could not be read. Each names the file.


def read_numbers(path: Path, required: list[str], optional: str = "") -> CsvFile:
    """Read the `required` columns, which every row must fill, and those whose names match the pattern `optional`."""
    *lines, last = path.read_text("utf-8-sig", errors="replace").split("\n")
    try:
        found = _find_header([*lines, last], required)
        if found is None:
            if any(line.strip() and not line.startswith("#") for line in lines):
                raise csv.Error(f"no row of it is a header with {', '.join(required)}")
            return CsvFile("\n".join(lines), pd.DataFrame(columns=required, dtype=float), [])  # it is still empty
        start, delimiter = found
        reader = csv.reader([*lines, last][start:], delimiter=delimiter, skipinitialspace=True)
        names = list(map(_column_name, next(reader)))
        rows = {line: row for line, row in enumerate(reader, start + 2) if "".join(row).strip()}
    except csv.Error as error:
        raise ValueError(f"{path} cannot be read, as {error}. Save it as CSV in UTF-8, or move it away.") from error

    wanted = [name for name in names if name in required or (name and re.fullmatch(optional, name))]
    places = {name: names.index(name) for name in wanted}
    width = max(places.values()) + 1
    if not "".join(rows.get(len(lines) + 1, [])[width - 1 : width]):
        rows.pop(len(lines) + 1, None)  # it has neither its newline nor its last value, so it is being written
    whole = {line: row for line, row in rows.items() if len(row) >= width and not "".join(row[len(names) :]).strip()}
    columns = {name: [row[place].strip() for row in whole.values()] for name, place in places.items()}
    numbers, is_read = _numbers(pd.DataFrame(columns, index=list(whole), dtype=str))
    numbers = numbers[is_read & np.isfinite(numbers[required]).all(axis=1)]
    notes = []
    if lost := sorted(rows.keys() - set(numbers.index)):
        notes.append(
            f"{path}: left out {len(lost):,} of {len(rows):,} rows, which do not have a plain number in each column. "
            f"The first is line {lost[0]}: {delimiter.join(rows[lost[0]])[:80]!r}."
        )
    return CsvFile("\n".join(lines[:start]), numbers.reset_index(drop=True), notes)


def _find_header(lines: list[str], required: list[str]) -> tuple[int, str] | None:
    """Return the index of the first line that names the required columns, and its delimiter."""
    for index, line in enumerate(lines):
        for delimiter in filter(line.__contains__, _DELIMITERS):
            (cells,) = csv.reader([line], delimiter=delimiter, skipinitialspace=True)
            if set(required) <= set(map(_column_name, cells)):
                return index, delimiter
    return None


def _column_name(cell: str) -> str:
    """Put a column's name in lower case, but for the part that names an action."""
    name = re.sub(r"\s+", "_", cell.strip())
    return f"action_{name[len('action_') :]}" if name.lower().startswith("action_") else name.lower()


def _numbers(cells: pd.DataFrame) -> tuple[pd.DataFrame, pd.Series]:
    """Return the values, and for each row whether all its cells are numbers or empty."""
    numbers = cells.apply(pd.to_numeric, errors="coerce").astype(float)
    unread = cells.where(numbers.isna()).stack().dropna().astype(str)
    unread = unread[~unread.str.lower().isin(_NO_VALUE)]
    if any("," in cell and not re.match(_MAYBE_THOUSANDS, cell) for cell in unread):
        return _numbers(cells.map(_with_decimal_point))
    return numbers, pd.Series(~cells.index.isin(unread.index.get_level_values(0)), cells.index)


def _with_decimal_point(cell: str) -> str:
    """Convert a cell of a file in which some comma can only be a decimal mark. There, 1.200 is ambiguous."""
    return "ambiguous" if "." in cell and re.match(_MAYBE_THOUSANDS, cell) else cell.replace(",", ".")
