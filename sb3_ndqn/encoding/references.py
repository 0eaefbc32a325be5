"""What a reader returns in place of a class, a function or an object. Only a `Gate` makes the real thing of it."""

import io
import pickle
import re
from dataclasses import dataclass
from functools import reduce
from operator import getitem
from typing import IO, Any, Literal, NamedTuple

# Modules and classes that files of earlier releases name, with their present names.
_MOVED = {
    "sb3_ndqn.exploration": "sb3_ndqn.acting",
    "sb3_ndqn.learning.heads": "sb3_ndqn.networks.heads",
    "sb3_ndqn.envs.masks:_ArrayWithMasks": "sb3_ndqn.common.masks:ArrayWithMasks",
    "sb3_ndqn.envs.masks:_DictWithMasks": "sb3_ndqn.common.masks:DictWithMasks",
    "sb3_ndqn.replay.samplers:UniformSampler": "sb3_ndqn.replay.samplers:Sampler",
    "sb3_ndqn.replay.samplers.UniformSampler": "sb3_ndqn.replay.samplers.Sampler",
}
_MOVED_START = re.compile(f"^({'|'.join(map(re.escape, _MOVED))})(?=$|[.:])")


class Pickled(NamedTuple):
    """A pickle, and the keys and indices that lead from its value to the part that is meant."""

    content: bytes
    route: tuple[Any, ...] = ()

    def run(self) -> Any:
        """Unpickle it, which runs whatever code it holds."""
        return reduce(getitem, self.route, unpickle(self.content))


@dataclass(frozen=True, eq=False, repr=False)
class Reference:
    """A value that needs code. Its `form` says what `path` and `content` are.

    - "import": the class or function of that import path.
    - "enum": the member of that class whose value is `content`.
    - "enum_name": the member whose name is `content`.
    - "named_tuple": an instance of that class with the items in `content`.
    - "object": an instance of that class with the attributes in `content`.
    - "pickle": nothing but `pickled` can build it, and `path` only serves to name it in messages.
    """

    form: Literal["import", "enum", "enum_name", "named_tuple", "object", "pickle"]
    path: str
    content: Any = None
    pickled: Pickled | None = None

    def __repr__(self) -> str:
        return self.path.replace(":", ".")


def present_path(path: str) -> str:
    """Translate an import path that an earlier release recorded."""
    return _MOVED_START.sub(lambda match: _MOVED[match[0]], path)


def unpickle(source: bytes | IO[bytes]) -> Any:
    """Load a trusted pickle, which may name modules that have moved since. It runs whatever code the pickle holds."""
    return MovedUnpickler(io.BytesIO(source) if isinstance(source, bytes) else source).load()


class MovedUnpickler(pickle.Unpickler):
    """Python's own unpickler, with the present names of what has moved."""

    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(*present_path(f"{module}:{name}").split(":"))
