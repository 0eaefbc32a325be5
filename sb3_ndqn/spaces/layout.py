"""Observations of any space of bounded size, as the flat Dict of arrays that SB3 and the networks take."""

import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, Self

import numpy as np
from gymnasium import spaces
from torch import nn

from sb3_ndqn.aliases import Settings
from sb3_ndqn.spaces.fitting import NUMERIC, UnsupportedEnvError
from sb3_ndqn.spaces.masks import masks_of, with_masks

Node = Settings  # one space of the env's, as plain data. docs/formats.md lists the kinds.
Path = tuple[object, ...]


class Leaf(NamedTuple):
    """One array of the env's observations."""

    key: str  # in the model's observations
    name: str  # its place in the env's, as in "robot/0"
    shape: Sequence[int]  # as the env gives it
    dtype: str
    flat: bool  # whether the model takes it with one axis
    start: Any  # the lowest value of a Discrete or MultiDiscrete, which the model sees as 0
    end: Any  # one more than the highest


class Layout:
    """A function from the env's observations to the model's. Those that are converted already pass unchanged.

    A batch has a column for each field, as vector envs give it, or is a list of observations.
    """

    def __init__(self, data: Node) -> None:
        self.data = data  # which JSON can hold, so that a zip needs none of the env's classes
        self.fields = {field.key: field for field in _leaves(data)}

    @classmethod
    def of(cls, space: spaces.Space, max_rows: int | None = None) -> tuple[Self | None, spaces.Space]:
        """Return the layout and the model's space. A space that SB3 takes as it is has no layout.

        :param max_rows: The length to which each Sequence is padded
        """
        parts = space.spaces.values() if isinstance(space, spaces.Dict) else [space]
        if all(isinstance(part, NUMERIC) and _plain(part) is part for part in parts):
            return None, space
        reader = _SpaceReader(space, max_rows)
        data = reader.read(space, ())
        if not reader.found:
            raise UnsupportedEnvError(
                "The observations hold no numbers, and NDQN cannot read text. Encode it with an ObservationWrapper."
            )
        if reader.texts:
            warnings.warn(
                f"NDQN cannot read text, so it leaves out the observation's {', '.join(map(repr, reader.texts))}. "
                "If the task depends on that, encode it as numbers with an ObservationWrapper.",
                stacklevel=1,
            )
        return cls(data), spaces.Dict(reader.found)

    @property
    def has_sequence(self) -> bool:
        return _has_sequence(self.data)

    def __call__(self, obs: Any) -> dict[str, np.ndarray]:
        if isinstance(obs, dict) and obs.keys() == self.fields.keys():
            return obs
        is_rows = isinstance(obs, list) and self.data["kind"] != "array" and obs
        if is_rows and all(isinstance(row, tuple | dict) for row in obs):
            return _stacked([self(row) for row in obs])
        return with_masks(dict(_arrays(self.data, obs)), masks_of(obs))


def _plain(space: spaces.Space) -> spaces.Space:
    """Return a numeric space as SB3 can take it: counted from 0, and with the axes that it expects."""
    if isinstance(space, spaces.Discrete) and space.start != 0:
        return spaces.Discrete(space.n)
    if isinstance(space, spaces.MultiDiscrete) and (space.nvec.ndim != 1 or space.start.any()):
        return spaces.MultiDiscrete(space.nvec.ravel())
    if isinstance(space, spaces.Box) and space.shape == ():
        return spaces.Box(space.low.reshape(1), space.high.reshape(1), dtype=space.dtype)  # type: ignore[arg-type]
    return space


def _name(path: Path) -> str:
    return "/".join(map(str, path)) or "obs"


