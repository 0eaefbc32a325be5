"""The arrays of an .npz, read some rows at a time. `np.load` would read each of them whole."""

import math
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import IO

import numpy as np
from numpy.lib import format as npy


def npz_columns(archive: zipfile.ZipFile, files: ExitStack) -> dict[str, "NpzColumn"]:
    return {name.removesuffix(".npy"): NpzColumn(archive, name, files) for name in archive.namelist()}


class NpzColumn:
    """It is opened on first use, so an array that the log has no use for may hold anything."""

    def __init__(self, archive: zipfile.ZipFile, member: str, files: ExitStack) -> None:
        self._archive, self._member, self._files = archive, member, files
        self._name = f"{member.removesuffix('.npy')} in {archive.filename or 'the .npz'}"

    def __len__(self) -> int:
        return self._opened[1][0]

    def __getitem__(self, rows: slice) -> np.ndarray:
        """Quick for consecutive slices. Going back decompresses from the start again."""
        file, shape, is_fortran, dtype, offset = self._opened
        with self._naming_damage(f" at or before row {rows.stop - 1}"):
            if is_fortran:
                return np.ascontiguousarray(self._unpacked[rows])
            row_bytes, count = math.prod(shape[1:]) * dtype.itemsize, rows.stop - rows.start
            if file.tell() != (position := offset + rows.start * row_bytes):
                file.seek(position)
            return np.frombuffer(file.read(count * row_bytes), dtype).reshape(count, *shape[1:])

    @cached_property
    def _opened(self) -> tuple[IO[bytes], tuple[int, ...], bool, np.dtype, int]:
        with self._naming_damage():
            file = self._files.enter_context(self._archive.open(self._member))
            read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
            shape, is_fortran, dtype = read_header(file)
        if dtype.hasobject:
            raise ValueError(
                f"The array {self._name} holds Python objects, which are not read, as unpickling can run any code. "
                "Save arrays of numbers, and each part of a Dict observation under a key such as 'observations/stock'."
            )
        if not shape:
            raise ValueError(f"The array {self._name} is a single value. It needs a row for each transition.")
        size, found = math.prod(shape) * dtype.itemsize, self._archive.getinfo(self._member).file_size - file.tell()
        if found < size:
            raise ValueError(f"The array {self._name} is cut off in row {found * shape[0] // size} of {shape[0]:,}.")
        return file, shape, is_fortran, dtype, file.tell()

    @cached_property
    def _unpacked(self) -> np.ndarray:
        """In Fortran order, which pandas often gives, a row is spread over the whole array. So it goes to disk."""
        file, shape, _, dtype, _ = self._opened
        copy = self._files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        shutil.copyfileobj(file, copy)
        copy.flush()
        return np.memmap(copy, dtype, "r", shape=shape, order="F")

    @contextmanager
    def _naming_damage(self, where: str = "") -> Iterator[None]:
        try:
            yield
        except (zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
            raise ValueError(f"The array {self._name} is damaged{where} ({error}). Save or copy it again.") from error
