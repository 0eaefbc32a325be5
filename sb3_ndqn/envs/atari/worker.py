"""The script of a process that plays one group of games. Its arguments are the descriptors of a socket and of memory.

It ends when the socket closes, as it does however the main process ends.
"""

import io
import mmap
import pickle
import signal
import socket
import sys
from contextlib import redirect_stderr, suppress
from pathlib import Path
from types import ModuleType


def leave_signals_to_main_process() -> None:
    """Schedulers signal every process of a job, and the games must live until the run is saved."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)


def keep_imports_small() -> None:
    """Skip the two `__init__` files that would import torch, and what ale-py and Numba import only if it is there."""
    envs = Path(__file__).parents[1]
    for name, folder in (("sb3_ndqn", envs.parent), ("sb3_ndqn.envs", envs)):
        sys.modules[name] = ModuleType(name)
        sys.modules[name].__path__ = [str(folder)]
    sys.modules.update(dict.fromkeys(["gymnasium", "scipy"]))  # type: ignore[arg-type]


def serve(channel: io.BufferedRWPair, memory: mmap.mmap) -> None:
    from sb3_ndqn.envs.atari.group import GameGroup, frames_in

    rules, envs = pickle.load(channel)
    group = GameGroup(rules, envs, frames_in(memory, rules.screen_size))
    while True:
        number, method, arguments = pickle.load(channel)
        group.ask(method, arguments)
        try:
            with redirect_stderr(io.StringIO()):  # the main process has the same to say, as of compiling
                reply: object = group.reply()
        except Exception as error:
            reply = error
        channel.write(pickle.dumps((number, reply)))
        channel.flush()


if __name__ == "__main__":
    leave_signals_to_main_process()
    keep_imports_small()
    connection, shared = map(int, sys.argv[1:])
    with suppress(EOFError, ConnectionError), socket.socket(fileno=connection).makefile("rwb") as channel:
        serve(channel, mmap.mmap(shared, 0))
