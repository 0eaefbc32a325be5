"""The infos of one step of a vector env, and reading them without a look at every env."""

from collections import UserList
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any, cast

import numpy as np

from sb3_ndqn.aliases import Info

TIMEOUT = "TimeLimit.truncated"


class LazyInfos(UserList):
    """Stands in for a list with a dict for each env, and builds that list only if someone reads a dict that it lacks.

    :param ready: The dicts that exist already, by env and in order. They include all those that `eventful` promises.
    :param build: Makes a dict for each of the `count` envs
    """

    def __init__(self, count: int, ready: dict[int, Info], build: Callable[[], list[Info]]) -> None:
        self.ready: dict[int, Info] | None = ready  # None once the list is built
        self._count = count
        self._build = build

    @cached_property
    def data(self) -> list[Info]:  # type: ignore[override]
        infos = self._build()
        for env, info in cast(dict, self.ready).items():
            infos[env] = info
        self.ready = None
        return infos

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Pass for a list in `isinstance`, and make slices and sums real lists."""
        return list

    def __getitem__(self, index: Any) -> Any:
        if self.ready and type(index) is not slice and index in self.ready:
            return self.ready[index]
        return self.data[index]

    def __len__(self) -> int:
        return len(self.data) if self.ready is None else self._count

    def __iter__(self) -> Iterator[Info]:
        return iter(self.data)

    def __copy__(self) -> Any:
        return self.data.copy()

    def __reduce_ex__(self, protocol: object) -> tuple[type, tuple[list[Info]]]:
        return list, (self.data,)


def eventful(infos: list[Info]) -> Iterable[tuple[int, Info]]:
    """Enumerate the infos. Those that tell of no episode's end, time limit, last mask or reset may be left out."""
    ready = cast(LazyInfos, infos).ready if type(infos) is LazyInfos else None
    return enumerate(infos) if ready is None else ready.items()


def timeouts_in(infos: list[Info]) -> np.ndarray:
    """Return a flag for each env, which is set if its episode ended at a time limit."""
    flags = np.zeros(len(infos), bool)
    for env, info in eventful(infos):
        if info.get(TIMEOUT):
            flags[env] = True
    return flags
