"""Spares the commands that tests start their imports, which take far longer than their work.

While `VARIABLE` is set, a new interpreter hands its command to a server that has done the imports and nothing else.
A fork of the server runs it, with the interpreter's streams, folder and variables, and the two end alike.
"""

import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import sys
import threading
from contextlib import suppress

VARIABLE = "WARM_PYTHON_ADDRESS"
_MODULES = ("rl_zoo3.", "sb3_ndqn.distributed.jobs.launcher")
# The Zoo comes first, so that the hook registers ndqn. The last two would load only once training begins.
_IMPORTS = ("rl_zoo3.exp_manager", "sb3_ndqn.cli", "torch._dynamo", "numba")


def hand_over():
    """Returns only if the command is not one of the Zoo's or ours."""
    words = sys.orig_argv[1:]
    is_unbuffered = words[:1] == ["-u"]
    words = words[is_unbuffered:]
    if not words or not (words[1].startswith(_MODULES) if words[0] == "-m" else words[0].endswith("/ndqn")):
        return
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(os.environ[VARIABLE])
        socket.send_fds(server, [b"!"], [0, 1, 2])
        server.sendall(json.dumps([words, is_unbuffered, os.getcwd(), dict(os.environ)]).encode() + b"\n")
        code = int(server.recv(16))
    if code < 0:
        with suppress(OSError):  # SIGKILL has no handler to reset
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    os._exit(code)


def listen(address):
    """Listening before the server is up lets early commands wait for it."""
    return socket.create_server(os.fspath(address), family=socket.AF_UNIX)


def fork_server(address):
    """For a process that has done most of the imports itself, and has no threads yet. It ends with that process."""
    lifeline, held_end = os.pipe()
    with listen(address) as listener:
        if os.fork() == 0:
            os.close(held_end)
            serve(listener, lifeline)
    os.close(lifeline)
    os.environ[VARIABLE] = address


def serve(listener, lifeline):
    """Serves until the other end of the pipe `lifeline` closes. Never returns."""
    for name in _IMPORTS:
        with suppress(ModuleNotFoundError):
            importlib.import_module(name)
    gc.freeze()  # or each fork's collector would copy all of the server's memory
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while lifeline not in select.select([listener, lifeline], [], [])[0]:
        client = listener.accept()[0]
        if os.fork() == 0:
            listener.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            _attend(client)
        client.close()
    os._exit(0)


def _attend(client):
    streams = socket.recv_fds(client, 1, 3)[1]
    with client.makefile("rb") as file:
        command = json.loads(file.readline())
    if (child := os.fork()) == 0:
        client.close()
        _run(streams, *command)

    def end_with_the_client():
        client.recv(1)
        os.kill(child, signal.SIGKILL)

    threading.Thread(target=end_with_the_client, daemon=True).start()
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    with suppress(OSError):
        client.sendall(str(code).encode())
    os._exit(0)


def _run(streams, words, is_unbuffered, folder, variables):
    os.setsid()  # a signal to its group must spare the server
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    sys.stdout.reconfigure(line_buffering=is_unbuffered)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    # Forks that all began with the same random state would hide a generator that a resumed run fails to restore.
    sys.modules["numpy"].random.seed()
    sys.modules["torch"].default_generator.seed()
    if words[0] == "-m":
        sys.path[0], sys.argv = folder, words[1:]
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    else:
        sys.path[0], sys.argv = os.path.dirname(words[0]), words
        runpy.run_path(words[0], run_name="__main__")
    sys.exit()


if __name__ == "__main__":
    serve(socket.socket(fileno=int(sys.argv[1])), lifeline=0)
