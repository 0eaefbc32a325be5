"""The tasks that Ray runs. They are sent by value and import nothing of ours, so a worker starts at once."""

import json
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
CHECK_ONLY = "--check"  # the launcher's flag
_LAUNCHER = ("-u", "-m", "sb3_ndqn.distributed.jobs.launcher")
_SECONDS_FOR_A_CHECK = 600
_SECONDS_BETWEEN_LOOKS = 2
_WAITING_PER_SENDING = 20
Message = tuple[Any, ...]
ConfigFile = tuple[str, bytes] | None  # its suffix and content


def run_job(spec: dict[str, Any], upload: dict[str, list[Any]] | None) -> Iterator[Message]:
    """Yields "started", then "file", "chunk", "gone" and "alive" messages, and last "exit".

    :param upload: The driver's files of the run. With None the disk is shared, and the job works in place.
    """
    import ray

    yield "started", socket.gethostname()
    with tempfile.TemporaryDirectory(prefix="ndqn-job-") as scratch:
        folder = Path(spec["folder"]) if upload is None else Path(scratch, *Path(spec["folder"]).parts[-2:])
        for name, chunks in (upload or {}).items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with (folder / name).open("wb") as file:
                file.writelines(ray.get(chunk) for chunk in chunks)
        sent, process = listing(folder), _start(spec, folder, Path(scratch))
        try:
            pause, code = 0.0, None
            while code is None:
                with suppress(subprocess.TimeoutExpired):
                    code = process.wait(max(pause, _SECONDS_BETWEEN_LOOKS))
                began = time.monotonic()
                if upload is not None:
                    yield from _changes(folder, sent)
                pause = _WAITING_PER_SENDING * (time.monotonic() - began)
                yield ("alive",) if code is None else ("exit", code)
        finally:
            process.kill()
            process.wait()


def find_obstacle(jobs: list[tuple[str, str, tuple[str, ...], ConfigFile]], cwd: str) -> str | None:
    """Why this node could not start one of the jobs, each an algorithm, an env, arguments and a -conf file."""
    with tempfile.TemporaryDirectory(prefix="ndqn-check-") as scratch:
        commands = [
            (algo, env, [*arguments, *_config_flag(config, Path(scratch, f"config{number}"))])
            for number, (algo, env, arguments, config) in enumerate(jobs)
        ]
        check = subprocess.run(
            [sys.executable, *_LAUNCHER, CHECK_ONLY],
            input=json.dumps(commands).encode(),
            capture_output=True,
            cwd=cwd if os.path.isdir(cwd) else None,
            timeout=_SECONDS_FOR_A_CHECK,
        )
    last_line = check.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    return (last_line or f"exit code {check.returncode}") if check.returncode else None


def _config_flag(config: ConfigFile, stem: Path) -> list[str]:
    if config is None:
        return []
    (path := Path(f"{stem}{config[0]}")).write_bytes(config[1])
    return ["-conf", str(path)]


def _start(spec: dict[str, Any], folder: Path, scratch: Path) -> subprocess.Popen:
    arguments = [
        *spec["arguments"],
        "--num-threads",
        spec["threads"],
        *_config_flag(spec["config"], scratch / "config"),
    ]
    launcher = [sys.executable, *_LAUNCHER]
    command = [*launcher, folder, spec["algo"], spec["env"], spec["seed"], spec["episodes"], *arguments]
    variables = (
        os.environ | {"OMP_NUM_THREADS": str(spec["threads"])} | ({} if spec["gpus"] else {"CUDA_VISIBLE_DEVICES": ""})
    )
    variables.pop("RAY_ADDRESS", None)  # a job's actors would wait for the CPUs that other jobs hold
    with (folder / "output.log").open("ab") as log:
        return subprocess.Popen(
            list(map(str, command)),
            stdin=subprocess.PIPE,  # the launcher ends when this closes, however the worker dies
            stdout=log,
            stderr=subprocess.STDOUT,
            cwd=spec["cwd"] if os.path.isdir(spec["cwd"]) else None,
            env=variables,
            start_new_session=True,  # Ctrl-C would make the Zoo save another algorithm's run as if it had finished
        )


def listing(folder: Path) -> dict[str, tuple[int, int]]:
    """Each file's size and time. Hidden ones are locks, or still being written."""
    found = {}
    for path in folder.rglob("[!.]*"):
        with suppress(FileNotFoundError):
            if path.is_file():
                found[path.relative_to(folder).as_posix()] = (status := path.stat()).st_size, status.st_mtime_ns
    return found


def _changes(folder: Path, sent: dict[str, tuple[int, int]]) -> Iterator[Message]:
    """A file that vouches for others follows them, and an old snapshot goes only after a newer has arrived."""
    present = listing(folder)
    for name in sorted(
        present,
        key=lambda name: (name == "result.json", name in ("snapshots/finished", "trained"), "snapshots/" in name),
    ):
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
