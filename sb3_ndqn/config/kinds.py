"""The types of the options that are more than one number: their kinds, and the settings of each kind."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any, Literal, NotRequired, Required

from pydantic import AfterValidator, Field, PlainValidator, WrapValidator
from stable_baselines3.common.type_aliases import TrainFreq, TrainFrequencyUnit
from typing_extensions import TypedDict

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
    broken,
    check,
    choice,
    with_kind,
)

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
# A user's class is checked where it is built, and their function where it is first called.
_OR_OWN_CLASS = WrapValidator(lambda value, ours: own if is_own((own := with_kind(value))["kind"]) else ours(value))
_OR_OWN_FUNCTION = WrapValidator(lambda value, ours: value if is_own(value) else ours(value))

# Heads. A kind's name leads to its class in networks/heads.py, which gets the settings as keyword arguments.


class _Scalar(TypedDict):
    kind: Literal["scalar"]


class _C51(TypedDict):
    kind: Literal["c51"]
    atoms: Annotated[int, Range(2, 1000), Field(51)]
    v_min: NotRequired[_Return]  # with neither end, the range follows the values
    v_max: NotRequired[_Return]


class _QR(TypedDict):
    kind: Literal["qr"]
    quantiles: Annotated[_Atoms, Field(200)]


class _IQN(TypedDict):
    kind: Literal["iqn"]
    quantiles: Annotated[_Atoms, Field(8)]
    acting_quantiles: Annotated[_Atoms, Field(32)]
    cosines: Annotated[_Atoms, Field(64)]


def _with_both_ends(head: Kind) -> Kind:
    has_an_end = head["kind"] == "c51" and head.keys() & C51_ENDS.keys()
    return head | {name: head.get(name, end) for name, end in C51_ENDS.items()} if has_an_end else head


HEAD_KINDS = Kinds(_Scalar, _C51, _QR, _IQN)
HEADS_WITH_OWN_LOSS = {"c51"}  # which take no `loss`
HEADS_WITHOUT_MSE = {"qr", "iqn"}  # which would no longer learn quantiles
HEADS_WITH_BRANCHES = {"scalar", "qr", "iqn"}  # whose outputs are returns, and so may be averaged
HeadOption = Annotated[Kind, HEAD_KINDS, AfterValidator(_with_both_ends), _OR_OWN_CLASS]

# Torsos. Their classes in networks/torsos.py have the defaults.


class _Layers(TypedDict, total=False):
    norm: Annotated[_Norm, choice(_Norm)]
    activation: Annotated[_Activation, choice(_Activation)]
    init: Annotated[_Init, choice(_Init)]


_Convs = Annotated[
    list[Annotated[list[_Size], Field(min_length=3, max_length=3)]],
    MustBe("a list of [channels, kernel, stride], each from 1 to 4,096"),
]


class _Nature(_Layers, total=False):
    kind: Required[Literal["nature", "data_efficient"]]
    convs: _Convs


class _Compact(_Layers, total=False):
    kind: Required[Literal["compact", "padded"]]
    convs: _Convs
    features_dim: Annotated[int, Range(1, 65_536)]


class _Impala(_Layers, total=False):
    kind: Required[Literal["impala"]]
    width: Annotated[float, Range(0, 16, above_low=True)]
    pool: Annotated[int, Range(1, 64)]


class _Mlp(TypedDict, total=False):
    kind: Required[Literal["mlp"]]
    layers: Annotated[list[_Size], Field(min_length=1, max_length=16), MustBe("a list of widths, each from 1 to 4,096")]
    norm: Annotated[_MlpNorm, choice(_MlpNorm)]


class _Items(TypedDict, total=False):
    kind: Required[Literal["items"]]
    width: _Size
    features_dim: _Size


class _Board(TypedDict, total=False):
    kind: Required[Literal["board"]]
    convs: Annotated[_Convs, Field(min_length=1)]
    features_dim: _Size


TORSOS_WITH_OWN_INPUTS = ("items", "board")
TorsoOption = Annotated[Kind | None, Kinds(_Nature, _Compact, _Impala, _Mlp, _Items, _Board), _OR_OWN_CLASS, OR_OFF]

# Ways to explore


class _Binned(TypedDict):
    bins: Annotated[int, Range(1, 10**6), Field(16)]


class _EValues(_Binned):
    gamma: Annotated[float, Range(0, 0.999), Field(0.9)]
    learning_rate: Annotated[float, Range(0, 0.999, above_low=True), Field(0.1)]


class _CountBonus(_Binned):
    kind: Literal["counts"]
    beta: Annotated[Positive, Field(0.05)]


class _EValueBonus(_EValues):
    kind: Literal["e_values"]
    beta: Annotated[Positive, Field(0.05)]


class _Epsilon(TypedDict):
    kind: Literal["epsilon"]


class _LLL(_EValues):
    kind: Literal["lll"]
    temperature: Annotated[NotNegative, Field(1.0)]
    final_temperature: Annotated[NotNegative, Field(0.01)]


BonusOption = Annotated[Kind | None, Kinds(_CountBonus, _EValueBonus), OR_OFF]
ExplorationOption = Annotated[Kind, Kinds(_Epsilon, _LLL)]

# Options that are off, or on with settings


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
    share: Annotated[Fraction, Field(1.0)]


class Recurrent(TypedDict):
    size: Annotated[_Size, Field(64)]
    length: Annotated[int, Range(1, 1000), Field(16)]
    burn_in: Annotated[int, Range(0, 1000), Field(16)]


class Ensemble(TypedDict):
    heads: Annotated[int, Range(2, _MAX_HEADS), Field(10)]
    mask_probability: Annotated[float, Range(0, 1, above_low=True), Field(0.5)]
    prior_scale: Annotated[NotNegative, Field(0.0)]
    shared: Annotated[Flag, Field(True)]


class Actors(TypedDict):
    count: Annotated[int, Range(1, _MAX_ACTORS)]
    steps: Annotated[int, Range(0, 4096), Field(0)]  # of a batch. 0 lets the other options decide.
    timeout: Annotated[Positive, Field(60.0)]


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


def with_count(actors: object, count: int) -> object:
    """Return the option `actors` with another number of them, and with its other settings as they are."""
    return {**actors, "count": count} if count and isinstance(actors, Mapping) else count


EnsembleOption = Annotated[Ensemble, Group(), WrapValidator(_ensemble)]  # or 1
ActorsOption = Annotated[Actors, Group(), WrapValidator(_actors)]  # or only their number

# Schedules, and the user's own code


def _learning_rate(value: object) -> object:
    if callable(value):
        check(NotNegative, "learning_rate at the start of its schedule", float(value(1.0)))
        return value
    if isinstance(value, Mapping | list | tuple):
        return as_points(NotNegative, "learning_rate", value)
    return check(NotNegative, "learning_rate", value)  # the Zoo loads models to watch with a rate of 0


def _train_freq(value: object) -> TrainFreq:
    count, unit = value if isinstance(value, tuple | list) and len(value) == 2 else (value, "step")
    if isinstance(count, str) and count.isdigit():  # SB3 refuses this too
        raise broken("a whole number, without quotes")
    unit = check(Annotated[_Unit, choice(_Unit)], "The unit of train_freq", getattr(unit, "value", unit))
    return TrainFreq(check(Count, "train_freq", count), TrainFrequencyUnit(unit))


RateOption = Annotated[Any, PlainValidator(_learning_rate)]
TrainFreqOption = Annotated[TrainFreq, PlainValidator(_train_freq)]
EpsilonOption = Annotated[Points | None, PlainValidator(partial(as_points, Fraction, "epsilon")), OR_OFF]
LossOption = Annotated[
    Literal["huber", "mse"], MustBe("'huber', 'mse', or a function or its import path"), _OR_OWN_FUNCTION
]
OwnFunction = Annotated[None, MustBe("a function or its import path"), _OR_OWN_FUNCTION, OR_OFF]
OwnClass = Annotated[
    None, MustBe("a class or its import path, or a dict with such a kind and its arguments"), _OR_OWN_CLASS, OR_OFF
]
Arguments = Annotated[Any, AfterValidator(lambda arguments: {} if arguments is None else arguments)]
