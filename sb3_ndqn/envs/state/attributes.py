"""The state of a stack of wrappers, kept as the attributes of each layer."""

import io
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import cloudpickle
from stable_baselines3.common.vec_env import VecEnv

from sb3_ndqn.aliases import StateDict
from sb3_ndqn.encoding.references import MovedUnpickler

# Links, open files and windows belong to the process. The rest describes how the layer was built.
_NOT_STATE = {
    *("env", "venv", "envs", "ale", "class_attributes", "results_writer", "t_start"),
    *("observation_space", "_observation_space", "spec", "_cached_spec", "_saved_kwargs", "ndqn_layout"),
    *("reset", "step_wait"),  # as `prepare_to_play` sets them
}
_GYMNASIUM_DISPLAY = {"screen", "clock", "surf", "window", "window_surface"}
_VALUES = int, float, str, bytes, tuple, type(None)


def saves_itself(env: object) -> bool:
    return hasattr(env, "state_dict") and hasattr(env, "load_state_dict")


def attributes_of(layer: object) -> StateDict:
    """Return the attributes of an env or a wrapper that may hold its state."""
    skipped = _NOT_STATE | _GYMNASIUM_DISPLAY if type(layer).__module__.startswith("gymnasium.") else _NOT_STATE
    return {name: value for name, value in vars(layer).items() if name not in skipped}


def dump_attributes(saved: list[Any], layers: list[Any], links: Sequence[object] = ()) -> tuple[bytes, str | None]:
    """Pickle the attributes of the `saved` layers, and name any that cannot be. References to `layers` stay such.

    :param links: Live objects further in, of which a wrapper must not get a copy. Attributes that are one are skipped.
    """
    linked = {id(link) for link in links if not isinstance(link, _VALUES)}
    states = [{name: own for name, own in attributes_of(layer).items() if id(own) not in linked} for layer in saved]
    with suppress(Exception):
        return _dumps((_names(layers), states), layers), None
    failures = []
    for layer, state in zip(saved, states, strict=True):
        for name in list(state):
            try:
                _dumps(state[name], layers)
            except Exception as error:  # pickling a user's object can raise anything
                failures.append(f"{type(layer).__name__}.{name} cannot be saved ({error})")
                del state[name]
    return _dumps((_names(layers), states), layers), ", and ".join(failures) or None


def load_attributes(layers: list[Any], data: bytes) -> None:
    """Give the layers the attributes that were dumped. `data` may lack those of the innermost layer."""
    unpickler: Any = MovedUnpickler(io.BytesIO(data))
    unpickler.persistent_load = dict(enumerate(layers)).get  # a layer that is gone fails the check of names
    names, states = unpickler.load()
    if names != _names(layers):
        raise ValueError(f"the env was built as {names}, and is now {_names(layers)}")
    for layer, state in zip(layers, states, strict=False):
        vars(layer).update(state)


def _dumps(value: object, layers: list[Any]) -> bytes:
    positions = {id(layer): position for position, layer in enumerate(layers)}
    pickler: Any = cloudpickle.Pickler(file := io.BytesIO())
    pickler.persistent_id = lambda item: positions.get(id(item))
    pickler.dump(value)
    return file.getvalue()


def _names(layers: list[Any]) -> list[str]:
    """Name the layers but for the base of a vector env, as the same envs may go on in another kind."""
    return [type(layer).__name__ for layer in (layers[:-1] if isinstance(layers[-1], VecEnv) else layers)]
