"""A table that has been read: its rows in a temporary file, episode after episode."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from io import BytesIO
from typing import IO, Any, NamedTuple, Self

import numpy as np

from sb3_ndqn.aliases import Settings
from sb3_ndqn.logged.columns import Piece
from sb3_ndqn.logged.tables.coding import Coding, Name

KEYS = 2**52  # an episode's key is a hash of its id, below this
_BLOCK_BYTES = 2**22


def row_type(features: int) -> np.dtype:
    fields = [("actions", np.int32), ("rewards", np.float64), ("propensities", np.float32)]
    return np.dtype([("features", np.float32, (features,)), *fields])


class Episodes(NamedTuple):
    """Whole episodes in memory. The first four fields have an entry for each row, and the others for each episode."""

    features: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    propensities: np.ndarray  # NaN if the table has none
    lengths: np.ndarray
    are_cut: np.ndarray  # whether it went on after its last row

    @property
    def first_rows(self) -> np.ndarray:
        return self.lengths.cumsum() - self.lengths

    @property
    def returns(self) -> np.ndarray:
        """The sum of each episode's rewards."""
        return np.add.reduceat(self.rewards, self.first_rows)

    @property
    def steps(self) -> np.ndarray:
        """The place of each row in its episode."""
        return np.arange(len(self.actions)) - self.first_rows.repeat(self.lengths)

    @property
    def are_last(self) -> np.ndarray:
        return self.steps == self.lengths.repeat(self.lengths) - 1

    @property
    def have_no_sequel(self) -> np.ndarray:
        """Which rows end an episode that was cut off, so that nobody knows where they led."""
        return self.are_last & self.are_cut.repeat(self.lengths)


@dataclass(frozen=True, eq=False, repr=False)
class Table:
    """Past decisions, as `read_table` returns them. `len` gives the number of rows."""

    coding: Coding
    arguments: Settings  # those of `read_table` that name the columns
    file: IO[bytes]
    keys: np.ndarray  # of the episodes, rising. So any range of episodes is a random sample of them.
    bounds: np.ndarray  # each episode's first row in the file, and then the end of the last
    are_cut: np.ndarray

    @property
    def action_names(self) -> list[Name]:
        """The table's actions. A model's action 0 is the first of them."""
        return self.coding.action_names

    @property
    def episodes(self) -> int:
        """The number of episodes."""
        return len(self.keys)

    def __len__(self) -> int:
        return int(self.bounds[-1] - self.bounds[0])

    def __repr__(self) -> str:
        cut = f"{np.count_nonzero(self.are_cut):,} of them cut off"
        return f"{len(self):,} rows in {self.episodes:,} episodes, {cut}, with the actions {self.action_names}"

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle the rows themselves, as an open file cannot be."""
        fields = vars(self) | {"file": self._bytes(), "bounds": self.bounds - self.bounds[0]}
        return _unpickled, (fields,)

    def share(self, start: float, stop: float) -> Self:
        """Return the episodes between two shares of all keys. An id falls into the same share in every table."""
        return self._between(*self.keys.searchsorted([start * KEYS, stop * KEYS]))

    def sample(self, rows: int) -> Self:
        """Return the first episodes that hold about so many rows."""
        return self._between(0, self._reach(0, rows))

    def load(self) -> Episodes:
        kind = row_type(len(self.coding.columns))
        rows = np.frombuffer(self._bytes(), kind)
        return Episodes._make([*(rows[name].copy() for name in kind.names or ()), np.diff(self.bounds), self.are_cut])

    def blocks(self) -> Iterator[Episodes]:
        """Load the episodes a few megabytes at a time."""
        start, rows = 0, _BLOCK_BYTES // row_type(len(self.coding.columns)).itemsize
        while start < self.episodes:
            stop = self._reach(start, rows)
            yield self._between(start, stop).load()
            start = stop

    def _bytes(self) -> bytes:
        row_size = row_type(len(self.coding.columns)).itemsize
        self.file.seek(int(self.bounds[0]) * row_size)
        return self.file.read(len(self) * row_size)

    def _reach(self, start: int, rows: int) -> int:
        return min(int(self.bounds.searchsorted(self.bounds[start] + rows)), self.episodes)

    def _between(self, start: int, stop: int) -> Self:
        own = slice(start, stop)
        return replace(self, keys=self.keys[own], bounds=self.bounds[start : stop + 1], are_cut=self.are_cut[own])


def _unpickled(fields: dict[str, Any]) -> Table:
    return Table(**{**fields, "file": BytesIO(fields["file"])})


@dataclass(frozen=True)
class TableLog:
    """A table as the transitions that `add_data` takes, in the `coding` of a model."""

    table: Table
    coding: Coding
    first_action: int = 0  # of the model's space

    def __iter__(self) -> Iterator[Piece]:
        actions = self.coding.actions_from(self.table.coding)
        if (actions < 0).any():
            stranger = self.table.action_names[actions.argmin()]
            raise ValueError(f"The table has the action {stranger!r}, and the model has {self.coding.action_names}.")
        for block in self.table.blocks():
            features = self.coding.features_from(self.table.coding, block.features)
            rows, are_last = np.flatnonzero(~block.have_no_sequel), block.are_last
            following = rows + ~are_last[rows]  # after a real end, any observation will do
            fields = {
                "observations": self.coding.observations(features[rows]),
                "actions": actions[block.actions[rows]] + self.first_action,
                "rewards": block.rewards[rows],
                "next_observations": self.coding.observations(features[following]),
                "terminations": are_last[rows],
                "truncations": block.have_no_sequel[following],
            }
            yield Piece(fields, len(rows), None)
