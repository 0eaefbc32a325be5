"""Where updates run: between env steps, or on a thread beside them."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

import torch as th

from sb3_ndqn.aliases import StateDict
from sb3_ndqn.devices import arrived
from sb3_ndqn.learning.learner import Learner, Report, Update
from sb3_ndqn.replay.replay import Replay
from sb3_ndqn.transition import Cells


class InlineRunner:
    updates_ahead = 1
    _pending: Future[list[Report]] | None = None

    @property
    def is_busy(self) -> bool:
        return self._pending is not None

    @contextmanager
    def running(self) -> Iterator[None]:
        """Encloses a call of `learn`."""
        yield

    def start(self, updates: list[Update], replay: Replay) -> None:
        """The replay hears of their errors on the caller's thread, at a moment that timing does not decide."""
        _tell(replay, _take(updates))

    def then(self, work: Callable[[], None]) -> None:
        """Do this where the updates run, as their last part."""
        work()

    def wait(self) -> None:
        """Return once no update is touching the online network."""

    def state_dict(self) -> StateDict:
        return {"reports": [], "published": {}}

    def load_state_dict(self, state: StateDict) -> None:
        pass


class LaggingRunner(InlineRunner):
    """For a GPU. The replay hears of an update's errors once the next is queued, so the device never runs dry."""

    def __init__(self) -> None:
        self._reports: list[Report] = []
        self._replay: Replay | None = None  # that they are for

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_reports": [Report(cells, arrived(errors)) for cells, errors in self._reports]}

    @contextmanager
    def running(self) -> Iterator[None]:
        try:
            yield
            self._finish()
        finally:
            self._replay, self._reports = None, []

    def start(self, updates: list[Update], replay: Replay) -> None:
        reports = _take(updates)
        self._replay = self._replay or replay
        self._finish()
        self._replay, self._reports = replay, reports

    def state_dict(self) -> StateDict:
        """What is on its way to the replay."""
        self.wait()
        return super().state_dict() | {"reports": [[*cells, arrived(errors)] for cells, errors in self._reports]}

    def load_state_dict(self, state: StateDict) -> None:
        self._replay = None
        self._reports = [Report(Cells(*cells), errors) for *cells, errors in state["reports"]]

    def _finish(self) -> None:
        self.wait()
        if self._replay is not None:
            _tell(self._replay, self._reports)
        self._reports = []


class ParallelRunner(LaggingRunner):
    """One rollout's updates run while the next rollout is collected and its batches are prepared.

    Each side waits for the other once per rollout, which holds the replay ratio. Acting uses a copy of the weights
    from before those updates, so what is learnt does not depend on which thread is quicker.
    """

    updates_ahead = 16  # bounds the memory that decoded batches take

    def __init__(self, learner: Learner) -> None:
        super().__init__()
        self._learner = learner
        self._pool: ThreadPoolExecutor | None = None

    @contextmanager
    def running(self) -> Iterator[None]:
        threads = th.get_num_threads()
        self._learner.unpublish()
        try:
            if threads > 1:  # with one, the same work is done in turn
                self._pool = ThreadPoolExecutor(1, "ndqn-learner")
                self._pool.submit(_limit_threads, threads - 1).result()
                _limit_threads(1)
            yield
            self._finish()
        finally:
            if self._pool is not None:
                self._pool.shutdown()
            self._pool, self._pending, self._replay, self._reports = None, None, None, []
            self._learner.unpublish()
            th.set_num_threads(threads)

    def start(self, updates: list[Update], replay: Replay) -> None:
        self._replay = replay
        self._finish()
        self._learner.publish()
        if self._pool is None:
            self._reports = _take(updates)
        else:
            self._pending = self._pool.submit(_take, updates)

    def then(self, work: Callable[[], None]) -> None:
        if self._pool is None or self._pending is None:
            work()
        else:
            self._pending = self._pool.submit(_after, self._pending, work)

    def wait(self) -> None:
        if self._pending is not None:
            self._reports, self._pending = self._pending.result(), None

    def state_dict(self) -> StateDict:
        """What is on its way between the two sides."""
        self.wait()
        return super().state_dict() | {"published": self._learner.state_dict()}

    def load_state_dict(self, state: StateDict) -> None:
        self._learner.load_state_dict(state["published"])
        super().load_state_dict(state)


def _take(updates: list[Update]) -> list[Report]:
    return [report for update in updates if (report := update()) is not None]


def _after(updates: Future[list[Report]], work: Callable[[], None]) -> list[Report]:
    reports = updates.result()
    work()
    return reports


def _tell(replay: Replay, reports: list[Report]) -> None:
    for cells, errors in reports:
        replay.reprioritise(cells, arrived(errors))


def _limit_threads(count: int) -> None:
    th.get_num_threads()  # a thread's first use of torch would reset the limit
    th.set_num_threads(count)
