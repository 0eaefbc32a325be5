"""An env's actions as the single number that a Q-network chooses."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv

MAX_JOINT_ACTIONS = 4096
MAX_CHOICES = 4_000_000  # of a discrete space. Each takes a row of weights, which training holds five times over.


class UnsupportedEnvError(ValueError, AssertionError):
    """Also an AssertionError, because that is what code written for SB3 catches."""


class Actions:
    """A Discrete space is its own `flat` form. Joint actions are numbered with their last part changing fastest."""

    def __init__(self, space: spaces.Space) -> None:
        self.space = space
        self._sizes: list[int] | None = None
        self.table: np.ndarray | None = None  # the env's action for each number
        if not isinstance(space, spaces.Discrete):
            ranges = list(_ranges(space, space))
            self._sizes, self._starts = [size for size, _ in ranges], np.array([start for _, start in ranges])
            if math.prod(self._sizes) > MAX_JOINT_ACTIONS:
                raise UnsupportedEnvError(
                    f"NDQN learns a value for each combination of actions, up to {MAX_JOINT_ACTIONS:,}, and {space} "
                    "has more. Use PPO or A2C, or drop combinations with an ActionWrapper."
                )
            self._parts = np.indices(self._sizes).reshape(len(self._sizes), -1).T
            rows = self._parts + self._starts
            if space.shape is None:  # a Tuple or Dict, whose batches are arrays of objects
                self.table = np.fromiter((_assembled(space, iter(row)) for row in rows), object, len(rows))
            else:
                self.table = rows.reshape(-1, *space.shape).astype(space.dtype)
            space = spaces.Discrete(len(self.table))
        self.count, self.first = int(space.n), int(space.start)
        if self.count > MAX_CHOICES:
            raise UnsupportedEnvError(
                f"NDQN learns a value for each action, up to {MAX_CHOICES:,}, and {space} has more. "
                "Offer fewer with an ActionWrapper."
            )
        self.flat = spaces.Discrete(self.count, start=self.first) if space.dtype != np.int64 else space

    def from_index(self, indices: np.ndarray) -> np.ndarray:
        """Flat actions, from their places among the Q-values."""
        return indices + self.first if self.first else indices

    def to_index(self, flat: np.ndarray) -> np.ndarray:
        return flat - self.first if self.first else flat

    def decode(self, flat: np.ndarray) -> np.ndarray:
        """The env's own actions, in the type of its space."""
        return flat.astype(self.space.dtype, copy=False) if self.table is None else self.table[flat]

    def encode(self, actions: np.ndarray) -> np.ndarray:
        """The inverse of `decode`, for a batch."""
        if self.table is None or self._sizes is None:
            return np.asarray(actions, np.int64)
        if self.table.dtype == object:
            actions = np.array([list(_numbers(self.space, action)) for action in actions])
        choices = np.reshape(actions, (len(actions), -1)) - self._starts
        return np.ravel_multi_index(choices.T.astype(int), self._sizes)

    def as_numbers(self) -> np.ndarray:
        """Each of the env's actions, by index. The parts of a Tuple or Dict are laid out in one row."""
        if self.table is not None and self.table.dtype == object:
            return self._parts + self._starts
        return self.decode(np.arange(self.count) + self.first)

    def masks(self, given: ArrayLike, rows: int) -> np.ndarray:
        """Which actions are legal, [rows, count]. Takes a flag for each, or sb3-contrib's for each part's choices."""
        flags = np.asarray(given).astype(bool)
        if flags.size == rows * self.count and self._sizes is None:
            return flags.reshape(rows, -1)
        if flags.size % rows:
            raise ValueError(f"There are {rows} observations, but the action masks have shape {flags.shape}.")
        return flags.reshape(rows, -1)[:, self.mask_columns(flags.size // rows)].min(axis=2)

    def mask_columns(self, width: int) -> np.ndarray:
        """For each action, the flags that must all be set in a mask of `width`. -> [count, flags]."""
        if self._sizes is not None and width == sum(self._sizes):
            return self._parts + np.cumsum([0, *self._sizes[:-1]])
        if width != self.count:
            per_part = f", or {sum(self._sizes)} with one per choice of each part" if self._sizes else ""
            raise ValueError(
                f"An action mask needs {self.count} flags{per_part}. Got {width}. If the env has something else "
                "under the name action_mask, rename that."
            )
        return np.arange(self.count)[:, None]

    def names(self, env: VecEnv) -> list[str]:
        """Atari's own names, or else the values that the env receives."""
        has_names = isinstance(env.unwrapped, DummyVecEnv | SubprocVecEnv) and env.has_attr("get_action_meanings")
        meanings = env.env_method("get_action_meanings", indices=0)[0] if has_names else []
        meanings = getattr(env.unwrapped, "action_meanings", meanings)
        values = self.decode(np.arange(self.count) + self.first).tolist()
        return [str(name) for name in (meanings if len(meanings) == self.count else values)]


def _ranges(space: spaces.Space, whole: spaces.Space) -> Iterator[tuple[int, int]]:
    """The number of choices, and the first one, of each part of a joint action."""
    if isinstance(space, spaces.Discrete):
        yield int(space.n), int(space.start)
    elif isinstance(space, spaces.MultiDiscrete):
        yield from zip(space.nvec.ravel().tolist(), space.start.ravel().tolist(), strict=True)
    elif isinstance(space, spaces.MultiBinary):
        yield from [(2, 0)] * math.prod(space.shape)
    elif isinstance(space, spaces.Tuple | spaces.Dict) and len(space):
        for part in space.values() if isinstance(space, spaces.Dict) else space:
            yield from _ranges(part, whole)
    else:
        is_continuous = isinstance(space, spaces.Box)
        advice = "Use SAC or TD3 for continuous actions." if is_continuous else "Convert it with an ActionWrapper."
        raise UnsupportedEnvError(
            "NDQN only supports Discrete, MultiDiscrete and MultiBinary as action spaces, and a Tuple or Dict of "
            f"those, not {whole}. {advice}"
        )


def _assembled(space: Any, numbers: Iterator[int]) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _assembled(part, numbers) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_assembled(part, numbers) for part in space)
    if isinstance(space, spaces.Discrete):
        return int(next(numbers))
    return np.fromiter(numbers, space.dtype, math.prod(space.shape)).reshape(space.shape)


def _numbers(space: spaces.Space, action: Any) -> Iterator[int]:
    """The inverse of `_assembled`."""
    if isinstance(space, spaces.Tuple | spaces.Dict):
        for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from _numbers(part, action[key])
    else:
        yield from np.ravel(action).tolist()
