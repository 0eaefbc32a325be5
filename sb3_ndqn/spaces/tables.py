"""Which parts of an observation are tables, with a row for each item, and whether the actions pick from one."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_ndqn.spaces.masks import mask_keys
from sb3_ndqn.spaces.observations import by_key, with_parts

MAX_EXTRA_ACTIONS = 8


class Tables(NamedTuple):
    """The roles of an observation's parts, by their keys in `by_key`. Any other part holds global features."""

    picked: tuple[str, ...] = ()  # the parts that stand side by side in the table from which the actions pick
    pooled: tuple[str, ...] = ()  # the other tables
    rows: int = 0  # of the picked table
    extra_actions: int = 0  # that follow those that pick a row
    choices: int = 1  # for each row. There are several if each row has a part of the action.


def tables_in(space: spaces.Space, flat_actions: spaces.Space) -> Tables:
    """Find the tables. A table is a Box with two axes, and a vector that is as long can be one of its columns."""
    parts = by_key(space)
    masks = mask_keys(space)
    boxes = {key: part.shape for key, part in parts.items() if isinstance(part, spaces.Box) and key not in masks}
    wide = [key for key, shape in boxes.items() if len(shape) == 2]
    outputs = spaces.flatdim(flat_actions)
    if isinstance(flat_actions, spaces.MultiDiscrete):
        choices = int(flat_actions.nvec[0])
        fitting = {len(flat_actions.nvec)} if (flat_actions.nvec == choices).all() else set()
    else:
        choices, fitting = 1, set(range(outputs - MAX_EXTRA_ACTIONS, outputs + 1))
    vectors = [shape[0] for shape in boxes.values() if len(shape) == 1]
    lengths = {boxes[key][0] for key in wide} & fitting or {each for each in fitting if vectors.count(each) > 1}
    if (rows := max(lengths, default=0)) < 2:
        return Tables(pooled=tuple(wide))
    picked = [key for key, part in parts.items() if key not in masks and _has_rows(part, rows)]
    picked += [key for key in masks if parts[key].shape == (outputs,)]
    pooled = [key for key in wide if key not in picked]
    return Tables(tuple(picked), tuple(pooled), rows, outputs - rows * choices, choices)


def _has_rows(part: Any, rows: int) -> bool:
    return isinstance(part, spaces.Box | spaces.MultiBinary) and len(part.shape) <= 2 and part.shape[0] == rows


def with_lengths(space: spaces.Space, lengths: Mapping[str, int]) -> spaces.Space:
    """Return a space in which the parts of these keys have these lengths along their first axis."""
    return with_parts(space, {key: _with_length(by_key(space)[key], length) for key, length in lengths.items()})


def _with_length(part: Any, length: int) -> spaces.Space:
    shape = (length, *part.shape[1:])
    if isinstance(part, spaces.MultiBinary):
        return spaces.MultiBinary(shape)
    low, high = (np.resize(bound, shape) for bound in (part.low, part.high))
    return spaces.Box(low, high, dtype=part.dtype)


def differ_in_rows(space: spaces.Space, flat: spaces.Space, other: spaces.Space, other_flat: spaces.Space) -> bool:
    """Tell whether two pairs of observations and flat actions are alike, but for the lengths of their tables."""
    tables, parts, others = tables_in(space, flat), by_key(space), by_key(other)
    if list(parts) != list(others) or tables._replace(rows=0) != tables_in(other, other_flat)._replace(rows=0):
        return False
    in_tables = tables.picked + tables.pooled
    are_alike = (
        part.shape[1:] == others[key].shape[1:] if key in in_tables else part == others[key]
        for key, part in parts.items()
    )
    return all(are_alike) and (bool(tables.picked) or flat == other_flat)
