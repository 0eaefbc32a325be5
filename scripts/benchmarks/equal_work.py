"""Steps per second beside SB3's DQN and other peers, with the same network, batch and replay ratio, in fp32."""

import argparse
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch as th
from common import ATARI_UNDER_WAY, EXTRAS_OFF, kept, report, seconds, spread, standard_atari
from sb3_contrib import QRDQN
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecEnv

from sb3_ndqn import NDQN
from sb3_ndqn.envs import NativeAtariVecEnv

Train = Callable[[int], Any]  # trains for that many more steps


class Case(NamedTuple):
    env_id: str
    settings: dict[str, Any]  # in SB3's names, with the decay of epsilon already over

    @property
    def is_atari(self) -> bool:
        return self.settings["policy"] == "CnnPolicy"


# Spelt out, as the peers' defaults differ.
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
ZOO_ATARI = ATARI_UNDER_WAY | {"learning_starts": 1000}  # random play, so the replay has more than the opening screen
CASES = {
    "cartpole-defaults": Case("CartPole-v1", SB3_DEFAULTS),
    "cartpole-zoo": Case("CartPole-v1", ZOO_CARTPOLE),
    "pong": Case("PongNoFrameskip-v4", ZOO_ATARI),
    "breakout": Case("BreakoutNoFrameskip-v4", ZOO_ATARI),
    "spaceinvaders": Case("SpaceInvadersNoFrameskip-v4", ZOO_ATARI),
    "riverraid": Case("RiverraidNoFrameskip-v4", ZOO_ATARI),  # it scrolls, so most pixels change at each step
}
BASELINE = "SB3 DQN"


def standard_env(case: Case) -> VecEnv:
    return standard_atari(case.env_id) if case.is_atari else make_vec_env(case.env_id, seed=0)


def native_env(case: Case) -> VecEnv:
    return NativeAtariVecEnv(case.env_id, seed=0, frame_stack=4)


def sb3_training(algorithm: Any, case: Case, make_env: Callable[[Case], VecEnv] = standard_env, **extra: Any) -> Train:
    model = algorithm(env=make_env(case), seed=0, **case.settings | extra).learn(case.settings["learning_starts"])
    return partial(model.learn, reset_num_timesteps=False)


def sbx_training(case: Case) -> Train:
    import sbx_peer  # here, as it may not be installed, and JAX belongs in no other contender's process

    return sbx_peer.training(standard_env(case), case.settings)


def tianshou_training(case: Case) -> Train:
    import tianshou_peer

    return tianshou_peer.training(case.env_id, case.settings)


def is_installed(module: str, package: str) -> bool:
    if not (found := find_spec(module) is not None):
        print(f"Skipping {package}, which is not installed.")
    return found


def contenders(case: Case, all_peers: bool) -> dict[str, Callable[[], Train]]:
    builders: dict[str, Callable[[], Train]] = {BASELINE: partial(sb3_training, DQN, case)}
    if not case.is_atari and is_installed("sbx", "sbx-rl"):
        builders["SBX DQN"] = partial(sbx_training, case)
    if all_peers:
        builders["QR-DQN"] = partial(sb3_training, QRDQN, case)
    if all_peers and is_installed("tianshou", "tianshou"):
        builders["Tianshou DQN"] = partial(tianshou_training, case)
    extras_on = partial(sb3_training, NDQN, case, precision="fp32")
    extras_off = partial(extras_on, **EXTRAS_OFF)
    builders["NDQN"] = extras_off
    builders["NDQN, torch backend"] = partial(extras_off, backend="torch")
    builders["NDQN, extras on"] = extras_on
    if case.is_atari:
        builders["NDQN, parallel, native env"] = partial(extras_off, make_env=native_env, parallel=True)
    if case.is_atari and th.cuda.is_available():
        builders["NDQN, compiled"] = partial(extras_off, compile=True)
    return builders


_train: Train  # of the one contender in this process


def _build(builder: Callable[[], Train], steps: int) -> None:
    global _train
    _train = builder()
    _train(steps)


def _rate(steps: int) -> float:
    return steps / seconds(partial(_train, steps))


def _steps_lasting(duration: float, train_freq: int) -> int:
    """Rounds go by time, so that the fixed cost of a `learn` call is as negligible for the fast as for the slow."""
    steps = train_freq
    while steps / (rate := _rate(steps)) < duration / 5:
        steps *= 2
    return max(round(rate * duration / train_freq), 1) * train_freq


def measure(
    builders: dict[str, Callable[[], Train]], train_freq: int, rounds: int, duration: float, skipped: int
) -> dict[str, Any]:
    """Each contender's steps per round, and its steps per second in each round.

    Each has its own process, as NDQN stops the allocator from giving memory back, which would speed up a peer too.
    """
    context = multiprocessing.get_context("forkserver")  # or the imports would take as long as the rounds
    context.set_forkserver_preload(["sb3_ndqn", "sb3_contrib", "pytablewriter", "torch._dynamo"])
    with ExitStack() as stack:
        pools = {name: stack.enter_context(ProcessPoolExecutor(1, context)) for name in builders}
        for name, pool in pools.items():  # the first two updates compile whatever is compiled
            pool.submit(_build, builders[name], 2 * train_freq + skipped).result()
        steps = {name: pool.submit(_steps_lasting, duration, train_freq).result() for name, pool in pools.items()}
        turns = [
            {name: pool.submit(_rate, steps[name]).result() for name, pool in pools.items()} for _ in range(rounds)
        ]
    return {name: {"steps per round": steps[name], "rates": [turn[name] for turn in turns]} for name in builders}


def compare(name: str, args: argparse.Namespace) -> list[dict[str, Any]]:
    builders, train_freq = contenders(CASES[name], args.all_peers), CASES[name].settings["train_freq"]
    part = f"equal_work/{name}" + "-all-peers" * args.all_peers + f"-after-{args.skip}" * bool(args.skip)
    results = kept(part, measure, builders, train_freq, args.rounds, args.seconds, args.skip)
    if missing := builders.keys() - results.keys():
        print(f"The kept {part}.json lacks {', '.join(sorted(missing))}. Delete it to measure the case again.")
    baseline = results[BASELINE]["rates"]
    return [
        {
            "case": name,
            "contender": contender,
            "steps per round": own["steps per round"],
            "steps per second": spread(own["rates"], 0),
            "times SB3": spread([rate / theirs for rate, theirs in zip(own["rates"], baseline, strict=True)], 2),
        }
        for contender, own in results.items()
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES), help="finished ones are kept")
    parser.add_argument("--all-peers", action="store_true", help="add QR-DQN and Tianshou")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1.5, help="the length of each contender's turn in a round")
    parser.add_argument("--skip", type=int, default=0, help="steps that each contender trains before any is timed")
    arguments = parser.parse_args()
    report("equal_work", [row for name in arguments.cases for row in compare(name, arguments)])
