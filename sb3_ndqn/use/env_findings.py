"""What `ndqn check` makes of its random games."""

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple, get_args

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space

from sb3_ndqn.networks.cell_codes import is_grid
from sb3_ndqn.spaces.masks import KEY, METHOD
from sb3_ndqn.use.env_survey import Survey
from sb3_ndqn.use.stray_masks import ACTION_NAME

_LARGE_INPUT, _LARGE_REWARD, _TINY = 100.0, 50.0, 0.01
_FEW_STEPS = 500  # too few to say that something never happens
_ENDLESS_STEPS = 10_000
_RARELY = 0.01  # a share of the observations
_FAR_FROM_ONE = "A named policy, such as MlpPolicy, learns badly from a scale so far from 1."
_SCALE_FIX = '"auto" learns the scale. With a named policy, pass autoscale=True'
Level = Literal["error", "warning", "note"]


class Finding(NamedTuple):
    """After an error, training would fail or be wrong. A warning may cost score or time. "auto" deals with a note."""

    level: Level
    problem: str
    fix: str


def from_message(level: Level, message: str) -> Finding:
    """Split one of the package's messages, which end in their fix or in what they got."""
    problem, _, fix = message.rpartition(". ")
    is_fix = problem and not fix.startswith("Got")
    return Finding(level, f"{problem}.", fix) if is_fix else Finding(level, message, "Change the env to match.")


def findings_of(found: Survey) -> list[Finding]:
    """Return what is wrong with an env on which training would not stop, the gravest first."""
    findings = [*_observations(found), *_reward_scale(found), *_games(found)]
    findings += [from_message("note", remark) for remark in found.remarks]
    strays = [name for name, verdicts in found.suspects.items() if True in verdicts and None not in verdicts]
    if strays:
        problem = f"{strays[0]} looks like an action mask, but is not used, so training would take illegal actions."
        places = f"from a method {METHOD}(), or as obs[{KEY!r}] or info[{KEY!r}]"
        level: Level = "error" if any(map(ACTION_NAME.search, strays)) else "warning"
        findings.append(Finding(level, problem, f"Give a flag for each action, true where it is legal, {places}."))
    if found.differs_at is not None:
        problem = f"The seed does not repeat: games with the same seed and actions differ at step {found.differs_at}."
        fix = (
            "For scores that can be reproduced, call super().reset(seed=seed) in reset, draw all random numbers from "
            "self.np_random, and have reset clear all that a game changes."
        )
        findings.append(Finding("warning", problem, fix))
    return sorted(findings, key=lambda finding: get_args(Level).index(finding.level))


def _observations(found: Survey) -> Iterator[Finding]:
    badly_scaled = []
    seen = len(found.rewards) + len(found.lengths) + 1
    for name, extent in found.extents.items():
        if not isinstance(space := extent.space, spaces.Box):
            continue
        span = f"runs from {extent.low:.4g} to {extent.high:.4g}"
        low, high = float(space.low.min()), float(space.high.max())
        is_far = extent.low < low - (high - low) or extent.high > high + (high - low)
        if extent.outside > _RARELY * seen or (extent.outside and is_far):
            problem = f"{name} lies outside {space} in {extent.outside:,} of {seen:,} observations."
            fix = "Widen the bounds, or clip the values. If they were never meant to get there, the env has a bug."
            # A grid's code beyond the bounds would be read as the nearest within.
            yield Finding("error" if is_grid(space) else "warning", f"{problem} It {span}.", fix)
        if is_image_space(space) and is_grid(space) and extent.high < 64:
            problem = f"{name} is a small grid of codes. A named policy takes it for a picture, and divides it by 255."
            yield Finding("note", problem, '"auto" gives each code a flag. With a named policy, pass cell_codes=True.')
        size = max(abs(extent.low), abs(extent.high))
        if not is_image_space(space) and (size > _LARGE_INPUT or 0 < size < _TINY):
            badly_scaled.append(f"{name} {span}")
    if badly_scaled:
        yield Finding("note", f"{'; '.join(badly_scaled)}. {_FAR_FROM_ONE}", f"{_SCALE_FIX}.")


def _reward_scale(found: Survey) -> Iterator[Finding]:
    paid = np.array([reward for reward in found.rewards if reward])
    size = math.sqrt(np.mean(paid**2)) if paid.size else 1.0
    if not _TINY <= size <= _LARGE_REWARD:
        problem = f"Rewards run from {min(found.rewards):.4g} to {max(found.rewards):.4g}. {_FAR_FROM_ONE}"
        yield Finding("note", problem, f"{_SCALE_FIX}, or reward_scale={1 / size:.1g}.")


def _games(found: Survey) -> Iterator[Finding]:
    steps, spec = len(found.rewards), found.env.spec
    if steps < _FEW_STEPS and not (found.lengths and found.has_signal):
        problem = f"{steps:,} steps are too few to tell whether rewards come and games end."
        yield Finding("warning", problem, "Raise --steps and --seconds.")
        return
    if not found.has_signal:
        reward = found.rewards[0]
        what = f"Every reward was {reward:g}, and no game terminated," if reward else "No reward came"
        yield Finding(
            "warning",
            f"{what} in {steps:,} random steps. Until exploring finds a difference, there is nothing to learn.",
            "Reward progress too, or give demonstrations with add_data, or explore further with "
            "exploration_repeat=100 or bonus='counts'.",
        )
    unfinished = steps - sum(found.lengths)
    has_limit = spec and (spec.max_episode_steps or spec.kwargs.get("max_num_frames_per_episode"))
    if not (has_limit or found.was_cut) and (not found.lengths or unfinished >= _ENDLESS_STEPS):
        yield Finding(
            "warning",
            f"A game had not ended after {unfinished:,} steps. If games never end, no score is logged, and an "
            "evaluation does not finish.",
            "Give gym.register a max_episode_steps, or return truncated=True at a time limit.",
        )
