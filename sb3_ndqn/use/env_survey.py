"""Playing random games on an env, and keeping what `ndqn check` judges it by."""

import math
import time
import traceback
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain, count, islice, repeat, takewhile
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from sb3_ndqn.envs.relay import checked_copy
from sb3_ndqn.spaces.actions import Actions
from sb3_ndqn.spaces.fitting import bounds_of, fields_of
from sb3_ndqn.spaces.masks import METHOD, flags_in, mask_in
from sb3_ndqn.use.stray_masks import named_like_masks, rules_out_an_action, suspects_in

_ENOUGH_GAMES, _ENOUGH_STEPS = 20, 2_000
_REPEATED_STEPS = 200  # of the first game, which are played twice
_SEARCHED_STEPS = 200  # in which masks are looked for under other names
_CHANCE_TO_HOLD = 0.7
_STEP_FIX = "`step` must return (obs, reward, terminated, truncated, info): a number, two flags and a dict after obs."
_NAN_FIX = "Look for a division by zero, the log of 0 or the mean of nothing."
_MASK_FIX = f"Give the env a method {METHOD}() that returns a flag for each action, true where it is legal."


class Limits(NamedTuple):
    steps: int
    seconds: float  # looked at between steps


class Fault(Exception):
    """Something that would stop training. The arguments are the problem and the fix."""


@dataclass
class Extent:
    """The range of the values that one field of the observations took."""

    space: Any
    low: float = math.inf
    high: float = -math.inf
    outside: int = 0  # observations beyond the space's bounds

    def add(self, values: np.ndarray) -> None:
        self.low = min(self.low, float(values.min()))
        self.high = max(self.high, float(values.max()))
        low, high = bounds_of(self.space)
        slack = 1e-5 * np.abs(values) if values.dtype.kind == "f" else 0
        self.outside += bool((values + slack < low).any() or (values - slack > high).any())


@dataclass
class Survey:
    observations: int = 0
    seconds: float = 0.0
    rewards: list[float] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)  # of the games that ended
    lengths: list[int] = field(default_factory=list)
    was_cut: bool = False  # whether a game ended at a time limit
    has_signal: bool = False  # whether any action could be told from another by its rewards
    extents: dict[str, Extent] = field(default_factory=dict)
    mask_source: str | None = None
    lacked_a_mask: bool = False  # whether any action had to be chosen without one
    suspects: dict[str, set[bool | None]] = field(default_factory=lambda: defaultdict(set))  # `rules_out_an_action`
    differs_at: int | None = None  # the step at which the same seed and actions gave something else
    fault: Fault | None = None

    @property
    def steps(self) -> int:
        return len(self.rewards)


def survey(env: gym.Env, seed: int, limits: Limits) -> Survey:
    """Play until the limits are reached, or enough games have been seen, or a fault shows."""
    found = Survey()
    surveyor = _Surveyor(env, seed, found)
    started = time.monotonic()
    try:
        found.differs_at = surveyor.play_twice(min(_REPEATED_STEPS, limits.steps), started + limits.seconds / 4)
        surveyor.play(limits.steps, started + limits.seconds)
    except Fault as fault:
        found.fault = fault
    found.seconds = time.monotonic() - started
    return found


def raised(who: str, error: Exception) -> Fault:
    """Describe an error of the env's own, with the line that it came from."""
    place = traceback.extract_tb(error.__traceback__)[-1]
    fix = "Mend it there."
    if "values to unpack" in str(error) and "gymnasium" in place.filename:
        fix = f"`reset` must return (obs, info). {_STEP_FIX}"
    elif "unexpected keyword argument" in str(error):
        fix = "Check the env's arguments. Its reset must be `def reset(self, *, seed=None, options=None)`."
    elif who.endswith("step"):
        fix += f" If it refuses an illegal action, say which are legal. {_MASK_FIX}"
    return Fault(f"{who} raised {type(error).__name__}: {error} ({place.filename}, line {place.lineno})", fix)


class _Surveyor:
    def __init__(self, env: gym.Env, seed: int, found: Survey) -> None:
        self._env = env
        self._seed = seed
        self._found = found
        self._actions = Actions(env.action_space)

    def play_twice(self, steps: int, deadline: float) -> int | None:
        """Return the first step at which two games with the same seed and actions differ, if there is one."""
        first = list(takewhile(lambda _: time.monotonic() < deadline, islice(self._game(self._seed), steps)))
        pairs = zip(first, self._game(self._seed), strict=False)
        return next((step for step, (one, other) in enumerate(pairs, 1) if one != other), None)

    def play(self, steps: int, deadline: float) -> None:
        found = self._found
        for seed in chain([self._seed], repeat(None)):
            for length, (_, reward, terminated, truncated) in enumerate(self._game(seed), 1):
                found.rewards.append(reward)
                found.has_signal |= reward != found.rewards[0] or (terminated and reward != 0)
                if terminated or truncated:
                    found.scores.append(sum(found.rewards[-length:]))
                    found.lengths.append(length)
                    found.was_cut |= not terminated
                if found.steps >= steps or time.monotonic() >= deadline:
                    return
            enough_games = _ENOUGH_GAMES if found.steps < 3 * _ENOUGH_STEPS else 3
            if found.has_signal and found.steps >= _ENOUGH_STEPS and len(found.scores) >= enough_games:
                return

    def _game(self, seed: int | None) -> Iterator[tuple[int, float, bool, bool]]:
        """Yield for each step a hash of the observations around it, the reward, and the two flags."""
        found = self._found
        if seed is not None:
            self._rng = np.random.default_rng(seed)
        self._where = f"the reset after step {found.steps:,}" if found.observations else "the first reset"
        result = self._call("reset", seed=seed)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise Fault("reset does not return an observation and an info dict.", "End it with `return obs, {}`.")
        obs, info = result
        first = self._measure(obs)
        index = -1
        for number in count(found.steps + 1):
            legal = self._legal_indices(obs, info)
            # Where each step costs the same, only an early end tells actions apart. Held actions find more of those,
            # and a half-trained network holds its actions too.
            is_searching = found.steps >= _ENOUGH_STEPS and not found.has_signal and found.rewards[0] != 0
            if not (is_searching and index in legal and self._rng.random() < _CHANCE_TO_HOLD):
                index = legal[self._rng.integers(len(legal))]
            obs, reward, terminated, truncated, info = self._step(index, number)
            yield hash((first, self._measure(obs))), reward, terminated, truncated
            if terminated or truncated:
                return

    def _step(self, index: int, number: int) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        action = self._actions.decode(self._actions.from_index(np.array([index])))[0]
        self._where = f"step {number:,}, on the action {action}"
        result = self._call("step", action)
        if not (isinstance(result, tuple) and len(result) == 5 and isinstance(result[4], dict)):
            raise Fault("step does not return Gymnasium's five values.", _STEP_FIX)
        obs, reward, terminated, truncated, info = result
        try:
            reward = float(np.asarray(reward).item())
            if not abs(reward) <= float(np.finfo(np.float32).max):
                raise Fault(f"At {self._where}, the reward is {reward}.", f"Return a finite number. {_NAN_FIX}")
            return obs, reward, bool(terminated), bool(truncated), info
        except (TypeError, ValueError) as error:
            raise Fault(f"At {self._where}, the reward and the two flags are {result[1:4]}.", _STEP_FIX) from error

    def _call(self, method: str, *arguments: object, **keywords: object) -> Any:
        try:
            return self._env.get_wrapper_attr(method)(*arguments, **keywords)
        except Exception as error:  # a user's env can raise anything
            raise raised(f"At {self._where}, {method}", error) from error

    def _measure(self, obs: Any) -> int:
        """Check an observation, and add it to the extents. Returns its hash."""
        try:
            fields = [(each, checked_copy(each)) for each in fields_of(self._env.observation_space, obs, "obs")]
        except ValueError as error:
            advice = _NAN_FIX if "NaN" in str(error) else "Make the observations and observation_space agree."
            raise Fault(f"At {self._where}, {error}", advice) from error
        self._found.observations += 1
        for each, values in fields:
            if values.size:
                self._found.extents.setdefault(each.name, Extent(each.space)).add(values)
        return hash(tuple(values.tobytes() for _, values in fields))

    def _legal_indices(self, obs: Any, info: Mapping[str, Any]) -> np.ndarray:
        found = self._found
        try:
            if (mask := self._mask(obs, info)) is not None:
                legal = np.flatnonzero(self._actions.masks(flags_in(mask), 1))
                if not legal.size:
                    problem = f"At {self._where}, {found.mask_source} allows no action, yet the game has not ended."
                    raise Fault(problem, "End the game there, or add an action that does nothing.")
                return legal
        except (TypeError, ValueError) as error:
            source = found.mask_source or "what the env gives"
            raise Fault(f"At {self._where}, {source} is no mask. {error}", _MASK_FIX) from error
        found.lacked_a_mask = True
        if found.steps < _SEARCHED_STEPS:
            for name, value in suspects_in(self._env, obs, info):
                found.suspects[name].add(rules_out_an_action(name, value, self._actions))
        return np.arange(self._actions.count)

    def _mask(self, obs: Any, info: Mapping[str, Any]) -> object:
        """Return the mask that training would obey, if there is one, and note where it lies."""
        if self._env.has_wrapper_attr(METHOD) and callable(self._env.get_wrapper_attr(METHOD)):
            self._found.mask_source = f"{METHOD}()"
            return flags_in(self._call(METHOD))
        for name, entries in (("obs", obs), ("info", info)):
            if isinstance(entries, Mapping) and (mask := mask_in(entries)) is not None:
                self._found.mask_source = next(place for place, each in named_like_masks(name, entries) if each is mask)
                if entries is obs and isinstance(mask, tuple | dict):
                    raise ValueError("In an observation, a mask must be one array.")
                return mask
        return None
