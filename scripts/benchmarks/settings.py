"""The folders, env ids and DQN settings that several benchmarks share."""

from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
OUTPUT = ROOT / "benchmark-results"  # for the folders of runs and for plots, which git ignores
CARTPOLE = "CartPole-v1"
PONG = "PongNoFrameskip-v4"

# These have SB3's names, and the decay of epsilon is already over. The defaults are spelt out, as SBX's differ.
SB3_DEFAULTS: dict[str, Any] = {
    "policy": "MlpPolicy",
    "buffer_size": 1_000_000,
    "learning_rate": 1e-4,
    "batch_size": 32,
    "learning_starts": 100,
    "target_update_interval": 10_000,
    "train_freq": 4,
    "gradient_steps": 1,
    "exploration_initial_eps": 0.05,
    "exploration_final_eps": 0.05,
    "policy_kwargs": {"net_arch": [64, 64]},
}
ZOO_CARTPOLE: dict[str, Any] = {
    "policy": "MlpPolicy",
    "buffer_size": 100_000,
    "learning_rate": 2.3e-3,
    "batch_size": 64,
    "learning_starts": 1000,
    "target_update_interval": 10,
    "train_freq": 256,
    "gradient_steps": 128,
    "exploration_initial_eps": 0.04,
    "exploration_final_eps": 0.04,
    "policy_kwargs": {"net_arch": [256, 256]},
}
ZOO_ATARI: dict[str, Any] = {
    "policy": "CnnPolicy",
    "buffer_size": 100_000,
    "learning_rate": 1e-4,
    "batch_size": 32,
    "learning_starts": 100,
    "target_update_interval": 1000,
    "train_freq": 4,
    "exploration_initial_eps": 0.01,
    "exploration_final_eps": 0.01,
}
EXTRAS_OFF: dict[str, Any] = {"n_steps": 1, "double": False, "dueling": False}  # NDQN then does DQN's work
