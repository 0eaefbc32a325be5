"""Keeping the rows of Monitor files in a snapshot, as building the env again empties those files."""

import codecs
import re
import time
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

from stable_baselines3.common.monitor import ResultsWriter

from sb3_ndqn.aliases import StateDict
from sb3_ndqn.log_failures import forgive


def dump_monitors(layers: list[Any]) -> list[StateDict]:
    """Return the path, the bytes and the clock of each Monitor file that these layers write."""
    return [
        {"path": (path := writer.file_handler.name), "content": _read(path), "seconds": time.time() - layer.t_start}
        for layer, writer in _monitors(layers)
    ]


def reread_monitors(states: list[StateDict], seconds_later: float) -> list[StateDict]:
    """Bring what `dump_monitors` gave up to date, without the envs."""
    return [state | {"content": _read(state["path"]), "seconds": state["seconds"] + seconds_later} for state in states]


def forgive_writers(layers: list[Any]) -> None:
    """Make a Monitor file that cannot be written a warning."""
    for _, writer in _monitors(layers):
        forgive(writer, writer.file_handler.name, "write_row", "close")


def load_monitors(layers: list[Any], states: list[StateDict]) -> None:
    """Write the files again as they were. One that someone had deleted keeps its new header."""
    for (layer, writer), state in zip(_monitors(layers), states, strict=False):
        layer.t_start = time.time() - state["seconds"]  # the time of later rows leaves out the pause
        content = state["content"].removeprefix(codecs.BOM_UTF8)  # which SB3 cannot read
        file: Any = writer.file_handler
        if "a" in file.mode or _has_header_of(writer, content):  # a Monitor that appends writes no header
            file.seek(0)
            file.truncate()
            file.buffer.write(content and content.rstrip(b"\r\n") + b"\r\n")
            file.flush()
        elif content:
            with open(f"{file.name}.old", "ab") as aside:
                aside.write(state["content"])
            warnings.warn(f"{file.name} had other columns. Its rows are kept in {aside.name}.", stacklevel=1)


def _has_header_of(writer: ResultsWriter, content: bytes) -> bool:
    """Tell whether the writer's rows can follow this content, in a file that SB3 can read."""
    header = re.match(rb"#\{.*\}\s*\n(.*)", content)
    return header is not None and header[1].strip().replace(b'"', b"") == ",".join(writer.logger.fieldnames).encode()


def _monitors(layers: list[Any]) -> list[tuple[Any, ResultsWriter]]:
    return [
        (layer, writer)
        for layer in layers
        for writer in vars(layer).get("results_writers", [vars(layer).get("results_writer")])
        if isinstance(writer, ResultsWriter)
    ]


def _read(path: str) -> bytes:
    with suppress(OSError):  # deleting a log must not cost the run its snapshots
        return Path(path).read_bytes()
    return b""
