"""The driver's side of a job: handing it to Ray, keeping its files, and handing it over again if it is lost."""

import errno
import os
import pickle
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

from sb3_ndqn.callbacks.signals import STOP_SIGNALS
from sb3_ndqn.distributed.jobs import worker
from sb3_ndqn.distributed.jobs.jobs import Job
from sb3_ndqn.persistence.atomic import atomic_write, remove_partial_files

_ATTEMPTS = 5
_MESSAGES_IN_FLIGHT = 8
_SIGNALLED = tuple(128 + number for number in STOP_SIGNALS)  # how a run exits once it has written its snapshot
_BAD_FLAG = 2  # how the Zoo's parser exits
_SECONDS_FOR_A_LOCK = 30
# A node that joined late was never asked whether it has the packages.
_MACHINE_FAULTS = (os.strerror(errno.ENOSPC), "No module named", "not found in gym registry", "DependencyNotInstalled")


class Status(NamedTuple):
    state: Literal["waiting", "running", "done", "failed", "stopped"]
    note: str = ""
    is_blameless: bool = False  # the job failed for a fault of its machine or of the command, and not of its settings


class _Stopped(Exception):
    """The job is no longer wanted."""


class Runner:
    """Runs jobs with these resources. A job works `in_place` if its node sees the driver's folders."""

    def __init__(self, cpus: int, gpus: float, threads: int, in_place: bool) -> None:
        import ray  # only now, as a private Ray must first be told to keep to loopback

        ray.cloudpickle.register_pickle_by_value(worker)
        self._ray: Any = ray
        options = {"max_retries": 0, "_generator_backpressure_num_objects": _MESSAGES_IN_FLIGHT}
        self._task = self._ray.remote(num_cpus=cpus, num_gpus=gpus, **options)(worker.run_job)
        self._variables = {"OMP_NUM_THREADS": str(threads)} | ({} if gpus else {"CUDA_VISIBLE_DEVICES": ""})
        self._in_place = in_place
        self.statuses: dict[Job, Status] = {}
        self.stopping = threading.Event()

    def run(self, jobs: list[Job], should_stop: Callable[[], bool] = lambda: False) -> list[Status]:
        """Return when each job is done, has failed, or was stopped. Those that are done already are not run."""
        for job in jobs:
            job.claim_folder()
            self.statuses[job] = Status("waiting" if job.result() is None else "done")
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
        for _ in range(_ATTEMPTS):
            if self.statuses[job].state != "waiting":
                return
            status = self._status_after_attempt(job, should_stop)
            self.statuses[job] = status if job.result() is None else Status("done")
        if self.statuses[job].state == "waiting":
            self.statuses[job] = Status("failed", status.note)

    def _status_after_attempt(self, job: Job, should_stop: Callable[[], bool]) -> Status:
        """Try the job once, and return what that means unless it has left a result."""
        try:
            code = self._attempt(job, should_stop)
            if code < 0 or code in _SIGNALLED:
                return Status("waiting", f"ended by signal {abs(code) % 128}")
            note = (job.folder / "output.log").read_bytes().strip().rpartition(b"\n")[2].decode()
        except _Stopped:
            return Status("stopped")
        except (self._ray.exceptions.RayTaskError, OSError, UnicodeError) as error:
            return Status("failed", str(error).strip().rpartition("\n")[2], is_blameless=True)
        except self._ray.exceptions.RayError as error:
            return Status("waiting", f"lost its worker ({type(error).__name__})")
        if code == worker.TRY_LATER:
            self.stopping.wait(_SECONDS_FOR_A_LOCK)
            return Status("waiting", note)
        return Status("failed", note, code == _BAD_FLAG or any(fault in note for fault in _MACHINE_FAULTS))

    def _attempt(self, job: Job, should_stop: Callable[[], bool]) -> int:
        """Keep the job's folder as its worker reports it, and return its exit code."""
        upload = None if self._in_place else self._upload(job.folder)
        stream = self._task.remote(pickle.dumps(job), str(job.folder), os.getcwd(), self._variables, upload)
        messages = self._messages(stream, should_stop)
        try:
            while True:
                match next(messages):
                    case "started", host:
                        self.statuses[job] = Status("running", host)
                    case "file", name:
                        with atomic_write(_inside(job.folder, name)) as file:
                            file.writelines(iter(lambda: next(messages)[1], b""))
                    case "gone", name:
                        _inside(job.folder, name).unlink(missing_ok=True)
                    case "exit", code:
                        return code
        except BaseException:
            self._ray.cancel(stream)
            raise

    def _messages(self, stream: Any, should_stop: Callable[[], bool]) -> Iterator[worker.Message]:
        while not (self.stopping.is_set() or should_stop()):
            if self._ray.wait([stream], timeout=1)[0]:
                yield self._ray.get(next(stream))
        raise _Stopped

    def _upload(self, folder: Path) -> dict[str, list[Any]]:
        for place in (folder, folder / "snapshots"):
            remove_partial_files(place)
        files = {}
        for name in worker.listing(folder):
            with (folder / name).open("rb") as file:
                files[name] = [self._ray.put(chunk) for chunk in iter(partial(file.read, worker.CHUNK_BYTES), b"")]
        return files


def _inside(folder: Path, name: str) -> Path:
    if not (folder / name).resolve().is_relative_to(folder.resolve()):
        raise OSError(f"A worker sent {name!r}, which lies outside its run.")
    return folder / name
