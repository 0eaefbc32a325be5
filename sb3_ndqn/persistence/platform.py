"""What a run's bits depend on, outside the run."""

from importlib.metadata import version

import ale_py
import gymnasium as gym
import numpy as np
import stable_baselines3 as sb3
import torch as th

from sb3_ndqn.aliases import StateDict
from sb3_ndqn.envs.state.vec_state import holds_emulator


def describe_platform(device: th.device, backend: str, env: StateDict | None) -> dict[str, str]:
    """Describe only what a run makes use of, given its backend and the state of its env."""
    platform = {
        "the device": device.type,
        "the backend": backend,
        "the number of torch's threads": str(th.get_num_threads()),
        "the CPU's instruction set": th.backends.cpu.get_cpu_capability(),
        **{library.__name__: str(library.__version__) for library in (th, np, gym, sb3)},
    }
    if device.type == "cuda":
        platform["the GPU"] = th.cuda.get_device_name(device)
    if backend == "native":
        platform["numba"] = version("numba")
    if env is not None and holds_emulator(env):
        platform["ale-py"] = ale_py.__version__
    return platform


def platform_change(before: dict[str, str], now: dict[str, str]) -> str | None:
    """Say how two descriptions differ, if they do."""
    changed = [name for name in now if name in before and before[name] != now[name]]
    return ", and ".join(f"{name} was {before[name]} and is now {now[name]}" for name in changed) or None
