"""The driver's side of a job: handing it to Ray, keeping its files, and handing it over again if it is lost."""

import errno
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import ray

from sb3_ndqn.callbacks.signals import STOP_SIGNALS
from sb3_ndqn.distributed.jobs import worker
from sb3_ndqn.distributed.jobs.engine import Resources
from sb3_ndqn.distributed.jobs.jobs import Job
from sb3_ndqn.persistence.atomic import atomic_write, remove_partial_files

_ATTEMPTS = 5
_MESSAGES_IN_FLIGHT = 8
_SIGNALLED = tuple(128 + number for number in STOP_SIGNALS)  # how a run exits once it has written its snapshot
_SECONDS_FOR_A_LOCK = 30
# A node that joined late was never asked whether it has the packages.
_MACHINE_FAULTS = (os.strerror(errno.ENOSPC), "No module named", "not found in gym registry", "DependencyNotInstalled")


@dataclass
class Status:
    state: str = "waiting"  # or running, done, failed, stopped
    note: str = ""
    is_machine_fault: bool = False


class _Stopped(Exception):
    pass


class Runner:
    def __init__(self, resources: Resources, in_place: bool) -> None:
        ray.cloudpickle.register_pickle_by_value(worker)
        options: dict[str, Any] = {"num_cpus": resources.cpus, "num_gpus": resources.gpus, "max_retries": 0}
        options["_generator_backpressure_num_objects"] = _MESSAGES_IN_FLIGHT
        self._task: Any = ray.remote(**options)(worker.run_job)
        self._resources, self._in_place = resources, in_place
        self.statuses: dict[Job, Status] = {}
        self.stopping = threading.Event()

    def run(self, jobs: list[Job], should_stop: Callable[[], bool] = lambda: False) -> list[Status]:
        """Returns when each is done, has failed, or was stopped. Those that are done already are not run."""
        for job in jobs:
            job.claim_folder()
            self.statuses[job] = Status("done") if job.result() is not None else Status()
        # These threads only listen. Ray decides what runs when, and where.
        self.each_on_a_thread([partial(self._see_through, job, should_stop) for job in jobs], len(jobs))
        return [self.statuses[job] for job in jobs]

    def each_on_a_thread(self, calls: list[Callable[[], None]], threads: int) -> None:
        with ThreadPoolExecutor(max(threads, 1)) as pool:
            try:
                for future in [pool.submit(call) for call in calls]:
                    future.result()
            except BaseException:
                self.stopping.set()
                raise

    def _see_through(self, job: Job, should_stop: Callable[[], bool]) -> None:
        status = self.statuses[job]
        for _ in range(_ATTEMPTS):
            if job.result() is not None:
                break
            try:
                code = self._attempt(job, status, should_stop)
            except _Stopped:
                status.state, status.note = "stopped", ""
                return
            except (ray.exceptions.RayTaskError, OSError) as error:
                status.note, status.is_machine_fault = _last_line(str(error)), True
                break
            except ray.exceptions.RayError as error:
                status.state, status.note = "waiting", f"lost its worker ({type(error).__name__})"
                continue
            if code < 0 or code in _SIGNALLED:
                status.state, status.note = "waiting", f"ended by signal {abs(code) % 128}"
                continue
            status.note = _last_line((job.folder / "output.log").read_text(errors="replace"))
            status.is_machine_fault = any(fault in status.note for fault in _MACHINE_FAULTS)
            if code != worker.TRY_LATER:
                break
            self.stopping.wait(_SECONDS_FOR_A_LOCK)
        status.state, status.note = ("failed", status.note) if job.result() is None else ("done", "")

    def _attempt(self, job: Job, status: Status, should_stop: Callable[[], bool]) -> int:
        spec = {name: getattr(job, name) for name in ("algo", "env", "seed", "arguments", "config", "episodes")}
        spec |= self._resources._asdict() | {"folder": str(job.folder), "cwd": os.getcwd()}
        messages = self._messages(self._task.remote(spec, None if self._in_place else _upload(job.folder)), should_stop)
        for kind, *details in messages:
            if kind == "started":
                status.state, status.note = "running", details[0]
            elif kind == "file":
                with atomic_write(_inside(job.folder, details[0])) as file:
                    while chunk := next(messages)[1]:
                        file.write(chunk)
            elif kind == "gone":
                _inside(job.folder, details[0]).unlink(missing_ok=True)
            elif kind == "exit":
                code = details[0]
        return code

    def _messages(self, stream: Any, should_stop: Callable[[], bool]) -> Iterator[worker.Message]:
        has_ended = False
        try:
            while not has_ended:
                if self.stopping.is_set() or should_stop():
                    raise _Stopped
                if ray.wait([stream], timeout=1)[0]:
                    message = ray.get(next(stream))
                    has_ended = message[0] == "exit"
                    yield message
        finally:
            if not has_ended:
                ray.cancel(stream)


def _upload(folder: Path) -> dict[str, list[Any]]:
    for place in (folder, folder / "snapshots"):
        remove_partial_files(place)
    files = {}
    for name in worker.listing(folder):
        with (folder / name).open("rb") as file:
            files[name] = [ray.put(chunk) for chunk in iter(partial(file.read, worker.CHUNK_BYTES), b"")]
    return files


def _inside(folder: Path, name: str) -> Path:
    if not (folder / name).resolve().is_relative_to(folder.resolve()):
        raise OSError(f"A worker sent {name!r}, which lies outside its run.")
    return folder / name


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]
