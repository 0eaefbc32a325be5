"""Reading a vector env's step."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium.wrappers import RecordEpisodeStatistics
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv, VecMonitor, is_vecenv_wrapped

from sb3_ndqn.spaces.observations import Observation, by_key, from_keys
from sb3_ndqn.transition import Infos


def final_observations(
    obs: Observation, dones: np.ndarray, infos: Infos, convert: Callable[[Any], Any] | None = None
) -> Observation:
    """Return where the step led each env. In `obs`, those that ended have already been reset."""
    if not any(dones.tolist()):
        return obs
    parts = {key: part.copy() for key, part in by_key(obs).items()}
    for index in np.flatnonzero(dones):
        final = infos[index].get("terminal_observation")
        if final is not None:
            final = by_key(final if convert is None else convert(final))
            for key, part in parts.items():
                part[index] = final[key]
    return from_keys(parts)


def has_monitor(env: VecEnv) -> bool:
    return is_vecenv_wrapped(env, VecMonitor) or any(
        env.env_is_wrapped(wrapper)[0] for wrapper in (Monitor, RecordEpisodeStatistics)
    )


def warn_without_monitor(env: VecEnv, consequence: str) -> None:
    if not has_monitor(env):
        warnings.warn(
            f"The env has no Monitor, so {consequence}. Wrap it in Monitor or VecMonitor first.", stacklevel=3
        )
