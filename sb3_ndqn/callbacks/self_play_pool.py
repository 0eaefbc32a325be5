"""The past weights that self-play keeps as opponents, and the networks that play them."""

from copy import deepcopy
from typing import Any, TypedDict

import numpy as np
import torch as th

from sb3_ndqn.acting.predictor import Predictor, State
from sb3_ndqn.ndqn import NDQN
from sb3_ndqn.networks.torch_private import player_of

Weights = dict[str, np.ndarray]


class Member(TypedDict):
    """A past copy of the model in the pool."""

    weights: Weights
    rating: float


def current_weights(model: NDQN) -> Weights:
    """Copy the weights that the model plays with."""
    model.training_run.wait()
    return {name: tensor.numpy(force=True).copy() for name, tensor in player_of(model.policy).state_dict().items()}


def most_crowded(times: list[int]) -> int:
    """Choose which of these rising times to drop, so that gaps grow with age. Of three or more, the ends stay."""
    gaps = {
        time: (after - before) / (times[-1] - before)
        for before, time, after in zip(times, times[1:], times[2:], strict=False)
    }
    return min(gaps, key=gaps.__getitem__, default=times[0])


class FrozenPlayer:
    """Plays as `model.predict` did with these weights. It has its own kernels' tables, so no move rebuilds any."""

    def __init__(self, model: NDQN, weights: Weights) -> None:
        policy, parts = model.policy, model.training_run
        parts.learner.wait()
        policy = deepcopy(policy, {id(policy.optimizer): None, id(policy.q_net_target): None})
        player_of(policy).load_state_dict({name: th.from_numpy(array) for name, array in weights.items()})
        self._convert = parts.record.as_the_model_takes
        self._predictor = Predictor(policy, parts.actions, parts.masks, model.backend_in_use == "native")

    def move(self, observation: Any, mask: np.ndarray | None, memory: State) -> tuple[np.ndarray, State]:
        observation, start = self._convert(observation), np.array([memory is None])
        return self._predictor.predict(observation, memory, start, mask, epsilon=None)
