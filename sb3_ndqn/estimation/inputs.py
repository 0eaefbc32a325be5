"""A table's features as small networks take them."""

import numpy as np

from sb3_ndqn.logged.tables.coding import Coding

_LIMIT = 6  # standard deviations
_MOST_FLAGS = 64  # for one column of categories. The rarer ones have none.


def inputs_of(features: np.ndarray, coding: Coding) -> np.ndarray:
    numbers, codes = np.split(features, [len(coding.numbers)], axis=1)
    commonest = [np.argsort(-np.bincount(column.astype(int)), kind="stable")[:_MOST_FLAGS] for column in codes.T]
    flags = [2 * (column[:, None] == own).astype(np.float32) for column, own in zip(codes.T, commonest, strict=True)]
    return np.column_stack([standardised(numbers), *flags])


def standardised(columns: np.ndarray) -> np.ndarray:
    centred = columns - columns.mean(axis=0, dtype=np.float64)
    deviations = centred.std(axis=0)
    return (centred / (deviations + (deviations == 0))).clip(-_LIMIT, _LIMIT).astype(np.float32)
