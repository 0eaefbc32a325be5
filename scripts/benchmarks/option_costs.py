"""The time that priorities, an ensemble and the count bonus add, on Atari with the Nature network."""

import statistics
from functools import partial
from typing import Any

import numpy as np
from common import PONG, atari_model, interleave, report, spread, standard_atari, training

from sb3_ndqn.config.options import checked
from sb3_ndqn.replay.samplers import PrioritizedSampler

ROUNDS = 20


def ratios(times: dict[str, list[float]], name: str, base: str) -> str:
    return spread([own / theirs for own, theirs in zip(times[name], times[base], strict=True)], 3)


def priorities_of_a_million() -> Any:
    """All that an update adds: four new transitions, a draw of 32, and their new priorities."""
    rng, rows = np.random.default_rng(0), 1_000_000
    sampler = PrioritizedSampler(**checked({"prioritized": True})["prioritized"])
    sampler.reset(rows)
    sampler.add(np.arange(rows))
    sampler.reprioritise(np.arange(rows), rng.random(rows))

    def work() -> None:
        for cell in range(4):
            sampler.add(np.array([cell]))
        cells = sampler.draw(rng, rows, 32)
        sampler.weights(cells)
        sampler.reprioritise(cells, rng.random(32))

    return work


if __name__ == "__main__":
    models = {name: atari_model(standard_atari(PONG), ensemble=name).learn(200) for name in (1, 10)}
    updates = {f"{name} heads": partial(model.train, 1, 32) for name, model in models.items()}
    times = interleave(updates | {"priorities": priorities_of_a_million()}, ROUNDS, 5)
    rows = [
        {
            "cost": "priorities at 1M rows, as a share of an update",
            "median (range)": ratios(times, "priorities", "1 heads"),
        },
        {"cost": "an update of 10 heads, against one", "median (range)": ratios(times, "10 heads", "1 heads")},
    ]
    game = "MontezumaRevengeNoFrameskip-v4"
    players = {str(bonus): atari_model(standard_atari(game), bonus=bonus).learn(400) for bonus in (None, "counts")}
    steps = interleave({name: training(model, 48) for name, model in players.items()}, ROUNDS)
    rows.append(
        {"cost": "steps per second with counts, against none", "median (range)": ratios(steps, "None", "counts")}
    )
    report("option_costs", rows, update_ms=1e3 * statistics.median(times["1 heads"]))
