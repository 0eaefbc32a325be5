"""Cutting an episode short."""

import math
from typing import Annotated, Any

import gymnasium as gym
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.monitor import Monitor
from typing_extensions import TypedDict

from sb3_ndqn.config.values import Range, check_each


class Cap(TypedDict, total=False):
    score: Annotated[float, Range(0, above_low=True, may_be_infinite=True)]
    steps: Annotated[float, Range(1, may_be_infinite=True)]


class EpisodeCap(gym.Wrapper):
    """Truncates an episode that has gone well enough, or on for long enough. Apply it before `Monitor`.

    :param env: The env to wrap
    :param score: End the episode once its rewards add up to this
    :param steps: End the episode after this many steps
    """

    def __init__(self, env: gym.Env, score: float = math.inf, steps: float = math.inf) -> None:
        super().__init__(env)
        self._max_score, self._max_steps = check_each(Cap, score=score, steps=steps)
        self._score, self._steps = 0.0, 0
        if is_wrapped(env, Monitor):
            raise ValueError(
                "A Monitor inside EpisodeCap would not record the episodes that it ends. Wrap the env in "
                "EpisodeCap first, or in the Zoo use the key episode_cap."
            )

    def reset(self, **kwargs: Any) -> Any:
        self._score, self._steps = 0.0, 0
        return self.env.reset(**kwargs)

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(action)
        self._score += float(reward)
        self._steps += 1
        is_capped = self._score >= self._max_score or self._steps >= self._max_steps
        return obs, reward, terminated, truncated or is_capped, info


def cap_inside(monitor: Any, cap: dict[str, float] | None) -> gym.Env:
    """Put an EpisodeCap inside the Monitor that `make_vec_env` hands to its `wrapper_class`."""
    if cap:
        monitor.env = EpisodeCap(monitor.env, **cap)
    return monitor
