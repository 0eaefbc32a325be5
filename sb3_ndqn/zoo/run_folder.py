"""What we add to a Zoo run's folder, so that it can be resumed."""

import re
import shlex
import shutil
from pathlib import Path

from sb3_ndqn.aliases import StateDict
from sb3_ndqn.persistence import migrations
from sb3_ndqn.persistence.archive import read_archive, write_archive
from sb3_ndqn.persistence.atomic import atomic_write


def for_shell(path: Path) -> str:
    """Quoted so that sh, PowerShell and cmd all read it, where that can be done. cmd knows no single quotes."""
    text = path.absolute().as_posix()
    return shlex.quote(text) if shlex.quote(text) == text or re.search(r'[$`"!\\]', text) else f'"{text}"'


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).resolve()
        self.snapshots = self.path / "snapshots"
        self.starting_model = self.snapshots / "starting_model.zip"  # a copy of what `-i` named
        self._launch = self.snapshots / "launch"
        self._finished = self.snapshots / "finished"

    def write_launch(self, launch: StateDict) -> None:
        """Record how the run was started."""
        with atomic_write(self._launch) as file:
            write_archive(file, "launch", migrations.VERSION, launch)

    def keep_starting_model(self, path: str) -> None:
        with open(path, "rb") as source, atomic_write(self.starting_model) as copy:
            shutil.copyfileobj(source, copy)

    def read_launch(self) -> StateDict:
        if not self._launch.is_file():
            raise FileNotFoundError(
                f"{self.path} is not the folder of an ndqn run with snapshots, such as logs/ndqn/CartPole-v1_1."
            )
        with self._launch.open("rb") as file:
            return migrations.launch(read_archive(file, self._launch, "launch", migrations.VERSION))

    @property
    def is_finished(self) -> bool:
        return self._finished.exists()

    def mark_finished(self) -> None:
        with atomic_write(self._finished):
            pass
