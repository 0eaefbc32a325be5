"""The manual's commands for a cluster, with a home folder for each of its two machines. test_on_ray.py runs this."""

import multiprocessing
import os
import shlex
import shutil
import socket
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from sb3_ndqn.distributed.ray_private import kept_private

PAGE = Path(__file__).parents[2] / "docs/sweeps.md"


def started(home, function, *arguments):
    """Each call gets a process of its own, as Ray reads its token only once."""

    def at_home():
        os.environ["HOME"] = str(home)
        function(*arguments)

    (process := multiprocessing.get_context("fork").Process(target=at_home, daemon=True)).start()
    return process


def exit_code(home, function, *arguments):
    (process := started(home, function, *arguments)).join(200)
    return process.exitcode


def ray_command(words):
    from ray._private import ray_constants, services
    from ray.scripts.scripts import cli

    if "--address" in words:  # Ray lets no node join a cluster that is kept to loopback
        services.node_ip_address_from_perspective = lambda *_: "127.0.0.1"
        ray_constants.ENABLE_RAY_CLUSTER = True
    cli(words)


def wait_for_nodes(address, count):
    from sb3_ndqn.distributed.ray_nodes import live_nodes, ray_running

    with ray_running(address):
        while len(live_nodes()) < count:
            time.sleep(0.1)


def is_refused(address):
    with pytest.raises(ConnectionError, match=r"~/\.ray/auth_token"):
        wait_for_nodes(address, 1)


def commands_of_the_manual():
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = str(spare.getsockname()[1])
    lines = [line for line in PAGE.read_text().splitlines() if line.startswith("ray ")]
    lines = [line.replace("HEAD", "127.0.0.1").replace("6379", port) for line in lines]
    generate, start_head, join = (shlex.split(line, comments=True)[1:] for line in lines)
    first, other, address = Path("first").resolve(), Path("other").resolve(), f"127.0.0.1:{port}"
    small = ["--num-cpus", "0", "--object-store-memory", str(10**8), "--block"]  # the last keeps it in our process

    assert exit_code(first, ray_command, generate) == 0
    started(first, ray_command, [*start_head, *small])
    assert exit_code(other, is_refused, address) == 0
    shutil.copytree(first / ".ray", other / ".ray")
    started(other, ray_command, [*join, *small])
    assert exit_code(other, wait_for_nodes, address, 2) == 0


if __name__ == "__main__":
    os.chdir(sys.argv[2])
    with kept_private(), tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        os.environ["RAY_TMPDIR"] = scratch  # or other programs would find this cluster
        try:
            commands_of_the_manual()
        finally:
            for child in psutil.Process().children(recursive=True):
                child.kill()
