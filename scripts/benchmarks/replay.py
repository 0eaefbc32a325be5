"""What a full Atari replay costs: its memory, the time to sample it, and a snapshot of it."""

import resource
import statistics
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import click
import numpy as np
import psutil

from benchmarks.atari_envs import native_atari
from benchmarks.options import length_option, scaled
from benchmarks.settings import EXTRAS_OFF, OUTPUT, ZOO_ATARI
from benchmarks.tables import Row, print_table
from benchmarks.turns import in_new_process, seconds
from sb3_ndqn import NDQN
from sb3_ndqn.callbacks import SnapshotCallback

TRANSITIONS = 1_000_000
PLAYED = 20_000  # and then repeated. Frames compress only against near neighbours, so repeats save nothing.
N_ENVS = 4


def random_play(env: Any, steps: int) -> list[tuple[Any, ...]]:
    """Return the arguments of a replay's `add` for each step."""
    rng = np.random.default_rng(0)
    obs = env.reset()
    play = []
    for _ in range(steps // env.num_envs):
        actions = rng.integers(env.action_space.n, size=env.num_envs)
        new_obs, rewards, dones, infos = env.step(actions)
        final = np.stack([info.get("terminal_observation", own) for info, own in zip(infos, new_obs, strict=True)])
        play.append((obs, final if dones.any() else new_obs, actions, rewards, dones, infos))
        obs = new_obs
    return play


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3


def snapshot_cost(model: NDQN) -> Row:
    """Time a few steps with snapshots and without."""
    learn = partial(model.learn, 8, reset_num_timesteps=False)
    model.learn(200, reset_num_timesteps=False)
    plain, peak = seconds(learn), peak_megabytes()
    OUTPUT.mkdir(exist_ok=True)
    with TemporaryDirectory(dir=OUTPUT) as folder:  # on a disk, which the system's temporary folder may not be
        extra = seconds(partial(learn, SnapshotCallback(folder, keep=100))) - plain
        sizes = [path.stat().st_size for path in Path(folder).glob("*.snapshot")]
    return {
        "snapshot MB": round(max(sizes) / 1e6),
        "seconds to write": round(extra / len(sizes), 2),
        "rise in peak MB": round(peak_megabytes() - peak),
    }


def measure(game: str, length: float) -> Row:
    transitions = scaled(TRANSITIONS, length)
    env = native_atari(f"{game}NoFrameskip-v4", N_ENVS)
    play = random_play(env, scaled(PLAYED, length))
    settings: dict[str, Any] = ZOO_ATARI | EXTRAS_OFF | {"buffer_size": transitions}
    model = NDQN(env=env, **settings)
    buffer: Any = model.replay_buffer

    before = psutil.Process().memory_info().rss
    for step in islice(cycle(play), transitions // N_ENVS):
        buffer.add(*step)
    resident = psutil.Process().memory_info().rss - before
    sampling = statistics.median(seconds(partial(buffer.sample, 32), 10) for _ in range(5))
    row = {"game": game, "transitions": transitions, "resident MB": round(resident / 1e6)}
    return row | {"sampling 32, ms": round(sampling * 1e3, 2)} | snapshot_cost(model)


@click.command()
@click.option("--game", "games", multiple=True, default=["Pong", "Breakout", "MsPacman"])
@length_option
def replay(games: list[str], length: float) -> None:
    """Memory, sampling and snapshots of a million Atari transitions."""
    print_table([in_new_process(measure, game, length) for game in games])  # so that none reuses freed memory
