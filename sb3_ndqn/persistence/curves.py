"""Taking a run's TensorBoard curves back to a snapshot, so that no point is lost or doubled."""

import os
import time
import zlib
from pathlib import Path
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.logger import TensorBoardOutputFormat

from sb3_ndqn.aliases import StateDict


class Curves:
    """The event files of one run. Other runs may have files in the same folder, as with the Zoo's `-i`."""

    def __init__(self, model: BaseAlgorithm) -> None:
        self._logger = model.logger
        outputs: Any = (each for each in model.logger.output_formats if isinstance(each, TensorBoardOutputFormat))
        self._output: Any = next(outputs, None)
        # Later files of the run are known by a suffix that is derived from the name of its first.
        self._first = Path(self._output.writer.file_writer.event_writer._file_name if self._output else "")

    def state_dict(self) -> StateDict:
        """Return the sizes of the event files, and the values that the logger has yet to write."""
        values, excluded = self._logger.name_to_value, self._logger.name_to_excluded
        unwritten = [[key, value, excluded[key]] for key, value in values.items() if isinstance(value, int | float)]
        if self._output is None:
            return {"unwritten": unwritten, "folder": None, "first": None, "sizes": {}}
        sizes = {path.name: path.stat().st_size for path in self._files()}
        return {"unwritten": unwritten, "folder": self._first.parent.name, "first": self._first.name, "sizes": sizes}

    def load_state_dict(self, state: StateDict) -> None:
        """Cut the earlier run's files back to those sizes, and go on in its folder."""
        for key, value, excluded in state["unwritten"]:
            self._logger.record(key, value, excluded)
        if self._output is None or state["folder"] is None:
            return
        writer, fresh = self._output.writer, self._first  # `learn` has just opened them
        writer.close()
        fresh.unlink()
        if not any(fresh.parent.iterdir()):
            fresh.parent.rmdir()
        self._first = fresh.parent.with_name(state["folder"]) / state["first"]
        for path in self._files():
            os.truncate(path, min(state["sizes"].get(path.name, 0), path.stat().st_size))
        self._outlast_newest_file()
        # Callbacks may already hold the output, so only its writer is replaced.
        self._logger.dir = str(self._first.parent)
        self._output.writer = type(writer)(self._logger.dir, filename_suffix=self._suffix())

    def _outlast_newest_file(self) -> None:
        """Wait for a new second. TensorBoard reads files by their names, which show the order only to the second."""
        opened = max((int(path.name.split(".")[3]) for path in self._files()), default=0)
        time.sleep(min(max(opened + 1 - time.time(), 0), 1))

    def _suffix(self) -> str:
        return f".resumes-{zlib.crc32(self._first.name.encode()):08x}"

    def _files(self) -> list[Path]:
        return [path for path in (self._first, *self._first.parent.glob(f"*{self._suffix()}")) if path.exists()]
