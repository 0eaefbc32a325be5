"""Finding, cleaning and checking a run's hyperparameters."""

import inspect
import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, WrapValidator
from stable_baselines3.common.atari_wrappers import AtariWrapper
from typing_extensions import TypedDict

from sb3_ndqn.aliases import Settings
from sb3_ndqn.callbacks.snapshots import SnapshotRule
from sb3_ndqn.callbacks.stop_when_solved import StopRule
from sb3_ndqn.callbacks.training_mean import MeanRule
from sb3_ndqn.config import options as settings
from sb3_ndqn.config.values import (
    OR_OFF,
    Flag,
    Group,
    Handler,
    Range,
    StepBudget,
    Whole,
    check,
    reject_unknown,
)
from sb3_ndqn.envs.episode_cap import Cap
from sb3_ndqn.ndqn import NDQN
from sb3_ndqn.zoo.python_values import check_names, with_objects

Entry = Settings  # the settings of a run, as in one of the Zoo's YAML files
_PACKAGE = Path(__file__).parents[1]
# A wheel has the folder inside the package. An editable install runs from the checkout, where it lies beside it.
SHIPPED = _PACKAGE / "hyperparams" if (_PACKAGE / "hyperparams").is_dir() else _PACKAGE.parent / "hyperparams"

_EXPONENT_FORM = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+")
_ZOO_KEYS = {
    *("n_timesteps", "n_envs", "frame_stack", "normalize", "callback"),
    *("env_wrapper", "vec_env_wrapper", "env_kwargs", "monitor_kwargs"),
}
_SET_BY_FLAGS = {
    "env": "--env",
    "seed": "--seed",
    "device": "--device",
    "verbose": "--verbose",
    "tensorboard_log": "-tb",
}


def _score_or_settings(required: Entry) -> BeforeValidator:
    return BeforeValidator(lambda value: required | value if isinstance(value, dict) else {"score": value})


def _name_or_flag(value: object, flag: Handler) -> object:
    is_name = isinstance(value, str) and value.lower() not in ("true", "false")
    return value if is_name else value is not None and flag(value)


class _RunKeys(TypedDict):
    """The keys that we check, besides NDQN's options."""

    stats_window_size: Whole | None
    optimize_memory_usage: Flag | None
    auto_settings: Flag
    trust: Flag
    n_timesteps: StepBudget
    n_envs: Annotated[int, Range(1, 4096)]
    frame_stack: Annotated[int, Range(1, 1024)]
    native_atari: Flag | None
    stop_when_solved: Annotated[StopRule, Group(), _score_or_settings({"score": None}), OR_OFF]
    stop_at_mean: Annotated[MeanRule, Group(), _score_or_settings({}), OR_OFF]
    eval_freq: Annotated[int, Range(-1)] | None
    episode_cap: Annotated[Cap, Group(), OR_OFF]
    episode_log: Annotated[Flag, WrapValidator(_name_or_flag)]
    control_file: Annotated[Flag, WrapValidator(_name_or_flag)]
    snapshots: Annotated[SnapshotRule, Group(switch=True)]


KEYS = {*_ZOO_KEYS, *_RunKeys.__annotations__, *inspect.signature(NDQN).parameters} - {"_init_setup_model"}


def find_config(name: str | None) -> str:
    """What `-conf` names: the user's own file or module, or else a shipped file, such as `fast`."""
    if name is None:
        return str(SHIPPED / "ndqn.yml")
    shipped = SHIPPED / f"{name.removesuffix('.yml')}.yml"
    return str(shipped) if not Path(name).is_file() and shipped.is_file() else name


def clean(entry: Entry) -> Entry:
    """The entry with its numbers as numbers. Raises ValueError for anything that could not train."""
    reject_unknown_keys(entry)
    # The Zoo's `enjoy` fails on a null frame_stack or vec_env_wrapper.
    entry = {key: with_numbers(value) for key, value in entry.items() if not (value is None and key in _ZOO_KEYS)}
    for key in ("policy", "n_timesteps"):
        if entry.get(key) is None:
            raise ValueError(f"The hyperparameters lack {key}. Give it a value in the entry for this env.")
    check_names(entry)
    objects = with_objects(entry)
    if isinstance(objects.get("normalize"), bool):  # the Zoo's `enjoy` would take "False" for true
        entry["normalize"] = objects["normalize"]
    if "head" in objects:
        entry["head"] = objects["head"]

    rate = entry.get("learning_rate")
    is_linear = isinstance(rate, str) and rate.startswith("lin_")
    checked = settings.checked(entry | {"learning_rate": str(rate).removeprefix("lin_")} if is_linear else entry)
    entry |= {key: value for key, value in checked.items() if type(value) is int}
    if isinstance(entry.get("gamma"), str):  # the Zoo hands it to VecNormalize too, which takes no quoted number
        entry["gamma"] = checked["gamma"]
    if isinstance(rate, str) and not is_linear:  # the Zoo would take a quoted number for a schedule
        entry["learning_rate"] = checked["learning_rate"]
    entry |= {key: check(kind, key, entry[key]) for key, kind in _RunKeys.__annotations__.items() if key in entry}
    if entry.get("native_atari") and (atari_wrapper_kwargs(entry) is None or len(env_wrappers(entry)) > 1):
        raise ValueError(
            "native_atari stands in for SB3's AtariWrapper, which must be the only env_wrapper. "
            "To use other wrappers, set native_atari to false."
        )
    return entry


def reject_unknown_keys(entry: Entry) -> None:
    for key, flag in _SET_BY_FLAGS.items():
        if key in entry:
            raise ValueError(f"The Zoo sets {key} itself. Remove it from the hyperparameters, and use {flag}.")
    reject_unknown(entry, KEYS - _SET_BY_FLAGS.keys(), "ndqn")


def refuse_replaced_decay(entry: Entry, given: Entry) -> None:
    """Refuse those of DQN's settings for the decay that the `epsilon` of the checked entry would override."""
    if entry.get("epsilon") is None or entry["epsilon"] is False or "epsilon" in given:
        return
    is_lll = settings.checked({"exploration": entry.get("exploration", "epsilon")})["exploration"]["kind"] == "lll"
    keys = {"exploration_initial_eps", "exploration_final_eps"} | (set() if is_lll else {"exploration_fraction"})
    if idle := sorted(keys & given.keys()):
        raise ValueError(
            f"The entry's epsilon replaces {' and '.join(idle)}. Change epsilon instead, "
            "or add epsilon:None to -params."
        )


def atari_wrapper_kwargs(entry: Entry) -> Entry | None:
    """The arguments that the entry gives SB3's AtariWrapper, or None if it does not use it."""
    for wrapper in env_wrappers(entry):
        name, kwargs = next(iter(wrapper.items())) if isinstance(wrapper, dict) else (wrapper, {})
        if name in (AtariWrapper, f"{AtariWrapper.__module__}.{AtariWrapper.__name__}"):
            return kwargs
    return None


def env_wrappers(entry: Entry) -> list[object]:
    wrappers = entry.get("env_wrapper", [])
    return wrappers if isinstance(wrappers, list) else [wrappers]


def with_numbers(value: Any) -> Any:
    """YAML reads `1e-4` and `1.5e5` as text, at any depth."""
    if isinstance(value, dict):
        return {key: with_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [with_numbers(item) for item in value]
    if isinstance(value, str) and _EXPONENT_FORM.fullmatch(value):
        return float(value)
    return value
