"""Tic-tac-toe by self-play, with "auto" and the default callback: its losses to a perfect player, from each seat."""

import argparse
import time
from collections import Counter
from functools import cache
from typing import Any

import numpy as np
import pettingzoo
import torch as th
from common import kept, report

from sb3_ndqn import NDQN
from sb3_ndqn.callbacks import SelfPlay
from sb3_ndqn.envs import SelfPlayEnv

STEPS = 160_000
GAME = "classic/tictactoe-v3"
LINES = [{0, 1, 2}, {3, 4, 5}, {6, 7, 8}, {0, 3, 6}, {1, 4, 7}, {2, 5, 8}, {0, 4, 8}, {2, 4, 6}]
Cells = frozenset[int]


@cache
def move_values(own: Cells, others: Cells) -> dict[int, int]:
    """By minimax, for the player who is to move: 1 for a cell that wins, 0 for one that draws, and otherwise -1."""
    return {
        cell: 1
        if any(line <= own | {cell} for line in LINES)
        else -max(move_values(others, own | {cell}).values(), default=0)
        for cell in sorted(set(range(9)) - own - others)
    }


def best_moves(observation: dict[str, np.ndarray]) -> list[int]:
    own, others = (frozenset(np.flatnonzero(plane).tolist()) for plane in observation["observation"].reshape(9, 2).T)
    values = move_values(own, others)
    return [cell for cell, value in values.items() if value == max(values.values())]


def outcomes(model: NDQN, opponent: Any, seat: int, games: int) -> Counter[int]:
    env = SelfPlayEnv(pettingzoo.make("aec", GAME), opponent, seat)
    counts: Counter[int] = Counter()
    for game in range(games):
        observation, info = env.reset(seed=game)
        while "outcome" not in info:
            observation, *_, info = env.step(model.predict(observation, deterministic=True)[0])
        counts[info["outcome"]] += 1
    return counts


def run(seed: int, steps: int, games: int) -> dict[str, Any]:
    wall, cpu, callback = time.perf_counter(), time.process_time(), SelfPlay()
    model = NDQN("auto", SelfPlayEnv(pettingzoo.make("aec", GAME)), seed=seed).learn(steps, callback)
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    row: dict[str, Any] = {"seed": seed, "steps": steps, "seconds": round(wall), "CPU seconds": round(cpu)}
    row |= {"rating": round(callback.rating), "games of each kind": games}
    rng = np.random.default_rng(seed)
    for seat, name in enumerate(("first", "second")):
        perfect = outcomes(model, lambda observation, _: rng.choice(best_moves(observation)), seat, games)
        random = outcomes(model, "random", seat, games)
        assert perfect[1] == 0, "the perfect player lost a game"
        row[f"{name}: lost to perfect"] = perfect[-1]
        row[f"{name}: won, drawn, lost to random"] = f"{random[1]}, {random[0]}, {random[-1]}"
    return row


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[101, 102, 103])
    parser.add_argument("--steps", type=int, default=STEPS)
    parser.add_argument("--games", type=int, default=1000, help="from each seat, against each opponent")
    args = parser.parse_args()
    th.set_num_threads(1)
    name = f"self_play/{args.steps}-steps-{args.games}-games"
    report("self_play", [kept(f"{name}-{seed}", run, seed, args.steps, args.games) for seed in args.seeds])
