"""Size, time and extra memory of a snapshot that holds a million Pong transitions."""

import argparse
import resource
import statistics
import tempfile
from functools import partial
from pathlib import Path

from common import PONG, atari_model, fill_replay, record_play, report, seconds, standard_atari

from sb3_ndqn.aliases import StateDict
from sb3_ndqn.callbacks import SnapshotCallback


class TimedSnapshots(SnapshotCallback):
    """Default snapshots, with the time of each noted."""

    def __init__(self, folder: str) -> None:
        super().__init__(folder)
        self.times: list[float] = []

    def _write(self, env: StateDict | None, rollout: tuple[int, int] | None = None) -> None:
        self.times.append(seconds(partial(super()._write, env, rollout)))


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--transitions", type=int, default=1_000_000)
    parser.add_argument("--steps", type=int, default=6000, help="steps of training with default snapshots")
    args = parser.parse_args()

    _, play = record_play(PONG, 10_000, n_envs=4)
    model = atari_model(standard_atari(PONG, 4), buffer_size=args.transitions, train_freq=1)
    fill_replay(model.replay_buffer, play, args.transitions)  # type: ignore[arg-type]
    model.learn(200)
    with tempfile.TemporaryDirectory(dir=".") as folder:
        snapshots, peak = TimedSnapshots(folder), peak_megabytes()
        wall = seconds(lambda: model.learn(args.steps, snapshots, reset_num_timesteps=False))
        row = {
            "transitions": args.transitions,
            "file MB": round(max(path.stat().st_size for path in Path(folder).glob("*.snapshot")) / 1e6),
            "rise in peak memory, MB": round(peak_megabytes() - peak),
            "seconds to write": round(statistics.median(snapshots.times), 2),
            "snapshots": len(snapshots.times),
            "seconds of training": round(wall),
            "share of the time, %": round(100 * sum(snapshots.times) / wall, 2),
        }
    report("snapshot_cost", [row])
