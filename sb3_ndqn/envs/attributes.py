"""The state of a stack of wrappers, kept as the attributes of each layer."""

import io
import pickle
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import cloudpickle

from sb3_ndqn.common.aliases import StateDict

# Links, open files and windows belong to the process. Observation spaces and specs are large, and constant.
_NOT_STATE = {
    *("env", "venv", "envs", "ale", "class_attributes", "results_writer", "t_start"),
    *("observation_space", "_observation_space", "spec", "_cached_spec"),
}
_GYMNASIUM_DISPLAY = {"screen", "clock", "surf", "window", "window_surface"}


def dump_attributes(layers: Sequence[object], shared: Sequence[object]) -> bytes:
    """A reference to one of the `shared` objects is kept as a reference, and not as a copy."""
    positions = {id(item): position for position, item in enumerate(shared)}

    class Pickler(cloudpickle.Pickler):
        def persistent_id(self, item: object) -> int | None:
            return positions.get(id(item))

    file = io.BytesIO()
    Pickler(file).dump((_names(shared), [_attributes(layer) for layer in layers]))
    return file.getvalue()


def load_attributes(layers: Sequence[object], shared: Sequence[object], data: bytes) -> None:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, position: int) -> object:
            return shared[position]

    names, states = Unpickler(io.BytesIO(data)).load()
    if names != _names(shared):
        raise ValueError(f"the env was built as {names}, and is now {_names(shared)}")
    for layer, state in zip(layers, states, strict=True):
        vars(layer).update(state)


def _attributes(layer: object) -> StateDict:
    skipped = _NOT_STATE | _GYMNASIUM_DISPLAY if type(layer).__module__.startswith("gymnasium.") else _NOT_STATE
    return {name: value for name, value in vars(layer).items() if name not in skipped}


def _names(layers: Sequence[object]) -> list[str]:
    return [type(layer).__name__ for layer in layers]


def dump_monitors(layers: list[Any]) -> list[StateDict]:
    """The rows of each Monitor file, as building the env again empties the file."""
    return [
        {"text": _read_text(writer.file_handler.name), "seconds": time.time() - layer.t_start}
        for layer, writer in _monitors(layers)
    ]


def load_monitors(layers: list[Any], states: list[StateDict]) -> None:
    for (layer, writer), state in zip(_monitors(layers), states, strict=False):
        layer.t_start = time.time() - state["seconds"]  # the time of later rows leaves out the pause
        writer.file_handler.seek(0)
        writer.file_handler.truncate()
        writer.file_handler.write(state["text"])
        writer.file_handler.flush()


def _monitors(layers: list[Any]) -> list[tuple[Any, Any]]:
    return [
        (layer, writer)
        for layer in layers
        for writer in vars(layer).get("results_writers", [vars(layer).get("results_writer")])
        if writer is not None
    ]


def _read_text(path: str) -> str:
    with suppress(FileNotFoundError), open(path, newline="") as file:  # deleting a log must not end the run
        return file.read()
    return ""
