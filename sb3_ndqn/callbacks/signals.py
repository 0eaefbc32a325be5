"""Turning SIGTERM, Ctrl-C and a closed terminal into a request to stop at a safe point."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_HANG_UP = getattr(signal, "SIGHUP", None)  # Windows has none
STOP_SIGNALS = tuple(filter(None, (signal.SIGTERM, signal.SIGINT, _HANG_UP)))
_REPEAT_SECONDS = 1.0  # launchers often pass one signal on twice


class StopRequest:
    """Notes a signal in `signal`, so that the program can stop where it is safe."""

    def __init__(self) -> None:
        self.signal: int | None = None
        self.on_request: Callable[[], None] | None = None  # for a program that may not reach a safe point by itself
        self.earlier_handlers: dict[int, Any] = {}
        self._received_at = 0.0
        self._listener: int | None = None  # the id of the process, while it listens

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Take over the signals for a block, and then give them back to their earlier handlers."""
        self.signal = None
        self._listener = os.getpid()
        # Python delivers signals to its main thread only.
        numbers = STOP_SIGNALS if _is_main_thread() else ()
        heard = [number for number in numbers if not _is_under_nohup(number)]
        self.earlier_handlers = {number: signal.signal(number, self._receive) for number in heard}
        try:
            yield
        finally:
            self._listener = None
            for number, handler in self.earlier_handlers.items():
                if signal.getsignal(number) == self._receive and _is_main_thread():  # or a later one has taken over
                    signal.signal(number, handler)

    def _receive(self, number: int, _: object) -> None:
        if self._listener != os.getpid():  # this is a forked child, or a later listener has handed the signal back
            signal.signal(number, self.earlier_handlers[number])
            signal.raise_signal(number)
        elif self.signal is None:
            self.signal, self._received_at = number, time.monotonic()
            if self.on_request is not None:
                self.on_request()
        elif number == signal.SIGINT and time.monotonic() - self._received_at > _REPEAT_SECONDS:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _is_under_nohup(number: int) -> bool:
    return number == _HANG_UP and signal.getsignal(number) == signal.SIG_IGN
