"""Lending a thread to another thread's kernels, for as long as it has to wait for them."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import ContextVar
from threading import Condition
from typing import Any

_Offer = tuple[Future[None], Callable[[], None]]


class SpareThread:
    """Stands for a thread that has work of its own, and takes the calls submitted here only while it waits."""

    def __init__(self) -> None:
        self._offers: deque[_Offer] = deque()
        self._changed = Condition()

    def borrow(self) -> None:
        """From now on, offer it a part in each large kernel that the calling thread runs."""
        BORROWED.set(self)

    def submit(self, call: Callable[[], None]) -> Future[None]:
        """Offer a call. It may never be taken, so cancel it before you wait for it."""
        future: Future[None] = Future()
        self._offers.append((future, call))
        self._wake()
        return future

    def work_until(self, awaited: Future[Any]) -> None:
        """Take calls on this thread, until `awaited` is done and none is left."""
        awaited.add_done_callback(lambda _: self._wake())
        while offer := self._next_offer(awaited):
            _take(*offer)

    def _next_offer(self, awaited: Future[Any]) -> _Offer | None:
        with self._changed:
            self._changed.wait_for(lambda: self._offers or awaited.done())
            return self._offers.popleft() if self._offers else None

    def _wake(self) -> None:
        with self._changed:
            self._changed.notify_all()


BORROWED: ContextVar[SpareThread | None] = ContextVar("spare thread", default=None)


def _take(future: Future[None], call: Callable[[], None]) -> None:
    if not future.set_running_or_notify_cancel():
        return
    try:
        call()
    except Exception as error:
        future.set_exception(error)
    finally:
        if not future.done():  # after Ctrl-C too, which is for this thread alone to raise
            future.set_result(None)
