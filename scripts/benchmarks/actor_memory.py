"""The memory of a Pong run with four actors, while its learner is slowed tenfold."""

import argparse
import time
from contextlib import suppress
from typing import Any

import psutil
import torch as th
from actor_speed import pong
from common import report
from stable_baselines3.common.callbacks import BaseCallback

SLOWING = 10
REPLAY = 10_000  # it is full before the slowing begins, so that its own growth does not count


def megabytes(processes: list[psutil.Process]) -> int:
    """Resident, so a page that they share counts for each."""
    total = 0
    for process in processes:
        with suppress(psutil.Error):
            total += process.memory_info().rss
    return round(total / 1e6)


class Brake(BaseCallback):
    """It times the third filling of the replay, and then holds the run to a tenth of that pace."""

    def __init__(self, minutes: int) -> None:
        super().__init__()
        self.minutes, self.rows = minutes, list[dict[str, Any]]()
        self.began_at, self.seconds_per_step = 0.0, 0.0

    def _on_step(self) -> bool:
        now, steps = time.monotonic(), self.num_timesteps - 3 * REPLAY
        if steps in (-REPLAY, 0):
            self.began_at, self.seconds_per_step = now, (now - self.began_at) / REPLAY
        if steps < 0:
            return True
        time.sleep(max(self.began_at + SLOWING * self.seconds_per_step * steps - now, 0))
        if now - self.began_at >= 60 * len(self.rows):
            learner = psutil.Process()
            memory = {
                "learner, MB": megabytes([learner]),
                "Ray and actors": megabytes(learner.children(recursive=True)),
            }
            self.rows.append({"minute": len(self.rows), "steps": steps} | memory)
        return len(self.rows) <= self.minutes


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=int, default=10)
    brake = Brake(parser.parse_args().minutes)
    th.set_num_threads(1)
    pong(actors=4, buffer_size=REPLAY).learn(10**9, brake)
    report("actor_memory", brake.rows, steps_per_second_before=round(1 / brake.seconds_per_step))
