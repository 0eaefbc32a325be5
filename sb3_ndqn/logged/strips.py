"""One stream of transitions as steps of several envs, for a replay that has a column for each."""

from collections.abc import Iterable, Iterator
from operator import itemgetter

import numpy as np

from sb3_ndqn.replay.rows import Rows, map_rows

_SHORTEST_STRIP = 32  # a return stops at a strip's end, and a frame stack is stored whole at its start


def side_by_side(pieces: Iterable[Rows], n_envs: int, rows: int) -> Iterator[Rows]:
    """Blocks of about `rows` transitions, as [step, env, ...]. Each env has a strip of consecutive transitions.

    What does not fill a last step is topped up with the transitions before it, which are thus stored twice.
    """
    if n_envs == 1:
        yield from (_strips(piece, 1, piece.size) for piece in pieces)
        return
    waiting: list[Rows] = []
    count, enough = 0, max(rows, _SHORTEST_STRIP * n_envs)
    for piece in pieces:
        if count >= enough + n_envs:  # a step is held back, for the topping up
            block, whole = _joined(waiting), (count // n_envs - 1) * n_envs
            yield _strips(block, n_envs, whole)
            waiting, count = [map_rows(itemgetter(slice(whole, None)), block)], count - whole
        waiting.append(piece)
        count += piece.size
    block = _joined(waiting)
    if count >= n_envs:
        yield _strips(block, n_envs, count - count % n_envs)
    if count % n_envs:
        yield _strips(map_rows(itemgetter(np.arange(-n_envs, 0) % count), block), n_envs, n_envs)


def _joined(pieces: list[Rows]) -> Rows:
    return map_rows(lambda *arrays: np.concatenate(arrays), *pieces)


def _strips(rows: Rows, n_envs: int, count: int) -> Rows:
    return map_rows(lambda array: array[:count].reshape(n_envs, -1, *array.shape[1:]).swapaxes(0, 1), rows)
