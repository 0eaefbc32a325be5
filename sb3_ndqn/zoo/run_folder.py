"""What this package adds to a Zoo run's folder, so that it can be resumed."""

import os
import re
import shlex
import shutil
from pathlib import Path

import cloudpickle
import gymnasium as gym
import torch as th

from sb3_ndqn.aliases import Settings, StateDict
from sb3_ndqn.persistence import migrations
from sb3_ndqn.persistence.archive import read_archive, write_archive
from sb3_ndqn.persistence.atomic import atomic_write
from sb3_ndqn.persistence.snapshot_folder import SnapshotFolder


def for_shell(word: str | Path) -> str:
    """Quote a word so that sh, PowerShell and cmd all read it, where that can be done. cmd knows no single quotes."""
    text = word.absolute().as_posix() if isinstance(word, Path) else word
    return shlex.quote(text) if shlex.quote(text) == text or re.search(r'[$`"!\\]', text) else f'"{text}"'


def claim_folder(folder: Path) -> Path:
    """Make this numbered folder or the next that is free, so that runs started at the same moment do not share one."""
    try:
        folder.mkdir(parents=True)
    except FileExistsError:
        name, _, number = folder.name.rpartition("_")
        return claim_folder(folder.with_name(f"{name}_{int(number) + 1}"))
    return folder


class RunFolder:
    """The files from which a run is resumed."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).resolve()
        self.snapshots = self.path / "snapshots"
        self.starting_model = self.snapshots / "starting_model.zip"  # a copy of what `-i` named
        self.finished = self.snapshots / "finished"
        self._launch = self.snapshots / "launch"

    @property
    def has_snapshots(self) -> bool:
        return bool(SnapshotFolder(self.snapshots).files())

    def record_start(self, arguments: Settings, entry: Settings, subclass: type | None, from_model: bool) -> None:
        """Record the manager's arguments and subclass, the entry, and any model that the run trains further."""
        if from_model:
            with open(arguments["trained_agent"], "rb") as source, atomic_write(self.starting_model) as copy:
                shutil.copyfileobj(source, copy)
        spec = gym.spec(arguments["env_id"])
        settings = cloudpickle.dumps({"arguments": arguments, "entry": entry, "spec": spec, "subclass": subclass})
        self.write_launch({"settings": settings, "cwd": os.getcwd(), "threads": th.get_num_threads(), "actors": None})

    def write_launch(self, launch: StateDict) -> None:
        with atomic_write(self._launch) as file:
            write_archive(file, "launch", migrations.VERSION, launch)

    def read_launch(self) -> StateDict:
        if not self._launch.is_file():
            raise FileNotFoundError(
                f"{self.path} is not the folder of an ndqn run with snapshots, such as logs/ndqn/CartPole-v1_1."
            )
        with self._launch.open("rb") as file:
            return migrations.launch(read_archive(file, self._launch, "launch", migrations.VERSION))
