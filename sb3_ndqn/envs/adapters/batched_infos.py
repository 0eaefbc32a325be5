"""Reading the infos of Gymnasium's vector envs: a column for each key, and under `_key` the envs that gave it."""

from collections.abc import Iterable, Sequence
from copy import copy, deepcopy
from typing import Any

import numpy as np

from sb3_ndqn.aliases import Info
from sb3_ndqn.spaces.masks import NAMES


class BatchedInfos:
    """Keeps a copy of the columns, as the env may reuse its own. Some wrappers give a list of dicts instead."""

    def __init__(self, infos: Any, count: int) -> None:
        self._count = count
        self._listed = None if isinstance(infos, dict) else deepcopy(list(infos))
        self._columns = {
            key: (_column(entry, count), copy(infos.get(f"_{key}")))
            for key, entry in (infos.items() if self._listed is None else ())
            if not (isinstance(key, str) and key.startswith("_") and key[1:] in infos)
        }

    def split(self, envs: Sequence[int], defaults: Info | None = None) -> list[Info]:
        """Make a dict for each of these envs, which begins with the `defaults`."""
        defaults = defaults or {}
        if self._listed is not None:
            return [defaults | self._listed[env] for env in envs]
        rows = [defaults.copy() for _ in envs]
        for key, (column, given) in self._columns.items():
            values = column.split(envs) if isinstance(column, BatchedInfos) else map(column.__getitem__, envs)
            for row, env, value in zip(rows, envs, values, strict=True):
                if given is None or given[env]:
                    row[key] = value
        return rows

    def masks(self) -> list[Any] | None:
        """Return each env's action mask, if all gave one, at the top of their info."""
        column, given = next((self._columns[name] for name in NAMES if name in self._columns), (None, None))
        return list(column) if isinstance(column, np.ndarray | list) and (given is None or np.all(given)) else None

    def lacks(self, keys: Sequence[str]) -> bool:
        """Tell whether it is sure that no info has any of these keys, at any depth."""
        nested = (column for column, _ in self._columns.values() if isinstance(column, BatchedInfos))
        return self._listed is None and self._columns.keys().isdisjoint(keys) and all(n.lacks(keys) for n in nested)

    def envs_with(self, keys: Iterable[str]) -> set[int]:
        """Return the envs whose info has any of these keys."""
        if self._listed is not None:
            return {env for env, info in enumerate(self._listed) if not info.keys().isdisjoint(keys)}
        envs: set[int] = set()
        for key in self._columns.keys() & keys:
            _, given = self._columns[key]
            envs.update(range(self._count) if given is None else np.flatnonzero(given).tolist())
        return envs


def _column(entry: Any, count: int) -> Any:
    """Return an entry's values by env. One that has no value for each env counts for all."""
    if isinstance(entry, dict):
        return BatchedInfos(entry, count)
    if isinstance(entry, np.ndarray) and entry.shape[:1] == (count,):
        return entry.copy()
    return list(entry) if isinstance(entry, list | tuple) and len(entry) == count else [entry] * count
