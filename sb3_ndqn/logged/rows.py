"""Checking a log's pieces against the model's spaces, and putting them in the replay's terms."""

import math
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, pairwise
from typing import Any, cast

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space

from sb3_ndqn.logged.columns import stacked
from sb3_ndqn.logged.log import MASKS, OBSERVATIONS, Log, Piece, rows_of
from sb3_ndqn.replay.rows import Rows, map_rows
from sb3_ndqn.spaces.actions import Actions
from sb3_ndqn.spaces.layout import Layout
from sb3_ndqn.spaces.masks import Masks
from sb3_ndqn.spaces.observations import by_key, describe, from_keys

_REWARD = spaces.Box(-np.inf, np.inf, (), np.float32)
_PIECE_BYTES = 2**21  # of observations
_MAX_PIECE_ROWS = 2**14
# A gap in a log without next masks counts as an episode's end, so many of them would make the model short-sighted.
_FEW_GAPS = 10
_MAX_SHARE_OF_GAPS = 0.05


class RowReader:
    def __init__(self, space: spaces.Space, actions: Actions, masks: Masks, layout: Layout | None) -> None:
        self._space, self._actions, self._masks, self._layout = space, actions, masks, layout
        size = sum(math.prod(part.shape) * part.dtype.itemsize for part in by_key(space).values())
        self.piece_rows = min(max(_PIECE_BYTES // size, 1), _MAX_PIECE_ROWS)

    def read(self, log: Log) -> Iterator[Rows]:
        """Raises a ValueError that names the row, at the first piece with a fault."""
        checked, gaps = map(self._checked, log.pieces(self.piece_rows)), 0
        for rows, following in pairwise(chain(checked, [None])):
            assert rows is not None
            if following is not None and (rows.masks is None) != (following.masks is None):
                raise ValueError("Some episodes of the log have action masks, and some have none. Add them separately.")
            if rows.masks is not None and rows.next_masks is None:
                next_masks = _following_masks(rows, following)
                gaps += int(np.count_nonzero(~next_masks.any(axis=1) & ~rows.dones))
                rows = rows._replace(next_masks=next_masks)
            yield rows
        if gaps > max(_FEW_GAPS, len(log) * _MAX_SHARE_OF_GAPS):
            raise ValueError(
                f"The log breaks off after {gaps:,} of its {len(log):,} rows, in mid-episode. The action masks that "
                "follow those rows are unknown, so they would teach no more than their rewards. Add "
                "next_action_masks, or give the rows in the order in which they happened."
            )

    def _checked(self, piece: Piece) -> Rows:
        obs, next_obs = (self._observations(name, piece) for name in OBSERVATIONS)
        actions = _indices("actions", _with_tuples(piece.fields["actions"]), piece, self._actions)
        rewards = _in_space("rewards", stacked("rewards", piece.fields["rewards"], piece), piece, _REWARD)
        terminated, truncated = (_flags(name, piece, ()) for name in ("terminations", "truncations"))
        dones = terminated | truncated
        masks, next_masks = map(self._legal, MASKS, (obs, next_obs), (piece, piece))
        if masks is not None:
            is_legal = masks[np.arange(piece.rows), actions]
            advice = "which its action mask forbids. A mask is true for the legal actions."
            _require(is_legal, "actions", self._actions.as_numbers()[actions], piece, advice)
        if next_masks is not None:
            advice = "so no action is legal, yet the episode has not ended."
            _require(next_masks.any(axis=1) | dones, "next action mask", next_masks, piece, advice)
            if masks is None:
                raise ValueError("The log has next_action_masks but no action_masks. Add those too.")
        return Rows(obs, actions, rewards, next_obs, dones, truncated & ~terminated, masks, next_masks)

    def _observations(self, name: str, piece: Piece) -> dict[str, np.ndarray]:
        """The one place where logged observations become the model's."""
        given = piece.fields[name] if self._layout is None else _laid_out(name, piece, self._layout)
        given, wanted = stacked(name, given, piece), by_key(self._space)
        if not wanted.keys() <= (parts := by_key(given)).keys():
            found = f"the parts {sorted(given)}" if isinstance(given, dict) else "no parts"
            raise ValueError(
                f"The model takes {describe(self._space)}, but the log's {name} have {found}. For a Dict space, give "
                f"a dict of arrays, or keys such as '{name}/stock'."
            )
        names = {key: f"{name}/{key}" if isinstance(given, dict) else name for key in wanted}
        return {key: _in_space(names[key], parts[key], piece, space) for key, space in wanted.items()}

    def _legal(self, name: str, obs: dict[str, np.ndarray], piece: Piece) -> np.ndarray | None:
        if name not in piece.fields:
            in_obs = self._masks.has_key and not (self._masks.has_method and MASKS[0] in piece.fields)
            return self._masks.in_observations(from_keys(obs), piece.rows) if in_obs else None
        flags = _flags(name, piece._replace(fields={name: _parts_joined(piece.fields[name])}), None)
        try:
            return self._actions.masks(flags, piece.rows)
        except ValueError as error:
            raise ValueError(f"The log's {name} do not fit the actions, from {piece.place(0)} on. {error}") from None


def _laid_out(name: str, piece: Piece, layout: Layout) -> dict[str, np.ndarray]:
    field = _with_tuples(piece.fields[name])
    try:
        return layout(field)
    except ValueError as error:
        for row in range(piece.rows):
            try:
                layout(rows_of(field, row, row + 1))
            except ValueError as own:
                raise ValueError(f"The log's {name} in {piece.place(row)} does not fit. {own}") from None
        raise ValueError(f"The log's {name} differ in form, from {piece.place(0)} on. {error}") from None


def _with_tuples(field: Any) -> Any:
    """An .npz has the parts of a Tuple under keys such as "observations/0"."""
    if not isinstance(field, dict):
        return field.tolist() if isinstance(field, np.ndarray) and field.dtype == object else field
    parts, numbers = {key: _with_tuples(part) for key, part in field.items()}, list(map(str, range(len(field))))
    return tuple(parts[number] for number in numbers) if parts.keys() == set(numbers) else parts


def _parts_joined(masks: Any) -> Any:
    """Masks with one row of flags for each step, also if they came with a mask for each part of the action."""
    masks = _with_tuples(masks)
    if isinstance(masks, tuple):
        return np.column_stack(masks)
    if isinstance(masks, list) and all(isinstance(row, list | tuple) and len(row) > 0 for row in masks):
        return [row if np.isscalar(row[0]) else np.hstack(row) for row in masks]
    return masks


def _following_masks(rows: Rows, following: Rows | None) -> np.ndarray:
    """A row's next mask is that of the row after it. Where the log breaks off, it is unknown, and so all false."""
    last = map_rows(lambda array: array[:1], following or rows)
    after = map_rows(lambda array, first: np.concatenate([array[1:], first]), rows._replace(next_masks=None), last)
    goes_on = ~rows.dones
    goes_on[-1] &= following is not None
    for key, arrived in rows.next_obs.items():
        goes_on &= (arrived == after.obs[key]).reshape(rows.size, -1).all(axis=1)
    return cast(np.ndarray, after.masks) & goes_on[:, None]


def _indices(name: str, given: Any, piece: Piece, actions: Actions) -> np.ndarray:
    """The env's actions, as their places among the Q-values."""
    space = actions.space
    if not isinstance(space, spaces.Tuple | spaces.Dict):
        return actions.to_index(actions.encode(_in_space(name, stacked(name, given, piece), piece, space)))
    indices = np.zeros(piece.rows, np.int64)
    parts: dict[Any, spaces.Space] = dict(space.items() if isinstance(space, spaces.Dict) else enumerate(space))
    for key, column in zip(parts, _split(name, given, list(parts), piece), strict=True):
        own = Actions(parts[key])
        indices = indices * own.count + _indices(f"{name}/{key}", column, piece, own)
    return indices


def _split(name: str, given: Any, keys: list[Any], piece: Piece) -> list[Any]:
    """A column for each key, from a tuple or dict of columns, or from rows."""

    def parts_of(whole: Any, row: int) -> list[Any]:
        with suppress(LookupError, TypeError):
            if len(whole) == len(keys):
                return [whole[key] for key in keys]
        raise ValueError(f"The log's {name} in {piece.place(row)} must have the parts {keys}.")

    if isinstance(given, tuple | dict):
        return parts_of(given, 0)
    return [list(column) for column in zip(*map(parts_of, given, range(piece.rows)), strict=True)]


def _flags(name: str, piece: Piece, shape: tuple[int, ...] | None) -> np.ndarray:
    values = _numbers(name, stacked(name, piece.fields[name], piece), piece)
    values = values if shape is None else _shaped(name, values, piece, shape)
    _require((values == 0) | (values == 1), name, values, piece, "but flags are true or false, or 1 or 0.")
    return values.astype(bool)


def _in_space(name: str, given: object, piece: Piece, space: Any) -> np.ndarray:
    """As [rows, *space.shape], in the space's type. The bounds of a Box are not held, as envs often stray outside."""
    values, shape = _numbers(name, given, piece), space.shape
    if len(shape) == 3 and is_image_space(space) and shape != values.shape[1:] == (*shape[1:], shape[0]):
        values = values.transpose(0, 3, 1, 2)  # as SB3 does to an env's images
    values = _shaped(name, values, piece, shape)
    with np.errstate(over="ignore", invalid="ignore"):
        stored = values.astype(space.dtype, copy=False)
    if stored.dtype.kind == "f":
        _require(np.isfinite(stored), name, values, piece, f"which is NaN or infinite in {stored.dtype}.")
    elif not isinstance(space, spaces.Box):
        first, count = getattr(space, "start", 0), 2 if isinstance(space, spaces.MultiBinary) else _choices(space)
        is_inside = (stored == values) & (values >= first) & (values <= first + (count - 1))
        _require(is_inside, name, values, piece, f"which is outside {space}.")
    elif stored is not values:
        advice = f"but the model takes {describe(space)}. Log the env's whole numbers, unscaled."
        _require(stored == values, name, values, piece, advice)
    return stored


def _choices(space: spaces.Discrete | spaces.MultiDiscrete) -> Any:
    return space.n if isinstance(space, spaces.Discrete) else space.nvec


def _numbers(name: str, values: object, piece: Piece) -> np.ndarray:
    if not isinstance(values, np.ndarray):
        raise ValueError(f"The log's {name} must be one array. Got a {type(values).__name__} of parts.")
    if len(values) != piece.rows:
        raise ValueError(f"The log's {name} end before {piece.place(len(values))}.")
    if values.dtype.kind not in "biuf":
        is_number = np.array([_is_numbers(row) for row in values.tolist()])
        _require(is_number & ~is_number.all(), name, values, piece, "which is not made of numbers.")
    return values


def _is_numbers(row: object) -> bool:
    """One word in a list makes text of all its numbers, and the word is the row to name."""
    try:
        return not np.isnan(np.asarray(row, float)).any()
    except (TypeError, ValueError):
        return False


def _shaped(name: str, values: np.ndarray, piece: Piece, shape: tuple[int, ...]) -> np.ndarray:
    """Axes of length 1 may come and go. Others must match, as the right size in another order would be scrambled."""
    if [length for length in values.shape[1:] if length != 1] != [length for length in shape if length != 1]:
        raise ValueError(
            f"The log's {name} in {piece.place(0)} has the shape {values.shape[1:]}, but the model takes "
            f"{shape or 'a single number'}. A row is one step of one env, after any wrappers and frame stack."
        )
    return values.reshape(piece.rows, *shape)


def _require(is_good: np.ndarray, name: str, values: np.ndarray, piece: Piece, complaint: str) -> None:
    """`is_good` has a flag for each row, or for each value."""
    if not is_good.all():
        index = np.unravel_index(is_good.argmin(), is_good.shape)
        value = np.asarray(values[index]).tolist()
        raise ValueError(f"The log's {name} in {piece.place(int(index[0]))} holds {value!r}, {complaint}")
