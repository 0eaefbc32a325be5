"""Playing random games on an env, and keeping what `ndqn check` judges it by."""

import inspect
import math
import re
import time
import traceback
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from sb3_ndqn.envs.relay import checked_copy
from sb3_ndqn.spaces.actions import Actions
from sb3_ndqn.spaces.fitting import Field, bounds_of, fields_of
from sb3_ndqn.spaces.masks import METHOD, NAMES, flags_in, mask_in

_ENOUGH_GAMES, _ENOUGH_STEPS = 20, 2_000
_REPEATED_STEPS = 200  # of the first game, which are played twice
_SEARCHED_STEPS = 200  # in which it looks for masks under other names
_CHANCE_TO_HOLD = 0.7
_MASK_NAME = re.compile(r"mask|legal|valid|allowed|avail|feasible|forbid", re.IGNORECASE)
_ACTION_NAME = re.compile(r"action|move|legal", re.IGNORECASE)


class Limits(NamedTuple):
    steps: int
    seconds: float  # looked at between steps


class Fault(Exception):
    """What would stop training. Its arguments are the problem and the fix."""


@dataclass
class Extent:
    """What one field of the observations took."""

    space: Any
    low: float = math.inf
    high: float = -math.inf
    outside: int = 0  # observations beyond the space's bounds


@dataclass
class Survey:
    steps: int = 0
    observations: int = 0
    seconds: float = 0.0
    scores: list[float] = field(default_factory=list)  # of the games that ended
    lengths: list[int] = field(default_factory=list)
    terminations: int = 0
    rewards: list[float] = field(default_factory=list)
    rewards_vary: bool = False
    extents: dict[str, Extent] = field(default_factory=dict)
    mask_source: str | None = None
    lacks_masks: int = 0  # infos without the mask that others have
    other_masks: list[str] = field(default_factory=list)  # what looks like a mask, and is not read
    differs_at: int | None = None  # the step at which the same seed and actions gave something else
    fault: Fault | None = None

    @property
    def has_signal(self) -> bool:
        """Whether any action could be told from another by its rewards."""
        return self.rewards_vary or (self.terminations > 0 and self.rewards[0] != 0)


def speaks_of_actions(name: str) -> bool:
    return _ACTION_NAME.search(name) is not None


def survey(env: gym.Env, seed: int, limits: Limits) -> Survey:
    """It stops early once it has seen enough games, and at the first fault."""
    player, started = _Player(env, seed), time.monotonic()
    try:
        player.play(limits, started + limits.seconds)
    except Fault as fault:
        player.found.fault = fault
    player.found.seconds = time.monotonic() - started
    player.found.other_masks = player.search.found()
    return player.found


