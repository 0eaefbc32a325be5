"""How an env's actions map to the outputs of a Q-network: one for each combination, or one for each choice."""

import math
from functools import cached_property
from typing import Any, Literal

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv

from sb3_ndqn.spaces.fitting import UnsupportedEnvError
from sb3_ndqn.spaces.parts import Parts

BINS = 7
MAX_COMBINATIONS = 4096  # and the most choices of one branch
MAX_CHOICES = 4_000_000  # of a discrete space. Each takes a row of weights, which training holds five times over.
_NO_MASK = "If the env has something else under the name action_mask, rename that."


def actions_for(space: spaces.Space, bins: int = BINS, branches: bool | Literal["auto"] = "auto") -> "Actions":
    """Return the actions of a model with these options. A single part needs no branches."""
    sizes = Parts(space, bins).sizes
    is_wanted = math.prod(sizes) > MAX_COMBINATIONS if branches == "auto" else branches
    return BranchedActions(space, bins) if is_wanted and len(sizes) > 1 else Actions(space, bins)


def flat_actions(flat: spaces.Space) -> "Actions":
    """Return the actions that have this `flat` space, for the parts of a model that never see the env's."""
    return BranchedActions(flat) if isinstance(flat, spaces.MultiDiscrete) else Actions(flat)


class Actions:
    """Gives each combination of the parts' choices one of `count` outputs, with the last part changing fastest.

    An action's *index* is its place among the outputs. SB3 holds the *flat* action, which is the index plus `first`.
    """

    index_shape: tuple[int, ...] = ()

    def __init__(self, space: spaces.Space, bins: int = BINS) -> None:
        self.space = space
        self.parts = Parts(space, bins)
        self.sizes = self.parts.sizes
        self.count = math.prod(self.sizes)
        is_discrete = isinstance(space, spaces.Discrete)
        if self.count > (limit := MAX_CHOICES if is_discrete else MAX_COMBINATIONS):
            advice = "Set branches=True." if len(self.sizes) > 1 else "Offer fewer with an ActionWrapper."
            raise UnsupportedEnvError(
                f"NDQN learns a value for each action, up to {limit:,}, and {space} has more. {advice}"
            )
        self.first = int(self.parts.lows[0]) if is_discrete else 0
        is_flat = is_discrete and space.dtype == np.int64
        self.flat: Any = space if is_flat else spaces.Discrete(self.count, start=self.first)
        self._table = None if is_discrete else self.parts.actions(self._choices)  # the env's action for each index

    @cached_property
    def _choices(self) -> np.ndarray:
        """The choice that each action makes in each part. -> [count, parts]."""
        return np.indices(self.sizes).reshape(len(self.sizes), -1).T

    # Between the env's actions, flat actions and indices

    def from_index(self, indices: np.ndarray) -> np.ndarray:
        """Turn indices into flat actions."""
        return indices + self.first if self.first else indices

    def to_index(self, flat: np.ndarray) -> np.ndarray:
        return flat - self.first if self.first else flat

    def from_choices(self, choices: np.ndarray) -> np.ndarray:
        """Turn rows of choices into indices."""
        return np.ravel_multi_index(tuple(choices.T), self.sizes)

    def decode(self, flat: np.ndarray) -> np.ndarray:
        """Turn flat actions into the env's own, in the type of its space."""
        return flat.astype(self.space.dtype, copy=False) if self._table is None else self._table[flat]

    def encode(self, actions: Any) -> np.ndarray:
        """Turn a batch of the env's actions into flat ones."""
        if isinstance(self.space, spaces.Discrete):
            return np.asarray(actions, np.int64)
        return self.from_choices(self.parts.choices(actions))

    def index_of(self, action: object) -> Any:
        """Return the index of one action of the env's, or None if the space does not hold it."""
        choices = self.parts.choices_of_one(action)
        return None if choices is None else self.from_choices(choices)[0]

    def numbers(self) -> np.ndarray:
        """Return the numbers that each output stands for, [count, parts]."""
        return self.parts.numbers(self._choices)

    def names(self, env: VecEnv) -> list[str]:
        """Name each output as Atari does, or else by the value that the env receives."""
        has_names = isinstance(env.unwrapped, DummyVecEnv | SubprocVecEnv) and env.has_attr("get_action_meanings")
        meanings = env.env_method("get_action_meanings", indices=0)[0] if has_names else []
        meanings = getattr(env.unwrapped, "action_meanings", meanings)
        values = self.decode(np.arange(self.count) + self.first).tolist()
        return [str(name) for name in (meanings if len(meanings) == self.count else values)]

    # Reading outputs

    def by_branch(self, outputs: np.ndarray) -> np.ndarray:
        """Group the outputs that compete with each other. [..., count] -> [..., *index_shape, choices]."""
        return outputs

    def outputs_of(self, indices: np.ndarray) -> np.ndarray:
        """Return the outputs whose mean is each action's value. [..., *index_shape] -> [..., branches]."""
        return indices[..., None]

    def values_of(self, q_values: np.ndarray, indices: np.ndarray) -> np.ndarray:
        """Return the value of an action in each row of Q-values."""
        return np.take_along_axis(q_values, self.outputs_of(indices), axis=-1).mean(axis=-1)

    def best(self, q_values: np.ndarray) -> np.ndarray:
        """Return the index of the best action in each row of Q-values."""
        return self.by_branch(q_values).argmax(axis=-1)

    def best_values(self, q_values: np.ndarray) -> np.ndarray:
        """Return the value of the best action in each row of Q-values."""
        best = self.by_branch(q_values).max(axis=-1)
        return best.mean(axis=-1) if self.index_shape else best

    # Masks, which have a flag for each output

    def masks(self, flags: Any, rows: int) -> np.ndarray:
        """Return the legal outputs, [rows, count], from a flag for each action or for each choice of each part."""
        flags = np.asarray(flags).astype(bool).reshape(rows, -1)
        if flags.shape[1] == self.count and (self.index_shape or len(self.sizes) == 1):
            return flags
        return flags[:, self.mask_columns(flags.shape[1])].min(axis=2)

    def mask_columns(self, width: int) -> np.ndarray:
        """Return, for each output, the flags that must all be set in a mask of `width`. -> [count, flags]."""
        if width == sum(self.sizes):
            return self._choices + np.cumsum([0, *self.sizes[:-1]])
        if width != self.count:
            per_part = f", or {sum(self.sizes)} with one per choice of each part" if len(self.sizes) > 1 else ""
            raise ValueError(f"An action mask needs {self.count} flags{per_part}. Got {width}. {_NO_MASK}")
        return np.arange(self.count)[:, None]

    def any_legal(self, legal: np.ndarray) -> Any:
        """Tell for each row of legal outputs whether it allows some action."""
        return legal.any(axis=1)

    def are_legal(self, legal: np.ndarray, indices: np.ndarray) -> Any:
        """Tell for each row of legal outputs whether it allows that row's action."""
        return np.take_along_axis(legal, self.outputs_of(indices), axis=1).all(axis=1)

    def drawn(self, picks: np.ndarray, legal: np.ndarray | None) -> np.ndarray:
        """Turn even draws between 0 and 1, [rows, *index_shape], into the indices of even draws of legal actions."""
        if legal is None:
            return (picks * self.count).astype(np.int64)
        return _picked(picks, legal)

    def require_legal(self, legal: np.ndarray) -> np.ndarray:
        """Return the legal outputs, or raise if a row allows no action."""
        has_one = self.any_legal(legal)
        if False in has_one.tolist():
            raise ValueError(
                f"The action mask of env {has_one.argmin()} allows no action, yet its episode has not ended. "
                "End the episode there, or add an action that does nothing."
            )
        return legal


