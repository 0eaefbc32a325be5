"""A search space written in YAML."""

import json
import random
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Self

from optuna import Trial
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from typing_extensions import TypedDict

from sb3_ndqn.aliases import Settings
from sb3_ndqn.config.options import OPTIONS
from sb3_ndqn.config.values import (
    Finite,
    Flag,
    Group,
    Positive,
    Range,
    check,
)
from sb3_ndqn.config.yaml_text import parse_yaml
from sb3_ndqn.zoo import config

_MAX_BYTES = 2**16
_TRIES_PER_VALUE = 300
_WHOLE = ("train_freq", "n_timesteps", "n_envs", "frame_stack", "ensemble", "stats_window_size")


class _Bounds(TypedDict, total=False):
    low: Finite
    high: Finite
    step: Positive
    log: Flag


class Space:
    """Each setting is a range `{low, high, log, step}`, a list of choices, or else a value that is pinned."""

    def __init__(self, settings: Settings) -> None:
        config.reject_unknown_keys(settings)
        for name, value in settings.items():
            if isinstance(value, dict) and value.keys() & {"min", "max"} and not name.endswith("_kwargs"):
                raise ValueError(f"The range of {name} takes low and high, not min and max. Got {value}.")
        self.settings = settings
        self._pinned = {name: value for name, value in settings.items() if not _is_searched(value)}
        self._searched = {name: _distribution(name, value) for name, value in settings.items() if _is_searched(value)}
        if not self._searched:
            raise ValueError("The space has nothing to search. Give a setting {low: 1, high: 9}, or a list of choices.")

    @classmethod
    def read(cls, path: Path) -> Self:
        if path.stat().st_size > _MAX_BYTES:
            raise ValueError(f"{path} is longer than the {_MAX_BYTES:,} bytes that a search space may have.")
        settings = parse_yaml(path.read_bytes(), path)
        if not isinstance(settings, dict):
            raise ValueError(f"{path} needs lines such as `learning_rate: {{low: 1e-4, high: 1e-2, log: true}}`.")
        return cls(config.with_numbers(settings))

    def check(self, try_out: Callable[[Settings], object], left_out: Settings) -> None:
        """Refuse a choice, or an end of a range, with which `try_out` always raises a ValueError.

        A value may suit only some values of the other settings, as `loss: mse` suits one head, so it gets many tries.
        """
        values = {name: self._landmarks(name) for name in self._searched if name not in left_out}
        if not values:
            raise ValueError(f"-params pins all that the space searches: {', '.join(self._searched)}. Unpin one.")
        rng = random.Random(0)
        for name, value in [(key, each) for key, own in values.items() for each in own]:
            errors: Counter[str] = Counter()
            for _ in range(_TRIES_PER_VALUE):
                others = {other: rng.choice(own) for other, own in values.items()}
                try:
                    try_out(self._pinned | others | {name: value} | left_out)
                    break
                except ValueError as error:
                    errors[str(error)] += 1
            else:
                reason, _ = errors.most_common()[0]
                raise ValueError(f"No trial of the space could start with {name}={value!r}: {reason}")

    def _landmarks(self, name: str) -> list[object]:
        own: Any = self._searched[name]
        return self.settings[name] if isinstance(own, CategoricalDistribution) else [own.low, own.high]

    def sample(self, trial: Trial, left_out: Settings) -> Settings:
        drawn = {name: self._draw(trial, name) for name in self._searched if name not in left_out}
        return self._pinned | drawn | left_out

    def _draw(self, trial: Trial, name: str) -> object:
        own: Any = self._searched[name]
        if isinstance(own, CategoricalDistribution):
            return self.settings[name][own.choices.index(trial.suggest_categorical(name, own.choices))]
        suggest: Any = trial.suggest_int if isinstance(own, IntDistribution) else trial.suggest_float
        return suggest(name, own.low, own.high, step=own.step, log=own.log)


def _is_searched(value: object) -> bool:
    return isinstance(value, list) or (isinstance(value, dict) and bool(value.keys() & _Bounds.__annotations__.keys()))


def _distribution(name: str, value: Any) -> BaseDistribution:
    if isinstance(value, list):
        if not value:
            raise ValueError(f"The list of choices for {name} is empty.")
        # A study stores only plain values.
        return CategoricalDistribution(
            [json.dumps(own) if isinstance(own, dict | list | tuple) else own for own in value]
        )
    bounds = check(Annotated[_Bounds, Group()], f"the range of {name}", {"low": None, "high": None} | value)
    ends = [check(OPTIONS[name], name, bounds[end]) if name in OPTIONS else bounds[end] for end in ("low", "high")]
    is_whole = name in _WHOLE or type(ends[0]) is int
    try:
        if is_whole:
            low, high, step = (
                check(Annotated[int, Range(-1)], key, bounds.get(key, 1)) for key in ("low", "high", "step")
            )
            return IntDistribution(low, high, bounds.get("log", False), step)
        return FloatDistribution(**bounds)
    except ValueError as error:
        raise ValueError(f"The range of {name} is wrong: {error}") from error
