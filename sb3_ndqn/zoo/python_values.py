"""The keys of an entry that stand for Python objects. The entry keeps them as text, so that it can be saved as YAML."""

import inspect
import pickle
from collections.abc import Mapping
from typing import Annotated, Any

from stable_baselines3.common.vec_env import VecNormalize
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_ndqn.aliases import Settings
from sb3_ndqn.config.extensions import imported, is_own
from sb3_ndqn.config.options import OPTIONS
from sb3_ndqn.config.values import Flag, MustBe, Whole, check, reject_unknown
from sb3_ndqn.ndqn import NDQN
from sb3_ndqn.run import auto

_POLICY_KEYS = inspect.signature(DQNPolicy).parameters.keys() - {"observation_space", "action_space", "lr_schedule"}
_NORMALIZE_KEYS = inspect.signature(VecNormalize).parameters.keys() - {"venv"}
_EXAMPLE_CLASSES = {
    "activation_fn": "nn.ReLU",
    "optimizer_class": "th.optim.Adam",
    "features_extractor_class": "my_module.MyExtractor",
    "replay_buffer_class": "HerReplayBuffer",
}
_Widths = Annotated[list[Whole], MustBe("a list of layer widths, as in [64, 64]")]


def with_objects(entry: Settings) -> Settings:
    """The entry with its text evaluated. Raises a ValueError that names the key, where SB3 would fail on a type."""
    found = dict(entry)
    for key in ("policy_kwargs", "replay_buffer_kwargs", "monitor_kwargs"):
        if key in entry:
            found[key] = _mapping(key, _evaluated(key, entry[key], entry))
    if "replay_buffer_class" in entry:
        found["replay_buffer_class"] = _class("replay_buffer_class", entry["replay_buffer_class"])
    if "normalize" in entry:
        found["normalize"] = _normalize(entry)
    if found.get("policy_kwargs"):
        found |= _policy_settings(found)
    return found


def with_code_as_text(value: Any) -> Any:
    """Describe in words what has no import path, such as a lambda. The Zoo's `enjoy` could not read a file with it."""
    if isinstance(value, dict):
        return {key: with_code_as_text(item) for key, item in value.items()}
    if isinstance(value, list):
        return [with_code_as_text(item) for item in value]
    try:
        pickle.dumps(value)
    except (pickle.PicklingError, AttributeError, TypeError):
        return repr(value)
    return value


def check_names(entry: Settings) -> None:
    """Refuse a policy, wrapper, callback or class of the user's that the run would not find."""
    if not (isinstance(policy := entry["policy"], str | type) and (_is_stock(policy) or is_own(policy))):
        names = ", ".join([*NDQN.policy_aliases, auto.NAME])
        raise ValueError(f"policy must be one of {names}, or the import path of a class. Got {policy!r}.")
    for key in ("policy", "head", "torso", "sampler", "loss", "extra_loss"):
        option = entry.get(key)
        if is_own(kind := option.get("kind") if isinstance(option, Mapping) else option):
            imported(key, kind)
    for key in ("env_wrapper", "vec_env_wrapper", "callback"):
        items = entry.get(key, [])
        for item in items if isinstance(items, list) else [items]:
            _check_class_with_arguments(key, item)
    _mapping("env_kwargs", entry.get("env_kwargs"))


def _check_class_with_arguments(key: str, item: object) -> None:
    pairs = list(item.items()) if isinstance(item, dict) else [(item, {})]
    if len(pairs) != 1 or not isinstance(pairs[0][1], Mapping) or isinstance(pairs[0][0], int | float | tuple | None):
        raise ValueError(
            f"Each {key} must be an import path, alone or with a colon and its arguments indented further below it. "
            f"Got {item!r}."
        )
    imported(key, pairs[0][0])


def _policy_settings(entry: Settings) -> Settings:
    kwargs, is_stock = dict(entry["policy_kwargs"]), _is_stock(entry.get("policy"))
    for key in kwargs.keys() & _EXAMPLE_CLASSES.keys():
        if is_stock or is_own(kwargs[key]):
            kwargs[key] = _class(key, kwargs[key])
    if not is_stock:  # only the user's policy knows what it takes
        return {"policy_kwargs": kwargs}

    head = _quantile_head(entry, kwargs.pop("n_quantiles")) if "n_quantiles" in kwargs else {}
    if misplaced := sorted(kwargs.keys() & {*OPTIONS, "policy", "n_timesteps", "n_envs"}):
        raise ValueError(f"{misplaced[0]} belongs beside policy_kwargs, not in it. Check its indentation.")
    reject_unknown(kwargs, _POLICY_KEYS, "policy_kwargs")
    if kwargs.get("net_arch") is not None:
        kwargs["net_arch"] = check(_Widths, "net_arch", _evaluated("net_arch", kwargs["net_arch"], entry))
    if "normalize_images" in kwargs:
        check(Flag, "normalize_images", kwargs["normalize_images"])
    for key in kwargs.keys() & {"optimizer_kwargs", "features_extractor_kwargs"}:
        kwargs[key] = _mapping(key, _evaluated(key, kwargs[key], entry))
    return {"policy_kwargs": kwargs} | head


def _quantile_head(entry: Settings, quantiles: object) -> Settings:
    """QR-DQN's entries give their policy `n_quantiles`. A head that says more, or is of another kind, prevails."""
    is_open = entry.get("head", "qr") in ("qr", {"kind": "qr"})
    return {"head": {"kind": "qr", "quantiles": quantiles}} if is_open else {}


def _normalize(entry: Settings) -> bool | Settings:
    given = entry["normalize"]
    is_word = isinstance(given, str) and given.lower() in ("true", "false")
    value = given.lower() == "true" if is_word else _evaluated("normalize", given, entry)
    if not isinstance(value, dict):
        return check(Annotated[Flag, MustBe("true, false, or a dict of VecNormalize's arguments")], "normalize", value)
    reject_unknown(value, _NORMALIZE_KEYS, "normalize")
    for key in value.keys() & {"training", "norm_obs", "norm_reward"}:
        check(Flag, f"The {key} of normalize", value[key])
    return value


def _class(key: str, value: object) -> object:
    """From itself, from one of the names that the Zoo knows, such as `nn.ReLU`, or from its import path."""
    found = value
    if isinstance(value, str):
        is_path = all(part.isidentifier() for part in value.replace(":", ".", 1).split("."))
        if not is_path or value.partition(".")[0] in ("None", *_zoo_names()):
            found = _evaluated(key, value, {})
        elif is_own(value):
            found = imported(key, value)
    if not callable(found) and not (found is None and key == "replay_buffer_class"):
        raise ValueError(f"{key} must be a class, as in {_EXAMPLE_CLASSES[key]}. Got {value!r}.")
    return found


def _mapping(key: str, value: object) -> object:
    if value is not None and not isinstance(value, Mapping):
        raise ValueError(f"{key} must be a mapping, as in {{name: value}}, with a space after a colon. Got {value!r}.")
    return value


def _evaluated(key: str, value: object, entry: Settings) -> Any:
    """Text is Python, which sees the names that it would in the Zoo."""
    if not isinstance(value, str):
        return value
    try:
        return eval(value, _zoo_names() | {"hyperparams": entry})
    except Exception as error:
        raise ValueError(f"{key} is {value!r}, which fails as Python with {type(error).__name__}: {error}") from error


def _zoo_names() -> Settings:
    from rl_zoo3 import exp_manager  # the Zoo imports this module while it loads

    return vars(exp_manager)


def _is_stock(policy: object) -> bool:
    return policy in (auto.NAME, *NDQN.policy_aliases, *NDQN.policy_aliases.values())
