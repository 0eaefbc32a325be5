"""The time that `predict` takes for one observation, beside SB3's."""

from collections.abc import Callable
from functools import partial
from typing import Any

import click
from stable_baselines3 import DQN

from benchmarks.atari_envs import pong_entry_model, standard_atari
from benchmarks.options import rounds_option
from benchmarks.settings import CARTPOLE, EXTRAS_OFF, PONG
from benchmarks.tables import Row, print_table, spread
from benchmarks.turns import Turn, ratios, seconds, take_turns
from sb3_ndqn import NDQN

CALLS = {CARTPOLE: 300, PONG: 30}  # in each turn
BASELINE = "SB3's DQN"


def default_model(algorithm: Any, env_id: str, **options: Any) -> Any:
    policy, env = ("CnnPolicy", standard_atari(PONG)) if env_id == PONG else ("MlpPolicy", env_id)
    return algorithm(policy, env, buffer_size=1000, **options)


def predicting(build: Callable[[], Any], calls: int) -> Turn:
    model = build()
    observation = model.get_env().reset()[0]
    return lambda: 1 / seconds(partial(model.predict, observation, deterministic=True), calls)


@click.command()
@rounds_option(15)
def predict(rounds: int) -> None:
    """The time of `predict` on one observation, beside SB3's."""
    rows: list[Row] = []
    for env_id, calls in CALLS.items():
        models: dict[str, Callable[[], Any]] = {
            BASELINE: partial(default_model, DQN, env_id),
            "NDQN, same network": partial(default_model, NDQN, env_id, **EXTRAS_OFF),
            "NDQN, dueling": partial(default_model, NDQN, env_id),
        }
        if env_id == PONG:
            models["NDQN, the Pong entry's network"] = pong_entry_model
        rates = take_turns({name: partial(predicting, build, calls) for name, build in models.items()}, rounds)
        for name, own in rates.items():
            microseconds = spread([1e6 / rate for rate in own], 0)
            gain = spread(ratios(own, rates[BASELINE]))
            rows.append({"env": env_id, "model": name, "µs": microseconds, "times SB3's speed": gain})
    print_table(rows)
