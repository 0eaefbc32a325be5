"""A log given as named columns: a dict of arrays or lists, or the arrays of an .npz."""

import difflib
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from sb3_ndqn.logged.log import MASKS, OBSERVATIONS, REQUIRED, Piece, rows_of
from sb3_ndqn.spaces.masks import NAMES, mask_in

# What other libraries call them.
_OTHER_NAMES = {
    "observations": ("obs", "state", "states"),
    "actions": ("act", "acts"),
    "rewards": ("rew", "rews"),
    "next_observations": ("next_obs", "obs_next", "new_obs", "next_state", "next_states"),
    "terminations": ("terminals", "terminal", "terminated", "terminateds", "dones", "done"),
    "truncations": ("timeouts", "timeout", "truncated", "truncateds"),
    "action_masks": ("action_mask", "legal_actions"),
    "next_action_masks": ("next_action_mask", "next_masks", "next_legal_actions"),
}


class ColumnLog:
    """A column is anything with a length that can be sliced. A key such as "observations/stock" names a part."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        names = {str(key).partition("/")[0] for key in given}
        _check_names(names)
        self.unread_masks = next((repr(key) for key in given if _holds_masks(str(key), given[key])), None)
        self._fields: dict[str, Any] = {}
        lengths: dict[str, int] = {}
        rewards = _columns("rewards", given.get("rewards"), 0, lengths)
        self._rows = len(rewards)
        for key in given:
            if (path := str(key).split("/"))[0] in REQUIRED + MASKS:
                _put(self._fields, path, _columns(key, given[key], self._rows, lengths))
        for name, length in lengths.items():
            if length != self._rows:
                raise ValueError(
                    f"The log has {length:,} rows of {name} and {self._rows:,} of rewards, so row "
                    f"{min(length, self._rows)} is incomplete. Each key needs one row for each transition."
                )

    def __len__(self) -> int:
        return self._rows

    def pieces(self, rows: int) -> Iterator[Piece]:
        for start in range(0, self._rows, rows):
            stop = min(start + rows, self._rows)
            yield Piece(rows_of(self._fields, start, stop), stop - start, start)


def _check_names(names: Collection[str]) -> None:
    """Other keys are ignored, unless they look like masks under a wrong name: training would go on without them."""
    spare = sorted(set(names) - {*REQUIRED, *MASKS})
    missing = [name for name in REQUIRED + MASKS if name not in names]
    found = {name: other for name in missing for other in spare if other in _OTHER_NAMES[name]}
    for other in set(spare) - set(found.values()):
        for name in difflib.get_close_matches(other.lower(), REQUIRED + MASKS, n=1, cutoff=0.8):
            found.setdefault(name, other)
    if problems := [name for name in missing if name in REQUIRED or name in found]:
        advice = [
            f"Rename {found[name]!r} to {name!r}, if that is what it holds." for name in problems if name in found
        ]
        if "truncations" in problems or "terminations" in problems:
            advice.append(
                "Terminations mark an episode's real end, and truncations a time limit: zeros, if it had none."
            )
        raise ValueError(" ".join([f"The log lacks {', '.join(problems)}. It has {sorted(names)}.", *advice]))


def _holds_masks(key: str, column: Any) -> bool:
    """Whether masks lie inside a column, as in "infos/action_mask" or in a list of infos."""
    entries = column[0] if isinstance(column, list | np.ndarray) and _length(column) else column
    return key.split("/")[-1] in NAMES or (isinstance(entries, Mapping) and mask_in(entries) is not None)


def _put(fields: dict[str, Any], path: list[str], columns: object) -> None:
    key, *rest = path
    if key in fields and not (rest and isinstance(fields[key], dict)):
        raise ValueError(f"The log has {key} both whole and in parts. Drop one.")
    if rest:
        _put(fields.setdefault(key, {}), rest, columns)
    else:
        fields[key] = columns


def _columns(name: str, given: Any, rows: int, lengths: dict[str, int]) -> Any:
    """`given` with only columns as its leaves. Their lengths are noted."""
    if isinstance(given, Mapping):
        return {key: _columns(f"{name}/{key}", part, rows, lengths) for key, part in given.items()}
    if isinstance(given, tuple) and 0 < len(given) < rows and all(_length(part) == rows for part in given):
        return tuple(_columns(f"{name}/{index}", part, rows, lengths) for index, part in enumerate(given))
    if _length(given) is None:
        raise ValueError(f"The log's {name} must be an array or a list, with a row for each transition. Got {given!r}.")
    lengths[name] = len(given)
    if hasattr(given, "to_numpy"):  # pandas may slice by label
        return given.to_numpy()
    return list(given) if isinstance(given, Sequence) and not isinstance(given, list) else given


def _length(given: Any) -> int | None:
    is_sized = hasattr(given, "__len__") and not isinstance(given, str) and getattr(given, "ndim", 1) > 0
    return len(given) if is_sized else None


def stacked(name: str, rows: Any, piece: Piece) -> Any:
    """Rows as one array. Rows that are dicts become a dict of arrays."""
    if isinstance(rows, dict):
        return {key: stacked(f"{name}/{key}", part, piece) for key, part in rows.items()}
    if isinstance(rows, tuple):
        return tuple(stacked(f"{name}/{index}", part, piece) for index, part in enumerate(rows))
    if isinstance(rows, np.ndarray) and rows.dtype == object:
        rows = rows.tolist()
    if not isinstance(rows, list):
        return np.asarray(rows)
    if isinstance(rows[0], Mapping) and name.startswith(OBSERVATIONS):
        _require_alike(
            name, [f"the keys {sorted(row)}" if isinstance(row, Mapping) else "no keys" for row in rows], piece
        )
        return stacked(name, {key: [row[key] for row in rows] for key in rows[0]}, piece)
    try:
        return np.asarray(rows)
    except ValueError:
        _require_alike(name, [_shape_of(row) for row in rows], piece)
        raise ValueError(f"The log's {name} in {piece.place(0)} is not an array of numbers: {rows[0]!r}") from None


def _shape_of(row: Any) -> str:
    try:
        return f"the shape {np.shape(row)}"
    except ValueError:
        return "parts of different shapes"


def _require_alike(name: str, forms: list[str], piece: Piece) -> None:
    usual = max(set(forms), key=lambda form: (forms.count(form), -forms.index(form)))
    for row, form in enumerate(forms):
        if form != usual:
            raise ValueError(f"The log's {name} in {piece.place(row)} has {form}, and other rows have {usual}.")
