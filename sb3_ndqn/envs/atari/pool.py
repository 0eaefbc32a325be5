"""Sharing out the games of a vector env among this process and its workers."""

import math
import mmap
import os
import pickle
import socket
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import IO, Any

from sb3_ndqn.cores import leave_a_core_free, usable_cores
from sb3_ndqn.envs.atari.group import GameGroup, Reply, frames_in
from sb3_ndqn.envs.atari.rules import GameRules
from sb3_ndqn.envs.source import EnvFailedError

_SCRIPT = Path(__file__).with_name("worker.py")
_SAMPLES_PER_STEP = 16  # the compact network learns from so many in the time that one game takes a step
_ONE_THREAD = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "OPENCV_FOR_THREADS_NUM"], "1")


def share_out(n_envs: int, workers: int | None, parallel_batch: int) -> list[range]:
    """Return the envs of each process. The first share is this one's."""
    cores = usable_cores()
    if workers is None:
        largest = math.ceil(n_envs / cores)
        workers = math.ceil(n_envs / largest) - 1  # a step lasts as long as its largest share, so more would not help
    workers = min(workers, n_envs - 1)
    if not workers or os.name != "posix":  # elsewhere a child cannot inherit descriptors
        return [range(n_envs)]
    even = n_envs // (workers + 1)
    beside_learner = (n_envs + parallel_batch // _SAMPLES_PER_STEP) // max(cores, workers + 1)
    own = min(max(even, beside_learner), n_envs - workers)
    ends = [own + (n_envs - own) * index // workers for index in range(workers + 1)]
    return [range(*pair) for pair in pairwise([0, *ends])]


class GamePool:
    """All games of a vector env. Workers start on a request at once, and this process plays its share in `answers`.

    Whoever waits sleeps, so that the system can give its core to the learner's thread or to another worker.
    """

    def __init__(self, rules: GameRules, n_envs: int, workers: int | None, parallel_batch: int) -> None:
        self._arguments = rules, n_envs, workers, parallel_batch
        self._start(*self._arguments)

    def _start(self, rules: GameRules, n_envs: int, workers: int | None, parallel_batch: int) -> None:
        self._owner = os.getpid()
        own, *others = share_out(n_envs, workers, parallel_batch)
        with _nameless_file() as file:
            file.truncate(n_envs * 2 * rules.screen_size**2)
            memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_WRITE if others else mmap.ACCESS_COPY)
            self.frames = frames_in(memory, rules.screen_size)
            self.workers = [Worker(rules, envs, file.fileno()) for envs in others]
        self._own = GameGroup(rules, own, self.frames)
        self._groups: list[GameGroup | Worker] = [self._own, *self.workers]

    def __reduce__(self) -> tuple[type, tuple[GameRules, int, int | None, int]]:
        """Pickle as games that have not begun, since an emulator cannot be pickled."""
        return GamePool, self._arguments

    def action_meanings(self) -> list[str]:
        return self._own.games[0].action_meanings()

    def ask(self, method: str, arguments: Sequence[Any] = ()) -> None:
        """Have each group run a method of `GameGroup` on its share of the arguments."""
        if not self._groups:
            raise RuntimeError("This native Atari env has been closed.")
        if self.workers and os.getpid() != self._owner:  # after a fork they are the parent's, so begin as a pickle does
            self._start(*self._arguments)
        for group in self._groups:
            group.ask(method, arguments[group.envs.start : group.envs.stop])

    def answers(self) -> Reply:
        answers, finished = self._own.reply()
        for worker in self.workers:
            its_answers, its_finished = worker.reply()
            answers += its_answers
            finished += its_finished
        return answers, finished

    def close(self) -> None:
        self._groups = []
        self._own.games = []
        for worker in self.workers:
            worker.stop()


class Worker:
    """Stands in for the `GameGroup` of another process.

    Requests are numbered, as a reply may go unread: after Ctrl-C, or after an error in another group.
    """

    def __init__(self, rules: GameRules, envs: range, memory: int) -> None:
        self.envs = envs
        self._socket, theirs = socket.socketpair()
        with theirs:
            descriptors = theirs.fileno(), memory
            self.process = subprocess.Popen(
                [sys.executable, "-P", _SCRIPT, *map(str, descriptors)],
                stdin=subprocess.DEVNULL,
                env=os.environ | _ONE_THREAD | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                pass_fds=descriptors,
                process_group=0,  # out of the reach of Ctrl-C, even while it starts
            )
        leave_a_core_free(self.process.pid)
        self._socket.settimeout(None)  # whatever default the program has set
        self._replies = self._socket.makefile("rb")
        self.stop = weakref.finalize(self, _stop, self.process, self._socket, self._replies)
        self._asked = 0
        self._send((rules, envs))
        self.ask("prepare", ())

    def ask(self, method: str, arguments: Sequence[Any]) -> None:
        self._asked += 1
        self._send((self._asked, method, arguments))

    def reply(self) -> Reply:
        number, reply = self._receive()
        while number != self._asked:
            number, reply = self._receive()
        if isinstance(reply, Exception):
            raise reply
        return reply

    def _send(self, message: object) -> None:
        with suppress(OSError):  # if it has died, `reply` says so
            self._socket.sendall(pickle.dumps(message))

    def _receive(self) -> tuple[int, Reply | Exception]:
        try:
            return pickle.load(self._replies)
        except (EOFError, OSError, ValueError, pickle.UnpicklingError):
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(timeout=1)  # its socket closes just before it ends
            self.stop()
            code = self.process.returncode
            cause = f"was ended by signal {-code}" if code < 0 else f"exited with status {code}"
            raise EnvFailedError(
                f"The worker process that played the Atari envs {list(self.envs)} {cause}. Build the env again. "
                "To play without workers, give it workers=0, or in the Zoo add -params atari_workers:0."
            ) from None


def _stop(process: subprocess.Popen[bytes], *ends: socket.socket | IO[bytes]) -> None:
    process.kill()  # it holds nothing that could be lost
    process.wait()
    for end in ends:
        end.close()


def _nameless_file() -> IO[bytes]:
    """Open a file to share as memory. Having no name, it is gone with the last process that holds it."""
    return open(os.memfd_create("ndqn-atari"), "r+b") if hasattr(os, "memfd_create") else tempfile.TemporaryFile()
