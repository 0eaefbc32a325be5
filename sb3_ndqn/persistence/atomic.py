"""Files that appear whole or not at all."""

import errno
import io
import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

PathOrFile = str | Path | io.BufferedIOBase
_PARTIAL_SUFFIX = ".partial"
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_PAUSES = (0.01, 0.05, 0.2, 0.5, 1.0)  # seconds between tries to replace a file


@contextmanager
def atomic_write(target: PathOrFile, default_suffix: str = "") -> Iterator[Any]:
    """A binary file that replaces `target` only once the block has succeeded. An open file is passed through."""
    if not isinstance(target, str | os.PathLike):
        yield target
        return
    path = Path(target)
    if not path.suffix or path.is_dir():  # the Zoo names a model after a folder beside it, dots and all
        path = path.with_name(path.name + default_suffix)
    path = path.resolve()  # write through a link, as `open` does
    if path.exists() and not path.is_file():  # a device or a pipe must not be replaced
        with path.open("wb") as file:
            yield file
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{_PARTIAL_SUFFIX}")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        _replace(partial, path)
    except OSError as error:
        if error.errno in _NO_ROOM:
            error.filename = str(path)  # a failed write names no file
        raise
    finally:
        partial.unlink(missing_ok=True)
    _sync_folder(path.parent)


def _replace(partial: Path, path: Path) -> None:
    """Windows refuses while another program has the file open, which a viewer or a virus scanner does for a moment."""
    for pause in _PAUSES:
        with suppress(PermissionError):
            return os.replace(partial, path)
        time.sleep(pause)
    try:
        os.replace(partial, path)
    except PermissionError as error:
        advice = "It cannot be replaced. Close any program that has it open, and check its permissions"
        raise PermissionError(error.errno, advice, str(path)) from error


def _sync_folder(folder: Path) -> None:
    """Make the rename itself survive a power cut."""
    with suppress(OSError):  # Windows and some network file systems cannot do it
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def open_to_read(source: PathOrFile, default_suffix: str = "") -> Iterator[Any]:
    """The reading twin of `atomic_write`: the suffix is optional, as in SB3."""
    if not isinstance(source, str | os.PathLike):
        yield source
        return
    with path_to_read(source, default_suffix).open("rb") as file:
        yield file


def path_to_read(path: str | os.PathLike, default_suffix: str) -> Path:
    with_suffix = Path(f"{path}{default_suffix}")
    return with_suffix if with_suffix.is_file() and not Path(path).is_file() else Path(path)


def remove_partial_files(folder: Path) -> None:
    """Clear away what killed writers left. No one else may be writing to the folder."""
    for path in folder.glob(f".*{_PARTIAL_SUFFIX}"):
        path.unlink()
