"""Lending a thread to another thread's kernels, for as long as it has to wait for them.

That is usually the main thread, where Ctrl-C may strike between any two lines. So an offer has only locks that are
written in C: a `Future` or a `Condition` could be left locked, and the other thread would wait for ever.
"""

from collections.abc import Callable
from concurrent.futures import Future
from contextvars import ContextVar
from queue import SimpleQueue
from threading import Lock, RLock
from typing import Any


class Offer:
    """A call that the spare thread may never come to. It has the two methods of a `Future` that a team needs."""

    def __init__(self, call: Callable[[], None]) -> None:
        self._call = call
        self._claim, self._under_way = Lock(), Lock()
        self._error: Exception | None = None

    def take(self) -> None:
        """Make the call, unless it was cancelled."""
        with self._under_way:
            try:
                if self._claim.acquire(blocking=False):
                    self._call()
            except Exception as error:
                self._error = error
                raise  # here too, as it may have come from a signal's handler

    def cancel(self) -> bool:
        """Keep the call from beginning. Return False if it is too late for that."""
        return self._claim.acquire(blocking=False)

    def exception(self) -> Exception | None:
        """Wait for a call that has begun, and return its error."""
        with self._under_way:
            return self._error


class SpareThread:
    """Stands for a thread that has work of its own, and takes offers only while it waits."""

    def __init__(self) -> None:
        self._listening = RLock()  # a second listener could take the news that the first waits for
        self._news: SimpleQueue[Offer | Future[Any]] = SimpleQueue()  # of an offer, or of the end of a job

    def borrow(self) -> None:
        """From now on, offer it a part in each large kernel that the calling thread runs."""
        BORROWED.set(self)

    def submit(self, call: Callable[[], None]) -> Offer:
        self._news.put(offer := Offer(call))
        return offer

    def work_until(self, job: Future[Any]) -> None:
        """Take offers until the job is done. Any thread may do so, and several take turns."""
        with self._listening:
            job.add_done_callback(self._news.put)
            while (news := self._news.get()) is not job:
                if isinstance(news, Offer):
                    news.take()


BORROWED: ContextVar[SpareThread | None] = ContextVar("spare thread", default=None)
