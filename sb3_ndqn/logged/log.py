"""What every format of log offers."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

OBSERVATIONS = ("observations", "next_observations")
REQUIRED = ("observations", "actions", "rewards", "next_observations", "terminations", "truncations")
MASKS = ("action_masks", "next_action_masks")


class Piece(NamedTuple):
    """Consecutive rows, as they were logged. Observations may be nested in dicts and tuples."""

    fields: dict[str, Any]
    rows: int
    first: int  # the number of its first row, in the log or in its episode
    episode: int | None = None

    def place(self, row: int) -> str:
        """How an error names one of its rows."""
        return f"row {self.first + row}" + ("" if self.episode is None else f" of episode {self.episode}")


class Log(Protocol):
    unread_masks: str | None  # where it has action masks that its pieces do not offer. Known once they have been read.

    def __len__(self) -> int:
        """The number of transitions."""

    def pieces(self, rows: int) -> Iterator[Piece]:
        """All of it from the start, in pieces of at most `rows`."""


def rows_of(field: Any, start: int, stop: int) -> Any:
    """A slice of each array in a nested field."""
    if isinstance(field, dict):
        return {key: rows_of(part, start, stop) for key, part in field.items()}
    if isinstance(field, tuple):
        return tuple(rows_of(part, start, stop) for part in field)
    return field[start:stop]
