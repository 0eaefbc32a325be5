"""An action space as a row of parts, each of which takes one of a few evenly spaced numbers."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_ndqn.spaces.fitting import NUMERIC, UnsupportedEnvError, bounds_of, fields_of

MAX_PARTS = 256


class Parts:
    """Converts between the env's actions and their *choices*: a number for each part, counted from 0.

    :param bins: The choices for each number of a Box. They include both of its bounds.
    """

    def __init__(self, space: spaces.Space, bins: int) -> None:
        self.space = space
        leaves = list(_leaves_of(space, space))
        counts = [math.prod(leaf.shape) for leaf in leaves]
        if not 0 < sum(counts) <= MAX_PARTS:
            raise UnsupportedEnvError(
                f"NDQN takes actions of 1 to {MAX_PARTS} parts, and these have {sum(counts):,}. "
                "Offer fewer with an ActionWrapper."
            )
        self.lows, self.highs = np.hstack([_bounds(leaf) for leaf in leaves])
        self.is_real = np.repeat([leaf.dtype.kind == "f" for leaf in leaves], counts)
        is_binned = np.repeat([isinstance(leaf, spaces.Box) for leaf in leaves], counts)
        spans = self.highs - self.lows
        values = np.where(self.is_real & (spans > 0), np.inf, spans + 1)
        self.sizes: list[int] = np.where(is_binned, np.minimum(values, bins), values).astype(int).tolist()
        self._gaps = np.maximum(np.array(self.sizes) - 1, 1)

    def numbers(self, choices: np.ndarray) -> np.ndarray:
        """Return the numbers that the choices stand for. [B, parts] -> [B, parts]."""
        shares = choices / self._gaps
        numbers = (1 - shares) * self.lows + shares * self.highs  # which is exact at both ends, and midway
        return np.where(self.is_real, numbers, numbers.round())

    def actions(self, choices: np.ndarray) -> np.ndarray:
        """Return a batch of the env's actions. That of a Tuple or Dict is an array of objects."""
        numbers, space = self.numbers(choices), self.space
        if space.shape is None:
            return np.fromiter((_assembled(space, iter(row)) for row in numbers), object, len(numbers))
        return numbers.astype(space.dtype).reshape(-1, *space.shape)

    def choices(self, actions: Any) -> np.ndarray:
        """Return the choices that lie nearest to a batch of the env's actions."""
        if self.space.shape is None:
            actions = [_numbers(self.space, action) for action in actions]
        return self.nearest(np.reshape(actions, (len(actions), -1)))

    def nearest(self, numbers: np.ndarray) -> np.ndarray:
        """Return the choices that lie nearest to rows of numbers. [B, parts] -> [B, parts]."""
        spans = self.highs - self.lows
        shares = (numbers - self.lows) / np.where(spans > 0, spans, np.inf)
        return (shares.clip(0, 1) * self._gaps).round().astype(np.int64)

    def choices_of_one(self, action: object) -> np.ndarray | None:
        """Return the choices of one action, as a batch of one, or None if the space does not hold it."""
        try:
            numbers = np.array(_numbers(self.space, action), np.float64)
        except ValueError:
            return None
        slack = 1e-6 * np.maximum(abs(self.lows), abs(self.highs)) * self.is_real  # the bounds may be float32
        is_within = (numbers >= self.lows - slack) & (numbers <= self.highs + slack)
        return self.nearest(numbers[None]) if is_within.all() and (self.is_real | (numbers % 1 == 0)).all() else None


def _leaves_of(space: spaces.Space, whole: spaces.Space) -> Iterator[Any]:
    if isinstance(space, spaces.Box) and not space.is_bounded():
        raise UnsupportedEnvError(
            f"NDQN cuts a Box of actions into bins, and {space} has no bounds to cut between. Give it finite ones."
        )
    if isinstance(space, NUMERIC):
        yield space
    elif isinstance(space, spaces.Tuple | spaces.Dict) and len(space):
        for part in space.values() if isinstance(space, spaces.Dict) else space:
            yield from _leaves_of(part, whole)
    else:
        raise UnsupportedEnvError(
            "NDQN only supports Discrete, MultiDiscrete, MultiBinary and Box as action spaces, and a Tuple or Dict of "
            f"those, not {whole}. Convert it with an ActionWrapper."
        )


def _bounds(leaf: Any) -> np.ndarray:
    """Return the lowest and the highest value of each of a space's numbers, [2, numbers]."""
    return np.array([np.broadcast_to(bound, leaf.shape).ravel() for bound in bounds_of(leaf)], np.float64)


def _assembled(space: Any, numbers: Iterator[float]) -> Any:
    """Build an action of the space from a number for each part."""
    if isinstance(space, spaces.Dict):
        return {key: _assembled(part, numbers) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_assembled(part, numbers) for part in space)
    if isinstance(space, spaces.Discrete):
        return int(next(numbers))
    return np.fromiter(numbers, space.dtype, math.prod(space.shape)).reshape(space.shape)


def _numbers(space: spaces.Space, action: Any) -> list[float]:
    """Take an action of the space apart, into a number for each part."""
    return [number for leaf in fields_of(space, action, "An action") for number in leaf.values.ravel().tolist()]
