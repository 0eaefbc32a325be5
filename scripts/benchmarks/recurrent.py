"""Tasks that need a memory: `recurrent`, the plain network, and RecurrentPPO with the same time."""

import time
from collections.abc import Callable
from itertools import product
from typing import Any

import click
import gymnasium as gym
import numpy as np
import torch as th
from sb3_contrib import RecurrentPPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from benchmarks.deadline import Deadline
from benchmarks.learning import mean_score, prepare, timed_learning
from benchmarks.ledger import kept
from benchmarks.options import envs_option, length_option, scaled, seeds_option
from benchmarks.settings import CARTPOLE
from benchmarks.tables import Row, print_table
from sb3_ndqn import NDQN


class Cue(gym.Env):
    """Shows a sign, then 19 steps of noise, and then asks for the sign. The answer earns 1 or -1."""

    observation_space = gym.spaces.Box(-1, 1, (3,))
    action_space = gym.spaces.Discrete(2)
    DELAY = 20

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.sign = int(self.np_random.integers(2))
        self.steps = 0
        return self._observation(), {}

    def step(self, action: int) -> Any:
        self.steps += 1
        is_answer = self.steps > self.DELAY
        return self._observation(), is_answer * (1.0 if action == self.sign else -1.0), is_answer, False, {}

    def _observation(self) -> np.ndarray:
        sign = 2 * self.sign - 1 if self.steps == 0 else 0
        return np.array([sign, self.steps == self.DELAY, self.np_random.uniform(-1, 1)], np.float32)


def cartpole_without_velocities() -> gym.Env:
    env: Any = gym.make(CARTPOLE)
    space = gym.spaces.Box(env.observation_space.low[::2], env.observation_space.high[::2])
    return gym.wrappers.TransformObservation(env, lambda obs: obs[::2], space)


ENVS: dict[str, Callable[[], gym.Env]] = {"cartpole-without-velocities": cartpole_without_velocities, "cue": Cue}
STEPS = {"cartpole-without-velocities": 50_000, "cue": 15_000}
GAMES = 100
# The Zoo's settings of RecurrentPPO for CartPole without velocities. It normalises the env too.
PPO_SETTINGS: dict[str, Any] = {
    "n_steps": 32,
    "batch_size": 256,
    "gae_lambda": 0.8,
    "gamma": 0.98,
    "n_epochs": 20,
    "policy_kwargs": {
        "ortho_init": False,
        "activation_fn": th.nn.ReLU,
        "lstm_hidden_size": 64,
        "net_arch": {"pi": [64], "vf": [64]},
    },
}


def run_auto(env_id: str, seed: int, games: int, steps: int, has_memory: bool) -> Row:
    model = NDQN("auto", ENVS[env_id](), recurrent=has_memory, seed=seed, device="cpu")
    cost = timed_learning(model, steps)
    return cost | {"agent": "recurrent" if has_memory else "plain", "score": mean_score(model, ENVS[env_id], games)}


def run_ppo(env_id: str, seed: int, games: int, limit: float) -> Row:
    """PPO's rate and clipping fall to 0 over the time that it gets, as the Zoo has them fall over the steps."""
    start = time.process_time()
    env = VecNormalize(make_vec_env(ENVS[env_id], 8), gamma=0.98)

    def falling(first: float) -> Callable[[float], float]:
        return lambda _: first * max(1 - (time.process_time() - start) / limit, 0)

    def normalised() -> gym.Env:
        return gym.wrappers.TransformObservation(ENVS[env_id](), env.normalize_obs, None)

    model = RecurrentPPO("MlpLstmPolicy", env, falling(1e-3), clip_range=falling(0.2), seed=seed, **PPO_SETTINGS)
    cost = timed_learning(model, 10**7, Deadline(limit, cpu=True))
    return cost | {"agent": "RecurrentPPO", "score": mean_score(model, normalised, games)}


@click.command()
@envs_option(ENVS)
@seeds_option(101, 102, 103)
@length_option
def recurrent(env_ids: list[str], seeds: list[int], length: float) -> None:
    """Tasks that need a memory, beside RecurrentPPO."""
    prepare()
    runs = []
    for env_id, seed in product(env_ids, seeds):
        case = {"env_id": env_id, "seed": seed, "games": scaled(GAMES, length)}
        ours, plain = (kept(run_auto, **case, steps=scaled(STEPS[env_id], length), has_memory=m) for m in (True, False))
        runs += [ours, plain, kept(run_ppo, **case, limit=ours["CPU seconds"])]
    print_table(runs, "env_id", "agent", "seed", "steps done", "CPU seconds", "score")
