"""An env's actions as the single number that a Q-network chooses."""

import math

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv

MAX_JOINT_ACTIONS = 4096


class UnsupportedEnvError(ValueError, AssertionError):
    """Also an AssertionError, because that is what code written for SB3 catches."""


class Actions:
    """A Discrete space is its own `flat` form. Joint actions are numbered with their last part changing fastest."""

    def __init__(self, space: spaces.Space) -> None:
        self.space = space
        self._sizes: list[int] | None = None
        self.table: np.ndarray | None = None  # the env's action for each number
        if isinstance(space, spaces.MultiDiscrete | spaces.MultiBinary):
            is_binary = isinstance(space, spaces.MultiBinary)
            self._sizes = [2] * math.prod(space.shape) if is_binary else space.nvec.ravel().tolist()  # type: ignore
            if math.prod(self._sizes) > MAX_JOINT_ACTIONS:
                raise UnsupportedEnvError(
                    f"NDQN learns a value for each combination of actions, up to {MAX_JOINT_ACTIONS:,}, and {space} "
                    "has more. Use PPO or A2C, or drop combinations with an ActionWrapper."
                )
            self._parts = np.indices(self._sizes).reshape(len(self._sizes), -1).T
            self.table = (self._parts.reshape(-1, *space.shape) + getattr(space, "start", 0)).astype(space.dtype)
            space = spaces.Discrete(len(self.table))
        elif not isinstance(space, spaces.Discrete):
            advice = "Use SAC or TD3 for continuous actions." if isinstance(space, spaces.Box) else "Flatten it."
            raise UnsupportedEnvError(
                f"NDQN only supports Discrete, MultiDiscrete and MultiBinary as action spaces, not {space}. " + advice
            )
        self.flat: spaces.Discrete = space
        self.count, self.first = int(space.n), int(space.start)

    def from_index(self, indices: np.ndarray) -> np.ndarray:
        """Flat actions, from their places among the Q-values."""
        return indices + self.first if self.first else indices

    def to_index(self, flat: np.ndarray) -> np.ndarray:
        return flat - self.first if self.first else flat

    def decode(self, flat: np.ndarray) -> np.ndarray:
        return flat if self.table is None else self.table[flat]

    def encode(self, actions: np.ndarray) -> np.ndarray:
        """The inverse of `decode`, for a batch."""
        if self.table is None or self._sizes is None:
            return actions
        return np.ravel_multi_index((actions - self.table[0]).reshape(len(actions), -1).T.astype(int), self._sizes)

    def masks(self, given: ArrayLike, rows: int) -> np.ndarray:
        """Which actions are legal, [rows, count]. Takes a flag for each, or sb3-contrib's for each part's choices."""
        flags = np.asarray(given).astype(bool)
        if flags.size % rows:
            raise ValueError(f"There are {rows} observations, but the action masks have shape {flags.shape}.")
        return flags.reshape(rows, -1)[:, self.mask_columns(flags.size // rows)].min(axis=2)

    def mask_columns(self, width: int) -> np.ndarray:
        """For each action, the flags that must all be set in a mask of `width`. -> [count, flags]."""
        if self._sizes is not None and width == sum(self._sizes):
            return self._parts + np.cumsum([0, *self._sizes[:-1]])
        if width != self.count:
            per_part = f", or {sum(self._sizes)} with one per choice of each part" if self._sizes else ""
            raise ValueError(f"An action mask needs {self.count} flags{per_part}. Got {width}.")
        return np.arange(self.count)[:, None]

    def names(self, env: VecEnv) -> list[str]:
        """Atari's own names, or else the values that the env receives."""
        has_names = isinstance(env.unwrapped, DummyVecEnv | SubprocVecEnv) and env.has_attr("get_action_meanings")
        meanings = env.env_method("get_action_meanings", indices=0)[0] if has_names else []
        meanings = getattr(env.unwrapped, "action_meanings", meanings)
        values = self.decode(np.arange(self.count) + self.first).tolist()
        return [str(name) for name in (meanings if len(meanings) == self.count else values)]
