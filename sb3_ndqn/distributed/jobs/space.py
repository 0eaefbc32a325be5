"""A search space written in YAML."""

import json
import random
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

from optuna import Trial
from optuna.distributions import FloatDistribution, IntDistribution
from pydantic import BaseModel, model_validator

from sb3_ndqn.aliases import Settings
from sb3_ndqn.config.options import OPTIONS
from sb3_ndqn.config.values import Finite, Flag, Positive, check, reject_unknown
from sb3_ndqn.config.yaml_text import parse_yaml
from sb3_ndqn.zoo.entry import reject_unknown_keys

_TRIES_PER_VALUE = 300
_WHOLE = ("train_freq", "n_timesteps", "n_envs", "frame_stack", "ensemble", "stats_window_size")
_BOUNDS = ("low", "high", "step", "log")


class _Choices(BaseModel):
    name: str
    landmarks: list[Any]  # the values that are tried before a search: here all

    def draw(self, trial: Trial) -> object:
        stored = [json.dumps(each) if isinstance(each, dict | list | tuple) else each for each in self.landmarks]
        return self.landmarks[stored.index(trial.suggest_categorical(self.name, stored))]


class _Range(BaseModel):
    """A range holds whole numbers if its setting does."""

    name: str
    low: Finite
    high: Finite
    step: Positive | None = None
    log: Flag = False

    @model_validator(mode="after")
    def _take_the_settings_type(self) -> Self:
        low, _ = (check(OPTIONS[self.name], self.name, end) if self.name in OPTIONS else end for end in self.landmarks)
        is_whole = self.name in _WHOLE or type(low) is int
        try:
            if is_whole:
                numbers = [self.low, self.high, self.step or 1]
                if any(number % 1 for number in numbers):
                    raise ValueError("it takes whole numbers")
                self.low, self.high, self.step = map(int, numbers)
            distribution: Any = IntDistribution if is_whole else FloatDistribution
            distribution(self.low, self.high, self.log, self.step)
        except ValueError as error:
            raise ValueError(f"The range of {self.name} is wrong: {error}") from error
        return self

    @property
    def landmarks(self) -> list[float]:
        return [self.low, self.high]

    def draw(self, trial: Trial) -> object:
        suggest: Any = trial.suggest_int if type(self.low) is int else trial.suggest_float
        return suggest(self.name, self.low, self.high, step=self.step, log=self.log)


class Space:
    """Each setting is a range `{low, high, log, step}`, a list of choices, or else a value that is pinned."""

    def __init__(self, path: Path) -> None:
        self.settings: Settings = parse_yaml(path.read_bytes(), path)
        if not isinstance(self.settings, dict):
            raise ValueError(f"{path} needs lines such as `learning_rate: {{low: 1e-4, high: 1e-2, log: true}}`.")
        reject_unknown_keys(self.settings)
        self._searched: dict[str, _Choices | _Range] = {}
        for name, value in self.settings.items():
            match value:
                case []:
                    raise ValueError(f"The list of choices for {name} is empty.")
                case list():
                    self._searched[name] = _Choices(name=name, landmarks=value)
                case {"min": _} | {"max": _} if not name.endswith("_kwargs"):
                    raise ValueError(f"The range of {name} takes low and high, not min and max. Got {value}.")
                case dict() if value.keys() & _BOUNDS:
                    reject_unknown(value, _BOUNDS, f"the range of {name}")
                    fields = {"name": name, "low": None, "high": None} | value
                    self._searched[name] = check(_Range, f"the range of {name}", fields)
        if not self._searched:
            raise ValueError("The space has nothing to search. Give a setting {low: 1, high: 9}, or a list of choices.")
        self._pinned = {name: value for name, value in self.settings.items() if name not in self._searched}

    def check(self, try_out: Callable[[Settings], object], left_out: Settings) -> None:
        """Refuse a choice, or an end of a range, with which `try_out` always raises a ValueError.

        A value may suit only some values of the other settings, as `loss: mse` suits one head, so it gets many tries.
        """
        values = {name: own.landmarks for name, own in self._searched.items() if name not in left_out}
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

    def sample(self, trial: Trial, left_out: Settings) -> Settings:
        drawn = {name: own.draw(trial) for name, own in self._searched.items() if name not in left_out}
        return self._pinned | drawn | left_out
