"""A job is one ordinary Zoo run, in a folder that is known beforehand."""

import json
import shutil
import zlib
from pathlib import Path
from typing import Any, NamedTuple

from sb3_ndqn.persistence.atomic import atomic_write


class Job(NamedTuple):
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
        """Read result.json, the last file that a job writes."""
        return self._read("result.json")

    def check_folder(self) -> None:
        """Refuse a folder with another run's work in it."""
        record = self._read("job.json")
        is_spare = record is not None and not any(self.folder.glob("*/config.yml"))  # its job never trained
        if self.folder.exists() and record != self._record() and not is_spare:
            raise FileExistsError(
                f"{self.folder} holds a run with other settings. Repeat its command, or choose another folder with -f."
            )

    def claim_folder(self) -> None:
        self.check_folder()
        if self._read("job.json") not in (None, self._record()):  # or the job would resume the old settings
            shutil.rmtree(self.folder)
        with atomic_write(self.folder / "job.json") as file:
            file.write(json.dumps(self._record()).encode())

    def _read(self, name: str) -> dict[str, Any] | None:
        return json.loads((self.folder / name).read_bytes()) if (self.folder / name).exists() else None

    def _record(self) -> dict[str, object]:
        config = self.config and zlib.crc32(self.config[1])
        return {"arguments": list(self.arguments), "config": config, "episodes": self.episodes}
