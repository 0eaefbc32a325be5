"""Named arrays of [row, env, ...] that grow with use."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

Columns = dict[str, tuple[tuple[int, ...], DTypeLike]]  # the shape and type of one cell, for each name
_FIRST_ROWS = 64


class Table:
    def __init__(self, max_rows: int, n_envs: int, columns: Columns) -> None:
        self.rows = 0
        self._max_rows, self._n_envs = max_rows, n_envs
        self._allocated = 0
        self.memory: dict[str, np.ndarray] = {}  # each column, with the rows that are not filled yet
        self.add_columns(columns)

    def __getitem__(self, name: str) -> np.ndarray:
        return self.memory[name][: self.rows]

    def at(self, name: str, rows: np.ndarray, envs: np.ndarray) -> np.ndarray:
        """Return `self[name][rows, envs]`, by a quicker way."""
        column = self.memory[name]
        if self._n_envs == 1:
            return column[:, 0].take(rows, axis=0)
        return column.reshape(-1, *column.shape[2:]).take(rows * self._n_envs + envs, axis=0)

    def add_columns(self, columns: Columns) -> None:
        """Add the columns that are not there yet, filled with zeros."""
        for name, (shape, dtype) in columns.items():
            self.memory.setdefault(name, np.zeros((self._allocated, self._n_envs, *shape), dtype))

    def write(self, row: int, count: int, **values: Any) -> None:
        """Overwrite or append `count` rows. A value has an entry for each of their cells, or is a single number."""
        if row + count > self.rows:
            self.rows = row + count
            if self.rows > self._allocated:
                self._grow()
        for name, value in values.items():
            column = self.memory[name]
            if count == 1:
                column[row] = value
            else:
                column[row : row + count].reshape(-1, *column.shape[2:])[:] = value

    def state_dict(self) -> dict[str, np.ndarray]:
        return {name: self[name] for name in self.memory}

    def load_state_dict(self, state: dict[str, np.ndarray]) -> None:
        """Take the saved columns. One that `state` lacks, or has in another shape, is filled with zeros."""
        self.rows = self._allocated = len(next(iter(state.values())))
        for name, column in self.memory.items():
            shape = (self.rows, *column.shape[1:])
            fits = name in state and state[name].shape == shape
            self.memory[name] = state[name] if fits else np.zeros(shape, column.dtype)

    def _grow(self) -> None:
        self._allocated = min(max(2 * self._allocated, self.rows, _FIRST_ROWS), self._max_rows)
        for name in self.memory:
            column = self.memory[name]
            self.memory[name] = np.zeros((self._allocated, *column.shape[1:]), column.dtype)
            self.memory[name][: len(column)] = column