class _SpaceReader:
    """Describes a space as nodes, and notes the arrays that it has `found` and the `texts` that it leaves out."""

    def __init__(self, root: spaces.Space, max_rows: int | None) -> None:
        self._max_rows = max_rows
        self.found: dict[str, spaces.Space] = {}
        self.texts: list[str] = []
        self._own_keys = set(root.spaces) if isinstance(root, spaces.Dict) else set()

    def read(self, space: spaces.Space, path: Path, may_be_absent: bool = False) -> Node:
        node: Node = {"name": _name(path)}
        if isinstance(space, spaces.Dict):
            parts = [self.read(part, (*path, key), may_be_absent) for key, part in space.spaces.items()]
            return node | {"kind": "dict", "keys": list(space.spaces), "parts": parts}
        if isinstance(space, spaces.Tuple | spaces.OneOf):
            is_choice = isinstance(space, spaces.OneOf)
            parts = [self.read(part, (*path, at), may_be_absent or is_choice) for at, part in enumerate(space.spaces)]
            if is_choice:
                parts.append(self.read(spaces.Discrete(len(parts)), (*path, "choice")))
            return node | {"kind": "one_of" if is_choice else "tuple", "parts": parts}
        if isinstance(space, NUMERIC):
            return node | self._array(space, path, may_be_absent)
        if isinstance(space, spaces.Sequence):
            return node | {"kind": "sequence", "parts": [node | self._table(space, path)]}
        if isinstance(space, spaces.Text) or (space.dtype is not None and space.dtype.kind in "US"):
            self.texts.append(_name(path))
            return node | {"kind": "text", "parts": []}
        where = f" under {_name(path)!r}" if path else ""
        raise UnsupportedEnvError(
            f"NDQN needs observations of a fixed size, and these have a {type(space).__name__} space{where}. "
            "Turn it into a Box with an ObservationWrapper, padded to the largest size."
        )

    def _table(self, space: spaces.Sequence, path: Path) -> Node:
        """Describe a Sequence as a table, whose last column is 1 in the rows that are not padding."""
        if not isinstance(item := space.feature_space, spaces.Box):
            raise UnsupportedEnvError(
                f"NDQN takes a Sequence whose items are Boxes, and these are {item}. Convert them with an "
                "ObservationWrapper."
            )
        if self._max_rows is None:
            raise UnsupportedEnvError(
                f"NDQN needs to know how long the Sequence space under {_name(path)!r} may get. Wrap the env, as in "
                "sb3_ndqn.envs.PlainSpaces(env, max_rows=100)."
            )
        dtype = np.result_type(item.dtype, np.float32).type
        table = spaces.Box(-np.inf, np.inf, (self._max_rows, math.prod(item.shape) + 1), dtype)
        return self._array(table, path, may_be_absent=False, is_changed=True)

    def _array(self, space: Any, path: Path, may_be_absent: bool, is_changed: bool = False) -> Node:
        plain: Any = _plain(space)
        key, is_changed = _name(path).replace(".", "_"), is_changed or plain is not space
        # A key of the env's stays only with its values, so the keys tell an observation that is converted already.
        is_kept = path == (key,) and not is_changed
        while key in self.found or (key in self._own_keys and not is_kept) or hasattr(nn.ModuleDict(), key):
            key, is_kept = f"{key}_", False
        node: Node = {"kind": "array", "key": key, "shape": list(space.shape), "dtype": str(space.dtype)}
        node |= {"flat": len(plain.shape) != len(space.shape), "start": None, "end": None}
        if is_changed and not isinstance(space, spaces.Box):
            sizes = space.n if isinstance(space, spaces.Discrete) else space.nvec
            node |= {"start": space.start.tolist(), "end": (space.start.astype(np.int64) + sizes).tolist()}
        if may_be_absent and isinstance(plain, spaces.Box):  # it is all zeros then
            plain = spaces.Box(np.minimum(plain.low, 0), np.maximum(plain.high, 0), dtype=plain.dtype)  # type: ignore
        self.found[key] = plain
        return node


def _leaves(node: Node) -> Iterator[Leaf]:
    if node["kind"] == "array":
        yield Leaf._make(node[name] for name in Leaf._fields)
    for part in node.get("parts", ()):
        yield from _leaves(part)


def _has_sequence(node: Node) -> bool:
    return node["kind"] == "sequence" or any(map(_has_sequence, node.get("parts", ())))


