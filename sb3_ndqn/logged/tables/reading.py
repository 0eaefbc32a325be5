"""`read_table`: from the columns that a user names to a Table."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, Union

from sb3_ndqn.logged.tables.coding import plain_name
from sb3_ndqn.logged.tables.table import Table

if TYPE_CHECKING:
    import pandas as pd

MAX_FEATURES = 500


def read_table(
    source: Union[str, os.PathLike, "pd.DataFrame"],
    observations: Sequence[str],
    action: str,
    reward: str,
    episode: str | None = None,
    order: str | None = None,
    *,
    ended: str | bool | None = None,
    propensity: str | None = None,
    categories: Sequence[str] = (),
    decimal: Literal[".", ","] | None = None,
    date_format: str | None = None,
    encoding: str = "utf-8",
) -> Table:
    """Read a table with a row for each past decision. The rows may be in any order.

    :param source: A CSV or Parquet file, or a pandas DataFrame
    :param observations: The columns that were known before the decision. Each holds numbers, or text.
    :param action: The column that says what was done
    :param reward: The column that says what it earned, up to the next row
    :param episode: The column that says whose row it is, such as a customer's id. Without it, each row stands alone.
    :param order: The column of numbers or dates that puts an episode's rows in order
    :param ended: A column that is true in the last row of each episode that really ended. The others were cut off by
        the export. Or True if all ended, or False if none did. By default, those that were still running at the
        table's last time were cut off, unless all episodes began at the same time.
    :param propensity: The column with the chance that the logged action had, if that was recorded
    :param categories: Those of the observations whose numbers name things, as postcodes do
    :param decimal: The mark before decimals, if the numbers leave it open
    :param date_format: How `order` is written, if the dates leave it open, as in "%d/%m/%Y"
    :param encoding: That of a CSV file: "utf-8", "utf-16" or "latin-1"
    :raises ValueError: For a faulty table, naming the row, the column and the cause
    """
    from sb3_ndqn.logged.tables.parsing import parse  # DuckDB and pandas are slow to import

    observations, categories = ([each] if isinstance(each, str) else list(each) for each in (observations, categories))
    columns: dict[str, Any] = {"action": action, "reward": reward, "episode": episode, "order": order}
    columns |= {"observations": observations, "categories": categories, "ended": ended, "propensity": propensity}
    _check_roles(columns)
    if decimal not in (None, ".", ","):
        raise ValueError(f'decimal must be "." or ",". Got {decimal!r}.')
    return parse(source, columns, decimal, date_format, encoding)


def _check_roles(columns: dict[str, Any]) -> None:
    observations = list(map(plain_name, columns["observations"]))
    if not 0 < len(observations) <= MAX_FEATURES or len(set(observations)) < len(observations):
        raise ValueError(f"observations must name 1 to {MAX_FEATURES} columns, each once. Got {observations!r:.200}.")
    if strangers := [name for name in columns["categories"] if name not in columns["observations"]]:
        raise ValueError(f"categories has {strangers[0]!r}, which is not among the observations. Add it there too.")
    if (columns["episode"] is None) != (columns["order"] is None):
        raise ValueError("Give both episode and order, or neither if each row is a decision that stands alone.")
    if columns["episode"] is None and columns["ended"] not in (None, True):
        raise ValueError("ended says how an episode ends, so it needs episode and order.")
    for role in ("action", "reward", "ended", "propensity"):
        if isinstance(columns[role], str) and plain_name(columns[role]) in observations:
            raise ValueError(
                f"{columns[role]!r} is both the {role} column and an observation, but it is not known before the "
                "decision. Leave it out of the observations."
            )
