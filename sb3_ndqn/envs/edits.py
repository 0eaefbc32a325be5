"""Keeping the edits of an env's settings through a resume, while its state comes from the snapshot.

A snapshot holds whole attributes, and the fingerprints that they had when `learn` began. Where the resuming program
built an attribute otherwise, that is an edit, unless the attribute is state or was drawn at random.
"""

import inspect
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from sb3_ndqn.common.aliases import StateDict
from sb3_ndqn.envs.attributes import attributes_of
from sb3_ndqn.envs.fingerprints import are_equal, fingerprint
from sb3_ndqn.envs.source_hints import drawn_names, names_filled_from_arguments, played_names

_SCALARS = int, float, str, type(None)


class Builds(NamedTuple):
    """What `Stack.fingerprints` gave in the run that took the snapshot, and in this one."""

    then: list[StateDict] | None  # None if the snapshot does not say
    now: list[StateDict]
    drawn_by_the_program: Collection[str]


class Stack:
    """The layers of an env.

    :param layers: Those whose attributes are saved
    :param self_saving: Those that save themselves. Only their plain arguments are looked at.
    """

    def __init__(self, layers: Sequence[object], self_saving: Sequence[object] = ()) -> None:
        self._layers = [*layers, *self_saving]
        self._count = len(layers)

    def fingerprints(self) -> list[StateDict]:
        """Return the fingerprints of each layer's attributes, and of the arguments that `gym.make` gave it."""
        return [
            {name: self._fingerprint(value) for name, value in (_made_with(layer) | attributes).items()}
            for layer, attributes in zip(self._layers, self._attributes(), strict=True)
        ]

    @contextmanager
    def keeping_edits(self, builds: Builds) -> Iterator[list[str]]:
        """Load the snapshot inside this. Afterwards the edits stand again, and the list has their names."""
        edits: list[str] = []
        attributes = self._attributes()
        try:
            yield edits
        finally:
            if builds.then is not None and len(builds.then) == len(builds.now):
                for layer, built, then, now in zip(self._layers, attributes, builds.then, builds.now, strict=True):
                    if then != now and any(vars(layer).get(name) is not value for name, value in built.items()):
                        edits += self._keep_edits(layer, built, then, now, builds.drawn_by_the_program)
                    self._keep_shared_objects(layer, built)

    def _keep_edits(
        self, layer: object, built: StateDict, then: StateDict, now: StateDict, known_draws: Collection[str]
    ) -> list[str]:
        """Put the edited attributes back as they were `built`. Returns their names."""
        loaded, differing = vars(layer), _differing(then, now)
        arguments = _arguments_of(layer)
        given = arguments | names_filled_from_arguments(type(layer))
        # What comes from an argument is a setting, unless it is an object or an array in which the run keeps state.
        holders = {name for name in differing if _are_of_one_class(then.get(name), now.get(name))}
        holders |= {name for name in differing - arguments if _are_of_one_shape(loaded.get(name), built.get(name))}
        state = {name for name in (differing - given) | holders if self._is_state(layer, name, then)}
        constant = {name.lstrip("_") for name in now.keys() - differing}
        drawn = differing & drawn_names(self._kinds, known_draws, constant)
        edited = differing - state - drawn
        if drawn - state and not any(name in given or isinstance(built.get(name), _SCALARS) for name in edited):
            edited = set()  # they are tables that were computed from the draw
        loaded.update({name: built[name] for name in edited & built.keys()})
        names = [f"{type(layer).__name__}.{name}" for name in sorted(edited & arguments or edited)]
        for name in sorted(state - drawn):
            names += self._keep_inner_edits(loaded.get(name), built.get(name), then.get(name), now.get(name))
        return names

    def _keep_inner_edits(self, loaded: object, built: object, then: Any, now: Any) -> list[str]:
        """Put the edited attributes back into a helper object whose others are state. Returns their names."""
        if not _are_of_one_class(then, now) or type(loaded) is not type(built):
            return []
        differing = _differing(then, now) & vars(built).keys()
        differing -= drawn_names([type(built)], (), constant=now.keys() - differing)
        names = []
        for name in sorted(differing):
            saved, value = vars(loaded).get(name), vars(built)[name]
            if inner := self._keep_inner_edits(saved, value, then.get(name), now[name]):
                names += inner
            elif not isinstance(now[name], dict) and self._is_setting(built, name, saved, then.get(name)):
                vars(loaded)[name] = value
                names.append(f"{type(built).__name__}.{name}")
        return names

    def _is_setting(self, helper: object, name: str, saved: object, then: object) -> bool:
        is_plain_argument = name in _arguments_of(helper) and isinstance(saved, _SCALARS)
        return is_plain_argument or fingerprint(saved, self._layers, depth=0) == then

    def _keep_shared_objects(self, layer: object, built: StateDict) -> None:
        """Prefer the program's own object to an equal copy, as a callback may be about to change it."""
        for name, value in built.items():
            if are_equal(value, vars(layer).get(name), self._layers):
                vars(layer)[name] = value

    def _is_state(self, owner: object, name: str, then: StateDict) -> bool:
        loaded = vars(owner).get(name)
        has_changed = self._fingerprint(loaded) != then.get(name, self._fingerprint(None))
        return name in self._played or (has_changed and not isinstance(loaded, _SCALARS))

    def _attributes(self) -> list[StateDict]:
        saved = [attributes_of(layer) for layer in self._layers[: self._count]]
        return [*saved, *map(_plain_arguments, self._layers[self._count :])]

    def _fingerprint(self, value: object) -> Any:
        return fingerprint(value, self._layers)

    @property
    def _kinds(self) -> list[type]:
        return [type(layer) for layer in self._layers]

    @cached_property
    def _played(self) -> set[str]:
        return played_names(self._kinds)


def _are_of_one_class(then: object, now: object) -> bool:
    """Tell whether two fingerprints are both of objects with parts, of the same class."""
    return isinstance(then, dict) and isinstance(now, dict) and then["__class__"] == now["__class__"]


def _are_of_one_shape(first: object, second: object) -> bool:
    return isinstance(first, np.ndarray) and isinstance(second, np.ndarray) and first.shape == second.shape


def _differing(then: StateDict, now: StateDict) -> set[str]:
    return {name for name in then.keys() | now.keys() if then.get(name) != now.get(name)}


def _made_with(layer: object) -> StateDict:
    return getattr(vars(layer).get("spec"), "kwargs", {})


def _arguments_of(owner: object) -> set[str]:
    """The names of the constructor's parameters, and of private attributes that are called after them."""
    constructors = [vars(base).get("__init__") for base in type(owner).__mro__]
    names = {name for each in constructors if inspect.isfunction(each) for name in inspect.signature(each).parameters}
    return {prefix + name for name in names | _made_with(owner).keys() for prefix in ("", "_")}


def _plain_arguments(layer: object) -> StateDict:
    arguments = _arguments_of(layer)
    return {name: own for name, own in attributes_of(layer).items() if name in arguments and isinstance(own, _SCALARS)}
