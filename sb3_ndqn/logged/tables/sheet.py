"""A user's table in DuckDB, with the wanted columns as text. No text of the user's becomes part of a query."""

import glob
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import duckdb
import pandas as pd

from sb3_ndqn.logged.tables.coding import plain_name

MAX_ROWS = 100_000_000
MAX_BYTES = 20 * 10**9
_MEMORY = 256  # megabytes, beyond which DuckDB works on disk
_MEMORY_PER_COLUMN = 4
_ROWS_ABOVE_HEADER = 50
_BLANKS = "' ' || chr(9) || chr(160)"
# Left to guess the quotes, DuckDB may take two apostrophes for a pair, and all lines between them for one cell.
_CSV = (
    "read_csv($path, encoding=$encoding, header=false, all_varchar=true, comment='', hive_partitioning=false, "
    """quote='"', escape='"', buffer_size=8388608, store_rejects={})"""
)
_FAULTY_LINES = {
    "MISSING COLUMNS": "has fewer cells than the header. Complete it, or delete it if it is a note or a total.",
    "TOO MANY COLUMNS": "has more cells than those above. Quote cells that hold the separator, and delete any title.",
    "INVALID ENCODING": 'is not in that encoding. Save the file as UTF-8, or give encoding "latin-1" or "utf-16".',
}


class MissingColumnError(ValueError):
    """A table's header does not hold a wanted name exactly once."""


class Sheet:
    """The table `cells` has the number of each `row`, and a column of trimmed text for each wanted name."""

    def __init__(self, connection: duckdb.DuckDBPyConnection, wanted: Sequence[str]) -> None:
        self.connection = connection
        self.cells = {name: f"c{place}" for place, name in enumerate(wanted)}  # each name's column in queries
        self.known_categories: list[str] = []  # the columns whose type says so
        self.was_text = False  # whether its numbers were written by someone, and did not have a type
        self.landmarks: list[str] = []  # the columns by which a user finds a row

    def all(self, query: str, *parameters: object) -> list[Any]:
        return self.connection.execute(query, parameters).fetchall()

    def one(self, query: str, *parameters: object) -> Any:
        return self.all(query, *parameters)[0]

    def refuse_where(self, condition: str, name: str, cause: str, *parameters: object) -> None:
        """Raise for the first row that meets the condition, if any does, and name its cell in that column."""
        shown = ", ".join(self.cells[each] for each in (name, *self.landmarks))
        for row, value, *marks in self.all(f"FROM cells SELECT row, {shown} WHERE {condition} LIMIT 1", *parameters):
            others = [f"{key} {mark:.40}" for key, mark in zip(self.landmarks, marks, strict=True) if mark]
            place = f"Row {row:,} under the header" + f" ({', '.join(others)})" * bool(others)
            content = "an empty cell" if value is None else f"{value!r:.60}"
            raise ValueError(f"{place} has {content} in the column {name!r}. {cause}")

    def load_frame(self, frame: pd.DataFrame) -> None:
        frame = frame.reset_index(drop=not set(frame.index.names) - {None, *frame.columns})
        frame = frame.iloc[:, self._places_in(list(frame.columns))].set_axis(list(self.cells.values()), axis=1)
        self.known_categories = [name for name, cell in self.cells.items() if frame[cell].dtype == "category"]
        # DuckDB would take the type of a column of objects from a sample, and round the rest to fit.
        as_text = {cell: "string" for cell in frame if frame[cell].dtype.kind == "O"}
        self.connection.register("frame", frame.astype(as_text))
        self._load("frame", range(len(self.cells)))

    def load_parquet(self, path: str) -> None:
        reader = "read_parquet($path, hive_partitioning=false)"
        header = [column[0] for column in self.connection.execute(f"DESCRIBE FROM {reader}", {"path": path}).fetchall()]
        self._load(reader, self._places_in(header), path=path)

    def load_csv(self, path: str, encoding: str) -> None:
        self.was_text = True
        try:
            self._load_below_header(_CSV.format(False), path=path, encoding=encoding)
        except (duckdb.Error, MissingColumnError):
            # One ragged line misleads DuckDB about the whole file. In this mode it names that line instead.
            try:
                self._load_below_header(_CSV.format(True), path=path, encoding=encoding)
            except MissingColumnError:
                self._refuse_faulty_lines()
                raise
            self._refuse_faulty_lines()

    def _load_below_header(self, reader: str, **arguments: str) -> None:
        """The header is the first row with the most wanted names. Any above it are a title."""
        top = self.connection.execute(f"FROM {reader} LIMIT {_ROWS_ABOVE_HEADER}", arguments).fetchall() or [()]
        wanted = set(map(plain_name, self.cells))
        header = max(top, key=lambda row: len(wanted.intersection(map(plain_name, row))))
        self._load(reader, self._places_in(header), top.index(header) + 1, **arguments)

    def _places_in(self, header: Sequence[object]) -> list[int]:
        names = list(map(plain_name, header))
        for name in self.cells:
            if (count := names.count(plain_name(name))) != 1:
                found = f"{[each for each in header if each is not None]!r:.300}"
                fault = f"{count} columns named {name!r}. Rename all but one" if count else f"no column {name!r}"
                raise MissingColumnError(f"The table has {fault}. Its header is {found}.")
        return [names.index(plain_name(name)) for name in self.cells]

    def _load(self, reader: str, places: Sequence[int], skipped: int = 0, **arguments: str) -> None:
        """Keep the rows that hold anything."""
        cells = list(self.cells.values())
        texts = [
            f"nullif(trim(#{place + 1}::VARCHAR, {_BLANKS}), '') AS {cells[at]}" for at, place in enumerate(places)
        ]
        numbered = f"SELECT row_number() OVER () - {skipped} AS row, {', '.join(texts)} FROM {reader}"
        is_kept = f"row > 0 AND coalesce({', '.join(cells)}) IS NOT NULL"
        self.connection.execute(f"CREATE TABLE cells AS FROM ({numbered}) WHERE {is_kept}", arguments or None)
        (rows,) = self.one("SELECT count(*) FROM cells")
        if not 0 < rows <= MAX_ROWS:
            raise ValueError(f"The table has {rows:,} rows under its header, and may have from 1 to {MAX_ROWS:,}.")

    def _refuse_faulty_lines(self) -> None:
        is_not_blank = r"regexp_matches(csv_line, '\S')"
        query = f"SELECT line, error_type, csv_line FROM reject_errors WHERE {is_not_blank} ORDER BY line LIMIT 1"
        for line, kind, text in self.all(query):
            cause = _FAULTY_LINES.get(kind, "cannot be split into cells. Close any quote that is left open.")
            raise ValueError(f"Line {line:,} of the file, {text.strip()!r:.80}, {cause}")


