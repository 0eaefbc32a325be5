"""Latency of `predict`, and speed against the number of envs, the replay's size and the use of threads."""

import timeit
from functools import partial
from typing import Any

import numpy as np
import yaml
from common import (
    EXTRAS_OFF,
    PONG,
    atari_model,
    fill_replay,
    interleave,
    record_play,
    report,
    spread,
    standard_atari,
    training,
)
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_vec_env

from sb3_ndqn import NDQN
from sb3_ndqn.config.options import OPTIONS
from sb3_ndqn.envs import NativeAtariVecEnv
from sb3_ndqn.learning.phases import PhaseClock
from sb3_ndqn.zoo.config import SHIPPED

ROUNDS = 5


def rows(measure: str, values: dict[str, list[float]], digits: int) -> list[dict[str, Any]]:
    return [{"measure": measure, "case": case, "median (range)": spread(own, digits)} for case, own in values.items()]


def rates(measure: str, models: dict[str, NDQN], steps: int) -> list[dict[str, Any]]:
    times = interleave({name: training(model, steps) for name, model in models.items()}, ROUNDS)
    return rows(measure, {name: [steps / time for time in own] for name, own in times.items()}, 0)


def pong_recipe(n_envs: int, **overrides: Any) -> NDQN:
    """The shipped recipe with training under way, at its replay ratio whatever the number of envs."""
    entry = yaml.safe_load((SHIPPED / "ndqn.yml").read_text())[PONG]
    settings = {key: value for key, value in entry.items() if key in (*OPTIONS, "replay_buffer_kwargs")}
    per_update = entry["n_envs"]
    settings |= {"train_freq": max(per_update // n_envs, 1), "gradient_steps": max(n_envs // per_update, 1)}
    settings |= {"learning_starts": 128, "exploration_fraction": 0, "learning_rate": 1e-3} | overrides
    return NDQN("CnnPolicy", NativeAtariVecEnv(PONG, n_envs, frame_stack=4), **settings)


def predict_latency(measure: str, obs: Any, models: dict[str, DQN | NDQN], calls: int) -> list[dict[str, Any]]:
    """The first model is SB3's."""
    work: Any = {name: partial(model.predict, obs, deterministic=True) for name, model in models.items()}
    times = interleave(work, 3 * ROUNDS, calls)
    theirs = next(iter(times.values()))
    micros = {name: [time * 1e6 for time in own] for name, own in times.items()}
    ratios = {name: [a / b for a, b in zip(theirs, own, strict=True)] for name, own in times.items()}
    return rows(f"{measure}, microseconds", micros, 0) + rows(f"{measure}, times SB3's speed", ratios, 2)


def latencies() -> list[dict[str, Any]]:
    atari, cartpole = standard_atari(PONG), make_vec_env("CartPole-v1")
    results = []
    for policy, env, calls in (("MlpPolicy", cartpole, 300), ("CnnPolicy", atari, 30)):
        models: dict[str, DQN | NDQN] = {
            "SB3 DQN": DQN(policy, env, buffer_size=1),
            "NDQN, same network": NDQN(policy, env, **EXTRAS_OFF),
            "NDQN, dueling": NDQN(policy, env),
        }
        models |= {"NDQN, Pong recipe": pong_recipe(1)} if env is atari else {}
        results += predict_latency(f"predict, {policy}", np.asarray(env.reset())[0], models, calls)
    return results


def replay_sizes() -> list[dict[str, Any]]:
    _, play = record_play(PONG, 10_000, n_envs=4)
    models = {}
    for size in (100_000, 1_000_000):
        env = NativeAtariVecEnv(PONG, 4, frame_stack=4)
        model = atari_model(env, **EXTRAS_OFF, buffer_size=size, train_freq=1)
        fill_replay(model.replay_buffer, play, size)  # type: ignore[arg-type]
        models[f"{size:,} stored"] = model
    return rates("Nature network, steps per second", models, 200)


if __name__ == "__main__":
    results = latencies() + replay_sizes()
    recipes = {f"{count} envs": pong_recipe(count) for count in (1, 8, 64)}
    recipes["8 envs, without parallel"] = pong_recipe(8, parallel=False)
    results += rates("Pong recipe, steps per second", recipes, 640)
    clock = PhaseClock()
    laps = timeit.repeat(lambda: clock.lap("env"), number=100_000, repeat=ROUNDS)
    report("scaling", results + rows("phase clock, microseconds", {"one reading": [time * 10 for time in laps]}, 2))
