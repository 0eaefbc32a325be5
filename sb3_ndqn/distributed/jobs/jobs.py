"""A job is one ordinary Zoo run, in a folder that is known beforehand."""

import json
import shutil
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sb3_ndqn.persistence.atomic import atomic_write

MAX_JOBS = 2000


@dataclass(frozen=True)
class Job:
    root: Path  # the Zoo's -f
    algo: str
    env: str
    seed: int  # also the run's number
    arguments: tuple[str, ...]
    config: tuple[str, bytes] | None = None  # a -conf file's suffix and content, as workers may not have the file
    episodes: int = 20  # on which the final model is scored

    @property
    def folder(self) -> Path:
        return self.root / self.algo / f"{self.env.replace('/', '-')}_{self.seed}"

    def result(self) -> dict[str, Any] | None:
        """The last file that a job writes."""
        path = self.folder / "result.json"
        return json.loads(path.read_text()) if path.exists() else None

    def check_folder(self) -> None:
        """Refuse a folder with another run's work in it."""
        is_spare = (self.folder / "job.json").exists() and not any(self.folder.glob("*/config.yml"))  # never trained
        if self.folder.exists() and not (self._owns_folder() or is_spare):
            raise FileExistsError(
                f"{self.folder} holds a run with other settings. Repeat its command, or choose another folder with -f."
            )

    def claim_folder(self) -> None:
        self.check_folder()
        if self.folder.exists() and not self._owns_folder():  # or the job would resume the old settings
            shutil.rmtree(self.folder)
        with atomic_write(self.folder / "job.json") as file:
            file.write(json.dumps(self._record()).encode())

    def _owns_folder(self) -> bool:
        record = self.folder / "job.json"
        return record.exists() and json.loads(record.read_text()) == self._record()

    def _record(self) -> dict[str, object]:
        config = self.config and zlib.crc32(self.config[1])
        return {"arguments": list(self.arguments), "config": config, "episodes": self.episodes}
