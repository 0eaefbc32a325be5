"""Keeping a shrunk, grey Atari frame up to date. A screen is flat, and holds palette indices."""

import numpy as np

from sb3_ndqn.native.kernels.compiling import entry_point, kernel
from sb3_ndqn.native.kernels.simd import differing_bytes, lowest_bit

_BLOCK = 64
_WIDTH = 160  # of every Atari screen


@entry_point
def copy_changes(fetched: np.ndarray, screens: np.ndarray, slot: int, known: np.ndarray, changed: np.ndarray) -> bool:
    """Copy `fetched` to a slot, and set the bit in `changed` of each pixel that differs. True if a colour is new."""
    screen, all_known = screens[slot], True
    for block in range(len(changed)):
        start = block * _BLOCK
        bits = differing_bytes(fetched, start, screen, start)
        if bits:
            changed[block] |= bits
        while bits:
            at = np.uint64(start + lowest_bit(bits))
            bits &= bits - 1
            screen[at] = fetched[at]
            all_known &= known[fetched[at]]
    return not all_known


@entry_point
def update_frame(
    screens: np.ndarray,
    frame: np.ndarray,
    changed: np.ndarray,
    grey_of_pair: np.ndarray,
    grey: np.ndarray,
    first_rows: np.ndarray,
    row_weights: np.ndarray,
    rows_reached: np.ndarray,
    first_columns: np.ndarray,
    column_weights: np.ndarray,
    columns_reached: np.ndarray,
    stale: np.ndarray,
) -> None:
    """Bring `grey` and `frame` up to date with the `changed` pixels, and clear those.

    `stale` is scratch, all false: a flag for each pixel of the frame, and a last column with one for each row.
    """
    size = len(frame)
    for block in range(len(changed)):
        bits, changed[block] = changed[block], 0
        while bits:
            at = np.uint64(block * _BLOCK + lowest_bit(bits))
            bits &= bits - 1
            y, x = at // np.uint64(_WIDTH), at % np.uint64(_WIDTH)
            value = grey_of_pair[screens[0, at], screens[1, at]]
            if value != grey[y, x]:
                grey[y, x] = value
                left, right = columns_reached[x, 0], columns_reached[x, 1]
                for row in (rows_reached[y, 0], rows_reached[y, 1]):
                    stale[row, left] = stale[row, right] = stale[row, size] = True
    for row in range(size):
        if stale[row, size]:
            stale[row, size] = False
            for column in range(size):
                if stale[row, column]:
                    stale[row, column] = False
                    frame[row, column] = _area_mean(
                        grey, first_rows[row], row_weights[row], first_columns[column], column_weights[column]
                    )


@kernel
def _area_mean(grey: np.ndarray, top: int, row_weights: np.ndarray, left: int, column_weights: np.ndarray) -> np.uint8:
    """One pixel of OpenCV's INTER_AREA, summed in its order."""
    total = np.float32(0)
    for down in range(len(row_weights)):
        line = np.float32(0)
        for across in range(len(column_weights)):
            value = grey[np.uint64(top + down), np.uint64(left + across)]
            line = line + np.float32(value) * column_weights[across]
        total = total + line * row_weights[down]
    return np.uint8(np.rint(total))
