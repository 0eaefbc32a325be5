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
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).resolve()
        self._lock = filelock.FileLock(self.path / ".lock", timeout=0)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """May be nested. The system drops the lock when its process dies."""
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
        """Oldest first."""
        return sorted(self.path.glob(f"{'[0-9]' * 6}-*.snapshot"))

    def newest_step(self) -> int | None:
        files = self.files()
        named = re.search(r"-step-(\d+)", files[-1].name) if files else None
        return int(named[1]) if named else None

    def write(self, step: int, content: StateDict, keep: int) -> Path:
        # Numbered in order of writing, as a new call of `learn` may restart the steps.
        number = 1 + max((int(path.name[:6]) for path in self.files()), default=0)
        path = self.path / f"{number:06d}-step-{step}.snapshot"
        with atomic_write(path) as file:
            write_archive(file, "snapshot", migrations.VERSION, content)
        for old in self.files()[:-keep]:
            with suppress(PermissionError):  # on Windows, while a backup reads it. The next write tries again.
                old.unlink()
        return path

    def read_newest(self) -> tuple[Path, StateDict] | None:
        """The newest whole snapshot, or None if none was ever written. Damaged ones after it are set aside."""
        damaged: dict[Path, DamagedFileError] = {}
        for path in reversed(self.files()):
            try:
                with path.open("rb") as file:
                    content = read_archive(file, path, "snapshot", migrations.VERSION)
            except DamagedFileError as error:
                damaged[path] = error
                continue
            for bad in damaged:
                warnings.warn(f"{bad} is cut short or damaged. Falling back to {path.name}.", stacklevel=2)
                bad.replace(bad.with_suffix(".damaged"))
            return path, migrations.snapshot(content)
        if damaged:
            names = ", ".join(path.name for path in damaged)
            raise DamagedFileError(f"Every snapshot in {self.path} is damaged ({names}). Delete them to start afresh.")
        return None
