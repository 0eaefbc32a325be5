"""The infos of one step of a vector env, and reading them without a look at every env."""

from collections import UserList
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, cast

import numpy as np

from sb3_ndqn.aliases import Info
from sb3_ndqn.spaces.observations import Observation

TIMEOUT = "TimeLimit.truncated"


@dataclass
class Ends:
    """The episodes that ended in one step, with an entry for each in every array."""

    envs: np.ndarray
    timeouts: np.ndarray
    finals: Observation  # the last observations
    games: list[Info]  # as a Monitor records them
    describe: Callable[["Ends"], dict[int, Info]] | None = None
    is_all: bool = True  # whether the env's own infos add nothing that training reads

    @cached_property
    def infos(self) -> dict[int, Info]:
        """The last info of each, by env."""
        return {} if self.describe is None else self.describe(self)


class Digest(NamedTuple):
    """All that training would read in a step's infos. A row of the Realigner's has only the `timeouts`."""

    timeouts: np.ndarray  # [envs]
    reported: Ends | None = None  # the episodes that are `done` in this step, which only reset their envs
    waiting: Ends | None = None  # those that the next step will report


class LazyInfos(UserList):
    """Stands in for a list with a dict for each env, and builds no more of it than is read.

    :param build_all: Makes a dict for each of the `count` envs
    :param build_few: Makes some in place of those, by env and in order: at least the ones that `eventful` promises
    :param digest: Holds until a dict is read, as the reader may change that
    """

    def __init__(
        self,
        count: int,
        build_all: Callable[[], list[Info]],
        build_few: Callable[[], dict[int, Info]] | None = None,
        digest: Digest | None = None,
    ) -> None:
        self.digest = digest
        self._count = count
        self._build_all = build_all
        self._build_few = build_few

    @cached_property
    def few(self) -> dict[int, Info] | None:
        """The dicts of `build_few`, until all are built."""
        self.digest = None
        return None if self._build_few is None else self._build_few()

    @cached_property
    def data(self) -> list[Info]:  # type: ignore[override]
        infos = self._build_all()
        for env, info in (self.few or {}).items():
            infos[env] = info
        self.few = None
        return infos

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Pass for a list in `isinstance`, and make slices and sums real lists."""
        return list

    def __getitem__(self, index: Any) -> Any:
        if self.few and type(index) is not slice and index in self.few:
            return self.few[index]
        return self.data[index]

    def __len__(self) -> int:
        return len(self.data) if "data" in vars(self) else self._count

    def __iter__(self) -> Iterator[Info]:
        return iter(self.data)

    def __copy__(self) -> Any:
        return self.data.copy()

    def __reduce_ex__(self, protocol: object) -> tuple[type, tuple[list[Info]]]:
        return list, (self.data,)


def digest_of(infos: list[Info]) -> Digest | None:
    return cast(LazyInfos, infos).digest if type(infos) is LazyInfos else None


def eventful(infos: list[Info]) -> Iterable[tuple[int, Info]]:
    """Enumerate the infos. Those that tell of no episode's end, time limit, last mask or reset may be left out."""
    few = cast(LazyInfos, infos).few if type(infos) is LazyInfos else None
    return enumerate(infos) if few is None else few.items()


def games_in(infos: list[Info]) -> list[Info]:
    """List what the Monitors said of the games that ended in a step."""
    if (digest := digest_of(infos)) and digest.reported:
        return digest.reported.games
    return [info["episode"] for _, info in eventful(infos) if "episode" in info]


def timeouts_in(infos: list[Info]) -> np.ndarray:
    """Return a flag for each env, which is set if its episode ended at a time limit."""
    if digest := digest_of(infos):
        return digest.timeouts
    flags = np.zeros(len(infos), bool)
    for env, info in eventful(infos):
        if info.get(TIMEOUT):
            flags[env] = True
    return flags
