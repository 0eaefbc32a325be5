"""Putting a sheet's rows in order, and finding where and how its episodes end."""

from collections.abc import Iterator
from tempfile import TemporaryFile
from typing import IO, NamedTuple

import numpy as np
import pandas as pd

from sb3_ndqn.logged.tables.sheet import Sheet
from sb3_ndqn.logged.tables.table import KEYS, row_type

_NUMBERS_PER_FETCH = 2**19
_ROWS_PER_VECTOR = 2048  # DuckDB's unit


class Fields(NamedTuple):
    """The SQL that reads each part of a row."""

    features: list[str]
    action: str
    reward: str
    propensity: str
    episode: str
    time: str
    ended: str


class Ordered(NamedTuple):
    """The fields of a Table that hold its data."""

    file: IO[bytes]
    keys: np.ndarray
    bounds: np.ndarray
    are_cut: np.ndarray


def in_order(sheet: Sheet, fields: Fields, order: str | None, ended: str | bool | None) -> Ordered:
    """Write the rows to a temporary file, in an order that does not depend on the one that they came in."""
    features = [f"f{place}" for place in range(len(fields.features))]
    _sort(sheet, fields, features)
    sheet.all(
        "CREATE TABLE episodes AS SELECT key, count(*) AS length, min(rowid) AS start, min(time) AS first, "
        "max(time) AS last, count(DISTINCT time) AS times, min(time) FILTER (ended) AS ended_at "
        "FROM ordered GROUP BY key, tie ORDER BY start"
    )
    if order is not None:
        _refuse_repeats(sheet, order)
    if isinstance(ended, str):
        too_early = "SELECT row FROM ordered JOIN episodes USING (key) WHERE ended AND time < last"
        sheet.refuse_where(f"row IN ({too_early})", ended, "Its episode goes on. Flag only an episode's last row.")
    query = f"SELECT key, length, {_is_cut(sheet, ended)} AS is_cut FROM episodes"
    episodes = sheet.connection.execute(query).fetchnumpy()
    bounds = np.concatenate([[0], episodes["length"].cumsum()])
    return Ordered(_written(sheet, features), np.asarray(episodes["key"]), bounds, np.asarray(episodes["is_cut"]))


def _sort(sheet: Sheet, fields: Fields, features: list[str]) -> None:
    """Make the table `ordered`. An episode is known by two parts of its id's hash, which no two ids share."""
    parts = [f"({value})::FLOAT AS {name}" for value, name in zip(fields.features, features, strict=True)]
    parts += [f"{value} AS {name}" for name, value in fields._asdict().items() if name != "features"]
    rows = f"SELECT row, {', '.join(parts)} FROM cells"
    hashes = f"(md5_number_upper(episode) % {KEYS})::BIGINT AS key, md5_number_lower(episode) AS tie"
    sheet.all(f"CREATE TABLE ordered AS SELECT * EXCLUDE episode, {hashes} FROM ({rows}) ORDER BY key, tie, time")


def _refuse_repeats(sheet: Sheet, order: str) -> None:
    repeated = (
        "SELECT min(row), max(row) FROM ordered WHERE key = (SELECT min(key) FROM episodes WHERE times < length) "
        "GROUP BY time HAVING count(*) > 1 ORDER BY time LIMIT 1"
    )
    for first, second in sheet.all(repeated):
        cause = f"So has row {first:,} of the same episode. Delete one if it is a copy, or order by a finer column."
        sheet.refuse_where(f"row = {second}", order, cause)


def _is_cut(sheet: Sheet, ended: str | bool | None) -> str:
    if ended is not None:
        return "ended_at IS NULL" if isinstance(ended, str) else str(not ended)
    (began_together,) = sheet.one("SELECT min(first) = max(first) FROM episodes")
    gaps = "SELECT time - lag(time) OVER (PARTITION BY key ORDER BY time) AS gap FROM (FROM ordered LIMIT 100000)"
    (usual_gap,) = sheet.one(f"SELECT median(gap) FROM ({gaps})")
    if began_together or usual_gap is None:
        return "false"
    return f"last + {0.75 * usual_gap} > (SELECT max(last) FROM episodes)"  # its next row was not due yet


def _written(sheet: Sheet, features: list[str]) -> IO[bytes]:
    file = TemporaryFile()  # noqa: SIM115 (it lasts as long as the Table)
    for chunk in _chunks(sheet, [*features, "action", "reward", "propensity"]):
        rows = np.empty(len(chunk), row_type(len(features)))
        rows["features"] = chunk[features].to_numpy()
        rows["actions"], rows["rewards"], rows["propensities"] = chunk["action"], chunk["reward"], chunk["propensity"]
        file.write(rows.tobytes())
    return file


def _chunks(sheet: Sheet, columns: list[str]) -> Iterator[pd.DataFrame]:
    result = sheet.connection.execute(f"SELECT {', '.join(columns)} FROM ordered")
    vectors = max(_NUMBERS_PER_FETCH // _ROWS_PER_VECTOR // len(columns), 1)
    while len(chunk := result.fetch_df_chunk(vectors)):
        yield chunk
