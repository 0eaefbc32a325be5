"""The random games of `ndqn check`. They are a model's warm-up, so the check refuses whatever training would."""

import math
import time
import traceback
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np

from sb3_ndqn.ndqn import NDQN
from sb3_ndqn.spaces.fitting import bounds_of, checked_copy, fields_of
from sb3_ndqn.spaces.masks import mask_in
from sb3_ndqn.use.stray_masks import rules_out_an_action, suspects_in

_ENOUGH_GAMES, _ENOUGH_STEPS = 20, 2_000
_FIRST_STEPS = 200  # which are searched for masks under other names, and played twice
_RESET_FIX = "Mend it so that `reset(self, *, seed=None, options=None)` returns (obs, info)."
_STEP_FIX = (
    "Mend it so that `step` returns (obs, reward, terminated, truncated, info), and if it refuses some actions, flag "
    "the legal ones in a method action_masks()."
)
_VALUE_FIX = "Make the observations agree with observation_space, and look for a division by zero if one is NaN."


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


@contextmanager
def blaming(what: str, fix: str, passing: Any = ()) -> Iterator[None]:
    """Turn an error of the env's own into a ValueError that names the line that it came from."""
    try:
        yield
    except passing:
        raise
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        where = "" if place.filename == __file__ else f" ({place.filename}, line {place.lineno})"
        raise ValueError(f"{what} raised {type(error).__name__}: {error}{where}. {fix}") from error


class Survey(gym.Wrapper):
    """Checks and notes what an env returns. `play` raises a ValueError for whatever would stop training."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.rewards: list[float] = []
        self.scores: list[float] = []  # of the games that ended
        self.lengths: list[int] = []
        self.was_cut = False  # whether a game ended at a time limit
        self.has_signal = False  # whether any action could be told from another by its rewards
        self.extents: dict[str, Extent] = {}
        self.suspects: dict[str, set[bool | None]] = defaultdict(set)  # the verdicts of `rules_out_an_action`
        self.differs_at: int | None = None  # the step at which the same seed and actions gave something else
        self.remarks: list[str] = []  # of the model, on what it leaves out
        self._first_game: list[tuple[Any, object]] = []  # each action, and what it gave

    def play(self, seed: int, steps: int, seconds: float) -> NDQN:
        """Play until a limit is reached, or enough games have been seen. Returns the model that played."""
        deadline = time.monotonic() + 0.8 * seconds  # the rest is for the repeated game
        with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
            model = NDQN("auto", self, learning_starts=steps, buffer_size=100, seed=seed, device="cpu", backend="torch")
        self.remarks = list(dict.fromkeys(str(each.message) for each in caught if each.category is UserWarning))
        self._run = model.training_run
        with warnings.catch_warnings(action="ignore"), redirect_stdout(None):  # "auto" would print its settings
            model.learn(steps, lambda *_: time.monotonic() < deadline and not self._has_seen_enough(steps))
        self.differs_at = self._repeat_first_game(seed, deadline + 0.2 * seconds)
        return model

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        with blaming(f"After {len(self.rewards):,} steps, reset", _RESET_FIX):
            obs, info = self.env.reset(seed=seed)
            info = {**info}
        self._note(f"After {len(self.rewards):,} steps and a reset", None, obs, info)
        return obs, info

    def step(self, action: Any) -> Any:
        when = f"At step {len(self.rewards) + 1:,}, on the action {action}"
        with blaming(f"{when}, step", _STEP_FIX):
            obs, reward, terminated, truncated, info = self.env.step(action)
            reward, is_over, info = float(np.asarray(reward).item()), bool(terminated or truncated), {**info}
        self._note(when, action, obs, info, reward, is_over)
        self.rewards.append(reward)
        self.has_signal |= reward != self.rewards[0] or (bool(terminated) and reward != 0)
        if is_over:
            self.lengths.append(len(self.rewards) - sum(self.lengths))
            self.scores.append(sum(self.rewards[-self.lengths[-1] :]))
            self.was_cut |= not terminated
        return obs, reward, terminated, truncated, info

    def _note(self, when: str, action: Any, obs: Any, info: dict[str, Any], *outcome: object) -> None:
        try:
            fields = [(each, checked_copy(each)) for each in fields_of(self.observation_space, obs, "obs")]
        except ValueError as error:
            raise ValueError(f"{when}, {error} {_VALUE_FIX}") from error
        for each, values in fields:
            if values.size:
                self.extents.setdefault(each.name, Extent(each.space)).add(values)
        if len(self.rewards) < _FIRST_STEPS and not self._run.masks.apply and mask_in(info) is None:
            for name, value in suspects_in(self.env, obs, info):
                self.suspects[name].add(rules_out_an_action(name, value, self._run.actions))
        if len(self.rewards) < _FIRST_STEPS and not self.lengths:
            self._first_game.append((action, (self._digest(obs), *outcome)))

    def _digest(self, obs: Any) -> int:
        return hash(tuple(each.values.tobytes() for each in fields_of(self.observation_space, obs, "obs")))

    def _has_seen_enough(self, limit: int) -> bool:
        steps = len(self.rewards)
        games = _ENOUGH_GAMES if steps < 3 * _ENOUGH_STEPS else 3
        return steps >= limit or (self.has_signal and steps >= _ENOUGH_STEPS and len(self.scores) >= games)

    def _repeat_first_game(self, seed: int, deadline: float) -> int | None:
        """Return the first step at which the same seed and actions give something else, if there is one."""
        for number, (action, before) in enumerate(self._first_game):
            again: object = None
            with suppress(Exception):  # in another game, the action may be illegal
                if number == 0:
                    again = (self._digest(self.env.reset(seed=seed)[0]),)
                else:
                    obs, reward, terminated, truncated, _ = self.env.step(action)
                    again = self._digest(obs), reward, terminated or truncated
            if again != before:
                return number
            if time.monotonic() > deadline:
                break
        return None
