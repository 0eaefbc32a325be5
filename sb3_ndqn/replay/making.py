"""Making the buffer, its sampler and the Replay that a Config asks for."""

import inspect
import warnings
from typing import Any

import numpy as np
import torch as th
from gymnasium import Space
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_ndqn.config.extensions import class_of, require_callable, settings_of
from sb3_ndqn.config.options import Config
from sb3_ndqn.replay.buffer import CompressedReplayBuffer
from sb3_ndqn.replay.replay import OwnReplay, Replay
from sb3_ndqn.replay.samplers import PrioritizedSampler, Sampler, checked_cells
from sb3_ndqn.replay.sequences import SequenceReplay
from sb3_ndqn.replay.table import Columns
from sb3_ndqn.spaces.actions import Actions


def make_replay(buffer: ReplayBuffer, config: Config, actions: Actions, normalizer: VecNormalize | None) -> Replay:
    kind = OwnReplay if isinstance(buffer, CompressedReplayBuffer) else Replay
    return (SequenceReplay if config.recurrent else kind)(buffer, config, actions, normalizer)


def make_buffer(
    config: Config, notes: Columns, spaces: tuple[Space, Space], device: th.device, n_envs: int, env: VecEnv | None
) -> ReplayBuffer:
    """Make an empty buffer for the spaces of observations and of flat actions. `notes` are those of the guides."""
    kind, kwargs = config.replay_buffer_class or CompressedReplayBuffer, dict(config.replay_buffer_kwargs)
    returns, sampler = {"n_steps": config.n_steps, "gamma": config.gamma}, make_sampler(config)
    if config.recurrent:
        notes = notes | {"states": ((2 * config.recurrent["size"],), np.float16)}
    if issubclass(kind, CompressedReplayBuffer):
        kwargs = kwargs if sampler is None else {"sampler": sampler} | kwargs
        kwargs |= returns | {"downscale": config.downscale, "notes": notes}
    elif sampler is not None or notes or config.reward_scale != 1 or config.reward_clip is not None:
        raise ValueError(
            f"{kind.__name__} cannot apply bonus, reward_scale, reward_clip, recurrent or an ensemble's masks. It "
            "keeps no priorities, and takes no sampler. Drop replay_buffer_class, or train without them."
        )
    elif any(returns.keys() <= inspect.signature(base).parameters.keys() for base in kind.__mro__[:-1]):
        kwargs = returns | kwargs
    elif config.n_steps > 1:
        problem = f"{kind.__name__} cannot build n-step returns, so n_steps={config.n_steps} is ignored"
        warnings.warn(f"{problem} and one step is used. Pass n_steps=1 to silence this.", stacklevel=2)
    if issubclass(kind, HerReplayBuffer):
        assert env is not None, "You must pass an environment when using `HerReplayBuffer`"
        kwargs["env"] = env
    kwargs |= {"device": device, "n_envs": n_envs, "optimize_memory_usage": config.optimize_memory_usage}
    buffer = kind(config.buffer_size, *spaces, **kwargs)
    if sampler is not None and buffer.sampler is not sampler:
        raise ValueError("The buffer has a sampler of its own, so prioritized or sampler would do nothing. Drop one.")
    return buffer


def make_sampler(config: Config) -> Sampler | None:
    """Return None if the buffer is to keep its own."""
    if config.sampler is None:
        return PrioritizedSampler(**config.prioritized) if config.prioritized else None
    kind, settings = class_of("sampler", config.sampler, Sampler, {}), settings_of(config.sampler)
    require_callable("sampler", kind, "Sampler(**settings)", **settings)
    return kind(**settings)


def probe_sampler(spare: Sampler) -> None:
    """Take a user's sampler through its life, so that a fault is named before training."""

    def call(method: str, *arguments: object) -> Any:
        form = f"{method}({', '.join(list(inspect.signature(getattr(Sampler, method)).parameters)[1:])})"
        require_callable(f"The {method} of sampler", getattr(spare, method), form, *arguments)
        return getattr(spare, method)(*arguments)

    filled, count = 48, 5
    call("reset", 64)
    call("add", np.arange(filled))
    call("anneal", 0.5)
    cells = checked_cells(call("draw", np.random.default_rng(0), filled, count), filled, count)
    if (weights := call("weights", cells)) is not None and np.shape(weights) != (count,):
        raise ValueError(f"The weights of sampler must be None, or one for each cell. Got shape {np.shape(weights)}.")
    call("reprioritise", cells, np.ones(count, np.float32))
