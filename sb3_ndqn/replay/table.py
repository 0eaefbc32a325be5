"""Named arrays of [row, env, ...] that grow with use."""

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

_FIRST_ROWS = 64


class Table:
    def __init__(self, max_rows: int, n_envs: int, **columns: tuple[tuple[int, ...], DTypeLike]) -> None:
        """Each column is given as the shape and type of one cell."""
        self._max_rows = max_rows
        self.rows = 0
        self._columns = {name: np.zeros((0, n_envs, *shape), dtype) for name, (shape, dtype) in columns.items()}

    def __getitem__(self, name: str) -> np.ndarray:
        return self._columns[name][: self.rows]

    def at(self, name: str, rows: np.ndarray, envs: np.ndarray) -> np.ndarray:
        """`self[name][rows, envs]`, but quicker."""
        column = self._columns[name]
        if column.shape[1] == 1:
            return column[:, 0].take(rows, axis=0)
        return column.reshape(-1, *column.shape[2:]).take(rows * column.shape[1] + envs, axis=0)

    def add_column(self, name: str, shape: tuple[int, ...], dtype: DTypeLike) -> None:
        """Of zeros, unless it is there already."""
        rows_and_envs = next(iter(self._columns.values())).shape[:2]
        self._columns.setdefault(name, np.zeros((*rows_and_envs, *shape), dtype))

    def write(self, row: int, **values: ArrayLike) -> None:
        """Overwrite a row, or append one."""
        for name, value in values.items():
            column = self._columns[name]
            if row == len(column):
                column = self._grow(name, row + 1)
            column[row] = value
        if row >= self.rows:
            self.rows = row + 1

    def write_rows(self, rows: slice, **values: ArrayLike) -> None:
        """Overwrite or append consecutive rows."""
        for name, value in values.items():
            column = self._columns[name]
            if rows.stop > len(column):
                column = self._grow(name, rows.stop)
            column[rows] = value
        self.rows = max(self.rows, rows.stop)

    def state_dict(self) -> dict[str, np.ndarray]:
        return {name: self[name] for name in self._columns}

    def load_state_dict(self, state: dict[str, np.ndarray]) -> None:
        """A column that `state` lacks, or has in another shape, is filled with zeros."""
        self.rows = len(next(iter(state.values())))
        for name, column in self._columns.items():
            shape = (self.rows, *column.shape[1:])
            fits = name in state and state[name].shape == shape
            self._columns[name] = state[name] if fits else np.zeros(shape, column.dtype)

    def _grow(self, name: str, needed: int) -> np.ndarray:
        column = self._columns[name]
        length = min(max(2 * len(column), needed, _FIRST_ROWS), self._max_rows)
        grown = self._columns[name] = np.zeros((length, *column.shape[1:]), column.dtype)
        grown[: len(column)] = column
        return grown
