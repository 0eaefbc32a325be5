"""Which of a model's attributes may name which code, and what becomes of code that only training needs."""

import inspect
from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass
from typing import Any

from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.policies import BasePolicy

from sb3_ndqn.aliases import Settings, StateDict
from sb3_ndqn.config.extensions import is_own
from sb3_ndqn.config.options import NETWORK_OPTIONS
from sb3_ndqn.encoding.gate import LAYERS, Gate, Kinds, RefusedError
from sb3_ndqn.encoding.references import Reference
from sb3_ndqn.policies import admit_policy_argument
from sb3_ndqn.replay.samplers import Sampler

_FUNCTION_OPTIONS = ("loss", "extra_loss", "learning_rate")  # a function is of no kind that could be checked
_KINDS: dict[str, Kinds] = {"policy_class": (BasePolicy,), "replay_buffer_class": (ReplayBuffer,)}
# The settings that only training needs, each with a value under which a model can be built to predict.
_IDLE: Settings = {"learning_rate": 0.0, "loss": "huber", "extra_loss": None, "sampler": None, "action_noise": None}
_IDLE_BUFFER: Settings = {"replay_buffer_class": None, "replay_buffer_kwargs": {}}
_OPTIMIZER_KEYS = ("optimizer_class", "optimizer_kwargs")
OPTIMIZER = "policy.optimizer"


@dataclass
class Withheld:
    """A saved setting that was not let in. The model cannot train until it is replaced, and saves it as it came."""

    saved: Any
    message: str
    optimizer_state: StateDict | None = None


def admit_attributes(
    saved: StateDict, gate: Gate, model_class: type, has_env: bool
) -> tuple[StateDict, dict[str, Withheld]]:
    """Turn the references among a model's attributes into classes and objects, and also return what was withheld."""
    attributes: StateDict = {}
    reasons: dict[str, object] = {}
    for key, value in saved.items():
        try:
            _require_own_place(key, value, gate, model_class)
            attributes[key] = _admitted(key, value, gate)
        except RefusedError as error:
            remedy = f"Pass your own to NDQN.load, as custom_objects={{{key!r}: ...}}."
            reasons[key] = refusal = gate.explained(error, f"its {key}", remedy)
            try:
                attributes[key] = _idle_value(key, value, gate)
            except (KeyError, RefusedError):
                raise refusal from error
    buffer_class = attributes.get("replay_buffer_class")
    if not has_env and isinstance(buffer_class, type) and issubclass(buffer_class, HerReplayBuffer):
        reasons["replay_buffer_class"] = "its HerReplayBuffer needs an env. Load it with env=."
    if reason := reasons.get("replay_buffer_class") or reasons.get("replay_buffer_kwargs"):  # they only work together
        for key in _IDLE_BUFFER.keys() & saved.keys():
            attributes[key] = _idle_value(key, saved[key], gate)
            reasons[key] = reason
    return attributes, {
        key: Withheld(saved[key], f"This model can predict, but not train: {reason}") for key, reason in reasons.items()
    }


def _require_own_place(key: str, value: object, gate: Gate, model_class: type) -> None:
    """Refuse an attribute that would hide a method, and an env's id, whose module Gymnasium would import."""
    is_method = inspect.isroutine(getattr(model_class, key, None))
    if not gate.trust and (is_method or (key == "env" and isinstance(value, str))):
        raise RefusedError(f"{value!r:.100}, which could run code")


def _admitted(key: str, value: Any, gate: Gate) -> Any:
    if key == "_parts":
        return {name: _admitted_part(name, state, gate) for name, state in value.items()}
    if key == "policy_kwargs" and isinstance(value, dict):
        return {name: admit_policy_argument(name, item, gate) for name, item in value.items()}
    if key in NETWORK_OPTIONS:
        return admit_policy_argument(key, value, gate)
    if key == "sampler":
        return gate.admit_option(value, (Sampler,))
    if key in _FUNCTION_OPTIONS:
        is_path = key != "learning_rate" and isinstance(value, str)
        return gate.admit_option(value, ()) if is_path else gate.admit(value)
    return gate.admit(value, _KINDS.get(key, LAYERS))


def _admitted_part(name: str, state: StateDict, gate: Gate) -> StateDict:
    if name == "record":  # it is checked when the env is built, which a model that only predicts may never ask for
        return state
    admitted = gate.admit(state)
    if name == "choices":  # its choices become the model's settings
        admitted["chosen"] = {key: _admitted(key, value, gate) for key, value in state["chosen"].items()}
    return admitted


def _idle_value(key: str, saved: Any, gate: Gate) -> Any:
    """Return what stands in for a setting. Raise a KeyError or a RefusedError if `predict` needs the saved one."""
    if key == "policy_kwargs" and isinstance(saved, dict):
        return _admitted(key, {name: item for name, item in saved.items() if name not in _OPTIMIZER_KEYS}, gate)
    return copy((_IDLE | _IDLE_BUFFER)[key])


def names_code(option: object) -> bool:
    """Say whether an option, as it was saved or as it is given, is a class or a function of the user's."""
    kind = option.get("kind") if isinstance(option, Mapping) else option
    return is_own(kind) or isinstance(kind, Reference)
