"""What `ndqn check` makes of its random games."""

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple, get_args

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space

from sb3_ndqn.networks.cell_codes import is_grid
from sb3_ndqn.spaces.masks import KEY, METHOD
from sb3_ndqn.use.env_survey import Extent, Survey, speaks_of_actions

_LARGE_INPUT, _LARGE_REWARD, _TINY = 100.0, 50.0, 0.01
_FEW_STEPS = 500  # too few to say that something never happens
_ENDLESS_STEPS = 10_000
_RARELY = 0.01  # a share of the observations
Level = Literal["error", "warning", "note"]


class Finding(NamedTuple):
    """After an error, training would fail or be wrong. A warning may cost score or time. "auto" deals with a note."""

    level: Level
    problem: str
    fix: str


def findings_of(found: Survey, env: gym.Env) -> list[Finding]:
    """The gravest first."""
    findings = [] if found.fault is None else [Finding("error", *found.fault.args)]
    findings += _masks(found)
    for name, extent in found.extents.items():
        findings += _field(name, extent, found.observations)
    findings += _input_scale(found)
    findings += _reward_scale(found)
    if found.fault is None:
        findings += _games(found, _has_time_limit(env))
    if found.differs_at is not None:
        where = f"differ from step {found.differs_at}" if found.differs_at else "begin differently"
        findings.append(
            Finding(
                "warning",
                f"The seed does not repeat: two games with the same seed and actions {where}. So scores cannot be "
                "reproduced.",
                "Call super().reset(seed=seed) in reset, draw all random numbers from self.np_random, and have reset "
                "clear all that a game changes.",
            )
        )
    return sorted(findings, key=lambda finding: get_args(Level).index(finding.level))


def _masks(found: Survey) -> Iterator[Finding]:
    if found.other_masks and found.mask_source is None:
        yield Finding(
            "error" if any(map(speaks_of_actions, found.other_masks)) else "warning",
            f"{found.other_masks[0]} looks like an action mask, but is not used, so training would take illegal "
            "actions.",
            f"Give a flag for each action, true where it is legal, from a method {METHOD}(), or as obs[{KEY!r}] or "
            f"info[{KEY!r}].",
        )
    if found.lacks_masks:
        yield Finding(
            "error",
            f"Only some infos have {KEY!r}, so training would refuse the env.",
            "Put it in the info of every reset and every step.",
        )


def _field(name: str, extent: Extent, observations: int) -> Iterator[Finding]:
    space, span = extent.space, f"runs from {extent.low:.4g} to {extent.high:.4g}"
    if not isinstance(space, spaces.Box):
        return
    low, high = float(space.low.min()), float(space.high.max())
    is_far = extent.low < low - (high - low) or extent.high > high + (high - low)
    if extent.outside > _RARELY * observations or (extent.outside and is_far):
        yield Finding(
            "error" if is_grid(space) else "warning",  # a code beyond the bounds would be read as the nearest within
            f"{name} lies outside {space} in {extent.outside:,} of {observations:,} observations. It {span}.",
            "Widen the bounds, or clip the values. If they were never meant to get there, the env has a bug.",
        )
    if is_image_space(space) and is_grid(space) and extent.high < 64:
        yield Finding(
            "note",
            f"{name} is a small grid of codes. A named policy takes it for a picture, and divides it by 255.",
            '"auto" gives each code a flag. With a named policy, pass cell_codes=True.',
        )


def _input_scale(found: Survey) -> Iterator[Finding]:
    spans = []
    for name, extent in found.extents.items():
        size = max(abs(extent.low), abs(extent.high))
        is_vector = isinstance(extent.space, spaces.Box) and not is_image_space(extent.space)
        if is_vector and (size > _LARGE_INPUT or 0 < size < _TINY):
            spans.append(f"{name} runs from {extent.low:.4g} to {extent.high:.4g}")
    if spans:
        yield Finding(
            "note",
            f"{'; '.join(spans)}. A named policy, such as MlpPolicy, learns badly from a scale so far from 1.",
            '"auto" learns the scale. With a named policy, pass autoscale=True.',
        )


def _reward_scale(found: Survey) -> Iterator[Finding]:
    paid = np.array([reward for reward in found.rewards if reward])
    size = math.sqrt(np.mean(paid**2)) if paid.size else 1.0
    if not _TINY <= size <= _LARGE_REWARD:
        yield Finding(
            "note",
            f"Rewards run from {min(found.rewards):.4g} to {max(found.rewards):.4g}. A named policy, such as "
            "MlpPolicy, learns badly from a scale so far from 1.",
            f'"auto" learns the scale. With a named policy, pass autoscale=True, or reward_scale={1 / size:.1g}.',
        )


def _has_time_limit(env: gym.Env) -> bool:
    """Whether one is declared. Atari's is the emulator's own."""
    return env.spec is not None and bool(
        env.spec.max_episode_steps or env.spec.kwargs.get("max_num_frames_per_episode")
    )


def _games(found: Survey, has_time_limit: bool) -> Iterator[Finding]:
    if found.steps < _FEW_STEPS and not (found.lengths and found.has_signal):
        yield Finding(
            "warning",
            f"{found.steps:,} steps are too few to tell whether rewards come and games end.",
            "Raise --steps and --seconds.",
        )
        return
    if not found.has_signal:
        what = (
            f"Every reward was {found.rewards[0]:g}, and no game terminated," if found.rewards[0] else "No reward came"
        )
        yield Finding(
            "warning",
            f"{what} in {found.steps:,} random steps. Until exploring finds a difference, there is nothing to learn.",
            "Reward progress too, or give demonstrations with add_data, or explore further with "
            "exploration_repeat=100 or bonus='counts'.",
        )
    unfinished, was_cut = found.steps - sum(found.lengths), found.terminations < len(found.lengths)
    if not (has_time_limit or was_cut) and (not found.lengths or unfinished >= _ENDLESS_STEPS):
        yield Finding(
            "warning",
            f"A game had not ended after {unfinished:,} steps. If games never end, no score is logged, and an "
            "evaluation does not finish.",
            "Give gym.register a max_episode_steps, or return truncated=True at a time limit.",
        )
