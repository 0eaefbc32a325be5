"""Turning SIGTERM and Ctrl-C into a request to stop at a safe point."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_REPEAT_SECONDS = 1.0  # launchers often pass one signal on twice


class StopRequest:
    def __init__(self) -> None:
        self.signal: int | None = None
        self._received_at = 0.0

    @contextmanager
    def listening(self) -> Iterator[None]:
        self.signal = None
        # Python delivers signals to its main thread only.
        numbers = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
        previous = {number: signal.signal(number, self._receive) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def _receive(self, number: int, _: object) -> None:
        if self.signal is None:
            self.signal, self._received_at = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._received_at > _REPEAT_SECONDS:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait
