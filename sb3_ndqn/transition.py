"""The values that travel into and out of the replay. In both directions, actions are counted from 0."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import Tensor

from sb3_ndqn.aliases import Info
from sb3_ndqn.infos import digest_of, timeouts_in
from sb3_ndqn.spaces.observations import Observation

Infos = list[Info]  # or a LazyInfos, so code that runs at each step reads them through infos.py
ACTOR_KEY = "ndqn_actor"  # in the infos of a step that an actor took


def is_exploring_actors(infos: Infos) -> bool:
    """Tell whether a step comes from an actor that explores so much that its scores say nothing of the model."""
    return not digest_of(infos) and ACTOR_KEY in infos[0] and infos[0][ACTOR_KEY]["explores"]


class Transition(NamedTuple):
    """One step of every env, with a row for each env in each field. Logged data has several steps, end to end."""

    obs: Observation
    actions: np.ndarray
    rewards: np.ndarray
    next_obs: Observation  # where the step led, also if the env has been reset since
    dones: np.ndarray
    infos: Infos
    masks: np.ndarray | None = None  # [envs, A], true where an action was legal
    next_masks: np.ndarray | None = None
    bonuses: np.ndarray | None = None
    left_out: np.ndarray | None = None  # [envs, K], true for each head of an ensemble that skips this step
    states: np.ndarray | None = None  # of a recurrent network, before it saw `obs`
    errors: np.ndarray | None = None  # first estimates of the TD errors, for priorities. NaN where there is none.
    passes: np.ndarray | None = None  # in a game, whether `next_obs` is the opponent's, whose gain is our loss

    @property
    def timeouts(self) -> np.ndarray:
        return timeouts_in(self.infos)

    def take(self, rows: slice | np.ndarray) -> "Transition":
        return map_fields(lambda field: field[rows], self)


def map_fields(function: Callable[..., Any], *transitions: Transition) -> Transition:
    """Build a transition in which each array is `function` of the same array of all the given ones."""

    def apply(*fields: Any) -> Any:
        if isinstance(fields[0], dict):
            return {key: function(*(field[key] for field in fields)) for key in fields[0]}
        return None if fields[0] is None else function(*fields)

    return Transition._make(map(apply, *transitions))


def joined(transitions: list[Transition]) -> Transition:
    """Lay the rows of several transitions end to end. The infos become an array of objects."""
    return map_fields(lambda *fields: np.concatenate(fields), *transitions)


class Cells(NamedTuple):
    """Where a sample lay in the replay. A cell is `row * n_envs + env`."""

    indices: np.ndarray
    written: int  # how many cells the replay had written by then


class Sequences(NamedTuple):
    """The N observations, in runs of consecutive steps, that a recurrent network reads for a sample of B steps."""

    observations: PyTorchObs
    longest: int  # of the runs
    states: Tensor  # [runs, width], from before each one's first observation
    places: Tensor  # [N], of the observations in a table of [longest, runs]
    now: Tensor  # [B], which of the observations is each row's
    after: Tensor  # [B], and which its next observation


class Sample(NamedTuple):
    """A batch of B transitions of up to n steps each. It begins with the fields of SB3's samples."""

    observations: PyTorchObs
    actions: Tensor  # [B, 1], or with branches [B, parts]
    next_observations: PyTorchObs
    dones: Tensor  # [B, 1], 1 where the episode terminated
    rewards: Tensor  # [B, 1], the discounted sum of the steps' rewards
    discounts: Tensor  # [B, 1], of the value that follows them. It is negative if that is the opponent's.
    weights: Tensor | None = None  # of each loss: [B, 1], or [B, K] for an ensemble of K heads
    illegal: Tensor | None = None  # [B, A], if the env has action masks
    next_illegal: Tensor | None = None
    cells: Cells | None = None  # if the sampler wants to hear of the errors
    demonstrated: Tensor | None = None  # [B], true for an expert's transitions, if the replay has any
    sequences: Sequences | None = None  # for a recurrent network
