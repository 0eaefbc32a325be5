"""An entry holds the settings of one Zoo run. This module declares its keys and checks their values."""

import inspect
from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, WrapValidator
from stable_baselines3.common.atari_wrappers import AtariWrapper

from sb3_ndqn.aliases import Settings
from sb3_ndqn.callbacks.snapshots import SnapshotRule
from sb3_ndqn.callbacks.stop_when_solved import StopRule
from sb3_ndqn.callbacks.training_mean import MeanRule
from sb3_ndqn.config.options import checked
from sb3_ndqn.config.values import OR_OFF, Flag, Group, Handler, MustBe, Range, StepBudget, Whole, check, reject_unknown
from sb3_ndqn.envs.adapters.episode_cap import Cap
from sb3_ndqn.ndqn import NDQN
from sb3_ndqn.zoo.python_values import CLASS_LISTS, Normalization, check_imports, classes_in, with_objects

Entry = Settings
_FLAGS = {"env": "--env", "seed": "--seed", "device": "--device", "verbose": "--verbose", "tensorboard_log": "-tb"}


def _file_name_or_flag(value: object, flag: Handler) -> object:
    is_name = isinstance(value, str) and value.lower() not in ("true", "false")
    return value if is_name else value is not None and flag(value)


def _score_or_settings(required: Settings) -> BeforeValidator:
    return BeforeValidator(lambda value: required | value if isinstance(value, dict) else {"score": value})


class OwnKeys(BaseModel, defer_build=True):
    """The keys that this package adds to an entry. Neither the Zoo nor NDQN gets them."""

    auto_settings: Flag = False
    trust: Flag = False
    native_atari: Annotated[Flag | Literal["auto"], MustBe("true, false or auto")] | None = False
    atari_workers: Whole | None = None
    episode_cap: Annotated[Cap, Group(), OR_OFF] | None = None
    stop_when_solved: Annotated[StopRule, Group(), _score_or_settings({"score": None}), OR_OFF] | None = None
    stop_at_mean: Annotated[MeanRule, Group(), _score_or_settings({}), OR_OFF] | None = None
    eval_freq: Annotated[int, Range(-1)] | None = None
    episode_log: Annotated[Flag, WrapValidator(_file_name_or_flag)] = True
    control_file: Annotated[Flag, WrapValidator(_file_name_or_flag)] = True
    snapshots: Annotated[SnapshotRule, Group(switch=True)] = SnapshotRule()


class _InheritedKeys(BaseModel, defer_build=True):
    """The keys of the Zoo and of SB3 that hold plain values."""

    n_timesteps: StepBudget
    n_envs: Annotated[int, Range(1, 4096)]
    frame_stack: Annotated[int, Range(1, 1024)]
    normalize: Normalization
    env_kwargs: Annotated[Settings, MustBe("a mapping, as in {name: value}, with a space after a colon")]
    stats_window_size: Whole
    optimize_memory_usage: Flag


_TYPES = OwnKeys.__annotations__ | _InheritedKeys.__annotations__
_NEVER_NULL = {*_InheritedKeys.__annotations__, *CLASS_LISTS, "monitor_kwargs", "policy"}  # `enjoy` would fail on it
KEYS = {*_TYPES, *_NEVER_NULL, *inspect.signature(NDQN).parameters} - {"_init_setup_model"}


def clean(given: Entry) -> Entry:
    """Return the entry with its plain values in their proper types, or raise a ValueError if it could not train."""
    reject_unknown_keys(given)
    entry = {key: value for key, value in given.items() if value is not None or key not in _NEVER_NULL}
    for key in ("policy", "n_timesteps"):
        if key not in entry:
            raise ValueError(f"The hyperparameters lack {key}. Give it a value in the entry for this env.")
    entry |= {key: check(kind, key, entry[key]) for key, kind in _TYPES.items() if key in entry}
    check_imports(entry)
    options = with_objects(entry)
    if "head" in options:  # it may come from the policy's n_quantiles
        entry["head"] = options["head"]
    if str(options.get("learning_rate")).startswith("lin_"):  # the Zoo's way to write a linear schedule
        checked({"learning_rate": options.pop("learning_rate").removeprefix("lin_")})
    # The Zoo reads some options itself, and takes no quoted number.
    entry |= {key: value for key, value in checked(options).items() if type(value) in (int, float)}
    if entry.get("native_atari") is True and not has_only_atari_wrapper(entry):
        raise ValueError(
            "native_atari stands in for SB3's AtariWrapper, which must be the only env_wrapper. "
            "To use other wrappers, set native_atari to false."
        )
    return entry


def has_only_atari_wrapper(entry: Entry) -> bool:
    return [wrapper for wrapper, _ in classes_in(entry, "env_wrapper")] == [AtariWrapper]


def reject_unknown_keys(entry: Entry) -> None:
    for key in _FLAGS.keys() & entry.keys():
        raise ValueError(f"The Zoo sets {key} itself. Remove it from the hyperparameters, and use {_FLAGS[key]}.")
    reject_unknown(entry, KEYS - _FLAGS.keys(), "ndqn")


def refuse_replaced_decay(entry: Entry, given: Entry) -> None:
    """Refuse those of DQN's settings for the decay that the `epsilon` of the checked entry would override."""
    if entry.get("epsilon") is None or entry["epsilon"] is False or "epsilon" in given:
        return
    replaced = {"exploration_initial_eps", "exploration_final_eps"} | idle_decay_settings(entry)
    if idle := " and ".join(sorted(replaced & given.keys())):
        raise ValueError(f"The entry's epsilon replaces {idle}. Change epsilon, or add epsilon:None to -params.")


def idle_decay_settings(entry: Entry) -> set[str]:
    """Return those of DQN's settings for the decay of ε that have no effect in this entry."""
    if checked({"exploration": entry.get("exploration", "epsilon")})["exploration"]["kind"] == "lll":
        return {"exploration_final_eps"}  # its temperature falls over exploration_fraction
    return set() if entry.get("epsilon") is None else {"exploration_final_eps", "exploration_fraction"}