class _Player:
    def __init__(self, env: gym.Env, seed: int) -> None:
        self._env, self._seed, self._actions = env, seed, Actions(env.action_space)
        self._rng = np.random.default_rng(seed)
        self._legal = np.ones(self._actions.count, bool)
        self._where = "the first reset"
        self.found, self.search = Survey(), _MaskSearch(env, self._actions)

    def play(self, limits: Limits, deadline: float) -> None:
        found = self.found
        self._play_twice(min(_REPEATED_STEPS, limits.steps), deadline - 0.75 * limits.seconds)
        self._reset(self._seed)
        score, length, index = 0.0, 0, 0
        while found.steps < limits.steps and (time.monotonic() < deadline or not found.steps):
            # Where each step costs the same, only an early end tells actions apart. Held actions find more of those,
            # and a half-trained network holds its actions too.
            is_searching = found.steps >= _ENOUGH_STEPS and not found.has_signal and found.rewards[0] != 0
            if not (is_searching and self._legal[index] and self._rng.random() < _CHANCE_TO_HOLD):
                index = self._random_index()
            _, reward, terminated, truncated = self._step(index, found.steps + 1)
            found.steps, score, length = found.steps + 1, score + reward, length + 1
            found.rewards.append(reward)
            found.rewards_vary |= reward != found.rewards[0]
            if terminated or truncated:
                found.scores.append(score)
                found.lengths.append(length)
                found.terminations += terminated
                score, length = 0.0, 0
                if self._has_seen_enough():
                    return
                self._where = f"the reset after step {found.steps:,}"
                self._reset(None)

    def _has_seen_enough(self) -> bool:
        games, steps = len(self.found.scores), self.found.steps
        is_long = steps >= _ENOUGH_STEPS and (games >= _ENOUGH_GAMES or (games >= 3 and steps >= 3 * _ENOUGH_STEPS))
        return is_long and self.found.has_signal

    def _play_twice(self, steps: int, deadline: float) -> None:
        first, indices, outcomes = self._reset(self._seed), list[int](), list[Any]()
        while len(indices) < steps and time.monotonic() < deadline and not (outcomes and any(outcomes[-1][2:])):
            indices.append(self._random_index())
            outcomes.append(self._step(indices[-1], len(indices)))
        self._where = "the second reset"
        if self._reset(self._seed) != first:
            self.found.differs_at = 0
            return
        for step, (index, outcome) in enumerate(zip(indices, outcomes, strict=True), 1):
            if not self._legal[index] or self._step(index, step) != outcome:
                self.found.differs_at = step
                return

    def _random_index(self) -> int:
        legal = np.flatnonzero(self._legal)
        return int(legal[self._rng.integers(len(legal))])

    def _reset(self, seed: int | None) -> int:
        result = self._call("reset", seed=seed)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise Fault("reset does not return an observation and an info dict.", "End it with `return obs, {}`.")
        return self._see(*result, has_ended=False)

    def _step(self, index: int, number: int) -> tuple[int, float, bool, bool]:
        action = self._actions.decode(self._actions.from_index(np.array([index])))[0]
        self._where = f"step {number:,}, on the action {action}"
        result = self._call("step", action)
        if not (isinstance(result, tuple) and len(result) == 5 and isinstance(result[4], dict)):
            raise Fault("step does not return Gymnasium's five values.", _STEP_FIX)
        obs, reward, terminated, truncated, info = result
        try:
            reward, terminated, truncated = float(np.asarray(reward).item()), bool(terminated), bool(truncated)
        except (TypeError, ValueError) as error:
            raise Fault(f"At {self._where}, the reward and the two flags are {result[1:4]}.", _STEP_FIX) from error
        if not abs(reward) <= float(np.finfo(np.float32).max):
            raise Fault(f"At {self._where}, the reward is {reward}.", "Return a finite number. " + _NAN_FIX)
        return self._see(obs, info, terminated or truncated), reward, terminated, truncated

    def _call(self, method: str, *arguments: object, **keywords: object) -> Any:
        try:
            return self._env.get_wrapper_attr(method)(*arguments, **keywords)
        except Exception as error:  # a user's env can raise anything
            raise raised(f"At {self._where}, {method}", error) from error

    def _see(self, obs: Any, info: Mapping[str, Any], has_ended: bool) -> int:
        """Returns a hash of the observation."""
        try:
            fields = list(fields_of(self._env.observation_space, obs, "obs"))
            copies = [checked_copy(each) for each in fields]
        except ValueError as error:
            advice = _NAN_FIX if "NaN" in str(error) else "Make the observations and observation_space agree."
            raise Fault(f"At {self._where}, {error}", advice) from error
        self.found.observations += 1
        for each, copy in zip(fields, copies, strict=True):
            self._measure(each._replace(values=copy))
        self._read_mask(obs, info, has_ended)
        if self.found.mask_source is None and not has_ended and self.found.steps < _SEARCHED_STEPS:
            self.search.look(obs, info)
        return hash(tuple(copy.tobytes() for copy in copies))

    def _measure(self, seen: Field) -> None:
        if seen.values.size:
            extent = self.found.extents.setdefault(seen.name, Extent(seen.space))
            extent.low = min(extent.low, float(seen.values.min()))
            extent.high = max(extent.high, float(seen.values.max()))
            low, high = bounds_of(seen.space)
            slack = 1e-5 * np.abs(seen.values) if seen.values.dtype.kind == "f" else None
            lowest, highest = (seen.values,) * 2 if slack is None else (seen.values + slack, seen.values - slack)
            extent.outside += bool((lowest < low).any() or (highest > high).any())

    def _read_mask(self, obs: Any, info: Mapping[str, Any], has_ended: bool) -> None:
        env, found = self._env, self.found
        if env.has_wrapper_attr(METHOD) and callable(env.get_wrapper_attr(METHOD)):
            found.mask_source, given = f"{METHOD}()", None if has_ended else self._call(METHOD)
        elif (given := self._mask_in(obs)) is not None:
            found.mask_source = _place_of_mask("obs", obs)
            if isinstance(given, tuple | dict):
                raise Fault(f"{found.mask_source} has several parts, which training refuses.", "Give it as one array.")
        elif (given := self._mask_in(info)) is not None:
            found.lacks_masks += found.mask_source is None and found.observations > 1
            found.mask_source = _place_of_mask("info", info)
        else:
            found.lacks_masks += found.mask_source is not None and not has_ended
            self._legal = np.ones(self._actions.count, bool)
            return
        if has_ended:
            return
        try:
            self._legal = self._actions.masks(flags_in(given), 1)[0]
        except (TypeError, ValueError) as error:
            raise Fault(f"At {self._where}, {found.mask_source} is no mask. {error}", _MASK_FIX) from error
        if not self._legal.any():
            raise Fault(
                f"At {self._where}, {found.mask_source} allows no action, yet the game has not ended.",
                "End the game there, or add an action that does nothing.",
            )

    def _mask_in(self, entries: object) -> object:
        try:
            return mask_in(entries) if isinstance(entries, Mapping) else None
        except ValueError as error:
            raise Fault(f"At {self._where}: {error}", _MASK_FIX) from error


