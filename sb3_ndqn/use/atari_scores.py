"""Scores of random and of human play on 57 Atari games, with no-op starts. The figures are DeepMind's, from DQN Zoo."""

import csv
from functools import cache
from importlib.resources import files


@cache
def reference_scores() -> dict[str, tuple[float, float]]:
    """Return the scores of random and of human play, by ALE's name for the game."""
    rows = csv.DictReader(files(__package__).joinpath("atari_scores.csv").read_text("utf-8").splitlines())
    return {row["game"]: (float(row["random"]), float(row["human"])) for row in rows}


def human_normalized(game: str | None, score: float) -> float | None:
    """Scale a score so that random play gets 0 and a human 1. Returns None for a game without those figures."""
    if game not in reference_scores():
        return None
    random, human = reference_scores()[game]
    return (score - random) / (human - random)
