"""NDQN's raw arguments in, checked and typed settings out."""

import math
from collections.abc import Mapping
from typing import Any

from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.type_aliases import TrainFreq

from sb3_ndqn.checks import COUNT, FRACTION, Check, Number, flag, of_kind, one_of, optional, switch
from sb3_ndqn.common.actions import UnsupportedEnvError
from sb3_ndqn.common.schedules import points
from sb3_ndqn.common.spaces import by_key, image_keys
from sb3_ndqn.networks.layers import ACTIVATIONS, INITS, NORMS

_POSITIVE = Number(0, above_low=True)


def _learning_rate(name: str, value: Any) -> Any:
    if callable(value):
        Number(0)(f"{name} at the start of its schedule", float(value(1.0)))
        return value
    if isinstance(value, Mapping | list | tuple):
        return points(Number(0))(name, value)
    return Number(0)(name, value)  # the Zoo loads models to watch with a rate of 0


def _train_freq(name: str, value: Any) -> tuple[int, str]:
    if isinstance(value, TrainFreq):
        value = (value.frequency, value.unit.value)
    count, unit = value if isinstance(value, tuple | list) and len(value) == 2 else (value, "step")
    if isinstance(count, str) and count.isdigit():  # SB3 refuses this too
        raise ValueError(f"{name} must be a whole number, without quotes. Got {count!r}.")
    return COUNT(name, count), one_of("step", "episode")(f"The unit of {name}", getattr(unit, "value", unit))


def _convs(name: str, value: Any) -> list[list[int]]:
    if not isinstance(value, list | tuple) or not all(isinstance(c, list | tuple) and len(c) == 3 for c in value):
        raise ValueError(f"{name} must be a list of [channels, kernel, stride]. Got {value!r}.")
    return [[Number(1, 4096, whole=True)(name, size) for size in conv] for conv in value]


_LAYERS = {"norm": (None, one_of(*NORMS)), "activation": (None, one_of(*ACTIVATIONS)), "init": (None, one_of(*INITS))}
_PLAIN_TORSO = _LAYERS | {"convs": (None, _convs)}
_named_torso = of_kind(
    nature=_PLAIN_TORSO,
    data_efficient=_PLAIN_TORSO,
    compact=_PLAIN_TORSO | {"features_dim": (None, Number(1, 65_536, whole=True))},
    impala=_LAYERS | {"width": (None, Number(0, 16, above_low=True)), "pool": (None, Number(1, 64, whole=True))},
)
_ATOMS = Number(1, 1000, whole=True)
_named_head = of_kind(
    scalar={},
    c51={
        "atoms": (51, Number(2, 1000, whole=True)),
        "v_min": (-10.0, Number(-1e30, 1e30)),
        "v_max": (10.0, Number(-1e30, 1e30)),
    },
    qr={"quantiles": (200, _ATOMS)},
    iqn={"quantiles": (8, _ATOMS), "acting_quantiles": (32, _ATOMS), "cosines": (64, _ATOMS)},
)


def _head(name: str, value: Any) -> dict[str, Any]:
    head = _named_head(name, value)
    if head["kind"] == "c51" and head["v_min"] >= head["v_max"]:
        raise ValueError(f"The v_min of {name} must be below its v_max. Got {head['v_min']} and {head['v_max']}.")
    return head


_MAX_HEADS = 256
_ensemble_settings = switch(
    heads=(10, Number(2, _MAX_HEADS, whole=True)),
    mask_probability=(0.5, Number(0, 1, above_low=True)),
    prior_scale=(0.0, Number(0)),
    shared=(True, flag),
)
_BINS = {"bins": (16, Number(1, 10**6, whole=True))}
_BETA = {"beta": (0.05, _POSITIVE)}
_E_VALUES = _BINS | {"gamma": (0.9, Number(0, 0.999)), "learning_rate": (0.1, Number(0, 0.999, above_low=True))}
_TEMPERATURES = {"temperature": (1.0, Number(0)), "final_temperature": (0.01, Number(0))}


def _ensemble(name: str, value: Any) -> Any:
    if isinstance(value, Mapping):
        return _ensemble_settings(name, value)
    heads = Number(1, _MAX_HEADS, whole=True)(name, value)
    return 1 if heads == 1 else _ensemble_settings(name, {"heads": heads})


