"""What test_on_ray.py runs of actors. A last argument gives the number of kills, which is 1 in the tests."""

import os
import random
import signal
import subprocess
import sys
import time
import warnings
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from stable_baselines3.common.env_util import make_vec_env

from sb3_ndqn import NDQN
from sb3_ndqn.distributed.ray_private import kept_private
from tests.distributed.scenarios import assert_only_loopback, wait_for, write
from tests.distributed.stamps import Witness, assert_each_step_is_stored_once
from tests.helpers import ndqn

OWN_ENV = """
import os
import time

from tests.distributed.stamps import StampEnv

if "LACKS_SIMULATOR" in os.environ:
    import simulator


class SlowEnv(StampEnv):
    def step(self, action):
        time.sleep(0.005)
        return *super().step(action)[:4], {"pid": os.getpid()}
"""


def is_running(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def killed_learner():
    """On a private Ray."""
    entry = {"policy": "MlpPolicy", "n_timesteps": 400, "actors": 2, "snapshots": {"steps": 100}}
    write("mine.yml", {"default": entry | {"callback": "gate.Gate"}})
    Path("gate.py").write_text(GATE)
    command = [sys.executable, "-m", "rl_zoo3.train", "--algo", "ndqn", "--env", "CartPole-v1", "-conf", "mine.yml"]
    zoo = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    learner = psutil.Process(int(wait_for(lambda: Path("pid").exists() and Path("pid").read_text(), zoo)))
    started = learner.children(recursive=True)
    assert_only_loopback([learner, *started])
    agents = [process for process in started if process.name().endswith("Agent")]  # Ray's own, which wait a minute
    assert sum(process.name().startswith("ray::Shell") for process in started) == 2
    learner.kill()
    wait_for(lambda: not any(is_running(process.pid) for process in started if process not in agents))
    for agent in agents:
        with suppress(psutil.NoSuchProcess):
            agent.kill()

    output = ndqn("resume", "logs/ndqn/CartPole-v1_1", "--actors", 1)
    model = NDQN.load("logs/ndqn/CartPole-v1_1/CartPole-v1")
    assert "Resuming at step 100" in output and (model.num_timesteps, model.actors) == (400, 1), output


def losses_on_a_cluster(kills=1):
    Path("own_env.py").write_text(OWN_ENV)
    with kept_private():
        from ray.cluster_utils import Cluster

        cluster = Cluster(enable_token_auth=True)
        try:
            _survive(cluster, int(kills))
        finally:
            cluster.shutdown()


def _survive(cluster, kills):
    from own_env import SlowEnv

    per_node = 1 if kills == 1 else 2

    def add_node(cpus=per_node, **variables):
        with pytest.MonkeyPatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, value)
            return cluster.add_node(num_cpus=cpus, include_dashboard=False, object_store_memory=10**8)

    add_node(cpus=0)
    os.environ["RAY_ADDRESS"], count = cluster.address, 2 * per_node
    lacking = add_node(LACKS_SIMULATOR="1")
    with pytest.raises(ImportError, match=f"1 of 1 nodes.*node {lacking.node_id[:8]}.*No module named 'simulator'"):
        NDQN("MlpPolicy", SlowEnv(), actors=1).learn(100)
    cluster.remove_node(lacking)

    Path("other/sb3_ndqn").mkdir(parents=True)
    Path("other/sb3_ndqn/__init__.py").write_text("")
    add_node()
    doomed, pids = add_node(), {}

    def until(condition):
        deadline = time.monotonic() + 200
        while not condition():
            assert time.monotonic() < deadline
            yield

    def all_at_work():
        return sum(map(is_running, pids.values())) == count

    def story():
        for _ in range(kills):
            yield from until(all_at_work)
            os.kill(random.choice([*pids.values()]), signal.SIGKILL)
            yield from until(lambda: not all_at_work())
        yield from until(all_at_work)
        cluster.remove_node(doomed, allow_graceful=False)
        yield from until(lambda: not all_at_work())
        late = add_node(PYTHONPATH=str(Path("other").resolve()))
        refusal = f"node {late.node_id[:8]}) gets no actors"
        yield from until(lambda: any(refusal in str(each.message) for each in told))
        add_node()
        yield from until(all_at_work)

    def go_on(model):
        pids[witness.actors[-1]["number"]] = witness.locals["infos"][0]["pid"]
        return next(events, False)

    model = NDQN("MlpPolicy", make_vec_env(SlowEnv, 2), actors=count, prioritized=True, buffer_size=10**7, n_steps=5)
    events, witness = story(), Witness(go_on)
    with warnings.catch_warnings(record=True, action="always") as told:
        model.learn(10**7, witness)
    lives = assert_each_step_is_stored_once(model, witness) // 2
    assert lives == count + kills + count // 2, lives
    assert sum("another version of sb3-ndqn" in str(each.message) for each in told) == 1
    wait_for(lambda: not any(map(is_running, pids.values())))
    print(f"{model.num_timesteps} transitions from {lives} lives of {count} actors, each stored once")


GATE = '''
import os
import time
from pathlib import Path

from stable_baselines3.common.callbacks import BaseCallback


class Gate(BaseCallback):
    """Holds the first process that gets to step 150."""

    def _on_step(self):
        if self.num_timesteps == 150 and not Path("pid").exists():
            Path("pid").write_text(str(os.getpid()))
            time.sleep(300)
        return True
'''

if __name__ == "__main__":
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.getenv("PYTHONPATH"), os.getcwd()]))  # for `tests`
    os.chdir(sys.argv[2])
    sys.path.append(os.getcwd())
    globals()[sys.argv[1]](*sys.argv[3:])
