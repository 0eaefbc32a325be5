"""What compiling the kernels adds to a process's first training, with an empty cache and with a full one."""

import os
import subprocess
import sys
import tempfile

from common import report

# The second model finds everything loaded, so the difference is what the kernels cost.
PROGRAM = """
import sys, time
import ale_py, torch._dynamo
from stable_baselines3.common.env_util import make_vec_env
from sb3_ndqn import NDQN
from sb3_ndqn.envs import NativeAtariVecEnv

def seconds():
    start = time.perf_counter()
    if sys.argv[1] == "MLP":
        model = NDQN("MlpPolicy", make_vec_env("CartPole-v1"))
    else:
        env = NativeAtariVecEnv("PongNoFrameskip-v4", frame_stack=4)
        model = NDQN("CnnPolicy", env, torso="compact", downscale=2)
    model.learn(200).predict(model.get_env().reset(), deterministic=True)
    return time.perf_counter() - start

print(seconds() - seconds())
"""


def extra_seconds(network: str, cache: str) -> float:
    command, variables = [sys.executable, "-c", PROGRAM, network], os.environ | {"NUMBA_CACHE_DIR": cache}
    return round(float(subprocess.check_output(command, env=variables)), 1)


if __name__ == "__main__":
    rows = []
    for network in ("MLP", "conv net, with native Atari"):
        with tempfile.TemporaryDirectory() as folder:
            first, later = extra_seconds(network, folder), extra_seconds(network, folder)
        rows.append({"network": network, "first use, seconds": first, "later, seconds": later})
    report("compiling", rows)
