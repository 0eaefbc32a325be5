"""The arrays of an .npz, read some rows at a time. `np.load` would read each of them whole."""

import math
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any
from zipfile import BadZipFile, ZipFile

import numpy as np
from numpy.lib import format as npy

from sb3_ndqn.logged.columns import MASKS, REQUIRED


def npz_columns(archive: ZipFile, files: ExitStack) -> dict[str, Any]:
    """Open the arrays that a log has a use for. The others may hold anything, and are given as None."""
    columns = dict.fromkeys(member.removesuffix(".npy") for member in archive.namelist())
    for key in columns:
        if key.partition("/")[0] in REQUIRED + MASKS:
            with _naming_damage(name := f"{key} in {archive.filename or 'the .npz'}"):
                columns[key] = _opened(files.enter_context(archive.open(f"{key}.npy")), name)
    return columns


def _opened(file: IO[bytes], name: str) -> "NpzColumn | np.ndarray":
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, is_fortran, dtype = read_header(file)
    if dtype.hasobject:
        raise ValueError("it holds Python objects, and unpickling them could run any code")
    if shape and not is_fortran:
        return NpzColumn(file, name, shape, dtype)
    file.seek(0)
    return npy.read_array(file)  # in Fortran order, a row is spread over the whole array


class NpzColumn:
    def __init__(self, file: IO[bytes], name: str, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self._file, self._start = file, file.tell()
        self._name, self._shape, self._dtype = name, shape, dtype

    def __len__(self) -> int:
        return self._shape[0]

    def __getitem__(self, rows: slice) -> np.ndarray:
        """Consecutive slices are quick. Going back decompresses from the start again."""
        row_bytes, count = math.prod(self._shape[1:]) * self._dtype.itemsize, rows.stop - rows.start
        with _naming_damage(f"{self._name}, at or before row {rows.stop - 1},"):
            self._file.seek(self._start + rows.start * row_bytes)
            return np.frombuffer(self._file.read(count * row_bytes), self._dtype).reshape(count, *self._shape[1:])


@contextmanager
def _naming_damage(name: str) -> Iterator[None]:
    try:
        yield
    except (BadZipFile, zlib.error, EOFError, KeyError, ValueError) as error:
        raise ValueError(f"The array {name} cannot be read ({error}). Save it again, as numbers.") from error
