"""The driver's side of a job: handing it to Ray, keeping its files, and handing it over again if it is lost."""

import errno
import os
import pickle
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

from sb3_ndqn.callbacks.signals import STOP_SIGNALS
from sb3_ndqn.distributed.jobs import task
from sb3_ndqn.distributed.jobs.cluster import Cluster
from sb3_ndqn.distributed.jobs.jobs import Job
from sb3_ndqn.distributed.ray_nodes import last_line
from sb3_ndqn.persistence.atomic import atomic_write, remove_partial_files

_ATTEMPTS = 5
_MESSAGES_IN_FLIGHT = 8
_BAD_FLAG = 2  # how the Zoo's parser exits
_SECONDS_FOR_A_LOCK = 30
# A node that joined late was never asked whether it has the packages.
_MACHINE_FAULTS = (os.strerror(errno.ENOSPC), "No module named", "not found in gym registry", "DependencyNotInstalled")


class Ending(NamedTuple):
    """How an attempt at a job ended. A job is "blocked" by a fault of its machine or of the command."""

    state: Literal["done", "failed", "blocked", "stopped", "lost"]
    note: str = ""


class _Stopped(Exception):
    """The job is no longer wanted."""


class Runner:
    """Runs jobs on the Ray that is connected, and prints when each starts and ends."""

    def __init__(self, cluster: Cluster) -> None:
        import ray  # only now, as a private Ray must first be told to keep to loopback

        ray.cloudpickle.register_pickle_by_value(task)
        self._ray: Any = ray
        options = {"max_retries": 0, "_generator_backpressure_num_objects": _MESSAGES_IN_FLIGHT}
        self._task = self._ray.remote(num_cpus=cluster.cpus, num_gpus=cluster.gpus, **options)(task.run_job)
        self._variables = {"OMP_NUM_THREADS": str(cluster.threads or cluster.cpus), "PYTHONIOENCODING": "utf-8"}
        self._variables["RAY_ADDRESS"] = "local"  # on the cluster, a job's actors would wait for other jobs' CPUs
        if not cluster.gpus:
            self._variables["CUDA_VISIBLE_DEVICES"] = ""
        self._shares_disk = cluster.address is None or cluster.shared_storage
        self.stopping = threading.Event()

    def run(self, jobs: list[Job], should_stop: Callable[[], bool] = lambda: False) -> list[Ending]:
        """Return when each job is done, has failed, or was stopped. Those that are done already are not run."""
        for job in jobs:
            job.claim_folder()
        # These threads only listen. Ray decides what runs when, and where.
        return self.map_on_threads(partial(self._see_through, should_stop), jobs, len(jobs))

    def map_on_threads(self, function: Callable[[Any], Any], items: Sequence[object], threads: int) -> list[Any]:
        """Apply the function to each item. An error or Ctrl-C stops all jobs."""
        with ThreadPoolExecutor(max(threads, 1)) as pool:
            try:
                return list(pool.map(function, items))
            except BaseException:
                self.stopping.set()
                raise

    def _see_through(self, should_stop: Callable[[], bool], job: Job) -> Ending:
        if job.result() is not None:
            return Ending("done")
        for _ in range(_ATTEMPTS):
            ending = self._ending_without_result(job, should_stop)
            if (result := job.result()) is not None:
                ending = Ending("done", f"with {result['mean']:.1f} after {result['seconds'] / 60:.1f} minutes")
            _tell(job, *ending)
            if ending.state != "lost":
                return ending
        return Ending("failed", ending.note)

    def _ending_without_result(self, job: Job, should_stop: Callable[[], bool]) -> Ending:
        """Try the job once, and return what that means unless it has left a result."""
        try:
            code = self._attempt(job, should_stop)
            if code < 0 or code - 128 in STOP_SIGNALS:  # the second is how a run exits after its last snapshot
                return Ending("lost", f"ended by signal {abs(code) % 128}")
            note = (job.folder / "output.log").read_bytes().strip().rpartition(b"\n")[2].decode()
        except _Stopped:
            return Ending("stopped")
        except (self._ray.exceptions.RayTaskError, OSError, UnicodeError) as error:
            return Ending("blocked", last_line(error))
        except self._ray.exceptions.RayError as error:
            return Ending("lost", f"its worker has gone ({type(error).__name__})")
        if code == task.TRY_LATER:
            self.stopping.wait(_SECONDS_FOR_A_LOCK)
            return Ending("lost", note)
        is_blocked = code == _BAD_FLAG or any(fault in note for fault in _MACHINE_FAULTS)
        return Ending("blocked" if is_blocked else "failed", note)

    def _attempt(self, job: Job, should_stop: Callable[[], bool]) -> int:
        """Keep the job's folder as its worker reports it, and return its exit code."""
        upload = None if self._shares_disk else self._upload(job.folder)
        stream = self._task.remote(pickle.dumps(job), str(job.folder), os.getcwd(), self._variables, upload)
        messages = self._messages(stream, should_stop)
        try:
            while True:
                match next(messages):
                    case "started", host:
                        _tell(job, "running", f"on {host}")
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

    def _messages(self, stream: Any, should_stop: Callable[[], bool]) -> Iterator[task.Message]:
        while not (self.stopping.is_set() or should_stop()):
            if self._ray.wait([stream], timeout=1)[0]:
                yield self._ray.get(next(stream))
        raise _Stopped

    def _upload(self, folder: Path) -> dict[str, list[Any]]:
        for place in (folder, folder / "snapshots"):
            remove_partial_files(place)
        files = {}
        for name in task.listing(folder):
            with (folder / name).open("rb") as file:
                files[name] = [self._ray.put(chunk) for chunk in iter(partial(file.read, task.CHUNK_BYTES), b"")]
        return files


def _tell(job: Job, state: str, note: str) -> None:
    print(f"{state:8}{job.folder}  {note}\n", end="", flush=True)  # one write, as many threads print


def _inside(folder: Path, name: str) -> Path:
    if not (folder / name).resolve().is_relative_to(folder.resolve()):
        raise OSError(f"A worker sent {name!r}, which lies outside its run.")
    return folder / name
