"""What the learner and its actors send each other."""

from typing import NamedTuple

import cloudpickle
import numpy as np
import zstandard
from torch import nn

from sb3_ndqn.aliases import StateDict
from sb3_ndqn.distributed.actors.monitor_relay import Row
from sb3_ndqn.envs.source import Outcome
from sb3_ndqn.replay.replay import Returns
from sb3_ndqn.spaces.observations import Observation
from sb3_ndqn.transition import Transition


class Blueprint(NamedTuple):
    """What every actor is built from."""

    env: bytes
    network: nn.Module
    downscale: int
    may_use_kernels: bool
    exploration_repeat: int
    estimates_errors: bool


class Weights(NamedTuple):
    tensors: list[np.ndarray]
    statistics: StateDict  # of VecNormalize
    updates: int  # that the learner had taken


class Order(NamedTuple):
    """Asks an actor to go on with its batch."""

    steps: int  # of a whole batch
    seconds: float  # it answers after its first step past these, with or without a batch
    epsilon: float
    returns: Returns
    env_calls: tuple[bytes, ...] = ()


class Played(NamedTuple):
    """One step of an actor's envs. The pickle holds the arrays that its fields share only once."""

    obs: Observation  # as the network saw it
    values: np.ndarray | None
    outcome: Outcome
    transition: Transition
    arrived: Observation  # the `obs` of the next transition
    unnormalized: Observation | None  # what the actor's VecNormalize was given
    games: list[Row]  # that its Monitors recorded


class Batch(NamedTuple):
    content: bytes
    steps: int
    seconds: float  # that it took to play
    updates: int  # of the oldest weights that played it
    warnings: list[str]


def pack(steps: list[Played]) -> bytes:
    return zstandard.compress(cloudpickle.dumps(steps), level=1)


def unpack(content: bytes) -> list[Played]:
    return cloudpickle.loads(zstandard.decompress(content))
