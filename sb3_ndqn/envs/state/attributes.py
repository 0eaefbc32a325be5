"""The state of a stack of wrappers, kept as the attributes of each layer."""

import io
from collections.abc import Sequence
from contextlib import suppress

import cloudpickle

from sb3_ndqn.aliases import StateDict
from sb3_ndqn.encoding.references import MovedUnpickler

# Links, open files and windows belong to the process. The rest describes how the layer was built.
_NOT_STATE = {
    *("env", "venv", "envs", "ale", "class_attributes", "results_writer", "t_start"),
    *("observation_space", "_observation_space", "spec", "_cached_spec", "_saved_kwargs", "ndqn_layout"),
    *("reset", "step_wait"),  # as `attach_masks` sets them
}
_GYMNASIUM_DISPLAY = {"screen", "clock", "surf", "window", "window_surface"}
_VALUES = int, float, str, bytes, tuple, type(None)


def attributes_of(layer: object) -> StateDict:
    """Return the attributes of an env or a wrapper that may hold its state."""
    skipped = _NOT_STATE | _GYMNASIUM_DISPLAY if type(layer).__module__.startswith("gymnasium.") else _NOT_STATE
    return {name: value for name, value in vars(layer).items() if name not in skipped}


def dump_attributes(layers: Sequence[object], shared: Sequence[object]) -> bytes:
    """Pickle the layers' attributes. A reference to one of the `shared` objects stays a reference."""
    return _dumps((_names(shared), [attributes_of(layer) for layer in layers]), shared)


def dump_what_pickles(
    layers: Sequence[object], shared: Sequence[object], links: Sequence[object] = ()
) -> tuple[bytes, str | None]:
    """Do as `dump_attributes` does, but leave out the attributes that fail. The second result names those.

    :param links: Live objects further in, of which a wrapper must not get a copy. Attributes that are one are skipped.
    """
    linked = {id(link) for link in links if not isinstance(link, _VALUES)}
    states = [{name: own for name, own in attributes_of(layer).items() if id(own) not in linked} for layer in layers]
    with suppress(Exception):
        return _dumps((_names(shared), states), shared), None
    failures = []
    for layer, state in zip(layers, states, strict=True):
        for name in list(state):
            try:
                _dumps(state[name], shared)
            except Exception as error:  # pickling a user's object can raise anything
                failures.append(f"{type(layer).__name__}.{name} cannot be saved ({error})")
                del state[name]
    return _dumps((_names(shared), states), shared), ", and ".join(failures) or None


def load_attributes(layers: Sequence[object], shared: Sequence[object], data: bytes) -> None:
    """Give the layers the attributes that were dumped. `data` may lack those of the innermost layer."""

    class Unpickler(MovedUnpickler):
        def persistent_load(self, position: int) -> object:
            if position >= len(shared):
                raise ValueError(f"the env had more layers than {_names(shared)}")
            return shared[position]

    names, states = Unpickler(io.BytesIO(data)).load()
    if names != _names(shared):
        raise ValueError(f"the env was built as {names}, and is now {_names(shared)}")
    for layer, state in zip(layers, states, strict=False):
        vars(layer).update(state)


def _dumps(value: object, shared: Sequence[object]) -> bytes:
    positions = {id(item): position for position, item in enumerate(shared)}

    class Pickler(cloudpickle.Pickler):
        def persistent_id(self, item: object) -> int | None:
            return positions.get(id(item))

    file = io.BytesIO()
    Pickler(file).dump(value)
    return file.getvalue()


def _names(layers: Sequence[object]) -> list[str]:
    return [type(layer).__name__ for layer in layers]
