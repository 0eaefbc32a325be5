"""Compares the working tree's training speed with a commit's. Two processes take turns, in many short rounds."""

import statistics
import time
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import ale_py
import gymnasium as gym
import torch as th
import yaml
from commits import WORKING_TREE, commit_parser, sides
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack

Settings = dict[str, Any]
PONG, CARTPOLE = "PongNoFrameskip-v4", "CartPole-v1"
ZOO_KEYS = {"env_wrapper", "frame_stack", "native_atari", "n_envs", "n_timesteps", "stop_when_solved"}
# Epsilon and the learning rate are held constant, so that every round does the same work.
UNDER_WAY: Settings = {"epsilon": 0.05, "seed": 0, "device": "cpu", "backend": "torch"}


def zoo_entry(env_id: str) -> tuple[int, Settings]:
    """The number of envs and the model's settings. Both sides take the working tree's."""
    entry = yaml.safe_load((WORKING_TREE / "hyperparams/ndqn.yml").read_text())[env_id]
    settings = {key: value for key, value in entry.items() if key not in ZOO_KEYS}
    rate = entry["learning_rate"]
    rate = rate[0] if isinstance(rate, dict) else float(str(rate).removeprefix("lin_"))
    return entry["n_envs"], settings | {"learning_rate": rate, "epsilon": entry["exploration_final_eps"]}


def pong_nature() -> Settings:
    gym.register_envs(ale_py)
    return {"policy": "CnnPolicy", "env": VecFrameStack(make_atari_env(PONG, seed=0), 4), "buffer_size": 100_000}


def pong_entry() -> Settings:
    from sb3_ndqn.envs import NativeAtariVecEnv

    n_envs, settings = zoo_entry(PONG)
    return settings | {"env": NativeAtariVecEnv(PONG, n_envs, seed=0, frame_stack=4)}


def cartpole_defaults() -> Settings:
    return {"policy": "MlpPolicy", "env": make_vec_env(CARTPOLE)}


def cartpole_entry() -> Settings:
    n_envs, settings = zoo_entry(CARTPOLE)
    return settings | {"env": make_vec_env(CARTPOLE, n_envs)}


class Case(NamedTuple):
    settings: Callable[[], Settings]
    steps_per_round: int


CASES = {
    "pong-nature": Case(pong_nature, 24),
    "pong-entry": Case(pong_entry, 160),
    "cartpole-defaults": Case(cartpole_defaults, 200),
    "cartpole-entry": Case(cartpole_entry, 800),
}


@cache
def warmed_up(name: str, threads: int) -> BaseAlgorithm:
    th.set_num_threads(threads)
    from sb3_ndqn import NDQN  # only now, as each side has its own

    model = NDQN(**UNDER_WAY | CASES[name].settings())
    return model.learn(model.learning_starts + CASES[name].steps_per_round)


def steps_per_second(name: str, threads: int) -> float:
    model = warmed_up(name, threads)
    first_step, start = model.num_timesteps, time.perf_counter()
    model.learn(CASES[name].steps_per_round, reset_num_timesteps=False)
    return (model.num_timesteps - first_step) / (time.perf_counter() - start)


def main() -> None:
    parser = commit_parser(__doc__, "HEAD")
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--threads", type=int, default=th.get_num_threads(), help="torch's, on each side")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    arguments = parser.parse_args()
    if min(arguments.rounds, arguments.threads) < 1:
        parser.error("--rounds and --threads must be at least 1")
    with sides(arguments.commit) as (old, new):
        print(f"Median steps per second, with torch threads: {arguments.threads}. Above 1, the working tree is faster.")
        print(f"{'':18} {arguments.commit:>12} {'working tree':>12}  ratio (range)")
        for name in arguments.cases:
            rates: dict[object, list[float]] = {old: [], new: []}
            for round_ in range(arguments.rounds):
                for side in (new, old) if round_ % 2 else (old, new):
                    rates[side].append(side.submit(steps_per_second, name, arguments.threads).result())
            ratios = [after / before for before, after in zip(rates[old], rates[new], strict=True)]
            before, after, ratio = map(statistics.median, (rates[old], rates[new], ratios))
            spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
            print(f"{name:18} {before:12.0f} {after:12.0f}  {ratio:.3f} ({spread})", flush=True)


if __name__ == "__main__":
    main()