def _arrays(node: Node, value: Any) -> Iterator[tuple[str, np.ndarray]]:
    match node["kind"]:
        case "array":
            yield node["key"], _array(node, np.asarray(value))
        case "dict":
            parts = zip(node["keys"], node["parts"], strict=True)
            wanted = {key: part for key, part in parts if part["kind"] != "text"}
            if not isinstance(value, Mapping) or not wanted.keys() <= value.keys():
                _refuse(node, f"a dict with the keys {list(wanted)}", value)
            for key, part in wanted.items():
                yield from _arrays(part, value[key])
        case "tuple":
            if isinstance(value, np.ndarray | list) and all(part.get("shape") == [] for part in node["parts"]):
                value = np.asarray(value).T  # a table has a row for each observation
            if not _has_length(value, len(node["parts"])):
                _refuse(node, f"a tuple of {len(node['parts'])}", value)
            for part, item in zip(node["parts"], value, strict=True):
                yield from _arrays(part, item)
        case "sequence":
            yield node["parts"][0]["key"], _padded(node["parts"][0], value)
        case "one_of":
            yield from _one_of(node, value).items()


def _array(node: Node, values: np.ndarray) -> np.ndarray:
    if not node["flat"] and node["start"] is None:
        return values
    batch = values.shape[: max(values.ndim - len(node["shape"]), 0)]
    if values.dtype.kind not in "biuf" or len(batch) > 1 or values.shape != (*batch, *node["shape"]):
        _refuse(node, f"numbers of shape {tuple(node['shape'])}", values)
    if node["start"] is not None:
        if not ((values >= node["start"]) & (values < node["end"])).all():
            _refuse(node, f"whole numbers from {node['start']} to {np.subtract(node['end'], 1).tolist()}", values)
        values = np.asarray(values - np.asarray(node["start"]))
    return values.reshape(*batch, int(np.prod(node["shape"]))) if node["flat"] else values


def _padded(node: Node, items: Any) -> np.ndarray:
    table = np.zeros(node["shape"], node["dtype"])
    most, width = len(table), node["shape"][1] - 1
    if not hasattr(items, "__len__") or any(np.size(item) != width for item in items):
        _refuse(node, f"a sequence of items of {width} numbers each", items)
    if len(items) > most:
        raise ValueError(f"A sequence has {len(items)} items, and max_rows is {most}. Raise that in PlainSpaces.")
    table[: len(items), :width] = np.reshape(items, (len(items), width))
    table[: len(items), width] = 1
    return table


def _one_of(node: Node, value: Any) -> dict[str, np.ndarray]:
    """Return the choice and the arrays of all alternatives, with zeros in those that were not chosen."""
    *alternatives, choice = node["parts"]
    if isinstance(value, tuple | list | np.ndarray) and len(value) and _has_length(value[0], 2):
        return _stacked([_one_of(node, row) for row in value])
    if not _has_length(value, 2) or value[0] not in range(len(alternatives)):
        _refuse(node, f"a pair of an index below {len(alternatives)} and a value", value)
    zeros = ((leaf, np.zeros(leaf.shape, leaf.dtype)) for leaf in _leaves(node))
    blank = {leaf.key: values.ravel() if leaf.flat else values for leaf, values in zeros}
    return blank | dict(_arrays(alternatives[int(value[0])], value[1])) | {choice["key"]: np.asarray(value[0])}


def _has_length(value: Any, length: int) -> bool:
    return (isinstance(value, tuple | list) or getattr(value, "ndim", 0) > 0) and len(value) == length


def _stacked(rows: list[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    return {key: np.stack([row[key] for row in rows]) for key in rows[0]}


def _refuse(node: Node, wanted: str, value: object) -> NoReturn:
    where = "" if node["name"] == "obs" else f" under {node['name']!r}"
    is_pair = isinstance(value, tuple) and len(value) == 2 and isinstance(value[1], dict)
    advice = " Pass the observation alone, not the (observation, info) that `reset` returns." * is_pair
    raise ValueError(f"The model takes {wanted}{where}. Got {repr(value)[:100]}.{advice}")
