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
                grown = np.zeros((min(max(2 * row, _FIRST_ROWS), self._max_rows), *column.shape[1:]), column.dtype)
                grown[:row] = column
                column = self._columns[name] = grown
            column[row] = value
        if row >= self.rows:
            self.rows = row + 1

    def state_dict(self) -> dict[str, np.ndarray]:
        return {name: self[name] for name in self._columns}

    def load_state_dict(self, state: dict[str, np.ndarray]) -> None:
        """A column that `state` lacks, or has in another shape, is filled with zeros."""
        self.rows = len(next(iter(state.values())))
        for name, column in self._columns.items():
            shape = (self.rows, *column.shape[1:])
            fits = name in state and state[name].shape == shape
            self._columns[name] = state[name] if fits else np.zeros(shape, column.dtype)
