"""A log as named columns. A column is anything with a length that can be sliced."""

import re
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from sb3_ndqn.spaces.masks import NAMES, mask_in

REQUIRED = ("observations", "actions", "rewards", "next_observations", "terminations", "truncations")
MASKS = ("action_masks", "next_action_masks")
_LIKE_A_MASK = re.compile(r"(.*[\W_]|next)?act(ions?)?.?masks?|(next.?)?legal.?actions|next.?masks?", re.IGNORECASE)


class Piece(NamedTuple):
    """Consecutive rows, as they were logged. A field is a column, or columns nested in dicts and tuples."""

    fields: dict[str, Any]
    rows: int
    unread_masks: str | None  # where the log has action masks that the fields do not offer
    episode: int | None = None
    first: int = 0  # the number of its first row, in the log or in its episode

    def cut(self, start: int, rows: int) -> "Piece":
        stop = min(start + rows, self.rows)
        return self._replace(fields=rows_of(self.fields, start, stop), rows=stop - start, first=self.first + start)

    @property
    def place(self) -> str:
        return f"row {self.first}" + ("" if self.episode is None else f" of episode {self.episode}")


def rows_of(field: Any, start: int, stop: int) -> Any:
    """Slice each column of a nested field."""
    if isinstance(field, dict):
        return {key: rows_of(part, start, stop) for key, part in field.items()}
    if isinstance(field, tuple):
        return tuple(rows_of(part, start, stop) for part in field)
    return field[start:stop]


def as_piece(given: Mapping[str, Any]) -> Piece:
    """Take a whole log from its columns. A key such as "observations/stock" names a part of a field."""
    paths = {key: str(key).split("/") for key in given}
    _check_names(sorted({path[0] for path in paths.values()}))
    rows, fields = len(_column("rewards", given.get("rewards"))), dict[str, Any]()
    for key, path in paths.items():
        if path[0] in REQUIRED + MASKS:
            if any(key.startswith(f"{other}/") for other in given):
                raise ValueError(f"The log has {path[0]} both whole and in parts. Drop one.")
            parent = reduce(lambda parts, name: parts.setdefault(name, {}), path[:-1], fields)
            parent[path[-1]] = _field(key, given[key], rows)
    return Piece(fields, rows, next((repr(key) for key in given if _holds_masks(str(key), given[key])), None))


def _check_names(names: list[str]) -> None:
    """Other keys are ignored, unless they look like masks under a wrong name: training would go on without them."""
    if missing := [name for name in REQUIRED if name not in names]:
        raise ValueError(
            f"The log lacks {', '.join(missing)}. It has {names}, and needs {list(REQUIRED)}. Terminations mark an "
            "episode's real end, and truncations a time limit: zeros, if it had none."
        )
    for name in filter(_LIKE_A_MASK.fullmatch, names):
        if (meant := MASKS["next" in name.lower()]) not in names:
            raise ValueError(f"The log's {name} would be passed over. Rename {name!r} to {meant!r}, or drop it.")


def _holds_masks(key: str, column: Any) -> bool:
    """Tell whether masks lie inside a column, as in "infos/action_mask" or in a list of infos."""
    entries = column[0] if isinstance(column, list | np.ndarray) and _length(column) else column
    return key.split("/")[-1] in NAMES or (isinstance(entries, Mapping) and mask_in(entries) is not None)


def _field(name: str, given: Any, rows: int) -> Any:
    if isinstance(given, Mapping):
        return {key: _field(f"{name}/{key}", part, rows) for key, part in given.items()}
    if isinstance(given, tuple) and 0 < len(given) < rows and all(_length(part) == rows for part in given):
        return tuple(_field(f"{name}/{index}", part, rows) for index, part in enumerate(given))
    if len(column := _column(name, given)) != rows:
        raise ValueError(
            f"The log has {len(column):,} rows of {name} and {rows:,} of rewards, so row {min(len(column), rows)} is "
            "incomplete. Each key needs one row for each transition."
        )
    return column


def _column(name: str, given: Any) -> Any:
    if _length(given) is None:
        raise ValueError(f"The log's {name} must be an array or a list, with a row for each transition. Got {given!r}.")
    column = given.to_numpy() if hasattr(given, "to_numpy") else given  # pandas may slice by label
    return list(column) if isinstance(column, Sequence) or getattr(column, "dtype", None) == np.object_ else column


def _length(given: Any) -> int | None:
    is_sized = hasattr(given, "__len__") and not isinstance(given, str) and getattr(given, "ndim", 1) > 0
    return len(given) if is_sized else None