@contextmanager
def opened(source: object, wanted: Sequence[str], encoding: str) -> Iterator[Sheet]:
    """Load these columns of a DataFrame or a file into a database that lasts as long as the block."""
    with TemporaryDirectory() as folder:
        settings: Any = {
            "memory_limit": f"{_MEMORY + _MEMORY_PER_COLUMN * len(wanted)}MB",
            "threads": 2,  # as each needs memory of its own
            "autoinstall_known_extensions": False,
        }
        with duckdb.connect(Path(folder, "table.db"), config=settings) as connection:
            connection.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
            sheet = Sheet(connection, wanted)
            try:
                _load_into(sheet, source, encoding)
            except duckdb.Error as error:
                raise ValueError(_why_unreadable(error)) from error
            yield sheet


def _load_into(sheet: Sheet, source: object, encoding: str) -> None:
    if isinstance(source, pd.DataFrame):
        return sheet.load_frame(source)
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"read_table takes a path or a pandas DataFrame. Got {type(source).__name__}.")
    path = Path(source).expanduser().absolute()
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}.")
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"{path} is over {MAX_BYTES // 10**9} GB. Export fewer columns, or a sample of the episodes.")
    if path.suffix.lower() in (".xlsx", ".xls", ".ods"):
        raise ValueError(f"{path} is a workbook. Save its sheet as CSV in UTF-8.")
    pattern = glob.escape(str(path))  # or DuckDB would read other files that the name matches
    is_parquet = path.suffix.lower() in (".parquet", ".pq")
    return sheet.load_parquet(pattern) if is_parquet else sheet.load_csv(pattern, encoding)


def _why_unreadable(error: duckdb.Error) -> str:
    cause = str(error).partition("\n\n")[0].partition("The search space")[0].strip()
    advice = "A CSV file needs one kind of line ending and closed quotes, and is in UTF-8 unless you give an encoding."
    return f"The table cannot be read. {cause:.400}. {advice}"
