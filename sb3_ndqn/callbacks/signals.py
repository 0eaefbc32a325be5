"""Turning SIGTERM, Ctrl-C and a closed terminal into a request to stop at a safe point."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from sb3_ndqn.run.run import Run

_HANG_UP = getattr(signal, "SIGHUP", None)  # Windows has none
STOP_SIGNALS = tuple(filter(None, (signal.SIGTERM, signal.SIGINT, _HANG_UP)))
_REPEAT_SECONDS = 1.0  # launchers often pass one signal on twice


class TrainingInterrupted(SystemExit):
    """A signal stopped training, after a snapshot. Uncaught, it ends the program with that signal's usual status."""


class StopRequest:
    """Notes a signal in `signal`, so that the program can stop where it is safe."""

    def __init__(self) -> None:
        self.signal: int | None = None
        self.on_request: Callable[[], None] | None = None  # for a program that may not reach a safe point by itself
        self._earlier_handlers: dict[int, Any] = {}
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
        self._earlier_handlers = {number: signal.signal(number, self._receive) for number in heard}
        try:
            yield
        finally:
            self._listener = None
            for number, handler in self._earlier_handlers.items():
                if signal.getsignal(number) == self._receive and _is_main_thread():  # or a later one has taken over
                    signal.signal(number, handler)

    def listen_during(self, run: Run, while_waiting: Callable[[], None]) -> None:
        """Listen until `learn` ends. The run calls `while_waiting` between steps that are late, as with actors."""
        run.until_learn_ends.enter_context(self.listening())
        run.while_waiting.append(while_waiting)
        run.until_learn_ends.callback(run.while_waiting.remove, while_waiting)

    def obey(self, asks_earlier_handler: bool = False) -> None:
        """If a signal has come, raise TrainingInterrupted, or on request leave it to the program's own handler."""
        number, self.signal = self.signal, None
        if number is None:
            return
        handler = self._earlier_handlers[number]
        if not asks_earlier_handler or handler in (signal.SIG_DFL, None):
            raise TrainingInterrupted(128 + number)
        if callable(handler):
            handler(number, None)

    def _receive(self, number: int, _: object) -> None:
        if self._listener != os.getpid():  # this is a forked child, or a later listener has handed the signal back
            signal.signal(number, self._earlier_handlers[number])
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
