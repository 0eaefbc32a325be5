"""The summary of a table's R rows, as in networks/tables.py. `other` has a flag for each row that is present."""

import numpy as np

from sb3_ndqn.native.kernels.compiling import entry_point, kernel
from sb3_ndqn.native.kernels.rows import clear, padded
from sb3_ndqn.native.kernels.simd import floats, integers


@entry_point
def pool_forward(layer: np.record, end: int) -> None:
    """Take each column's mean and maximum, and note in `places` which row has that. [R, W], [R, 1] -> [2 * W]."""
    width, pitch = layer.inputs, padded(layer.outputs)
    for table in range(1, end):
        clear(floats(layer.y), table * pitch, pitch)
        means, highest = floats(layer.y)[table * pitch :], floats(layer.y)[table * pitch + width :]
        leaders, share, is_first = integers(layer.places)[table * width :], _share(layer, table), True
        for row in _rows(layer, table):
            if _is_present(layer, row):
                x = floats(layer.x)[row * padded(width) :]
                for k in range(width):
                    means[k] += share * x[k]
                for k in range(width):
                    leads = is_first | (x[k] > highest[k])
                    highest[k] = x[k] if leads else highest[k]
                    leaders[k] = row if leads else leaders[k]
                is_first = False


@entry_point
def pool_backward(layer: np.record, end: int) -> None:
    width, pitch = layer.inputs, padded(layer.outputs)
    for table in range(1, end):
        d_means, d_highest = floats(layer.dy)[table * pitch :], floats(layer.dy)[table * pitch + width :]
        leaders, share = integers(layer.places)[table * width :], _share(layer, table)
        for row in _rows(layer, table):
            if _is_present(layer, row):
                dx = floats(layer.dx)[row * padded(width) :]
                for k in range(width):
                    dx[k] += share * d_means[k] + (d_highest[k] if leaders[k] == row else np.float32(0))


@kernel
def _rows(layer: np.record, table: int) -> range:
    return range(1 + (table - 1) * layer.x_repeats, 1 + table * layer.x_repeats)


@kernel
def _is_present(layer: np.record, row: int) -> bool:
    return floats(layer.other)[row * layer.other_pitch] != 0


@kernel
def _share(layer: np.record, table: int) -> np.float32:
    """Return the weight of each row in the mean."""
    present = 0
    for row in _rows(layer, table):
        present += _is_present(layer, row)
    return np.float32(1 / max(present, 1))
