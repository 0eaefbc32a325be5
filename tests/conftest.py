import os
import runpy
import signal
import sys
from pathlib import Path

import pytest
import torch as th

LONGEST_FILES = (
    "distributed/test_on_ray.py",
    "zoo/test_resuming.py",
    "zoo/test_manager.py",
    "zoo/test_registration.py",
)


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


@pytest.fixture(autouse=True)
def one_thread():
    """Tiny networks run faster on one thread."""
    th.set_num_threads(1)


@pytest.fixture(autouse=True)
def usual_signals():
    """A test may leave a loop of `act` and `observe` open, whose snapshots listen for signals."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}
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
