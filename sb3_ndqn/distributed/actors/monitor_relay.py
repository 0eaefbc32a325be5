"""Taking the games that the Monitors of an env's copy record to those of the env itself, which has the files."""

import time
from typing import Any, NamedTuple

import gymnasium as gym
from stable_baselines3.common.monitor import Monitor, ResultsWriter
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecEnvWrapper, VecMonitor

from sb3_ndqn.aliases import Info
from sb3_ndqn.envs.atari.vec_env import NativeAtariVecEnv


class Row(NamedTuple):
    monitor: int  # its place among all those of the env
    game: Info


class RowCatcher:
    """For the copy."""

    def __init__(self, env: VecEnv) -> None:
        self._rows: list[Row] = []
        monitors = _monitors(env)
        writers = [_Writer(self._rows, place) for place in range(len(monitors))]
        for monitor, writer in zip(monitors, writers, strict=True):
            if isinstance(monitor, NativeAtariVecEnv):
                monitor.results_writers = writers[: monitor.num_envs]  # type: ignore[assignment]
            else:
                monitor.results_writer = writer

    def take(self) -> list[Row]:
        rows, self._rows[:] = list(self._rows), []
        return rows


class RowWriter:
    """For the env itself. A game gets the time on its own Monitor's clock."""

    def __init__(self, env: VecEnv) -> None:
        self._monitors = _monitors(env)

    def write(self, rows: list[Row]) -> None:
        for place, game in rows:
            monitor = self._monitors[place]
            game["t"] = round(time.time() - monitor.t_start, 6)
            if (writer := _writer_of(monitor, place)) is not None:
                writer.write_row(game)
            if isinstance(monitor, Monitor):
                monitor.episode_returns.append(game["r"])
                monitor.episode_lengths.append(game["l"])
                monitor.episode_times.append(game["t"])


class _Writer(NamedTuple):
    rows: list[Row]
    place: int

    def write_row(self, game: Info) -> None:
        self.rows.append(Row(self.place, game))

    def close(self) -> None:
        pass


def _writer_of(monitor: Any, place: int) -> ResultsWriter | None:
    if isinstance(monitor, NativeAtariVecEnv):
        return monitor.results_writers[place] if monitor.results_writers else None
    return monitor.results_writer


def _monitors(layer: Any) -> list[Any]:
    """The innermost come first. Native Atari stands for each of its games."""
    if isinstance(layer, NativeAtariVecEnv):
        return [layer] * layer.num_envs
    if isinstance(layer, DummyVecEnv):
        return [monitor for member in layer.envs for monitor in _monitors(member)]
    if not isinstance(layer, VecEnvWrapper | gym.Wrapper):
        return []
    inner = _monitors(layer.venv if isinstance(layer, VecEnvWrapper) else layer.env)
    return [*inner, layer] if isinstance(layer, Monitor | VecMonitor) else inner