class BranchedActions(Actions):
    """Gives each part a *branch*: a run of outputs, with one for each of its choices.

    An action's value is the mean of its choices' values, so each part can choose alone. This follows "Solving
    Continuous Control via Q-learning" (2023). An index, like a flat action, is the row of choices itself.
    """

    first = 0

    def __init__(self, space: spaces.Space, bins: int = BINS) -> None:
        self.space = space
        self.parts = Parts(space, bins)
        self.sizes = self.parts.sizes
        if max(self.sizes) > MAX_COMBINATIONS:
            raise UnsupportedEnvError(
                f"A part of an action may have up to {MAX_COMBINATIONS:,} choices, and one of {space} has more. "
                "Split it, or offer fewer with an ActionWrapper."
            )
        self.count = sum(self.sizes)
        self.flat = spaces.MultiDiscrete(self.sizes)
        self.index_shape = (len(self.sizes),)
        self.columns, self.is_padding = branch_columns(self.sizes)

    def from_choices(self, choices: np.ndarray) -> np.ndarray:
        return choices

    def decode(self, flat: np.ndarray) -> np.ndarray:
        actions = self.parts.actions(flat.reshape(-1, *self.index_shape))
        return actions if flat.ndim > 1 else actions[0]

    def numbers(self) -> np.ndarray:
        """Return the number that each output stands for, [count]."""
        choices = self.columns - self.columns[:, :1]
        return self.parts.numbers(choices.T).T[~self.is_padding]

    def names(self, env: VecEnv) -> list[str]:
        """Name each output by its part and its number, as in "2=0.5"."""
        parts = np.repeat(np.arange(len(self.sizes)), self.sizes)
        return [f"{part}={number:g}" for part, number in zip(parts, self.numbers(), strict=True)]

    def by_branch(self, outputs: np.ndarray) -> np.ndarray:
        return outputs[..., self.columns]

    def outputs_of(self, indices: np.ndarray) -> np.ndarray:
        return indices + self.columns[:, 0]

    def mask_columns(self, width: int) -> np.ndarray:
        if width == self.count:
            return np.arange(self.count)[:, None]
        is_by_combination = width == math.prod(self.sizes) <= MAX_COMBINATIONS
        advice = "For a flag for each combination, set branches=False." if is_by_combination else _NO_MASK
        raise ValueError(
            f"An action mask needs {self.count} flags, with one per choice of each part. Got {width}. {advice}"
        )

    def any_legal(self, legal: np.ndarray) -> Any:
        return np.all(self.by_branch(legal).any(axis=2), axis=1)

    def drawn(self, picks: np.ndarray, legal: np.ndarray | None) -> np.ndarray:
        if legal is None:
            return (picks * self.flat.nvec).astype(np.int64)
        return _picked(picks, self.by_branch(legal) & ~self.is_padding)


def _picked(picks: np.ndarray, legal: np.ndarray) -> np.ndarray:
    """Return the place of the flag that lies the share `picks` of the way through those that are set."""
    legal_so_far = legal.cumsum(axis=-1)
    return (legal_so_far > picks[..., None] * legal_so_far[..., -1:]).argmax(axis=-1)


def branch_columns(sizes: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """Return the outputs of each branch as a table, [branches, most choices], and where that is only padding.

    A short branch repeats its last output, which changes neither its maximum nor the first place that has it.
    """
    counts, choices = np.array(sizes)[:, None], np.arange(max(sizes))
    return counts.cumsum(axis=0) - counts + np.minimum(choices, counts - 1), choices >= counts


def choice_counts(space: spaces.Discrete | spaces.MultiDiscrete) -> list[int]:
    """Return how many values each number of the space can take."""
    return np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).tolist()
