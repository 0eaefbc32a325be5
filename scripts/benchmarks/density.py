"""An update by the kernels beside torch's, against the share of pixels that differ from the background.

The native backend hands batches to torch above the share at which the two cross.
"""

import statistics
from functools import partial
from typing import Any

from common import EXTRAS_OFF, atari_model, fill_replay, interleave, record_play, report
from stable_baselines3.common.logger import Logger

from sb3_ndqn.native import learner
from sb3_ndqn.native.network import find_background

GAMES = ("Pong", "SpaceInvaders", "Riverraid", "Enduro", "Zaxxon")
NETWORKS: dict[str, dict[str, Any]] = {
    "nature": EXTRAS_OFF,
    "compact": {"torso": "compact", "downscale": 2, "center_frames": True, "batch_size": 64},
}


def measure(game: str) -> dict[str, Any]:
    env, play = record_play(f"{game}NoFrameskip-v4", 1200)
    row: dict[str, Any] = {"game": game}
    for name, settings in NETWORKS.items():
        updates: dict[str, Any] = {}
        for backend in ("torch", "native"):
            model: Any = atari_model(env, backend=backend, precision="fp32", **settings)
            model.set_logger(Logger(None, []))
            fill_replay(model.replay_buffer, play, len(play))
            updates[backend] = partial(model.train, 4, model.batch_size)
        images = model.replay_buffer.sample(16).observations.flatten(1).numpy()
        times = interleave(updates, 3)
        row[f"{name}: density"] = round(find_background(images)[1], 3)
        row[f"{name}: times torch"] = round(statistics.median(times["torch"]) / statistics.median(times["native"]), 2)
    return row


if __name__ == "__main__":
    learner.MAX_DENSITY = 1
    report("density", [measure(game) for game in GAMES])
