"""Which transitions a batch holds, and with what weights."""

import inspect
from itertools import pairwise

import numpy as np

from sb3_ndqn.aliases import StateDict

FAN_OUT = 32  # a wide tree needs few NumPy calls: four levels span a million leaves


class Sampler:
    """Draws uniformly, and is the base class of all samplers.

    The replay is a ring of cells, with one transition in each. It fills from cell 0, and then overwrites the oldest.
    """

    def reset(self, capacity: int) -> None:
        """Start over, on an empty ring of `capacity` cells."""

    def add(self, cells: np.ndarray) -> None:
        """Note that these cells have new transitions. The newest comes last."""

    def anneal(self, progress: float) -> None:
        """Called before updates, with the share of the run that is done, from 0 to 1."""

    def draw(self, rng: np.random.Generator, filled: int, count: int) -> np.ndarray:
        """Return `count` cells below `filled`. Draw with `rng` alone, so that a seed repeats and a resume is exact."""
        return (rng.random(count) * filled).astype(np.int64)  # `integers` takes several times as long to start

    def weights(self, cells: np.ndarray) -> np.ndarray | None:
        """Return a factor for the loss of each drawn cell, or None to weigh them all alike."""
        return None

    def reprioritise(self, cells: np.ndarray, errors: np.ndarray) -> None:
        """Called after an update, with each cell's absolute TD error, or its loss under a distributional head."""

    def state_dict(self) -> StateDict | None:
        """Return what replay files and snapshots keep: numbers, text and arrays, also in lists and dicts.

        By default that is every attribute, except those named after an argument of the class. Those are settings, so
        a model that loads the file keeps its own.
        """
        arguments = inspect.signature(type(self)).parameters
        return {name: value for name, value in vars(self).items() if name.lstrip("_") not in arguments} or None

    def load_state_dict(self, state: StateDict) -> None:
        """Called once the saved replay's cells have been added."""
        vars(self).update(state)


class PrioritizedSampler(Sampler):
    """The proportional variant of "Prioritized Experience Replay" (2016)."""

    def __init__(self, alpha: float, beta: float, final_beta: float, epsilon: float) -> None:
        self.beta = beta
        self._alpha, self._first_beta, self._final_beta, self._epsilon = alpha, beta, final_beta, epsilon

    def reset(self, capacity: int) -> None:
        self._tree, self._highest = SumTree(np.zeros(0)), 1.0
        self._capacity, self._filled = capacity, 0

    def add(self, cells: np.ndarray) -> None:
        """New transitions get the highest priority yet, so that each is soon seen."""
        self._filled = max(self._filled, int(cells[0] if len(cells) == 1 else cells.max()) + 1)
        if self._filled > len(old := self._tree.weights):
            self._tree = type(self._tree)(np.pad(old, (0, min(2 * self._filled, self._capacity) - len(old))))
        self._tree.set(cells, self._highest)

    def use_tree(self, kind: type["SumTree"]) -> None:
        """Keep the priorities in this kind of tree, until the next reset or load."""
        if type(self._tree) is not kind:
            self._tree = kind(self._tree.weights)

    def anneal(self, progress: float) -> None:
        self.beta = self._first_beta + min(progress, 1.0) * (self._final_beta - self._first_beta)

    def draw(self, rng: np.random.Generator, filled: int, count: int) -> np.ndarray:
        """Draw one cell from each of `count` equal parts of the total priority."""
        return self._tree.find((np.arange(count) + rng.random(count)) / count)

    def weights(self, cells: np.ndarray) -> np.ndarray:
        """Return the importance weights, scaled so that the largest of the batch is 1."""
        chances = self._tree.weights[cells]
        return (chances.min() / chances) ** self.beta

    def reprioritise(self, cells: np.ndarray, errors: np.ndarray) -> None:
        weights = (errors.astype(np.float64) + self._epsilon) ** self._alpha
        self._tree.set(cells, weights)
        self._highest = float(weights.max(initial=self._highest))

    def state_dict(self) -> StateDict:
        return {"alpha": self._alpha, "highest": self._highest, "weights": self._tree.weights[: self._filled]}

    def load_state_dict(self, state: StateDict) -> None:
        if state["alpha"] == self._alpha:
            self._tree, self._highest = SumTree(state["weights"]), state["highest"]


class SumTree:
    """Finds indices in proportion to their weights. Sums are always taken afresh, so rounding does not build up."""

    def __init__(self, weights: np.ndarray) -> None:
        levels: list[np.ndarray] = []
        while not levels or len(weights) > 1:
            levels.append(np.zeros(max(-(-len(weights) // FAN_OUT), 1) * FAN_OUT))
            levels[-1][: len(weights)] = weights
            weights = _totals(levels[-1].reshape(-1, FAN_OUT))
        self._sums = np.concatenate(levels)  # from the leaves up
        self._starts = np.cumsum([0, *map(len, levels)])

    @property
    def weights(self) -> np.ndarray:
        """The leaves, with zeros for padding."""
        return self._sums[: self._starts[1]]

    @property
    def _levels(self) -> list[np.ndarray]:
        """Each is [node, child]."""
        return [self._sums[start:end].reshape(-1, FAN_OUT) for start, end in pairwise(self._starts.tolist())]

    def set(self, indices: np.ndarray, weights: np.ndarray | float) -> None:
        for level in self._levels:
            indices, children = np.divmod(indices, FAN_OUT)
            level[indices, children] = weights
            weights = _totals(level[indices])

    def find(self, shares: np.ndarray) -> np.ndarray:
        """Return the leaves at these shares of the running total. A leaf of weight 0 is never one of them."""
        mass = shares * self._sums[-FAN_OUT:].cumsum()[-1]
        rows, indices = np.arange(len(shares)), np.zeros(len(shares), np.int64)
        for level in reversed(self._levels):
            totals = level[indices].cumsum(axis=1)
            mass = np.minimum(mass, np.nextafter(totals[:, -1], 0))  # rounding could run past the last weight
            children = (totals > mass[:, None]).argmax(axis=1)
            mass = mass - np.where(children > 0, totals[rows, children - 1], 0)
            indices = indices * FAN_OUT + children
        return indices


def _totals(nodes: np.ndarray) -> np.ndarray:
    """Add up each row from left to right, as the kernels do. `sum` keeps to no order."""
    return nodes.cumsum(axis=1)[:, -1]


def checked_cells(drawn: object, filled: int, count: int) -> np.ndarray:
    cells = np.asarray(drawn)
    if cells.shape != (count,) or cells.dtype.kind not in "iu" or not 0 <= cells.min() <= cells.max() < filled:
        raise ValueError(
            f"The draw of sampler must return {count} whole numbers from 0 to {filled - 1}, as it was asked for "
            f"{count} of {filled} filled cells. Got {cells!r}."
        )
    return cells.astype(np.int64, copy=False)
