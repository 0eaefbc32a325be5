"""A folder of numbered snapshots, used by one process at a time."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from sb3_ndqn.aliases import StateDict
from sb3_ndqn.persistence import migrations
from sb3_ndqn.persistence.archive import DamagedFileError, read_archive, write_archive
from sb3_ndqn.persistence.atomic import atomic_write, remove_partial_files


class FolderInUseError(RuntimeError):
    """Another process is training in the folder."""


class SnapshotFolder:
    """Writes snapshots under rising numbers, and finds the newest that is whole."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).resolve()
        self._lock = filelock.FileLock(self.path / ".lock", timeout=0)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other processes out of the folder. Calls may nest, and the lock ends when its process dies."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except filelock.Timeout as error:
            raise FolderInUseError(f"Another process is training with {self.path}. Stop it, or wait.") from error
        try:
            remove_partial_files(self.path)
            yield
        finally:
            self._lock.release()

    def files(self) -> list[Path]:
        """List the snapshots, oldest first."""
        return sorted(self.path.glob(f"{'[0-9]' * 6}-*.snapshot"))

    def newest_step(self) -> int | None:
        """Give the step in the newest snapshot's name, if there is one."""
        named = (files := self.files()) and re.search(r"-step-(\d+)", files[-1].name)
        return int(named[1]) if named else None

    def write(self, step: int, content: StateDict, keep: int) -> None:
        """Write a snapshot, and then delete all but the `keep` newest."""
        # Numbered in order of writing, as a new call of `learn` may restart the steps.
        number = 1 + max((int(path.name[:6]) for path in self.files()), default=0)
        with atomic_write(self.path / f"{number:06d}-step-{step}.snapshot") as file:
            write_archive(file, "snapshot", migrations.VERSION, content)
        for old in self.files()[:-keep]:
            with suppress(PermissionError):  # on Windows, while a backup reads it. The next write tries again.
                old.unlink()

    def read_newest(self) -> tuple[Path, StateDict] | None:
        """Read the newest whole snapshot, if any was ever written. Damaged ones after it are set aside."""
        damaged: list[Path] = []
        for path in reversed(self.files()):
            try:
                with path.open("rb") as file:
                    content = read_archive(file, path, "snapshot", migrations.VERSION)
            except DamagedFileError:
                damaged.append(path)
                continue
            for bad in damaged:
                warnings.warn(f"{bad} is cut short or damaged. Falling back to {path.name}.", stacklevel=2)
                bad.replace(bad.with_suffix(".damaged"))
            return path, migrations.snapshot(content)
        if damaged:
            names = ", ".join(path.name for path in damaged)
            raise DamagedFileError(f"Every snapshot in {self.path} is damaged ({names}). Delete them to start afresh.")
        return None
