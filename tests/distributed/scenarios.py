"""What test_on_ray.py runs, each in a process of its own."""

import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import optuna
import psutil
import torch as th
import yaml
from stable_baselines3.common.monitor import load_results

from sb3_ndqn import NDQN
from sb3_ndqn.distributed.ray_private import kept_private
from tests.helpers import ndqn, weights

ENTRY = {"policy": "MlpPolicy", "n_timesteps": 400, "learning_starts": 20, "policy_kwargs": {"net_arch": [8]}}


def start(*arguments):
    """Run the `ndqn` command in a process of its own, so that it can be killed."""
    command = [Path(sys.executable).with_name("ndqn"), *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def wait_for(condition, *processes):
    deadline = time.monotonic() + 200
    while not (found := condition()):
        assert time.monotonic() < deadline
        assert all(process.poll() is None for process in processes), [p.kill() or p.communicate() for p in processes]
        time.sleep(0.1)
    return found


def write(name, content):
    Path(name).write_text(yaml.safe_dump(content))


def assert_only_loopback(processes):
    addresses, commands = set(), []
    for process in processes:
        with suppress(psutil.Error):
            addresses |= {end.ip for own in process.net_connections() for end in (own.laddr, own.raddr) if end}
            commands += process.cmdline()
    assert {address.removeprefix("::ffff:") for address in addresses} - {"::1"} == {"127.0.0.1"}, addresses
    assert not any(word.endswith("dashboard.py") for word in commands)


def on_a_private_ray():
    _local_sweep()
    _local_study()


def _local_sweep():
    def check_once_a_job_runs():
        wait_for(lambda: [*Path("out").rglob("output.log")])
        driver = psutil.Process()
        assert_only_loopback([driver, *driver.children(recursive=True)])  # with its Ray and the jobs

    write("mine.yml", {"default": ENTRY})
    vary = ("--vary", "policy=MlpPolicy,CnnPolicy")  # the second fails only once the env is built
    command = ("sweep", "--env", "CartPole-v1", "--seeds", 1, "--first-seed", 4, "--algo", "ndqn", "dqn", *vary)
    command += ("--workers", 2, "-f", "out", "--", "-n", 300, "-conf", "mine.yml")
    with ThreadPoolExecutor() as thread:
        check = thread.submit(check_once_a_job_runs)
        assert "1 of 3 jobs failed" in ndqn(*command, fails=True)
    check.result()

    results = sorted(Path("out").rglob("result.json"))
    assert [path.parent.as_posix() for path in results] == [
        "out/dqn/CartPole-v1_4",
        "out/policy=MlpPolicy/ndqn/CartPole-v1_4",
    ]
    assert all(len(json.loads(path.read_text())["scores"]) == 20 for path in results)


def _local_study():
    Path("gate.py").write_text(GATE)
    Path("limit").write_text("250")  # the trial waits for its verdict after the second of its four evaluations
    write("mine.yml", {"default": ENTRY | {"callback": "gate.Gate"}})
    write("space.yml", {"learning_rate": {"low": 1e-4, "high": 1e-2}, "gamma": [0.9, 0.8]})
    command = ("tune", "--env", "CartPole-v1", "--space", "space.yml", "--workers", 2, "-f", "own", "--evaluations", 4)
    zoo = ("--", "-conf", "mine.yml", "-params", "n_steps:2")

    # Five trials that no other can keep up with, and one that is invalid.
    Path("own").mkdir()
    study = optuna.create_study(storage="sqlite:///own/study.db", study_name="ndqn", direction="maximize")
    entry = {"entry": "CartPole-v1: {}"}
    for _ in range(5):
        study.add_trial(optuna.create_trial(value=-1, intermediate_values={2: 999}, user_attrs=entry))
    study.enqueue_trial({"learning_rate": -1.0})
    ndqn(*command, "--n-trials", 7, "--confirm-seeds", 0, *zoo)
    invalid, pruned = study.trials[5:]
    assert (invalid.state.name, pruned.state.name) == ("FAIL", "PRUNED"), study.trials
    assert "learning_rate must be" in invalid.user_attrs["error"] and not [*Path("own").rglob("result.json")]


def losses_on_two_nodes():
    """A sweep and a study share the cluster. Each loses a job to a dead node, and then its driver."""
    Path("gate.py").write_text(GATE)
    entry = ENTRY | {"snapshots": {"steps": 100}}
    write("mine.yml", {"default": entry | {"callback": "gate.Gate"}})
    write("space.yml", {"learning_rate": {"low": 1e-4, "high": 1e-2}})
    with kept_private():
        from ray.cluster_utils import Cluster

        cluster = Cluster(enable_token_auth=True)
        try:
            _survive(cluster)
        finally:
            cluster.shutdown()

    for seed, folder in ((1, Path("sweep/ndqn/CartPole-v1_1")), (2, Path("sweep/ndqn/CartPole-v1_2"))):
        write("plain.yml", {"default": entry})
        assert_equals_plain_run(folder, seed, "plain.yml")
    trials = optuna.load_study(study_name=None, storage="sqlite:///study/study.db").trials
    assert [trial.state.name for trial in trials] == ["COMPLETE"] * 2 and trials[0].params != trials[1].params
    best = max(trials, key=lambda trial: trial.value)
    assert_equals_plain_run(next(Path(f"study/trials/{best.number}/ndqn").iterdir()), best.number + 1, "study/best.yml")
    endings = Path("endings").read_text().splitlines()
    assert len(endings) == len(set(endings)) == 4 + 1, endings  # the last is the plain run of best.yml
    assert all("ndqn-job-" in ending for ending in endings[:4]), endings  # not in the driver's folder


def _refuses_nodes_that_lack_the_env(cluster):
    Path("own_envs.py").write_text(ONLY_ON_THE_DRIVER)
    command = ("tune", "--env", "Own-v0", "--n-trials", 1, "--address", cluster.address, "-f", "refused")
    with patch.dict(os.environ, IS_DRIVER="1"):
        output = ndqn(*command, "--", "--gym-packages", "own_envs", fails=True)
    assert "2 of 2 nodes cannot start" in output and "No module named 'simulator'" in output, output
    assert not Path("refused/trials").exists()


def _survive(cluster):
    def add_node(name):
        (scratch := Path(name).resolve()).mkdir()
        os.environ["TMPDIR"] = str(scratch)  # where its jobs work
        try:
            return cluster.add_node(num_cpus=2, include_dashboard=False, object_store_memory=10**8)
        finally:
            del os.environ["TMPDIR"]

    def reached(step):
        return lambda: sum(1 for name in ("sweep", "study") for _ in Path(name).rglob(f"*-step-{step}.snapshot")) == 4

    cluster.add_node(num_cpus=2, include_dashboard=False, object_store_memory=10**8)
    doomed = add_node("first")
    _refuses_nodes_that_lack_the_env(cluster)
    common, zoo = ("--env", "CartPole-v1", "--address", cluster.address), ("--", "-conf", "mine.yml")
    sweep = ("sweep", *common, "--seeds", 2, "-f", "sweep", *zoo)
    study = ("tune", *common, "--n-trials", 2, "--space", "space.yml", "--confirm-seeds", 0, "-f", "study", *zoo)
    Path("limit").write_text("150")
    running = start(*sweep), start(*study)
    wait_for(reached(100), *running)
    cluster.remove_node(doomed, allow_graceful=False)
    add_node("second")
    Path("limit").write_text("250")
    wait_for(reached(200), *running)
    for driver in running:
        driver.kill()
        driver.communicate()
    wait_for(
        lambda: (
            not any(
                "sb3_ndqn.distributed.jobs.launcher" in (p.info["cmdline"] or ()) and p.cwd() == os.getcwd()
                for p in psutil.process_iter(["cmdline"])
            )
        )
    )
    Path("limit").write_text("999")
    with patch("sb3_ndqn.distributed.jobs.cluster.require_fit"):  # the first drivers have checked the nodes
        ndqn(*sweep)
        ndqn(*study)
    logs = "".join(path.read_text() for name in ("sweep", "study") for path in Path(name).rglob("output.log"))
    assert (logs.count("Resuming at step 100"), logs.count("Resuming at step 200")) == (2, 4), logs


def assert_equals_plain_run(folder, seed, conf):
    from rl_zoo3.train import train

    place = f"plain-{seed}-{Path(conf).stem}"
    sys.argv = ["train", "--algo", "ndqn", "--env", "CartPole-v1", "--seed", str(seed), "--num-threads", "1"]
    sys.argv += ["-conf", conf, "-f", place]
    train()
    plain = Path(place, "ndqn/CartPole-v1_1")
    assert th.equal(*(weights(NDQN.load(own / "CartPole-v1")) for own in (folder, plain)))
    assert load_results(folder)["r"].tolist() == load_results(plain)["r"].tolist()


ONLY_ON_THE_DRIVER = """
import os

import gymnasium as gym

if "IS_DRIVER" not in os.environ:
    import simulator
gym.register("Own-v0", "gymnasium.envs.classic_control:CartPoleEnv")
"""

GATE = '''
import time
from pathlib import Path

from stable_baselines3.common.callbacks import BaseCallback


class Gate(BaseCallback):
    """Holds training at the step in the file `limit`, and notes each run that ends."""

    def _on_step(self):
        while self.num_timesteps >= int(Path("limit").read_text() or 0):
            time.sleep(0.1)
        return True

    def _on_training_end(self):
        with open("endings", "a") as file:
            print(self.locals["callback"].callbacks[0].folder.path, file=file)
'''

if __name__ == "__main__":
    os.chdir(sys.argv[2])
    sys.path.append(os.getcwd())
    globals()[sys.argv[1]]()
