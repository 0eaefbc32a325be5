"""The file of the episode log, which people open and save again while a run is stopped or going."""

import csv
import io
import math
import os
import warnings
from collections.abc import Iterable, Sequence
from itertools import count
from pathlib import Path

from sb3_ndqn.log_failures import only_warning
from sb3_ndqn.persistence.atomic import atomic_write


class EpisodeFile:
    """A CSV file whose rows begin with a step. Of the rows that it has already, those up to `step` stay."""

    def __init__(self, path: Path, header: list[str], step: int) -> None:
        self._path = path
        self._header = header
        self._keep_until: float = step
        self._size = 0  # as we left it
        self._unwritten = b""

    def add(self, rows: Iterable[Sequence[object]]) -> None:
        """Append the rows. Any that cannot be written wait for the next call."""
        self._unwritten += _as_csv(rows)
        with only_warning(self._path):
            if not (self._size and self._path.exists() and self._path.stat().st_size == self._size):
                with atomic_write(self._path) as file:
                    size = file.write(_as_csv([self._header, *self._rows_to_keep()]))
                self._size, self._keep_until = size, math.inf
            try:
                with self._path.open("ab") as file:
                    file.write(self._unwritten)
            except OSError:
                os.truncate(self._path, self._size)
                raise
            self._size += len(self._unwritten)
            self._unwritten = b""

    def _rows_to_keep(self) -> list[list[str]]:
        if not (self._keep_until and self._path.is_file()):
            return []
        try:
            with self._path.open(encoding="utf-8-sig", newline="") as file:
                header, *rows = [row for row in csv.reader(file, skipinitialspace=True) if any(row)] or [self._header]
            if rows and len(rows[-1]) < len(header):  # a kill cut it short
                rows.pop()
            if header != self._header or any(len(row) != len(header) for row in rows):
                raise ValueError("it does not have this run's columns")
            numbers = [[float(cell or 0) for cell in row] for row in rows]
            return [row for row, (step, *_) in zip(rows, numbers, strict=True) if step <= self._keep_until]
        except (ValueError, csv.Error) as error:
            names = (self._path.with_stem(f"{self._path.stem}.old-{number}") for number in count(1))
            aside = self._path.rename(next(name for name in names if not name.exists()))
            warnings.warn(f"{self._path} cannot be continued ({error}). It is kept as {aside.name}.", stacklevel=1)
            return []


def _as_csv(rows: Iterable[Sequence[object]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue().encode()
