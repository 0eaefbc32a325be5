"""Steps per second beside SB3's DQN and SBX's, with the same network, batch size and updates per step."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import click
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecEnv

from benchmarks.atari_envs import native_atari, standard_atari
from benchmarks.options import rounds_option
from benchmarks.settings import CARTPOLE, EXTRAS_OFF, PONG, SB3_DEFAULTS, ZOO_ATARI, ZOO_CARTPOLE
from benchmarks.tables import Row, print_table, spread
from benchmarks.turns import Turn, ratios, seconds, take_turns
from sb3_ndqn import NDQN

Train = Callable[[int], object]  # trains for that many more steps


class Case(NamedTuple):
    env_id: str
    settings: dict[str, Any]

    @property
    def is_atari(self) -> bool:
        return self.settings["policy"] == "CnnPolicy"

    def standard_env(self) -> VecEnv:
        return standard_atari(self.env_id) if self.is_atari else make_vec_env(self.env_id, seed=0)


_ATARI = ZOO_ATARI | {"learning_starts": 1000}  # random play, so that the replay has more than the opening screen
CASES = {
    "cartpole-defaults": Case(CARTPOLE, SB3_DEFAULTS),
    "cartpole-zoo": Case(CARTPOLE, ZOO_CARTPOLE),
    "pong": Case(PONG, _ATARI),
    "breakout": Case("BreakoutNoFrameskip-v4", _ATARI),
    "spaceinvaders": Case("SpaceInvadersNoFrameskip-v4", _ATARI),
    "riverraid": Case("RiverraidNoFrameskip-v4", _ATARI),  # it scrolls, so most pixels change at each step
}
BASELINE = "SB3's DQN"


def sb3_training(algorithm: Any, case: Case, native_env: bool = False, **options: Any) -> Train:
    env = native_atari(case.env_id) if native_env else case.standard_env()
    model = algorithm(env=env, seed=0, **case.settings | options).learn(case.settings["learning_starts"])
    return partial(model.learn, reset_num_timesteps=False)


def sbx_training(case: Case) -> Train:
    from benchmarks import sbx_peer  # JAX belongs in no other contender's process

    return sbx_peer.training(case.standard_env(), case.settings)


def contenders(case: Case) -> dict[str, Callable[[], Train]]:
    extras_on = partial(sb3_training, NDQN, case, precision="fp32")
    extras_off = partial(extras_on, **EXTRAS_OFF)
    builders: dict[str, Callable[[], Train]] = {
        BASELINE: partial(sb3_training, DQN, case),
        "NDQN": extras_off,
        "extras on": extras_on,
        "NDQN on torch": partial(extras_off, backend="torch"),
    }
    if case.is_atari:
        builders["parallel, native Atari"] = partial(extras_off, native_env=True, parallel=True)
    elif find_spec("sbx"):
        builders["SBX"] = partial(sbx_training, case)
    return builders


def turn_lasting(duration: float, build: Callable[[], Train], train_freq: int) -> Turn:
    """Turns go by time, so that the fixed cost of a `learn` call is as small for the fast as for the slow."""
    train = build()
    train(2 * train_freq)  # the first two updates compile whatever is compiled
    steps = train_freq
    while (taken := seconds(partial(train, steps))) < duration / 5:
        steps *= 2
    steps = max(round(steps * duration / taken / train_freq), 1) * train_freq
    return lambda: steps / seconds(partial(train, steps))


@click.command()
@click.option("--case", "names", type=click.Choice(list(CASES)), multiple=True, default=list(CASES))
@click.option("--seconds", "duration", type=click.FloatRange(0.01), default=0.9, help="The length of a turn.")
@rounds_option(5)
def equal_work(names: list[str], duration: float, rounds: int) -> None:
    """Steps per second beside SB3's DQN, and SBX's if it is installed.

    All have the same network, batch size and updates per step. The other columns are times SB3's speed.
    """
    for name in names:
        train_freq = CASES[name].settings["train_freq"]
        builders = contenders(CASES[name]).items()
        rates = take_turns({who: partial(turn_lasting, duration, build, train_freq) for who, build in builders}, rounds)
        baseline = rates.pop(BASELINE)
        row: Row = {"case": name, "SB3's steps per second": spread(baseline, 0)}
        print_table([row | {who: spread(ratios(own, baseline)) for who, own in rates.items()}])
