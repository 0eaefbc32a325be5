"""Tic-tac-toe by self-play, with "auto" and the default callback: its losses to a perfect player, from each seat."""

from collections import Counter
from functools import cache
from typing import Any

import click
import numpy as np

from benchmarks.learning import prepare, timed_learning
from benchmarks.ledger import kept
from benchmarks.options import length_option, scaled, seeds_option
from benchmarks.tables import Row, print_table
from sb3_ndqn import NDQN
from sb3_ndqn.callbacks import SelfPlay
from sb3_ndqn.envs import SelfPlayEnv

STEPS = 160_000
GAMES = 1000  # from each seat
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


def self_play_env(*opponent_and_seat: Any) -> SelfPlayEnv:
    import pettingzoo  # the other benchmarks run without it

    return SelfPlayEnv(pettingzoo.make("aec", "classic/tictactoe-v3"), *opponent_and_seat)


def outcomes(model: NDQN, opponent: Any, seat: int, games: int) -> Counter[int]:
    env = self_play_env(opponent, seat)
    counts: Counter[int] = Counter()
    for game in range(games):
        observation, info = env.reset(seed=game)
        while "outcome" not in info:
            observation, *_, info = env.step(model.predict(observation, deterministic=True)[0])
        counts[info["outcome"]] += 1
    return counts


def train_and_play(seed: int, steps: int, games: int) -> Row:
    model = NDQN("auto", self_play_env(), seed=seed, device="cpu")
    cost = timed_learning(model, steps, SelfPlay())
    rng = np.random.default_rng(seed)

    def perfect_player(observation: dict[str, np.ndarray], _: object) -> int:
        return int(rng.choice(best_moves(observation)))

    first, second = (outcomes(model, perfect_player, seat, games) for seat in (0, 1))
    assert first[1] == second[1] == 0, "the perfect player lost a game"
    return cost | {"lost as first": first[-1], "lost as second": second[-1]}


@click.command()
@seeds_option(101, 102, 103)
@length_option
def self_play(seeds: list[int], length: float) -> None:
    """Tic-tac-toe by self-play, against a perfect player."""
    prepare()
    runs = [kept(train_and_play, seed=seed, steps=scaled(STEPS, length), games=scaled(GAMES, length)) for seed in seeds]
    print_table(runs, "seed", "steps", "CPU seconds", "games", "lost as first", "lost as second")
