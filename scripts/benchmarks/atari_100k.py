"""Published mean scores after 100,000 steps without sticky actions, and scores on the human scale.

DER's are from "When to use parametric models in reinforcement learning?" (van Hasselt and others, 2019). The others are
from "Deep Reinforcement Learning at the Edge of the Statistical Precipice" (Agarwal and others, 2021).
"""

import re

import numpy as np

from sb3_ndqn.use.atari_scores import human_normalized

AGENTS = ("DER", "DrQ(ε)", "SPR")
PUBLISHED = {
    "Assault": (431, 580, 566),
    "Asterix": (471, 764, 963),
    "Jamesbond": (302, 349, 367),
    "KungFuMaster": (14_346, 11_467, 14_783),
    "MsPacman": (1204, 1218, 1318),
    "Pong": (-19.3, -9.1, -5.4),
    "RoadRunner": (9600, 11_211, 12_213),
}
DRQ_DEVIATIONS = {"Assault": 41, "Asterix": 142, "Jamesbond": 57, "Pong": 9.2}  # of single runs


def normalized(game: str, scores: list[float]) -> np.ndarray:
    """0 for random play, and 1 for human."""
    name = re.sub(r"(?<!^)([A-Z])", r"_\1", game).lower()
    return np.array([human_normalized(name, score) for score in scores], float)
