"""Each scenario runs in a network namespace of its own where the machine allows it, and on loopback anywhere.

All run under `uv run`, and with Ray's tokens on.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from uv import find_uv_bin

ISOLATED = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
UV_RUN = [find_uv_bin(), "run", "--no-sync", "--offline", "--python", sys.executable]
SCENARIOS = dict.fromkeys(["on_a_private_ray", "losses_on_two_nodes"], "tests.distributed.scenarios")
SCENARIOS |= dict.fromkeys(["killed_learner", "losses_on_a_cluster"], "tests.distributed.actor_scenarios")
SCENARIOS["commands_of_the_manual"] = "tests.distributed.manual_scenario"
LONG = {"losses_on_two_nodes", "losses_on_a_cluster"}
ON_THE_KERNELS = {"losses_on_a_cluster", "commands_of_the_manual"}


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A uv project, with a home of its own for Ray's token. Returns a subfolder that is too large for Ray to pack."""
    monkeypatch.setenv("XDG_CACHE_HOME", os.getenv("XDG_CACHE_HOME", str(Path.home() / ".cache")))
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("RAY_AUTH_MODE", "RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH", "UV_PROJECT_ENVIRONMENT"):
        monkeypatch.delenv(name, raising=False)
    (tmp_path / "pyproject.toml").write_text('[project]\nname = "own"\nversion = "1"\nrequires-python = ">=3.11"')
    (folder := tmp_path / "experiments").mkdir()
    with (folder / "large.log").open("wb") as log:
        log.truncate(600 * 2**20)  # a hole, which takes no room on the disk
    return folder


@pytest.mark.parametrize(
    "scenario", [pytest.param(name, marks=[pytest.mark.long] * (name in LONG)) for name in SCENARIOS]
)
def test_on_ray(scenario, project, monkeypatch):
    monkeypatch.setenv("RAY_worker_niceness", "0")  # at Ray's low default priority, other tests starve its workers
    if scenario not in ON_THE_KERNELS:
        monkeypatch.setenv("NUMBA_DISABLE_JIT", "1")  # or each of its many processes would compile or load them
    can_isolate = shutil.which("unshare") and subprocess.run([*ISOLATED, "true"], capture_output=True).returncode == 0
    command = [*(ISOLATED if can_isolate else ()), *UV_RUN, "--project", project.parent]
    command += [sys.executable, "-m", SCENARIOS[scenario], scenario, project]
    result = subprocess.run(command, capture_output=True, text=True, timeout=500)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-5000:]
