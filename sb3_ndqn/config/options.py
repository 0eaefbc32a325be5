"""NDQN's options: the type, the range and the defaults of each."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any, Literal, NotRequired

from gymnasium import spaces
from pydantic import AfterValidator, Field, PlainValidator, WrapValidator
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.type_aliases import TrainFreq
from typing_extensions import TypedDict

from sb3_ndqn.aliases import Settings
from sb3_ndqn.config.extensions import Kind, is_own
from sb3_ndqn.config.schedules import Points, as_points
from sb3_ndqn.config.values import (
    OR_OFF,
    Count,
    Flag,
    Fraction,
    Group,
    Handler,
    Kinds,
    MustBe,
    NotNegative,
    Positive,
    Range,
    Whole,
    broken,
    check,
    choice,
)
from sb3_ndqn.spaces.actions import UnsupportedEnvError
from sb3_ndqn.spaces.observations import by_key, image_keys

_MAX_HEADS = 256
_MAX_ACTORS = 1024
C51_ENDS = {"v_min": -10.0, "v_max": 10.0}  # for the one that is left out
_Atoms = Annotated[int, Range(1, 1000)]
_Return = Annotated[float, Range(-1e30, 1e30)]
_Size = Annotated[int, Range(1, 4096)]
_Norm = Literal["none", "layer", "spectral"]
_MlpNorm = Literal["layer", "none"]
_Activation = Literal["relu", "prelu"]
_Init = Literal["default", "kaiming", "orthogonal", "xavier"]
_Unit = Literal["step", "episode"]
_Loss = Literal["huber", "mse"]
_Backend = Literal["auto", "native", "torch"]
Precision = Literal["auto", "fp32", "bf16"]


class _NoSettings(TypedDict):
    pass


class _Layers(TypedDict, total=False):
    """Each torso has defaults of its own."""

    norm: Annotated[_Norm, choice(_Norm)]
    activation: Annotated[_Activation, choice(_Activation)]
    init: Annotated[_Init, choice(_Init)]


class _Convs(_Layers, total=False):
    convs: Annotated[
        list[Annotated[list[_Size], Field(min_length=3, max_length=3)]],
        MustBe("a list of [channels, kernel, stride], each from 1 to 4,096"),
    ]


class _Compact(_Convs, total=False):
    features_dim: Annotated[int, Range(1, 65_536)]


class _Impala(_Layers, total=False):
    width: Annotated[float, Range(0, 16, above_low=True)]
    pool: Annotated[int, Range(1, 64)]


class _Mlp(TypedDict, total=False):
    layers: Annotated[list[_Size], Field(min_length=1, max_length=16), MustBe("a list of widths, each from 1 to 4,096")]
    norm: Annotated[_MlpNorm, choice(_MlpNorm)]


class _C51(TypedDict):
    atoms: Annotated[int, Range(2, 1000), Field(51)]
    v_min: NotRequired[_Return]  # with neither end, the range follows the values
    v_max: NotRequired[_Return]


class _QR(TypedDict):
    quantiles: Annotated[_Atoms, Field(200)]


class _IQN(TypedDict):
    quantiles: Annotated[_Atoms, Field(8)]
    acting_quantiles: Annotated[_Atoms, Field(32)]
    cosines: Annotated[_Atoms, Field(64)]


class Noisy(TypedDict):
    sigma: Annotated[Positive, Field(0.5)]


class Prioritized(TypedDict):
    alpha: Annotated[Fraction, Field(0.6)]
    beta: Annotated[Fraction, Field(0.4)]
    final_beta: Annotated[Fraction, Field(1.0)]
    epsilon: Annotated[Positive, Field(1e-6)]


class Munchausen(TypedDict):
    tau: Annotated[float, Range(1e-6), Field(0.03)]
    alpha: Annotated[Fraction, Field(0.9)]
    clip: Annotated[float, Range(-math.inf, 0), Field(-1.0)]


class Augment(TypedDict):
    shift: Annotated[Count, Field(4)]


class Ensemble(TypedDict):
    heads: Annotated[int, Range(2, _MAX_HEADS), Field(10)]
    mask_probability: Annotated[float, Range(0, 1, above_low=True), Field(0.5)]
    prior_scale: Annotated[NotNegative, Field(0.0)]
    shared: Annotated[Flag, Field(True)]


class Recurrent(TypedDict):
    size: Annotated[_Size, Field(64)]
    length: Annotated[int, Range(1, 1000), Field(16)]
    burn_in: Annotated[int, Range(0, 1000), Field(16)]


class Actors(TypedDict):
    count: Annotated[int, Range(1, _MAX_ACTORS)]
    steps: Annotated[int, Range(0, 4096), Field(0)]  # 0 leaves it to `actors_of`
    timeout: Annotated[Positive, Field(60.0)]


class _Binned(TypedDict):
    bins: Annotated[int, Range(1, 10**6), Field(16)]


class _EValues(_Binned):
    gamma: Annotated[float, Range(0, 0.999), Field(0.9)]
    learning_rate: Annotated[float, Range(0, 0.999, above_low=True), Field(0.1)]


class _CountBonus(_Binned):
    beta: Annotated[Positive, Field(0.05)]


class _EValueBonus(_CountBonus, _EValues):
    pass


class _LLL(_EValues):
    temperature: Annotated[NotNegative, Field(1.0)]
    final_temperature: Annotated[NotNegative, Field(0.01)]


def _learning_rate(value: object) -> object:
    if callable(value):
        check(NotNegative, "learning_rate at the start of its schedule", float(value(1.0)))
        return value
    if isinstance(value, Mapping | list | tuple):
        return as_points(NotNegative, "learning_rate", value)
    return check(NotNegative, "learning_rate", value)  # the Zoo loads models to watch with a rate of 0


def _train_freq(value: object) -> tuple[int, str]:
    if isinstance(value, TrainFreq):
        value = (value.frequency, value.unit.value)
    count, unit = value if isinstance(value, tuple | list) and len(value) == 2 else (value, "step")
    if isinstance(count, str) and count.isdigit():  # SB3 refuses this too
        raise broken("a whole number, without quotes")
    unit = check(Annotated[_Unit, choice(_Unit)], "The unit of train_freq", getattr(unit, "value", unit))
    return check(Count, "train_freq", count), unit


def _ensemble(value: object, settings: Handler) -> object:
    if isinstance(value, Mapping):
        return settings(value)
    heads = check(Annotated[int, Range(1, _MAX_HEADS)], "ensemble", value)
    return 1 if heads == 1 else settings({"heads": heads})


def _actors(value: object, settings: Handler) -> object:
    if not isinstance(value, Mapping):
        return check(Annotated[int, Range(0, _MAX_ACTORS)], "actors", value or 0)
    if "count" not in value:
        raise broken("a number, or a dict that has their count")
    return settings(value)


def _or_own_class(value: object, built_in: Handler) -> object:
    """The class itself is checked where it is built."""
    option = dict(value) if isinstance(value, Mapping) else {"kind": value}
    return option if is_own(option.get("kind")) else built_in(value)


def _with_both_ends(head: Kind) -> Kind:
    has_an_end = head["kind"] == "c51" and head.keys() & C51_ENDS.keys()
    return head | {name: head.get(name, end) for name, end in C51_ENDS.items()} if has_an_end else head


def _no_built_in(value: object) -> object:
    raise broken("a class or its import path, or a dict with such a kind and the class's arguments")


_OR_OWN_CLASS = WrapValidator(_or_own_class)
_OR_OWN_FUNCTION = WrapValidator(lambda value, built_in: value if is_own(value) else built_in(value))
_SWITCH = Group(switch=True)
_HEADS = Kinds(scalar=_NoSettings, c51=_C51, qr=_QR, iqn=_IQN)


class Options(TypedDict):
    learning_rate: Annotated[object, PlainValidator(_learning_rate)]
    buffer_size: Annotated[int, Range(1, 10**10)]
    learning_starts: Whole
    batch_size: Annotated[int, Range(1, 2**20)]
    tau: Fraction
    gamma: Fraction
    train_freq: Annotated[tuple[int, str], PlainValidator(_train_freq)]
    gradient_steps: Annotated[int, Range(-1)]
    n_steps: Annotated[int, Range(1, 1000)]
    target_update_interval: Count
    exploration_fraction: NotNegative
    exploration_initial_eps: Fraction
    exploration_final_eps: Fraction
    max_grad_norm: Annotated[float, Range(0, above_low=True, may_be_infinite=True)]
    double: Flag
    dueling: Flag
    loss: Annotated[_Loss, MustBe("'huber', 'mse', or a function or its import path"), _OR_OWN_FUNCTION]
    extra_loss: Annotated[None, MustBe("a function or its import path"), _OR_OWN_FUNCTION, OR_OFF]
    huber_delta: Positive
    backend: Annotated[_Backend, choice(_Backend)]
    precision: Annotated[Precision, choice(Precision)]
    exploration_repeat: Annotated[int, Range(1, 10**6)]
    parallel: Flag
    compile: Flag
    torso: Annotated[
        Kind,
        Kinds(nature=_Convs, data_efficient=_Convs, compact=_Compact, padded=_Compact, impala=_Impala, mlp=_Mlp),
        _OR_OWN_CLASS,
        OR_OFF,
    ]
    downscale: Annotated[int, Range(1, 16)]
    center_frames: Flag
    head: Annotated[
        Kind, Kinds(scalar=_NoSettings, c51=_C51, qr=_QR, iqn=_IQN), AfterValidator(_with_both_ends), _OR_OWN_CLASS
    ]
    noisy: Annotated[Noisy, _SWITCH]
    prioritized: Annotated[Prioritized, _SWITCH]
    sampler: Annotated[Kind, PlainValidator(_no_built_in), _OR_OWN_CLASS, OR_OFF]
    munchausen: Annotated[Munchausen, _SWITCH]
    augment: Annotated[Augment, _SWITCH]
    ensemble: Annotated[Ensemble, Group(), WrapValidator(_ensemble)]
    bonus: Annotated[Kind, Kinds(counts=_CountBonus, e_values=_EValueBonus), OR_OFF]
    exploration: Annotated[Kind, Kinds(epsilon=_NoSettings, lll=_LLL)]
    epsilon: Annotated[Points, PlainValidator(partial(as_points, Fraction, "epsilon")), OR_OFF]
    reward_scale: Positive
    reward_clip: Annotated[Positive, OR_OFF]
    autoscale: Flag
    cell_codes: Flag
    conservative: NotNegative
    imitation: NotNegative
    wait_for_rewards: Whole
    recurrent: Annotated[Recurrent, _SWITCH]
    average_weights: Annotated[int, Range(0, 10**6)]
    actors: Annotated[Actors, Group(), WrapValidator(_actors)]


OPTIONS: dict[str, object] = Options.__annotations__
# The options that shape the network, with the values that leave it as SB3's.
NETWORK_OPTIONS: dict[str, object] = {
    "dueling": False,
    "torso": None,
    "downscale": 1,
    "center_frames": False,
    "head": {"kind": "scalar"},
    "noisy": False,
    "ensemble": 1,
    "cell_codes": False,
    "autoscale": False,
    "recurrent": False,
}


def shape_of(name: str, option: Any) -> object:
    """The part of one of the NETWORK_OPTIONS that the weights depend on."""
    return {"size": option["size"]} if name == "recurrent" and option else option


def takes_weights_of(name: str, option: Any, saved: Any) -> bool:
    """Whether a network with this option takes the weights of one that had `saved`.

    A C51 whose range follows the values can start from the fixed default range, which earlier releases gave it.
    """
    follows_values = name == "head" and option["kind"] == "c51" and "v_min" not in option
    return shape_of(name, option) == shape_of(name, saved) or (follows_values and option | C51_ENDS == saved)


def with_count(actors: object, count: int) -> object:
    """That option with another number of actors, and its other settings as they are."""
    return {**actors, "count": count} if count and isinstance(actors, Mapping) else count


def actors_of(options: Options, at_start: object) -> Actors:
    """In full, for a run that has them. Returns and sequences are cut where a batch ends, so it is much longer."""
    given = check(OPTIONS["actors"], "actors", options["actors"])
    given = given if isinstance(given, Mapping) else with_count(at_start, max(given, 1))
    actors: Actors = check(Actors, "actors", given if isinstance(given, Mapping) else {"count": given})
    sequence = options["recurrent"]["length"] + options["recurrent"]["burn_in"] if options["recurrent"] else 0
    return actors | {"steps": actors["steps"] or max(32, 4 * options["n_steps"], 2 * sequence)}


def checked(arguments: Mapping[str, object]) -> Settings:
    """Those of `arguments` that are options, each in its proper type and with its defaults filled in."""
    options = {name: check(kind, name, arguments[name]) for name, kind in OPTIONS.items() if name in arguments}
    check_together(options)
    return options


def check_together(options: Mapping[str, Any]) -> None:
    """Refuse options that contradict each other. Each must have been checked alone."""
    head, loss = options.get("head", {}), options.get("loss", "huber")
    if head.get("kind") == "c51" and "v_min" in head and head["v_min"] >= head["v_max"]:
        raise ValueError(f"The v_min of head must be below its v_max. Got {head['v_min']} and {head['v_max']}.")
    if loss != "huber" and head.get("kind") in (("c51", "qr", "iqn") if loss == "mse" else ("c51",)):
        raise ValueError(
            f"loss={loss!r} does not apply, as the {head['kind']} head has a loss of its own. "
            "Set loss='huber', which is the default."
        )
    if options.get("noisy") and options.get("ensemble", 1) != 1 and not options["ensemble"]["shared"]:
        raise ValueError("noisy needs the heads of ensemble to share their hidden layers. Drop noisy, or set shared.")
    if options.get("exploration", {}).get("kind") == "lll" and options.get("exploration_repeat", 1) > 1:
        raise ValueError("exploration_repeat holds random actions, and exploration='lll' takes none. Drop one of them.")
    if options.get("prioritized") and options.get("sampler"):
        raise ValueError("prioritized and sampler both choose what is replayed. Drop one of them.")
    if options.get("recurrent") and (options.get("ensemble", 1) != 1 or options.get("compile")):
        raise ValueError("recurrent does not combine with ensemble or with compile. Drop one of them.")
    if options.get("cell_codes") and (
        options.get("downscale", 1) > 1 or options.get("center_frames") or options.get("augment")
    ):
        raise ValueError(
            "cell_codes is for grids, and downscale, center_frames and augment for pictures. Drop one kind."
        )


def check_train_freq(train_freq: object, n_envs: int) -> None:
    if n_envs > 1 and _train_freq(train_freq)[1] == "episode":
        raise UnsupportedEnvError(f"A train_freq in episodes needs one env, not {n_envs}. Give it in steps.")


def check_image_options(options: Options, space: spaces.Space) -> None:
    factor, augment = options["downscale"], options["augment"]
    for name, is_on in (("downscale", factor > 1), ("center_frames", options["center_frames"])):
        if is_on and not is_image_space(space):
            raise ValueError(f"{name} needs uint8 images, but the observations are {space}. Leave it out.")
    shapes = [by_key(space)[key].shape for key in image_keys(space)]
    if factor > 1 and any(side % factor for side in shapes[0][1:]):
        raise ValueError(f"downscale={factor} must divide the height and width of {space.shape} images.")
    if not augment:
        return
    if not shapes:
        raise ValueError(f"augment shifts images, but the observations are {space}. Leave it out.")
    for shape in shapes:
        if shape[2] < min(shape[:2]):  # SB3 moves the channels of uint8 images only
            raise ValueError(
                f"augment needs channels first, but the observations have shape {shape}. Transpose them in the env, "
                "or make them uint8 from 0 to 255."
            )
    if augment["shift"] >= (shortest := min(side // factor for shape in shapes for side in shape[1:])):
        raise ValueError(f"The shift of augment must be below {shortest}, the shortest side of the images.")
