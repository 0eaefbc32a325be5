"""Where updates run: between env steps, or on a thread beside them."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

import torch as th

from sb3_ndqn.learning.learner import Afterwards, Learner, Update


class InlineRunner:
    updates_ahead = 1
    _pending: Future[list[Afterwards]] | None = None

    @property
    def is_busy(self) -> bool:
        return self._pending is not None

    @contextmanager
    def running(self) -> Iterator[None]:
        """Encloses a call of `learn`."""
        yield

    def start(self, updates: list[Update]) -> None:
        """What they leave to do is done on the caller's thread, at a moment that timing does not decide."""
        _call(_take(updates))

    def wait(self) -> None:
        """Return once no update is touching the online network."""


class ParallelRunner(InlineRunner):
    """One rollout's updates run while the next rollout is collected and its batches are prepared.

    Each side waits for the other once per rollout, which holds the replay ratio. Acting uses a copy of the weights
    from before those updates, so what is learnt does not depend on which thread is quicker.
    """

    updates_ahead = 16  # bounds the memory that decoded batches take

    def __init__(self, learner: Learner) -> None:
        self._learner = learner
        self._pool: ThreadPoolExecutor | None = None
        self._afterwards: list[Afterwards] = []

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
            self._pool, self._pending, self._afterwards = None, None, []
            self._learner.unpublish()
            th.set_num_threads(threads)

    def start(self, updates: list[Update]) -> None:
        self._finish()
        self._learner.publish()
        if self._pool is None:
            self._afterwards = _take(updates)
        else:
            self._pending = self._pool.submit(_take, updates)

    def wait(self) -> None:
        if self._pending is not None:
            self._afterwards, self._pending = self._pending.result(), None

    def _finish(self) -> None:
        self.wait()
        _call(self._afterwards)
        self._afterwards = []


def _take(updates: list[Update]) -> list[Afterwards]:
    return [afterwards for update in updates if (afterwards := update()) is not None]


def _call(functions: list[Callable[[], None]]) -> None:
    for function in functions:
        function()


def _limit_threads(count: int) -> None:
    th.get_num_threads()  # a thread's first use of torch would reset the limit
    th.set_num_threads(count)
