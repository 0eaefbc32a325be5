"""Keeping the edits of an env's settings through a resume, while its state comes from the snapshot.

A snapshot holds whole attributes, and a `Build` that says how they stood when `learn` began. The rules for an attribute
that the resuming program builds otherwise are in docs/resuming.md, under "Editing the program before a resume".
"""

import inspect
from collections import deque
from collections.abc import Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any, NamedTuple, TypedDict

import torch as th
from gymnasium.wrappers import PassiveEnvChecker, RecordEpisodeStatistics
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecMonitor, VecNormalize

from sb3_ndqn.aliases import StateDict
from sb3_ndqn.envs.state.attributes import attributes_of
from sb3_ndqn.envs.state.fingerprints import DRAWN, UNKNOWN, fingerprint

_PLAIN = int, float, str, tuple, FunctionType, type(None)
_NO_HELPERS = (*DRAWN, ModuleType, dict, list, tuple, th.Tensor)
# All of their attributes are state, but for their arguments.
_TALLYING = Monitor, PassiveEnvChecker, RecordEpisodeStatistics, VecMonitor, VecNormalize


class Build(TypedDict):
    """How a stack of layers stood when `learn` began. A path reads as in "2 TimeLimit._max_episode_steps"."""

    fingerprints: dict[str, str]  # by path. That of an argument of `gym.make` ends in "=".
    played: list[str] | None  # the paths that the first reset changed, which hold an earlier episode's state


class Attribute(NamedTuple):
    owner: object  # a layer, or a helper object inside one
    name: str
    value: Any


class EditKeeper:
    """Notes the attributes of an env's layers, to put the edited ones back once a snapshot has been loaded over them.

    Of the `opaque` layers, whose attributes no snapshot holds, only the plain arguments are looked at.
    """

    def __init__(self, layers: list[Any], opaque: list[Any]) -> None:
        self._layers = [*layers, *opaque]
        self._opaque = opaque
        self._built = self._attributes()

    def fingerprints(self) -> dict[str, str]:
        return {path: fingerprint(each.value, self._layers) for path, each in self._built.items()}

    def put_back(self, then: Build, now: Build) -> tuple[set[str], set[str]]:
        """Return the paths that have the program's values again, and those in which the snapshot overrules it."""
        built, loaded, old, new = self._built, self._attributes(), then["fingerprints"], now["fingerprints"]
        played = {*(then["played"] or ()), *(now["played"] or ())}
        made_with = {path for path in {*old, *new} if path.endswith("=") and old.get(path) != new.get(path)}
        kept = {path for path in built if path in loaded and not path.endswith("=")}
        differing = {path for path in kept.intersection(old, new) if old[path] != new[path]}
        untouched = {path for path in differing - played if fingerprint(loaded[path].value, self._layers) == old[path]}
        edited = {path for path in differing if _is_edit(built[path], loaded[path].value, path in untouched)}
        # What lies beside an edited argument may be derived from it.
        rebuilt = {path.rpartition(".")[0] for path in made_with | {p for p in edited if _is_argument(built[p])}}
        derived = {path for path in untouched if path.rpartition(".")[0] in rebuilt}
        # The program's own object is preferred to an equal copy, as a callback may be about to change it.
        for path in sorted(kept, reverse=True):  # the parts of a helper come before the helper
            if path in edited | derived or self._are_equal(built[path], loaded[path]):
                vars(loaded[path].owner)[loaded[path].name] = built[path].value
        final = self._attributes()
        lost = {path for path in (differing - played) & final.keys() if _is_replaced(built[path], final[path].value)}
        return edited | made_with, lost

    def _are_equal(self, first: Attribute, second: Attribute) -> bool:
        return fingerprint(first.value, self._layers, ()) == fingerprint(second.value, self._layers, ()) != UNKNOWN

    def _attributes(self) -> dict[str, Attribute]:
        found: dict[str, Attribute] = {}
        for height, layer in enumerate(reversed(self._layers)):
            own = attributes_of(layer)
            if isinstance(layer, _TALLYING) or any(layer is each for each in self._opaque):
                own = {name: own[name] for name in own.keys() & _parameters_of(layer) if isinstance(own[name], _PLAIN)}
            path = f"{height} {type(layer).__name__}"
            found.update(self._walk(path, layer, own))
            found |= {f"{path}.{name}=": Attribute(layer, name, value) for name, value in _made_with(layer).items()}
        return found

    def _walk(self, path: str, owner: object, attributes: Mapping[str, Any]) -> Iterator[tuple[str, Attribute]]:
        for name, value in attributes.items():
            if name.startswith("_np_random"):  # which Gymnasium fills at the first draw
                continue
            yield f"{path}.{name}", Attribute(owner, name, value)
            if path.count(".") < 3 and _is_helper(value) and all(value is not layer for layer in self._layers):
                yield from self._walk(f"{path}.{name}", value, vars(value))


def _is_edit(built: Attribute, loaded: object, is_untouched: bool) -> bool:
    if isinstance(built.value, deque) and built.value.maxlen != getattr(loaded, "maxlen", None):
        return True
    signs = isinstance(built.value, _PLAIN), _is_argument(built)
    return any(signs) if is_untouched else all(signs)


def _is_replaced(built: Attribute, final: object) -> bool:
    """Tell whether the snapshot has put another value there. A helper of the same class is judged by its parts."""
    return final is not built.value and not (_is_helper(final) and type(final) is type(built.value))


def _is_helper(value: object) -> bool:
    """Tell whether the value is an object that may hold settings beside its state."""
    return hasattr(value, "__dict__") and not callable(value) and not isinstance(value, _NO_HELPERS)


def _is_argument(attribute: Attribute) -> bool:
    """Tell whether the attribute is named after an argument. One that `gym.make` left at None was not given."""
    owner, name, _ = attribute
    was_given = vars(owner).get("spec") is None or _made_with(owner).get(name.lstrip("_")) is not None
    return was_given and name in _parameters_of(owner)


def _made_with(layer: object) -> StateDict:
    return getattr(vars(layer).get("spec"), "kwargs", {})


def _parameters_of(owner: object) -> set[str]:
    constructors = [vars(base).get("__init__") for base in type(owner).__mro__]
    names = {name for each in constructors if inspect.isfunction(each) for name in inspect.signature(each).parameters}
    return names | {f"_{name}" for name in names}
