"""Taking the games that the Monitors of an env's copy record to those of the env itself, which has the files."""

import time
from typing import Any, NamedTuple

from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv, VecMonitor

from sb3_ndqn.aliases import Info
from sb3_ndqn.envs.atari.vec_env import NativeAtariVecEnv
from sb3_ndqn.envs.vec_envs import layers_of, members_of

GameRow = tuple[int, int, Info]  # the Monitor's place among all of the env's, the place of its file, and the game


class _Catcher(NamedTuple):
    """Stands in for the writer of a Monitor's file."""

    rows: list[GameRow]
    place: int
    file: int

    def write_row(self, game: Info) -> None:
        self.rows.append((self.place, self.file, game))

    def close(self) -> None:
        pass


def catch_games(copy: VecEnv) -> list[GameRow]:
    """Return a list to which the copy's Monitors will add each game."""
    rows: list[GameRow] = []
    for place, monitor in enumerate(monitors_of(copy)):
        if isinstance(monitor, NativeAtariVecEnv):
            monitor.results_writers = [_Catcher(rows, place, file) for file in range(copy.num_envs)]  # type: ignore
        else:
            monitor.results_writer = _Catcher(rows, place, 0)
    return rows


def write_games(monitors: list[Any], rows: list[GameRow]) -> None:
    """Record a copy's games in the env's own Monitors, each with the time on that Monitor's clock."""
    for place, file, game in rows:
        monitor = monitors[place]
        game["t"] = round(time.time() - monitor.t_start, 6)
        writers = monitor.results_writers if isinstance(monitor, NativeAtariVecEnv) else [monitor.results_writer]
        if any(writers):
            writers[file].write_row(game)
        if isinstance(monitor, Monitor):
            monitor.episode_returns.append(game["r"])
            monitor.episode_lengths.append(game["l"])
            monitor.episode_times.append(game["t"])


def monitors_of(env: VecEnv) -> list[Any]:
    layers = (layer for stack in (*members_of(env), env) for layer in reversed(layers_of(stack)))
    return [layer for layer in layers if isinstance(layer, Monitor | VecMonitor | NativeAtariVecEnv)]
