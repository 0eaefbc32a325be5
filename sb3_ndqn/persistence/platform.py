"""What a run's bits depend on, outside the run."""

from importlib.metadata import version

import ale_py
import gymnasium as gym
import numpy as np
import stable_baselines3 as sb3
import torch as th

from sb3_ndqn.common.aliases import StateDict
from sb3_ndqn.envs.vec_state import holds_emulator


def describe_platform(device: th.device, training: StateDict) -> dict[str, str]:
    """Only what the run that `training` was captured from makes use of."""
    platform = {
        "the device": device.type,
        "the CPU's instruction set": th.backends.cpu.get_cpu_capability(),
        **{library.__name__: str(library.__version__) for library in (th, np, gym, sb3)},
    }
    if device.type == "cuda":
        platform["the GPU"] = th.cuda.get_device_name(device)
    if training.get("backend") == "native":
        platform["numba"] = version("numba")
    if holds_emulator(training["env"]):
        platform["ale-py"] = ale_py.__version__
    return platform


def platform_change(device: th.device, snapshot: StateDict) -> str | None:
    """How this process differs from the one that took the snapshot, if it does."""
    training = snapshot["training"]
    before = snapshot.get("platform", {"the device": "cpu" if training["random"]["cuda"] is None else "cuda"})
    changes = [
        f"{name} was {before[name]} and is now {now}"
        for name, now in describe_platform(device, training).items()
        if before.get(name, now) != now
    ]
    return ", and ".join(changes) or None
