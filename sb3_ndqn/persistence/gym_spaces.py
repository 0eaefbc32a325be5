"""The spaces in zips from SB3 before 2.0, which pickled those of OpenAI Gym. They are read without that package."""

import io
import pickle
from typing import Any, ClassVar

from gymnasium import spaces


class _Stub:
    """Takes the place of one of Gym's objects, or of a random generator, whose pickles NumPy has since changed."""

    kind: ClassVar[str]

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.startswith(("gym.", "numpy.random")):
            return _stub_class(name)
        return super().find_class(module, name)


def _stub_class(name: str) -> type[_Stub]:
    # Gym 0.22 to 0.25 rebuild their generator through a static method.
    return type(name, (_Stub,), {"kind": name, "_generator_ctor": _Stub})


def read_gym_space(pickled: bytes) -> spaces.Space:
    return _converted(_Unpickler(io.BytesIO(pickled)).load())


def _converted(space: _Stub) -> spaces.Space:
    state = space.state
    match space.kind:
        case "Box":
            return spaces.Box(state["low"], state["high"], dtype=state["dtype"])
        case "Discrete":
            return spaces.Discrete(state["n"], start=state.get("start", 0))
        case "MultiDiscrete":
            return spaces.MultiDiscrete(state["nvec"])
        case "MultiBinary":
            return spaces.MultiBinary(state["n"])
        case "Dict":
            return spaces.Dict([(key, _converted(part)) for key, part in state["spaces"].items()])
    raise ValueError(
        f"The model has a {space.kind} space of OpenAI Gym, which cannot be converted. Pass your env's in its place: "
        "custom_objects={'observation_space': env.observation_space, 'action_space': env.action_space}."
    )
