"""The task that Ray runs for a job. It is sent by value and imports nothing of ours, so it starts at once."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

CHUNK_BYTES = 2**24
TRY_LATER = 75  # a job's exit code
_LAUNCHER = (sys.executable, "-u", "-m", "sb3_ndqn.distributed.jobs.launcher")
_SECONDS_BETWEEN_LOOKS = 2
_WAITING_PER_SENDING = 20  # so that copying large files takes little of a job's time
Message = tuple[str, Any]


def run_job(
    job: bytes, place: str, cwd: str, variables: dict[str, str], upload: dict[str, list[Any]] | None
) -> Iterator[Message]:
    """Run the pickled job in a process. Yields "started", then "file", "chunk", "gone" and "alive", and last "exit".

    :param place: The run's folder on the driver
    :param upload: The files in that folder. With None the disk is shared, and the job works there.
    """
    import ray

    yield "started", socket.gethostname()
    with tempfile.TemporaryDirectory(prefix="ndqn-job-") as scratch:
        folder = Path(place) if upload is None else Path(scratch, *Path(place).parts[-2:])
        for name, chunks in (upload or {}).items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with (folder / name).open("wb") as file:
                file.writelines(ray.get(chunk) for chunk in chunks)
        sent = listing(folder)
        with (folder / "output.log").open("ab") as log:
            process: Any = subprocess.Popen(
                [*_LAUNCHER, scratch, folder.parents[1]],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                cwd=cwd if os.path.isdir(cwd) else None,
                env=os.environ | variables,
                start_new_session=True,  # Ctrl-C would make the Zoo save another algorithm's run as finished
            )
        try:
            process.stdin.write(job)
            process.stdin.flush()  # it stays open, so that the launcher ends when the worker does
            pause = 0.0
            while process.returncode is None:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(max(pause, _SECONDS_BETWEEN_LOOKS))
                began = time.monotonic()
                if upload is not None:
                    yield from _changes(folder, sent)
                pause = _WAITING_PER_SENDING * (time.monotonic() - began)
                yield "alive" if process.returncode is None else "exit", process.returncode
        finally:
            process.kill()
            process.wait()


def listing(folder: Path) -> dict[str, tuple[int, int]]:
    """Return each file's size and time. Hidden files are left out, as they are locks or still being written."""
    found = {}
    for path in folder.rglob("[!.]*"):
        with suppress(FileNotFoundError):
            if path.is_file():
                found[path.relative_to(folder).as_posix()] = (status := path.stat()).st_size, status.st_mtime_ns
    return found


def _changes(folder: Path, sent: dict[str, tuple[int, int]]) -> Iterator[Message]:
    """Send what has changed. A file that vouches for others follows them, and an old snapshot goes after the new."""
    present = listing(folder)
    marks = ("snapshots/finished", "trained")
    for name in sorted(present, key=lambda name: (name == "result.json", name in marks, "snapshots/" in name)):
        if sent.get(name) != present[name]:
            try:
                file = (folder / name).open("rb")
            except FileNotFoundError:  # a newer snapshot has replaced it, so nothing may go yet
                return
            with file:
                yield "file", name
                while chunk := file.read(CHUNK_BYTES):
                    yield "chunk", chunk
                yield "chunk", b""
            sent[name] = present[name]
    for name in sent.keys() - present.keys():
        yield "gone", name
        del sent[name]
