"""A search for games that are won by a line of pieces: PettingZoo's connect four and tic-tac-toe."""

from functools import cache
from itertools import product
from typing import Any

import numpy as np


class Search:
    """Looks `depth` moves ahead for wins and losses, and chooses at random among equal moves."""

    def __init__(self, depth: int, seed: int = 0) -> None:
        self._depth = depth
        self._rng = np.random.default_rng(seed)

    def __call__(self, observation: dict[str, np.ndarray], mask: Any = None) -> int:
        planes = observation["observation"]
        own, other = (sum(1 << int(cell) for cell in np.flatnonzero(planes[..., side])) for side in (0, 1))
        values = _values(own, other, planes.shape[:2], self._depth)
        return int(self._rng.choice([move for move, value in values.items() if value == max(values.values())]))


def _values(own: int, other: int, shape: tuple[int, ...], depth: int) -> dict[int, int]:
    """Value each legal move. A player's pieces are the bits of a number, and a sooner win is worth more."""
    values = {}
    for move, cell in _moves(own | other, shape).items():
        after = own | 1 << cell
        if any(after & line == line for line in _lines(shape)[cell]):
            values[move] = depth
        else:
            values[move] = -max(_values(other, after, shape, depth - 1).values(), default=0) if depth > 1 else 0
    return values


def _moves(taken: int, shape: tuple[int, ...]) -> dict[int, int]:
    """Return the cell that each legal move fills. In connect four, that is the last free one of its column."""
    rows, columns = shape
    return {cell if rows == 3 else cell % columns: cell for cell in range(rows * columns) if not taken >> cell & 1}


@cache
def _lines(shape: tuple[int, ...]) -> list[list[int]]:
    """List the winning lines through each cell."""
    rows, columns = shape
    length, lines = min(rows, 4), []
    for row, column, (down, right) in product(range(rows), range(columns), ((0, 1), (1, 0), (1, 1), (1, -1))):
        if row + (length - 1) * down < rows and 0 <= column + (length - 1) * right < columns:
            lines.append(sum(1 << (row + k * down) * columns + column + k * right for k in range(length)))
    return [[line for line in lines if line >> cell & 1] for cell in range(rows * columns)]
