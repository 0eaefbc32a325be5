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
    """Of the rows that the file has already, those up to `step` stay. A row's first cell is its step."""

    def __init__(self, path: Path, header: list[str], step: int) -> None:
        self.path, self._header = path, header
        self._keep_until: float = step
        self._size: int | None = None  # as we left it
        self._unwritten = b""

    def add(self, rows: Iterable[Sequence[object]]) -> None:
        """Rows that cannot be written wait for the next call."""
        self._unwritten += _encode(rows)
        with only_warning(self.path):
            if self._size is None or not self.path.exists() or self.path.stat().st_size != self._size:
                self._size = self._rewrite()
            try:
                with self.path.open("ab") as file:
                    file.write(self._unwritten)
            except OSError:
                os.truncate(self.path, self._size)
                raise
            self._size += len(self._unwritten)
            self._unwritten = b""

    def _rewrite(self) -> int:
        """Returns the new size."""
        try:
            rows = self._read() if self._keep_until and self.path.is_file() else []
        except (ValueError, csv.Error) as error:
            rows = []
            self._set_aside(error)
        content = _encode([self._header, *rows])
        with atomic_write(self.path) as file:
            file.write(content)
        self._keep_until = math.inf
        return len(content)

    def _read(self) -> list[list[str]]:
        with self.path.open(encoding="utf-8-sig", newline="") as file:
            lines = [[cell.strip() for cell in line] for line in csv.reader(file)]
        header, *rows = [line for line in lines if any(line)] or [self._header]
        if header != self._header:
            raise ValueError("its first line is not this run's header")
        if rows and len(rows[-1]) < len(header):  # a kill cut it short
            rows.pop()
        for row in rows:
            if len(row) != len(header):
                raise ValueError(f"a row has {len(row)} cells, not {len(header)}")
            for cell in filter(None, row):
                float(cell)
        return [row for row in rows if int(row[0]) <= self._keep_until]

    def _set_aside(self, reason: Exception) -> None:
        names = (self.path.with_stem(f"{self.path.stem}.old-{number}") for number in count(1))
        aside = self.path.rename(next(name for name in names if not name.exists()))
        warnings.warn(
            f"{self.path} cannot be continued ({reason}). It is kept as {aside.name}, and a new one begins.",
            stacklevel=1,
        )


def _encode(rows: Iterable[Sequence[object]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue().encode()
