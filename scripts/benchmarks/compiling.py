"""What compiling the kernels adds to a process's first training, with an empty cache and with a full one."""

import os
from collections.abc import Callable
from functools import partial
from importlib import import_module
from tempfile import TemporaryDirectory
from typing import Any

import click

from benchmarks.atari_envs import native_atari
from benchmarks.settings import CARTPOLE, PONG
from benchmarks.tables import print_table
from benchmarks.turns import in_new_process, seconds
from sb3_ndqn import NDQN


def mlp() -> NDQN:
    return NDQN("MlpPolicy", CARTPOLE, device="cpu")


def convolutional() -> NDQN:
    return NDQN("CnnPolicy", native_atari(PONG), torso="compact", downscale=2, device="cpu")


NETWORKS = {"mlp": mlp, "convolutional": convolutional}


def train_and_predict(build: Callable[[], Any]) -> None:
    model = build().learn(200)
    model.predict(model.get_env().reset(), deterministic=True)


def extra_seconds(network: str) -> float:
    """The second model finds everything loaded, so the difference is what the kernels cost."""
    import_module("torch._dynamo")  # which any first optimiser imports, slowly
    first, second = (seconds(partial(train_and_predict, NETWORKS[network])) for _ in range(2))
    return round(first - second, 1)


@click.command()
@click.option("--network", "networks", type=click.Choice(list(NETWORKS)), multiple=True, default=list(NETWORKS))
def compiling(networks: list[str]) -> None:
    """What the kernels add to a process's first training."""
    rows = []
    for network in networks:
        with TemporaryDirectory() as cache:
            os.environ["NUMBA_CACHE_DIR"] = cache
            first, later = (in_new_process(extra_seconds, network) for _ in range(2))
        rows.append({"network": network, "the first time, seconds": first, "from then on": later})
    print_table(rows)
