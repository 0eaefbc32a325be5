"""Keeping the edits of an env's settings through a resume, while its state comes from the snapshot.

A snapshot holds whole attributes, and the fingerprints that they had when `learn` began. For an attribute that the
resuming program has built otherwise:

- If the first `reset` changed it, it is the state of an earlier episode, and comes from the snapshot.
- If the run has not changed it, it is an edit where it is a plain value or an argument, or lies beside an edited
  argument.
- If the run has changed it, it is an edit only where it is both a plain value and an argument.
- Otherwise it comes from the snapshot, as a table that was drawn at random must.

The last three are all reported, so no edit is undone without a word.
"""

import inspect
import warnings
from collections import deque
from collections.abc import Callable, Collection, Sequence
from types import FunctionType
from typing import Any, NamedTuple

from gymnasium.wrappers import PassiveEnvChecker, RecordEpisodeStatistics
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecMonitor, VecNormalize

from sb3_ndqn.aliases import StateDict
from sb3_ndqn.envs.state.attributes import attributes_of
from sb3_ndqn.envs.state.fingerprints import are_equal, fingerprint

_PLAIN = int, float, str, tuple, FunctionType, type(None)
_GENERATOR = {"_np_random", "_np_random_seed"}  # Gymnasium fills them at the first draw
# All of their attributes are state, but for their arguments.
_TALLYING = Monitor, PassiveEnvChecker, RecordEpisodeStatistics, VecMonitor, VecNormalize


class Build(NamedTuple):
    """How a layer stood when `learn` began."""

    fingerprints: StateDict  # those of `gym.make`'s arguments have a "=" after their name
    changed_by_reset: list[str]

    @classmethod
    def around_reset(cls, before: StateDict, after: StateDict) -> "Build":
        """Describe a layer by its fingerprints before and after the first reset."""
        return cls(before, [name for name in before if before[name] != after.get(name)])


class Restored(NamedTuple):
    """How a restore went. The lists name the attributes that the program has built otherwise than the run did."""

    edited: list[str]  # these have the program's values
    overruled: list[str]  # these have the snapshot's
    obstacle: str | None = None


def warn_of_differences(results: list[Restored]) -> None:
    if edited := sorted({name for result in results for name in result.edited}):
        warnings.warn(
            f"The program has changed {', '.join(edited)} since the run began, and the run goes on with the change. "
            "If it is a random draw, seed it so that a resume finds the same env.",
            stacklevel=1,
        )
    if overruled := sorted({name for result in results for name in result.overruled}):
        warnings.warn(
            f"The program has built {', '.join(overruled)} otherwise than at the run's start, and the run goes on with "
            "the snapshot's. That is right for a random draw. If it is an edit, choose another snapshot folder.",
            stacklevel=1,
        )


class Stack:
    """The layers of an env. Of those that are `self_saving`, only the plain arguments are looked at."""

    def __init__(self, layers: Sequence[object], self_saving: Sequence[object] = ()) -> None:
        self._layers = [*layers, *self_saving]
        self._self_saving = self_saving

    def fingerprints(self) -> list[StateDict]:
        """Return the fingerprints of each layer's attributes, and of the arguments that `gym.make` gave it."""
        return [
            {name: fingerprint(value, self._layers) for name, value in self._watched(layer).items()}
            for layer in self._layers
        ]

    def load_keeping_edits(
        self, load: Callable[[], None], then: list[Build], now: list[Build], found: Restored
    ) -> None:
        """Call `load`, put the program's edits back, and add them to `found`. `then` is of the snapshot's run."""
        before = [self._watched(layer) for layer in self._layers]
        try:
            load()
        finally:  # a load that failed halfway must not undo edits either
            if len(then) == len(now):
                for layer, built, old, new in zip(self._layers, before, then, now, strict=True):
                    played = {*old.changed_by_reset, *new.changed_by_reset}
                    self._keep_edits(layer, built, old.fingerprints, new.fingerprints, played, found)
                    self._keep_equal_objects(layer, built)

    def _keep_equal_objects(self, layer: object, built: StateDict) -> None:
        """Prefer the program's own object to an equal copy, as a callback may be about to change it."""
        for name in built.keys() & vars(layer).keys():
            if are_equal(built[name], vars(layer)[name], self._layers):
                vars(layer)[name] = built[name]

    def _keep_edits(
        self, owner: object, built: StateDict, then: Any, now: Any, played: Collection[str], found: Restored
    ) -> None:
        loaded, arguments = vars(owner), _arguments_of(owner)
        edited = {name for name in then.keys() | now.keys() if name.endswith("=") and then.get(name) != now.get(name)}
        known = built.keys() & loaded.keys() & then.keys() & (now.keys() - _GENERATOR)
        differing = {name for name in known if then[name] != now[name]}
        unchanged = {name for name in differing if fingerprint(loaded[name], self._layers) == then[name]} - {*played}
        for name in differing:
            is_plain, is_argument = isinstance(built[name], _PLAIN), name in arguments
            is_resized = isinstance(built[name], deque) and built[name].maxlen != getattr(loaded[name], "maxlen", None)
            if is_resized or (is_plain and is_argument) or (name in unchanged and (is_plain or is_argument)):
                edited.add(name)
        found.edited.extend(f"{type(owner).__name__}.{name.rstrip('=')}" for name in edited)
        is_built_otherwise = any(name in arguments or name.endswith("=") for name in edited)
        applied = edited | unchanged if is_built_otherwise else edited
        loaded.update({name: built[name] for name in applied & differing})
        for name in differing - applied:
            if loaded[name] is built[name]:  # as a logger is, or what could not be loaded
                continue
            if type(loaded[name]) is type(built[name]) and isinstance(then[name], dict) and isinstance(now[name], dict):
                # It is a helper object, which may hold settings beside its state.
                played_parts = now[name] if name in played else ()
                self._keep_edits(loaded[name], dict(vars(built[name])), then[name], now[name], played_parts, found)
            elif name not in played:
                found.overruled.append(f"{type(owner).__name__}.{name}")

    def _watched(self, layer: object) -> StateDict:
        attributes = attributes_of(layer)
        if isinstance(layer, _TALLYING) or any(layer is each for each in self._self_saving):
            names = attributes.keys() & _parameters_of(layer)
            attributes = {name: attributes[name] for name in names if isinstance(attributes[name], _PLAIN)}
        return attributes | {f"{name}=": value for name, value in _made_with(layer).items()}


def _made_with(layer: object) -> StateDict:
    return getattr(vars(layer).get("spec"), "kwargs", {})


def _arguments_of(owner: object) -> set[str]:
    """Return the attributes that are named after an argument. One that `gym.make` left at None was not given."""
    made_with = _made_with(owner)
    is_made = vars(owner).get("spec") is not None
    return {name for name in _parameters_of(owner) if not is_made or made_with.get(name.lstrip("_")) is not None}


def _parameters_of(owner: object) -> set[str]:
    constructors = [vars(base).get("__init__") for base in type(owner).__mro__]
    names = {name for each in constructors if inspect.isfunction(each) for name in inspect.signature(each).parameters}
    return names | {f"_{name}" for name in names}
