"""Tasks that need a memory: `recurrent`, the plain network, and RecurrentPPO with the same time."""

import argparse
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
import own_envs  # noqa: F401 (it registers the envs)
import torch as th
from common import kept, mean_score, report, timed_learning
from sb3_contrib import RecurrentPPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ndqn import NDQN

STEPS = {"CartPoleWithoutVelocities-v0": 50_000, "Cue-v0": 15_000}
GAMES = 100
# The Zoo's settings of RecurrentPPO for CartPole without velocities. It normalises the env too.
PPO_SETTINGS: dict[str, Any] = {"n_steps": 32, "batch_size": 256, "gae_lambda": 0.8, "gamma": 0.98, "n_epochs": 20}
PPO_POLICY: dict[str, Any] = {"ortho_init": False, "activation_fn": th.nn.ReLU, "lstm_hidden_size": 64}


def run(env_id: str, seed: int, recurrent: bool) -> dict[str, Any]:
    model = NDQN("auto", gym.make(env_id), recurrent=recurrent, seed=seed, device="cpu")
    row = {"env": env_id, "agent": "recurrent" if recurrent else "plain", "seed": seed}
    return row | timed_learning(model, STEPS[env_id]) | {"score": mean_score(model, partial(gym.make, env_id), GAMES)}


def run_ppo(ours: dict[str, Any]) -> dict[str, Any]:
    """Its rate and its clipping fall to 0 over the time that it gets, as the Zoo has them fall over the steps."""
    env, limit, start = VecNormalize(make_vec_env(ours["env"], 8), gamma=0.98), ours["CPU seconds"], time.process_time()

    def falling(first: float) -> Callable[[float], float]:
        return lambda _: first * max(1 - (time.process_time() - start) / limit, 0)

    settings: dict[str, Any] = PPO_SETTINGS | {"policy_kwargs": PPO_POLICY | {"net_arch": {"pi": [64], "vf": [64]}}}
    model = RecurrentPPO("MlpLstmPolicy", env, falling(1e-3), clip_range=falling(0.2), seed=ours["seed"], **settings)
    cost = timed_learning(model, 10**7, limit)

    def normalised() -> gym.Env:
        return gym.wrappers.TransformObservation(gym.make(ours["env"]), env.normalize_obs, None)

    return ours | cost | {"agent": "RecurrentPPO", "score": mean_score(model, normalised, GAMES)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--envs", nargs="+", choices=STEPS, default=list(STEPS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[101, 102, 103])
    args, rows = parser.parse_args(), []
    th.set_num_threads(1)
    for env_id in args.envs:
        for seed in args.seeds:
            name = f"recurrent/{env_id}-{seed}"
            ours = kept(name, run, env_id, seed, True)
            rows += [ours, kept(f"{name}-plain", run, env_id, seed, False), kept(f"{name}-ppo", run_ppo, ours)]
    report("recurrent", rows)
