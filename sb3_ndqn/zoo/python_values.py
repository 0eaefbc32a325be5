"""The keys of an entry that stand for Python objects. The entry keeps them as text, so that it can be saved as YAML."""

import pickle
import re
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, InstanceOf, StrictStr, ValidationError, WrapValidator
from stable_baselines3.common.callbacks import BaseCallback
from typing_extensions import TypedDict

from sb3_ndqn.aliases import Settings
from sb3_ndqn.config.extensions import imported, is_own, is_own_option
from sb3_ndqn.config.options import OPTIONS
from sb3_ndqn.config.values import Count, Flag, Fraction, Group, Handler, MustBe, Range, Whole, broken, check
from sb3_ndqn.ndqn import NDQN
from sb3_ndqn.run import auto

POLICY_NAMES = (*NDQN.policy_aliases, auto.NAME)
CLASS_LISTS = ("env_wrapper", "vec_env_wrapper", "callback")


def _evaluated(text: str) -> object:
    """Evaluate Python with the names that the Zoo knows, such as `nn`. Any other dotted name is an import path."""
    from rl_zoo3 import exp_manager  # the Zoo imports this module while it loads

    names = vars(exp_manager) | {"true": True, "false": False}
    is_path = re.fullmatch(r"\w+([.:]\w+)+", text) and text.partition(".")[0] not in names
    return imported("The entry", text) if is_path else eval(text, names)


def _may_be_text(rule: str) -> WrapValidator:
    """Make a validator that evaluates text first, and reports any fault as this rule."""

    def validate(value: object, handler: Handler) -> object:
        try:
            return handler(_evaluated(value) if isinstance(value, str) else value)
        except ValidationError:
            raise broken(rule) from None
        except Exception as error:
            raise broken(f"{rule}, but as Python it fails with {error!r}") from error

    return WrapValidator(validate)


def _as_pairs(given: object) -> list[tuple[object, object]]:
    items = given if isinstance(given, list) else [given]
    return [next(iter(item.items())) if isinstance(item, dict) and len(item) == 1 else (item, {}) for item in items]


_Class = Annotated[Callable, _may_be_text("a class, as in nn.ReLU or my_module.MyClass")]
_Arguments = Annotated[Settings | None, _may_be_text("a mapping, as in {name: value}, with a space after a colon")]
_Bound = Annotated[float, Range(0, may_be_infinite=True)]
ClassList = Annotated[
    list[tuple[StrictStr | Callable | InstanceOf[BaseCallback], Settings]],
    BeforeValidator(_as_pairs),
    MustBe("paths like module.Name, each alone or with a colon and its arguments, in braces or indented further"),
]


class _NormalizerArguments(TypedDict, total=False):
    training: Flag
    norm_obs: Flag
    norm_reward: Flag
    clip_obs: _Bound
    clip_reward: _Bound
    gamma: Fraction
    epsilon: _Bound
    norm_obs_keys: Any


class _PolicyArguments(TypedDict, total=False):
    net_arch: Annotated[list[Whole] | None, _may_be_text("a list of layer widths, as in [64, 64]")]
    activation_fn: _Class
    features_extractor_class: _Class
    features_extractor_kwargs: _Arguments
    normalize_images: Flag
    optimizer_class: _Class
    optimizer_kwargs: _Arguments
    n_quantiles: Count  # as in QR-DQN's entries


class _ObjectKeys(TypedDict):
    policy_kwargs: _Arguments
    replay_buffer_class: Annotated[Callable | None, _may_be_text("a class, as in HerReplayBuffer")]
    replay_buffer_kwargs: _Arguments
    monitor_kwargs: _Arguments


def _normalization(value: bool | Settings) -> bool | Settings:
    return value and (value is True or check(Annotated[_NormalizerArguments, Group()], "normalize", value))


Normalization = Annotated[
    Flag | Settings, _may_be_text("true, false, or a dict of VecNormalize's arguments"), AfterValidator(_normalization)
]


def with_objects(entry: Settings) -> Settings:
    """Return the entry with its text evaluated. A ValueError names the key where SB3 would fail on a type."""
    entry = entry | {
        key: check(kind, key, entry[key]) for key, kind in _ObjectKeys.__annotations__.items() if key in entry
    }
    if not (kwargs := entry.get("policy_kwargs")):
        return entry
    if entry["policy"] not in (*POLICY_NAMES, *NDQN.policy_aliases.values()):  # only that policy knows what it takes
        paths = [key for key, kind in _PolicyArguments.__annotations__.items() if kind is _Class]
        classes = {key: check(_Class, key, kwargs[key]) for key in paths if is_own(kwargs.get(key))}
        return entry | {"policy_kwargs": kwargs | classes}
    for key in kwargs.keys() & {*OPTIONS, "policy", "n_timesteps", "n_envs"}:
        raise ValueError(f"{key} belongs beside policy_kwargs, not in it. Check its indentation.")
    kwargs = check(Annotated[_PolicyArguments, Group()], "policy_kwargs", kwargs)
    quantiles = kwargs.pop("n_quantiles", None)
    if quantiles and entry.get("head", "qr") in ("qr", {"kind": "qr"}):  # a head that says more prevails
        entry["head"] = {"kind": "qr", "quantiles": quantiles}
    return entry | {"policy_kwargs": kwargs}


def classes_in(entry: Settings, key: str) -> list[tuple[Any, Settings]]:
    """Import the wrappers or the callbacks that an entry lists under `key`, and return each with its arguments."""
    return [(imported(key, path), arguments) for path, arguments in check(ClassList, key, entry.get(key, []))]


def check_imports(entry: Settings) -> None:
    """Refuse a policy, wrapper, callback or other class of the user's that the run would not find."""
    if (policy := entry["policy"]) not in POLICY_NAMES and not is_own(policy):
        raise ValueError(f"policy must be one of {', '.join(POLICY_NAMES)}, or a class's import path. Got {policy!r}.")
    for key in ("policy", "head", "torso", "sampler", "loss", "extra_loss"):
        if is_own_option(option := entry.get(key)):
            imported(key, option["kind"] if isinstance(option, dict) else option)
    for key in CLASS_LISTS:
        classes_in(entry, key)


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
