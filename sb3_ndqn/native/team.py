"""Running a kernel on as many threads as torch may use."""

import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from importlib import import_module
from operator import is_
from types import ModuleType
from typing import Any

import numpy as np
import torch as th

from sb3_ndqn.native.records import COUNTERS, DONE, ISSUED, MAX_THREADS, Member
from sb3_ndqn.native.spare_thread import BORROWED, Offer

_WORTH_A_THREAD = 10**6  # weights times rows. Less is done before another thread has woken.
_ABANDONED = 2**60  # as a count of tasks, it ends every loop
_Helper = Future[None] | Offer
_Submit = Callable[[Callable[[], None]], _Helper]


@cache
def kernels(name: str) -> ModuleType:
    """Import a module of kernels. Numba takes a second to import, which only those who use it should pay."""
    return import_module(f"sb3_ndqn.native.kernels.{name}")


def run(kernel: Callable[..., None], work: int, *arguments: object) -> None:
    """Call `kernel(member, *arguments)`. A helper that comes late finds nothing left to do, and is not waited for."""
    submitters = _submitters() if work >= _WORTH_A_THREAD else []
    counters = np.zeros((2 + len(submitters), COUNTERS), np.int64)
    if not submitters:
        kernel((counters, 0), *arguments)
        return
    helpers = []
    try:
        for rank, submit in enumerate(submitters, start=1):
            with suppress(RuntimeError):  # pools close when the main thread ends
                helpers.append(submit(partial(_take_part, kernel, (counters, rank), arguments)))
        _take_part(kernel, (counters, 0), arguments)
    except BaseException:  # after Ctrl-C too, no helper may go on with memory that the caller is about to let go of
        _abandon(counters)
        _errors_of(_call_off(helpers))
        raise
    begun = _call_off(helpers)
    if counters[0, DONE] >= _ABANDONED and (errors := _errors_of(begun)):
        raise errors[0]


def bind(kernel: Any, work: int, *arguments: object) -> Callable[[], None]:
    """Return a call that does what `run` does, for one thread at a time. It settles the arguments' types only once."""
    if work >= _WORTH_A_THREAD:
        return partial(run, kernel, work, *arguments)
    arguments = (np.zeros((2, COUNTERS), np.int64), 0), *arguments  # a lone thread's counters need no reset
    return partial(kernel.compile(tuple(map(kernel.typeof_pyval, arguments))), *arguments)


class Repeater:
    """Runs a kernel, and binds the call once it comes again with the very same objects."""

    def __init__(self) -> None:
        self._latest: tuple[object, ...] = ()
        self._bound: Callable[[], None] | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Repeater, ()

    def run(self, kernel: Callable[..., None], work: int, *arguments: object) -> None:
        if self._latest and all(map(is_, arguments, self._latest)):
            self._bound = self._bound or bind(kernel, work, *arguments)
            self._bound()
        else:
            self._latest, self._bound = arguments, None
            run(kernel, work, *arguments)


def _submitters() -> list[_Submit]:
    """Return for each helper of the calling thread the function that hands it a call."""
    submitters: list[_Submit] = [_pool(os.getpid()).submit] * (th.get_num_threads() - 1)
    if (spare := BORROWED.get()) is not None:
        submitters.append(spare.submit)
    return submitters[: MAX_THREADS - 1]


def _call_off(helpers: list[_Helper]) -> list[_Helper]:
    """Cancel the helpers that have not begun, and return the others."""
    return [helper for helper in helpers if not helper.cancel()]


def _errors_of(helpers: list[_Helper]) -> list[BaseException]:
    """Wait for helpers that have begun, and return what they raised."""
    return [error for helper in helpers if (error := helper.exception()) is not None]


def _take_part(kernel: Callable[..., None], member: Member, arguments: tuple[object, ...]) -> None:
    try:
        kernel(member, *arguments)
    except Exception:
        _abandon(member[0])
        raise


def _abandon(counters: np.ndarray) -> None:
    """End the kernel on all threads, which would wait for ever for the tasks of one that has left."""
    counters[0, [ISSUED, DONE]] = _ABANDONED


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """Make one pool for each process, as threads do not survive a fork."""
    return ThreadPoolExecutor(MAX_THREADS - 1, "ndqn-kernels")
