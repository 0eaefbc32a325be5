"""Files that appear whole or not at all."""

import io
import os
import time
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

PathOrFile = str | Path | io.BufferedIOBase
_PARTIAL_SUFFIX = ".partial"
_PAUSES = (0.01, 0.05, 0.2, 0.5, 1.0)  # seconds between tries to replace a file


@contextmanager
def atomic_write(target: PathOrFile, default_suffix: str = "") -> Iterator[Any]:
    """Open a binary file that replaces `target` only once the block has succeeded. An open file is passed through."""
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
        if error.errno and error.filename is None:  # a write to a full disk names no file
            error.filename = str(path)
        raise
    finally:
        partial.unlink(missing_ok=True)
    _sync_folder(path.parent)


def _replace(partial: Path, path: Path) -> None:
    """Rename the file, and keep trying: Windows refuses while a viewer or a virus scanner has the old one open."""
    for pause in _PAUSES:
        with suppress(PermissionError):
            return os.replace(partial, path)
        time.sleep(pause)
    raise PermissionError(f"Close any program that has it open, and check its permissions: {path} cannot be replaced.")


def _sync_folder(folder: Path) -> None:
    """Make the rename itself survive a power cut."""
    with suppress(OSError):  # Windows and some network file systems cannot do it
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def open_to_read(source: PathOrFile, default_suffix: str) -> AbstractContextManager[Any]:
    """Open a binary file whose suffix may be left out, as in SB3. An open file is passed through, and stays open."""
    if not isinstance(source, str | os.PathLike):
        return nullcontext(source)
    with_suffix = Path(f"{source}{default_suffix}")
    return open(with_suffix if with_suffix.is_file() and not Path(source).is_file() else source, "rb")


def remove_partial_files(folder: Path) -> None:
    """Clear away what killed writers left. No one else may be writing to the folder."""
    for path in folder.glob(f".*{_PARTIAL_SUFFIX}"):
        path.unlink()
