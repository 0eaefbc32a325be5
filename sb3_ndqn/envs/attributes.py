"""The state of a stack of wrappers, kept as the attributes of each layer."""

import io
import pickle
import time
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import cloudpickle

from sb3_ndqn.common.aliases import StateDict
from sb3_ndqn.common.log_failures import forgive

# Links, open files and windows belong to the process. Observation spaces and specs are large, and constant.
_NOT_STATE = {
    *("env", "venv", "envs", "ale", "class_attributes", "results_writer", "t_start"),
    *("observation_space", "_observation_space", "spec", "_cached_spec", "ndqn_layout"),
    *("reset", "step_wait"),  # as `attach_masks` sets them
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
        {"path": (path := writer.file_handler.name), "text": _read_text(path), "seconds": time.time() - layer.t_start}
        for layer, writer in _monitors(layers)
    ]


def reread_monitors(states: list[StateDict], seconds_later: float) -> list[StateDict]:
    """Bring what `dump_monitors` gave up to date, without the envs."""
    return [
        state | {"text": _read_text(state["path"]), "seconds": state["seconds"] + seconds_later} for state in states
    ]


def forgive_writers(layers: list[Any]) -> None:
    for _, writer in _monitors(layers):
        forgive(writer, writer.file_handler.name, "write_row", "close")


def load_monitors(layers: list[Any], states: list[StateDict]) -> None:
    for (layer, writer), state in zip(_monitors(layers), states, strict=False):
        layer.t_start = time.time() - state["seconds"]  # the time of later rows leaves out the pause
        # If someone deleted the file, or saved it as what SB3 cannot read, the new one keeps its header.
        if state["text"].startswith("#{"):
            writer.file_handler.seek(0)
            writer.file_handler.truncate()
            writer.file_handler.write(state["text"].rstrip("\r\n") + "\r\n")
            writer.file_handler.flush()
        elif state["text"]:
            _set_aside(writer.file_handler.name, state["text"])


def _set_aside(path: str, text: str) -> None:
    with open(f"{path}.old", "a", newline="", encoding="utf-8") as file:
        file.write(text)
    warnings.warn(f"{path} was saved in a form that SB3 cannot read. Its rows are kept in {file.name}.", stacklevel=1)


def _monitors(layers: list[Any]) -> list[tuple[Any, Any]]:
    return [
        (layer, writer)
        for layer in layers
        for writer in vars(layer).get("results_writers", [vars(layer).get("results_writer")])
        if writer is not None
    ]


def _read_text(path: str) -> str:
    # Deleting a log, or saving it from an editor, must not cost the run its snapshots.
    with suppress(OSError), open(path, newline="", encoding="utf-8-sig", errors="replace") as file:
        return file.read()
    return ""
