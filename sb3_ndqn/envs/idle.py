"""Keeping the Monitor files and the normalisation of an env whose steps are taken elsewhere."""

import time
from types import SimpleNamespace
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecEnvWrapper, VecMonitor, unwrap_vec_normalize

from sb3_ndqn.common.aliases import Info
from sb3_ndqn.common.overrides import replaced
from sb3_ndqn.common.spaces import Observation
from sb3_ndqn.common.transition import Infos
from sb3_ndqn.envs.native_atari import NativeAtariVecEnv


class IdleEnv:
    def __init__(self, env: VecEnv) -> None:
        self._monitors = [_monitors(env, index) for index in range(env.num_envs)]
        self._normalizer = unwrap_vec_normalize(env)
        self._returns: dict[int, np.ndarray] = {}

    def record_games(self, infos: Infos) -> None:
        """A game goes to the Monitors of the env with its index, and gets the time on their clock."""
        for info, monitors in zip(infos, self._monitors, strict=True):
            for monitor, writer in monitors if "episode" in info else ():
                _record(monitor, writer, info["episode"])

    def update_statistics(
        self, obs: Observation, rewards: np.ndarray, dones: np.ndarray, stream: int, is_new: bool
    ) -> None:
        """Show VecNormalize a raw step. The running returns, by which it scales rewards, are each `stream`'s own."""
        normalizer = self._normalizer
        assert normalizer is not None
        normalizer.returns = np.zeros(len(dones)) if is_new else self._returns[stream]
        with replaced(normalizer, "venv", SimpleNamespace(step_wait=lambda: (obs, rewards, dones, [{}] * len(dones)))):
            normalizer.step_wait()
        self._returns[stream] = normalizer.returns


def _monitors(layer: Any, index: int) -> list[tuple[Any, Any]]:
    """Each with its writer, if it has a file."""
    if isinstance(layer, NativeAtariVecEnv):
        return [(layer, layer.results_writers[index] if layer.results_writers else None)]
    if isinstance(layer, DummyVecEnv):
        return _monitors(layer.envs[index], index)
    if not isinstance(layer, VecEnvWrapper | gym.Wrapper):
        return []
    own = [(layer, layer.results_writer)] if isinstance(layer, Monitor | VecMonitor) else []
    return own + _monitors(layer.venv if isinstance(layer, VecEnvWrapper) else layer.env, index)


def _record(monitor: Any, writer: Any, game: Info) -> None:
    game["t"] = round(time.time() - monitor.t_start, 6)
    if writer is not None:
        writer.write_row({key: value for key, value in game.items() if key in writer.logger.fieldnames})
    if isinstance(monitor, Monitor):
        monitor.episode_returns.append(game["r"])
        monitor.episode_lengths.append(game["l"])
        monitor.episode_times.append(game["t"])
