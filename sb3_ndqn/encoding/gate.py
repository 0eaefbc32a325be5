"""The allow-list: the one place where a name or a pickle from a file becomes a class, a function or an object."""

import importlib
import importlib.util
import os
import sys
from collections import OrderedDict, deque
from collections.abc import Iterator
from enum import Enum
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_ndqn.config.extensions import is_own
from sb3_ndqn.encoding.references import Reference, present_path

Kinds = tuple[type, ...]

LAYERS: Kinds = (th.nn.Module,)  # the classes that may stand among settings, as an activation does
SCHEDULES = {
    "sb3_ndqn.run.auto:Decay",
    "stable_baselines3.common.utils:ConstantSchedule",
    "stable_baselines3.common.utils:FloatSchedule",
    "stable_baselines3.common.utils:LinearSchedule",
    "rl_zoo3.utils:SimpleLinearSchedule",
}
_DATA_CLASSES = (spaces.Space, ReplayBuffer)  # their instances, and the schedules, are built from attributes alone
_HARMLESS = {
    *(f"builtins:{name}" for name in ("bool", "int", "float")),
    *(f"numpy:{np.dtype(code).type.__name__}" for code in "?bhilqBHILQefd"),
    *(f"torch:{name}" for name, value in vars(th).items() if isinstance(value, th.dtype)),
    "rl_zoo3.utils:flatten_dict_observations",
}
PROGRAMS = ("__main__", "__mp_main__")  # each program has a module of its own under these names


class RefusedError(ValueError):
    """Something in a file is not on the allow-list, or cannot be found. The message names it, as a noun."""


class Gate:
    """Lets the values of one file in. Unless the file is trusted, they may only name classes of the expected kind."""

    def __init__(self, source: object, trust: bool) -> None:
        """`source` is the file's path, or the open file."""
        self.name = str(source)
        self.trust = trust
        self._path = Path(source).resolve() if isinstance(source, str | os.PathLike) else None

    def admit(self, value: Any, kinds: Kinds = ()) -> Any:
        """Replace each `Reference` in a value by what it stands for. Classes must be subclasses of one of `kinds`."""
        kind = type(value)
        if kind in (dict, OrderedDict):
            return kind((self.admit(key, kinds), self.admit(item, kinds)) for key, item in value.items())
        if kind in (list, tuple, set, frozenset):
            return kind(self.admit(item, kinds) for item in value)
        if kind is deque:
            return deque(self.admit(list(value), kinds), value.maxlen)
        return self._built(value, kinds) if kind is Reference else value

    def admit_option(self, option: Any, kinds: Kinds) -> Any:
        """Admit an option that takes a class or its import path, alone or as the "kind" of a dict of its settings."""
        if isinstance(option, dict):
            return {
                name: self.admit_option(item, kinds) if name == "kind" else self.admit(item, LAYERS)
                for name, item in option.items()
            }
        if isinstance(option, str) and is_own(option):  # the model will follow the path itself
            self.find(option, kinds)
            return present_path(option)
        return self.admit(option, kinds)

    def find(self, path: str, kinds: Kinds) -> Any:
        """Find what an import path names, among what is installed or what the running program defines."""
        path = present_path(path if ":" in path else ":".join(path.rsplit(".", 1)))
        is_free = self.trust or path in _HARMLESS or path in SCHEDULES
        if is_free or kinds:
            found = self._look_up(path, kinds)
            if is_free or (isinstance(found, type) and issubclass(found, kinds)):
                return found
        raise _not_allowed(path)

    def import_module(self, name: str) -> ModuleType:
        """Import a module that the file names, unless that would start a program or run what came with the file."""
        if name not in sys.modules and not self.trust:
            package = name.partition(".")[0]
            is_program = any(part.startswith("__") or not part.isidentifier() for part in name.split("."))
            if is_program or package in sys.stdlib_module_names or self._holds_the_file(package):
                raise RefusedError(f"the module {name}, which could run code")
        return importlib.import_module(name)

    def explained(self, error: RefusedError, place: str, remedy: str) -> ValueError:
        """Word a refusal for users. `place` is where in the file the object is, and `remedy` a way to do without."""
        trusting = "" if self.trust else " Or, if you trust the file, pass trust=True (--trust for the ndqn command)."
        return ValueError(f"{self.name} has, as {place}, {error}. {remedy}{trusting}")

    def _built(self, reference: Reference, kinds: Kinds) -> Any:
        path, content = reference.path, reference.content
        if self.trust and reference.pickled is not None:
            try:
                return reference.pickled.run()
            except (ImportError, AttributeError) as error:
                raise RefusedError(f"{reference}, which cannot be unpickled ({error})") from error
        if reference.form == "import":
            return self.find(path, kinds)
        if reference.form in ("enum", "enum_name"):
            members = self._class(path, (Enum,))
            return members(self.admit(content)) if reference.form == "enum" else members[content]
        if reference.form == "named_tuple" and hasattr(found := self._class(path, (tuple,)), "_fields"):
            return tuple.__new__(found, self.admit(list(content), kinds))
        if reference.form == "object":
            return self._object(self.find(path, _DATA_CLASSES), self.admit(content))
        raise _not_allowed(path)

    def _class(self, path: str, kinds: Kinds) -> Any:
        """Find a class that must be of those kinds even in a trusted file."""
        found = self.find(path, kinds)
        if not (isinstance(found, type) and issubclass(found, kinds)):
            raise _not_allowed(path)
        return found

    def _object(self, kind: Any, attributes: dict[str, Any]) -> object:
        if not isinstance(kind, type) or not isinstance(attributes, dict):
            raise _not_allowed(str(kind))
        made = kind.__new__(kind)  # type: ignore[call-overload]
        if attributes and hasattr(kind, "__setstate__"):
            made.__setstate__(attributes)
        elif attributes:
            vars(made).update(attributes)
        return made

    def _look_up(self, path: str, kinds: Kinds) -> Any:
        module, _, name = path.partition(":")
        try:
            found: Any = self.import_module(module)
            for part in name.split("."):
                found = getattr(found if isinstance(found, ModuleType | type) else None, part)  # so no property runs
        except (ImportError, AttributeError) as error:
            if (found := _defined_by_program(module, name, kinds)) is None:
                raise RefusedError(f"{module}.{name}, which cannot be found ({error})") from error
        return found

    def _holds_the_file(self, package: str) -> bool:
        """Tell whether the file lies in that package. Any folder passes for one, also a downloaded folder."""
        if self._path is None or package in sys.modules or (spec := importlib.util.find_spec(package)) is None:
            return False
        folders = spec.submodule_search_locations or ()
        return any(self._path.is_relative_to(Path(folder).resolve()) for folder in folders)


def _defined_by_program(module: str, name: str, kinds: Kinds) -> type | None:
    """Find a class that was defined in a function, or in a script that this program has imported as a module."""
    wanted = name.rpartition(".")[2]
    namesakes = [each for kind in kinds for each in _subclasses(kind) if each.__name__ == wanted]
    at_home = [each for each in namesakes if f"{each.__module__}.{each.__qualname__}".startswith(f"{module}.")]
    if at_home:
        return at_home[-1]  # the newest, where a function or a notebook's cell has run again
    return namesakes[0] if module in PROGRAMS and len(set(namesakes)) == 1 else None


def _subclasses(kind: type) -> Iterator[type]:
    children: list[type] = type.__subclasses__(kind)
    for each in children:
        yield each
        yield from _subclasses(each)


def _not_allowed(path: str) -> RefusedError:
    return RefusedError(f"{path.replace(':', '.')}, which could run code")
