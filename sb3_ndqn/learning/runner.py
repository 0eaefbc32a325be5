"""Where and when updates run: between env steps, or on a thread beside them."""

from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from contextlib import contextmanager
from typing import NamedTuple, cast

import numpy as np
import torch as th

from sb3_ndqn.acting.weights import PlayingWeights
from sb3_ndqn.aliases import StateDict
from sb3_ndqn.cores import leave_a_core_free
from sb3_ndqn.devices import Download, arrived
from sb3_ndqn.native.spare_thread import SpareThread
from sb3_ndqn.replay.replay import Replay
from sb3_ndqn.transition import Cells


class Report(NamedTuple):
    """An update's errors, on their way to the sampler."""

    cells: Cells
    errors: np.ndarray | Download


Job = Callable[[], Report | None]  # takes one or more updates whose batches have been drawn


class Runner:
    """Runs jobs, and tells the replay of their errors on the caller's thread, at a moment that timing does not decide.

    If it `lags`, the replay hears of them once the next jobs are queued, so that a GPU never runs dry.
    If it is `parallel`, one rollout's jobs run while the next rollout is played and its batches are drawn. Acting then
    uses a copy of the weights from before those jobs, so what is learnt does not depend on which thread is quicker.
    """

    def __init__(self, weights: PlayingWeights, parallel: bool, lags: bool) -> None:
        self.jobs_ahead = 16 if parallel else 1  # bounds the memory that decoded batches take
        self.pending: list[futures.Future[list[Report]]] = []
        self._weights, self._parallel, self._lags = weights, parallel, lags or parallel
        self._pool: futures.ThreadPoolExecutor | None = None
        self._waiter: SpareThread | None = None
        self._reports: list[Report] = []
        self._replay: Replay | None = None  # that the reports are for

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_reports": [Report(cells, arrived(errors)) for cells, errors in self._reports]}

    @contextmanager
    def running(self) -> Iterator[None]:
        """Enclose a run. One within another, as `learn_offline` in the user's loop, shares the outer one's thread."""
        threads = th.get_num_threads()
        starts_thread = self._parallel and self._pool is None and threads > 1  # with one, the work is done in turn
        self._weights.release()
        try:
            if starts_thread:
                self._pool = futures.ThreadPoolExecutor(1, "ndqn-learner", leave_a_core_free)
                self._pool.submit(_limit_threads, threads - 1).result()
                self._waiter = SpareThread()
                self._pool.submit(self._waiter.borrow).result()
                _limit_threads(1)
            yield
            self._tell_replay()
        finally:
            futures.wait(self.pending)
            if starts_thread and self._pool is not None:
                self._pool.shutdown()
                self._pool = self._waiter = None
                th.set_num_threads(threads)
            self.pending, self._replay, self._reports = [], None, []
            self._weights.release()

    def start(self, jobs: list[Job], replay: Replay) -> None:
        self._replay = self._replay or replay
        if self._parallel:
            self._tell_replay()
            self._weights.hold()
            self.then(*jobs)
        elif self._lags:
            reports = _take(jobs)
            self._tell_replay()
            self._reports = reports
        else:
            self._replay, self._reports = replay, _take(jobs)
            self._tell_replay()
        self._replay = replay

    def then(self, *jobs: Job) -> None:
        """Run these jobs after those that were started, on the same thread."""
        if self._pool is None:
            self._reports += _take(jobs)
        else:
            self.pending.append(self._pool.submit(_take, jobs))

    def wait(self) -> None:
        """Return once the jobs have ended. Until then, the thread that plays takes part in their kernels."""
        while self.pending:
            cast(SpareThread, self._waiter).work_until(self.pending[0])
            self._reports += self.pending[0].result()
            del self.pending[0]

    def state_dict(self) -> StateDict:
        """Return what is on its way between the updates, the replay and acting."""
        self.wait()
        reports = [[*cells, arrived(errors)] for cells, errors in self._reports]
        return {"reports": reports, "published": self._weights.state_dict()}

    def load_state_dict(self, state: StateDict) -> None:
        self._weights.load_state_dict(state["published"] if self._parallel else {})
        self._replay = None
        self._reports = [Report(Cells(*cells), errors) for *cells, errors in state["reports"] if self._lags]

    def _tell_replay(self) -> None:
        self.wait()
        if self._replay is not None:
            for cells, errors in self._reports:
                self._replay.reprioritise(cells, arrived(errors))
        self._reports = []


def _take(jobs: Iterable[Job]) -> list[Report]:
    return [report for job in jobs if (report := job()) is not None]


def _limit_threads(count: int) -> None:
    th.get_num_threads()  # a thread's first use of torch would reset the limit
    th.set_num_threads(count)