def _place_of_mask(name: str, entries: Mapping[str, Any]) -> str:
    """Where `mask_in` finds the mask, as the user would write it."""
    if own := [key for key in NAMES if key in entries]:
        return f"{name}[{own[0]!r}]"
    key = next(key for key, entry in entries.items() if isinstance(entry, dict) and mask_in(entry) is not None)
    return _place_of_mask(f"{name}[{key!r}]", entries[key])


class _MaskSearch:
    """Finds what has a mask's name, always has a mask's form, and at times rules an action out."""

    def __init__(self, env: gym.Env, actions: Actions) -> None:
        self._actions, self._layers = actions, [env]
        while isinstance(self._layers[-1], gym.Wrapper):
            self._layers.append(self._layers[-1].env)
        self._names: dict[str, object] | None = None
        self._restricts: dict[str, bool] = {}
        self._unfit: set[str] = set()

    def look(self, obs: Any, info: Mapping[str, Any]) -> None:
        for name, value in self._candidates(obs, info):
            if (restricts := self._rules_out(name, value)) is None:
                self._unfit.add(name)
            else:
                self._restricts[name] = restricts or self._restricts.get(name, False)

    def found(self) -> list[str]:
        return [name for name, restricts in self._restricts.items() if restricts and name not in self._unfit]

    def _candidates(self, obs: Any, info: Mapping[str, Any]) -> Iterator[tuple[str, object]]:
        yield from _named_entries("obs", obs)
        yield from _named_entries("info", info)
        if self._names is None:  # some attributes are made by the first reset
            names = ((name, layer) for layer in reversed(self._layers) for name in dir(layer))
            self._names = {name: layer for name, layer in names if name[0] != "_" and _MASK_NAME.search(name)}
        for name, layer in list(self._names.items()):
            try:
                value = getattr(layer, name)
                if not callable(value):
                    yield f"env.{name}", value
                elif _is_question(name, value):
                    yield f"env.{name}()", value()
            except Exception:  # it was only a guess that this is a mask
                del self._names[name]

    def _rules_out(self, name: str, value: Any) -> bool | None:
        """None if it has the form of neither flags nor a list of actions."""
        try:
            if isinstance(value, tuple) and value and not np.isscalar(value[0]):  # a mask for each part of the action
                value = flags_in(value)
            values = np.asarray(list(value) if isinstance(value, set | frozenset) else value).ravel()
            if np.isscalar(value) or (values.size and values.dtype.kind not in "biuf"):
                return None
            if _are_flags(values) and (values.size > 2 or not isinstance(value, list | tuple | set)):
                return not self._actions.masks(values, 1).all()
        except (TypeError, ValueError):
            return None
        indices = values - self._actions.first
        is_list = len(set(indices)) == len(indices) and set(indices) <= set(range(self._actions.count))
        # highway-env lists the actions that would have an effect as "available", and the others are harmless.
        is_named_so = speaks_of_actions(name) and not (name.endswith("()") and "avail" in name)
        if is_list and is_named_so:
            return len(indices) < self._actions.count
        return not values.all() if _are_flags(values) and values.size == self._actions.count else None


def raised(who: str, error: Exception) -> Fault:
    place = traceback.extract_tb(error.__traceback__)[-1]
    fix = "Mend it there. If it refuses an illegal action, say which are legal. " + _MASK_FIX
    if "values to unpack" in str(error) and "gymnasium" in place.filename:
        fix = "`reset` must return (obs, info). " + _STEP_FIX
    elif "unexpected keyword argument" in str(error):
        fix = "Check the env's arguments. Its reset must be `def reset(self, *, seed=None, options=None)`."
    elif not who.endswith("step"):
        fix = "Mend it there."
    return Fault(f"{who} raised {type(error).__name__}: {error} ({place.filename}, line {place.lineno})", fix)


def _named_entries(name: str, value: object, depth: int = 3) -> Iterator[tuple[str, object]]:
    if isinstance(value, Mapping) and depth:
        for key, entry in value.items():
            if _MASK_NAME.search(str(key)):
                yield f"{name}[{key!r}]", entry
            yield from _named_entries(f"{name}[{key!r}]", entry, depth - 1)
    elif isinstance(value, tuple) and depth:
        for index, entry in enumerate(value):
            yield from _named_entries(f"{name}[{index}]", entry, depth - 1)


def _is_question(name: str, method: Any) -> bool:
    """Whether it can be called without arguments, and by its name changes nothing."""
    if re.match(r"(set|update|reset|clear|apply|toggle|enable|disable|take|do|validate|invalidate)(_|$)", name):
        return False
    inspect.signature(method).bind()
    return speaks_of_actions(name) or name.endswith(("mask", "masks"))


def _are_flags(values: np.ndarray) -> bool:
    return bool(((values == 0) | (values == 1)).all())


_STEP_FIX = "`step` must return (obs, reward, terminated, truncated, info): a number, two flags and a dict after obs."
_NAN_FIX = "Look for a division by zero, the log of 0 or the mean of nothing."
_MASK_FIX = f"Give the env a method {METHOD}() that returns a flag for each action, true where it is legal."
