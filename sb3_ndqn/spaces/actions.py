"""An env's actions as a row of parts, and as the single number that a Q-network chooses."""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv

from sb3_ndqn.spaces.fitting import fields_of

MAX_JOINT_ACTIONS = 4096
MAX_CHOICES = 4_000_000  # of a discrete space. Each takes a row of weights, which training holds five times over.


class UnsupportedEnvError(ValueError, AssertionError):
    """NDQN cannot take this env. The error is also an AssertionError, as code written for SB3 catches that."""


class Actions:
    """An action is a row of `parts`, each a range of choices. A plain Discrete has one part.

    Each combination of choices has an index among the Q-values, with the last part changing fastest. SB3 holds the
    flat action, which is that index plus `first`.
    """

    def __init__(self, space: spaces.Space) -> None:
        self.space = space
        self.parts = list(_parts_of(space, space))
        self.sizes = [len(part) for part in self.parts]
        self.count = math.prod(self.sizes)
        is_joint = not isinstance(space, spaces.Discrete)
        if self.count > (limit := MAX_JOINT_ACTIONS if is_joint else MAX_CHOICES):
            raise UnsupportedEnvError(
                f"NDQN learns a value for each action, up to {limit:,}, and {space} has more. "
                "Use PPO or A2C, or offer fewer with an ActionWrapper."
            )
        self._starts = np.array([part.start for part in self.parts])
        self.first = 0 if is_joint else self.parts[0].start
        is_flat = not is_joint and space.dtype == np.int64
        self.flat: Any = space if is_flat else spaces.Discrete(self.count, start=self.first)
        self.table: np.ndarray | None = None  # the env's action for each index, if actions are joint
        if space.shape is None:  # a Tuple or Dict, whose batches are arrays of objects
            self.table = np.fromiter((_assembled(space, iter(row)) for row in self.as_numbers()), object)
        elif is_joint:
            self.table = self.as_numbers().astype(space.dtype)

    @cached_property
    def choices(self) -> np.ndarray:
        """The choice that each action makes in each part, counted from 0. -> [count, parts]."""
        return np.indices(self.sizes).reshape(len(self.sizes), -1).T

    def as_numbers(self) -> np.ndarray:
        """Return each of the env's actions, by index. The parts of a Tuple or Dict are laid out in one row."""
        numbers = self.choices + self._starts
        return numbers if self.space.shape is None else numbers.reshape(-1, *self.space.shape)

    def from_index(self, indices: np.ndarray) -> np.ndarray:
        """Turn places among the Q-values into flat actions."""
        return indices + self.first if self.first else indices

    def to_index(self, flat: np.ndarray) -> np.ndarray:
        return flat - self.first if self.first else flat

    def decode(self, flat: np.ndarray) -> np.ndarray:
        """Turn flat actions into the env's own, in the type of its space."""
        return flat.astype(self.space.dtype, copy=False) if self.table is None else self.table[flat]

    def encode(self, actions: Any) -> np.ndarray:
        """Turn a batch of the env's actions into flat ones."""
        if self.table is None:
            return np.asarray(actions, np.int64)
        if self.space.shape is None:
            actions = [_numbers(self.space, action) for action in actions]
        choices = np.reshape(actions, (len(actions), -1)) - self._starts
        return np.ravel_multi_index(choices.T.astype(int), self.sizes)

    def index_of(self, action: object) -> int | None:
        """Return the index of one action of the env's, or None if the space does not hold it."""
        try:
            pairs = zip(self.parts, _numbers(self.space, action), strict=True)
            return int(np.ravel_multi_index([part.index(number) for part, number in pairs], self.sizes))
        except ValueError:
            return None

    def masks(self, flags: Any, rows: int) -> np.ndarray:
        """Return the legal actions, [rows, count], from a flag for each action or for each choice of each part."""
        flags = np.asarray(flags).astype(bool).reshape(rows, -1)
        if flags.shape[1] == self.count and len(self.parts) == 1:
            return flags
        return flags[:, self.mask_columns(flags.shape[1])].min(axis=2)

    def mask_columns(self, width: int) -> np.ndarray:
        """Return, for each action, the flags that must all be set in a mask of `width`. -> [count, flags]."""
        if width == sum(self.sizes):
            return self.choices + np.cumsum([0, *self.sizes[:-1]])
        if width != self.count:
            per_part = f", or {sum(self.sizes)} with one per choice of each part" if len(self.parts) > 1 else ""
            raise ValueError(
                f"An action mask needs {self.count} flags{per_part}. Got {width}. If the env has something else "
                "under the name action_mask, rename that."
            )
        return np.arange(self.count)[:, None]

    def names(self, env: VecEnv) -> list[str]:
        """Name each action as Atari does, or else by the value that the env receives."""
        has_names = isinstance(env.unwrapped, DummyVecEnv | SubprocVecEnv) and env.has_attr("get_action_meanings")
        meanings = env.env_method("get_action_meanings", indices=0)[0] if has_names else []
        meanings = getattr(env.unwrapped, "action_meanings", meanings)
        values = self.decode(np.arange(self.count) + self.first).tolist()
        return [str(name) for name in (meanings if len(meanings) == self.count else values)]


def _parts_of(space: spaces.Space, whole: spaces.Space) -> Iterator[range]:
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        for start, size in zip(np.ravel(space.start).tolist(), choice_counts(space), strict=True):
            yield range(start, start + size)
    elif isinstance(space, spaces.MultiBinary):
        yield from [range(2)] * math.prod(space.shape)
    elif isinstance(space, spaces.Tuple | spaces.Dict) and len(space):
        for part in space.values() if isinstance(space, spaces.Dict) else space:
            yield from _parts_of(part, whole)
    else:
        is_continuous = isinstance(space, spaces.Box)
        advice = "Use SAC or TD3 for continuous actions." if is_continuous else "Convert it with an ActionWrapper."
        raise UnsupportedEnvError(
            "NDQN only supports Discrete, MultiDiscrete and MultiBinary as action spaces, and a Tuple or Dict of "
            f"those, not {whole}. {advice}"
        )


def choice_counts(space: spaces.Discrete | spaces.MultiDiscrete) -> list[int]:
    """Return how many values each number of the space can take."""
    return np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).tolist()


def _assembled(space: Any, numbers: Iterator[int]) -> Any:
    """Build an action of the space from a number for each part."""
    if isinstance(space, spaces.Dict):
        return {key: _assembled(part, numbers) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_assembled(part, numbers) for part in space)
    if isinstance(space, spaces.Discrete):
        return int(next(numbers))
    return np.fromiter(numbers, space.dtype, math.prod(space.shape)).reshape(space.shape)


def _numbers(space: spaces.Space, action: Any) -> list[int]:
    """Take an action of the space apart, into a number for each part."""
    return [number for leaf in fields_of(space, action, "An action") for number in leaf.values.ravel().tolist()]