CHECKS: dict[str, Check] = {
    "learning_rate": _learning_rate,
    "buffer_size": Number(1, 10**10, whole=True),
    "learning_starts": Number(0, whole=True),
    "batch_size": Number(1, 2**20, whole=True),
    "tau": Number(0, 1, above_low=True),
    "gamma": FRACTION,
    "train_freq": _train_freq,
    "gradient_steps": Number(-1, whole=True),
    "n_steps": Number(1, 1000, whole=True),
    "target_update_interval": COUNT,
    "exploration_fraction": Number(0),
    "exploration_initial_eps": FRACTION,
    "exploration_final_eps": FRACTION,
    "max_grad_norm": Number(0, above_low=True, may_be_infinite=True),
    "double": flag,
    "dueling": flag,
    "loss": one_of("huber", "mse"),
    "huber_delta": _POSITIVE,
    "precision": one_of("auto", "fp32", "bf16"),
    "exploration_repeat": Number(1, 10**6, whole=True),
    "parallel": flag,
    "compile": flag,
    "torso": optional(_named_torso),
    "downscale": Number(1, 16, whole=True),
    "center_frames": flag,
    "head": _head,
    "noisy": switch(sigma=(0.5, _POSITIVE)),
    "prioritized": switch(
        alpha=(0.6, FRACTION), beta=(0.4, FRACTION), final_beta=(1.0, FRACTION), epsilon=(1e-6, _POSITIVE)
    ),
    "munchausen": switch(tau=(0.03, Number(1e-6)), alpha=(0.9, FRACTION), clip=(-1.0, Number(-math.inf, 0))),
    "augment": switch(shift=(4, COUNT)),
    "ensemble": _ensemble,
    "bonus": optional(of_kind(counts=_BETA | _BINS, e_values=_BETA | _E_VALUES)),
    "exploration": of_kind(epsilon={}, lll=_TEMPERATURES | _E_VALUES),
    "epsilon": optional(points(FRACTION)),
    "reward_scale": _POSITIVE,
    "reward_clip": optional(_POSITIVE),
}

# The options that shape the network, with the values that leave it as SB3's.
NETWORK_OPTIONS: dict[str, Any] = {
    "dueling": False,
    "torso": None,
    "downscale": 1,
    "center_frames": False,
    "head": {"kind": "scalar"},
    "noisy": False,
    "ensemble": 1,
}


def checked(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `arguments` that are options, each in its proper type."""
    settings = {name: check(name, arguments[name]) for name, check in CHECKS.items() if name in arguments}
    if settings.get("loss") == "mse" and settings.get("head", NETWORK_OPTIONS["head"]) != NETWORK_OPTIONS["head"]:
        raise ValueError(
            f"loss='mse' is for the scalar head: the {settings['head']['kind']} head has a loss of its own. "
            "Set loss='huber', which is the default."
        )
    if settings.get("noisy") and settings.get("ensemble", 1) != 1 and not settings["ensemble"]["shared"]:
        raise ValueError("noisy needs the heads of ensemble to share their hidden layers. Drop noisy, or set shared.")
    if settings.get("exploration", {}).get("kind") == "lll" and settings.get("exploration_repeat", 1) > 1:
        raise ValueError("exploration_repeat holds random actions, and exploration='lll' takes none. Drop one of them.")
    return settings


def check_image_options(model: Any) -> None:
    space, factor = model.observation_space, model.downscale
    for name, is_on in (("downscale", factor > 1), ("center_frames", model.center_frames)):
        if is_on and not is_image_space(space):
            raise ValueError(f"{name} needs uint8 images, but the observations are {space}. Leave it out.")
    if factor > 1 and any(side % factor for side in space.shape[1:]):
        raise ValueError(f"downscale={factor} must divide the height and width of {space.shape} images.")
    for shape in (by_key(space)[key].shape for key in image_keys(space)):
        if model.augment and shape[2] < min(shape[:2]):  # SB3 moves the channels of uint8 images only
            raise ValueError(
                f"augment needs channels first, but the observations have shape {shape}. Transpose them in the env, "
                "or make them uint8 from 0 to 255."
            )
    if model.augment:
        sides = [side // factor for key in image_keys(space) for side in by_key(space)[key].shape[1:]]
        if not sides:
            raise ValueError(f"augment shifts images, but the observations are {space}. Leave it out.")
        if model.augment["shift"] >= min(sides):
            raise ValueError(f"The shift of augment must be below {min(sides)}, the shortest side of the images.")


def check_env_count(model: Any) -> None:
    """Kept apart from the other checks, as a model that is loaded only to predict need not pass it."""
    if model.n_envs > model.buffer_size:
        raise ValueError(f"buffer_size={model.buffer_size} cannot hold one step of {model.n_envs} envs. Raise it.")
    if model.n_envs > 1 and model.train_freq.unit.value == "episode":
        raise UnsupportedEnvError(f"A train_freq in episodes needs one env, not {model.n_envs}. Give it in steps.")
