"""A density model of frames: one Context Tree Switching model (Veness and others, 2012) for each pixel."""

import numpy as np

from sb3_ndqn.aliases import StateDict

LEVELS = 8
_PRIOR_COUNT = 1 / LEVELS
_NEIGHBOURS = ((0, -1), (-1, 0), (-1, -1), (-1, 1))  # a pixel's context, in the order that its tree branches on


class FrameDensity:
    """All trees share one pool of nodes, which grows as contexts appear. The first nodes are the roots."""

    def __init__(self, height: int, width: int) -> None:
        self._roots = np.arange(height * width)
        self._padded = np.zeros((height + 1, width + 2), np.int64)  # beyond the edge, every level is 0
        self._frames = 0
        self._size = len(self._roots)
        self._nodes = _blank_nodes(self._size)

    def update(self, frame: np.ndarray) -> tuple[float, float]:
        """Learn a frame of levels, [H, W]. Returns its log-probability before and after."""
        path = self._path(frame)
        cells = path * LEVELS + frame.ravel()
        counts, totals, stays = self._nodes["counts"].ravel(), self._nodes["totals"], self._nodes["stays"]
        seen, total, stay = counts.take(cells) + 1, totals.take(path) + 1, stays.take(path[:-1])

        estimates = (seen - (1 - _PRIOR_COUNT)) / total
        before = _mixed(estimates, stay)
        self._frames += 1
        switch_rate = 1 / (self._frames + 1)
        stay = stay * estimates[:-1] / before[:-1] * (1 - 2 * switch_rate) + switch_rate
        after = _mixed((seen + _PRIOR_COUNT) / (total + 1), stay)

        counts[cells], totals[path], stays[path[:-1]] = seen, total, stay
        return float(np.log(before[0]).sum()), float(np.log(after[0]).sum())

    def state_dict(self) -> StateDict:
        return {"frames": self._frames, "nodes": {name: column[: self._size] for name, column in self._nodes.items()}}

    def load_state_dict(self, state: StateDict) -> None:
        self._frames, self._nodes = state["frames"], {name: np.array(part) for name, part in state["nodes"].items()}
        self._size = len(self._nodes["stays"])

    def _path(self, frame: np.ndarray) -> np.ndarray:
        """Each pixel's nodes, from its root to its leaf. -> [depth + 1, pixels]."""
        height, width = frame.shape
        self._padded[1:, 1:-1] = frame
        path = np.empty((len(_NEIGHBOURS) + 1, frame.size), np.int64)
        path[0] = self._roots
        for depth, (down, right) in enumerate(_NEIGHBOURS):
            context = self._padded[1 + down : 1 + down + height, 1 + right : 1 + right + width]
            links = path[depth] * LEVELS + context.ravel()
            children = self._nodes["children"].ravel().take(links)
            if not children.all():
                missing = np.flatnonzero(children == 0)
                children[missing] = self._new_nodes(len(missing))
                self._nodes["children"].ravel()[links[missing]] = children[missing]
            path[depth + 1] = children
        return path

    def _new_nodes(self, count: int) -> np.ndarray:
        self._size += count
        if self._size > len(self._nodes["stays"]):
            more = _blank_nodes(count + self._size // 2)
            self._nodes = {name: np.concatenate([column, more[name]]) for name, column in self._nodes.items()}
        return np.arange(self._size - count, self._size)


def _blank_nodes(count: int) -> dict[str, np.ndarray]:
    return {
        "children": np.zeros((count, LEVELS), np.int32),  # 0 for none, as a root is no one's child
        "counts": np.zeros((count, LEVELS), np.uint32),
        "totals": np.zeros(count, np.uint32),
        "stays": np.full(count, 0.5),  # the weight of a node's own estimate against its child's mixture
    }


def _mixed(estimates: np.ndarray, stays: np.ndarray) -> np.ndarray:
    """Each node's probability of the pixel's level. [depth + 1, pixels], [depth, pixels] -> [depth + 1, pixels]."""
    mixed = estimates.copy()
    for depth in reversed(range(len(stays))):
        mixed[depth] = mixed[depth + 1] + stays[depth] * (estimates[depth] - mixed[depth + 1])
    return mixed
