import os
import runpy
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch as th

from sb3_ndqn.callbacks.signals import STOP_SIGNALS
from tests.startup import warm_python

LONGEST_FILES = ("cluster/test_on_ray.py", "zoo/test_resuming.py", "zoo/test_manager.py", "zoo/test_registration.py")


def pytest_configure():
    startup = Path(__file__).with_name("startup")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(startup), os.getenv("PYTHONPATH")]))
    runpy.run_path(str(startup / "sitecustomize.py"))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """xdist's worksteal gives each worker one slice of the list, so each slice begins with some of the longest."""
    workers = int(os.getenv("PYTEST_XDIST_WORKER_COUNT", "1"))
    longest = [Path(__file__).parent / name for name in LONGEST_FILES]
    rest, ordered = [item for item in items if item.path not in longest], []
    for worker in range(workers):
        first = [item for path in longest[worker::workers] for item in items if item.path == path]
        room = max((len(items) - len(ordered)) // (workers - worker) - len(first), 0)
        ordered += first + rest[:room]
        del rest[:room]
    items[:] = ordered + rest


@pytest.fixture(scope="session")
def warm_server():
    with tempfile.TemporaryDirectory() as folder:  # pytest's folders can be too long for a socket's address
        address = os.path.join(folder, "socket")
        with warm_python.listen(address) as listener:
            server = subprocess.Popen(
                [sys.executable, "-m", "warm_python", str(listener.fileno())],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                pass_fds=[listener.fileno()],
                env=os.environ | {"MPLBACKEND": "Agg"},  # which is read on import
            )
        with server:
            yield address
            server.kill()  # it ends when its input closes, but a test's forked workers may hold that open


@pytest.fixture
def warm_commands(warm_server, monkeypatch):
    """`ndqn` and the Zoo's commands still get a process each, but one that has done its imports."""
    monkeypatch.setenv(warm_python.VARIABLE, warm_server)


@pytest.fixture(autouse=True)
def one_thread():
    """Tiny networks run faster on one thread."""
    th.set_num_threads(1)


@pytest.fixture(autouse=True)
def usual_signals():
    """A test may leave a loop of `act` and `observe` open, whose snapshots listen for signals."""
    handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    yield
    for number, handler in handlers.items():
        signal.signal(number, handler)


@pytest.fixture
def zoo(tmp_path, monkeypatch):
    """Runs the Zoo's training command in this process, in an empty folder, and returns its `logs/ALGO`."""
    from rl_zoo3.train import train

    monkeypatch.chdir(tmp_path)

    def run(*arguments, env="CartPole-v1", algo="ndqn"):
        common = ["--algo", algo, "--env", env, "--seed", "1", "--num-threads", "1", "--eval-episodes", "1"]
        monkeypatch.setattr(sys, "argv", ["train", *common, *map(str, arguments)])
        train()
        return tmp_path / "logs" / algo

    return run
