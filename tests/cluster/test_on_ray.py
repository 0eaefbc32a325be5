"""Each scenario runs in a network namespace of its own where the machine allows it, and on loopback anywhere."""

import shutil
import subprocess
import sys

import pytest

ISOLATED = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
SCENARIOS = dict.fromkeys(["local_sweep", "local_study", "losses_on_two_nodes"], "tests.cluster.scenarios")
SCENARIOS |= dict.fromkeys(["killed_learner", "losses_on_a_cluster"], "tests.cluster.actor_scenarios")


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_on_ray(scenario, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_worker_niceness", "0")  # at Ray's low default priority, other tests starve its workers
    can_isolate = shutil.which("unshare") and subprocess.run([*ISOLATED, "true"], capture_output=True).returncode == 0
    command = [*(ISOLATED if can_isolate else ()), sys.executable, "-m", SCENARIOS[scenario], scenario, tmp_path]
    result = subprocess.run(command, capture_output=True, text=True, timeout=500)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-5000:]
