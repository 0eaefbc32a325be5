"""Problems that are known only by a table, and the rules that write those tables."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import pandas as pd
from gymnasium import spaces

from benchmarks.problems import business


class Retention(gym.Env):
    """For 26 weeks, leave a customer alone, write, or give a discount. Letters tire, and the unengaged leave."""

    COSTS = 0, 0.1, 16
    observation_space = spaces.Box(0, np.inf, (4,))
    action_space = spaces.Discrete(3)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.engagement = self.np_random.uniform(0.2, 0.9)
        self.spend = self.np_random.lognormal(3, 0.6)
        self.fatigue, self.week = 0.0, 0
        return self._observation(), {}

    def step(self, action: int) -> business.Step:
        rng, lifts = self.np_random, (0, 0.12 - 0.07 * self.fatigue, 0.2)
        self.engagement = min(max(self.engagement + lifts[action] + rng.normal(-0.06, 0.04), 0), 1)
        takings = self.spend if rng.random() < self.engagement else 0
        leaves = rng.random() < (1 - self.engagement) ** 2 / 4
        self.fatigue = 0.7 * self.fatigue + (action == 1)
        self.week += 1
        return self._observation(), takings - self.COSTS[action], bool(leaves or self.week == 26), False, {}

    def _observation(self) -> np.ndarray:
        return np.array([self.engagement, self.spend, self.fatigue, self.week], np.float32)


def act_on_low_engagement(obs: np.ndarray) -> int:
    return int(obs[0] < 0.5) + int(obs[0] < 0.3)


def flat_inventory() -> gym.Env:
    numbers = gym.wrappers.FilterObservation(business.Inventory(), ["forecast", "pipeline", "stock"])
    return gym.wrappers.FlattenObservation(numbers)


def order_the_forecast(obs: np.ndarray) -> int:
    return round(obs[0] / business.Inventory.LOT) - int(obs[3] > 1000)


def head_for_the_far_corner(cell: int) -> int:
    return 2 if cell // 4 > cell % 4 else 1


def follow_the_pole(obs: np.ndarray) -> int:
    return int(obs[2] > 0)


class Log(NamedTuple):
    make: Callable[[], gym.Env]
    rule: Callable[[Any], int]
    epsilon: float  # the share of its decisions that are random
    episodes: int
    has_propensities: bool = True

    def table(self, seed: int, episodes: int | None = None) -> pd.DataFrame:
        """Play the rule, and list its decisions by their time, as an export would."""
        env, rng, rows = self.make(), np.random.default_rng(seed), []
        count = int(env.action_space.n)  # type: ignore[attr-defined]
        env.reset(seed=seed)
        for episode in range(episodes or self.episodes):
            obs, time, is_over = env.reset()[0], 0, False
            while not is_over:
                usual = self.rule(obs)
                action = int(rng.integers(count)) if rng.random() < self.epsilon else usual
                following, reward, terminated, truncated, _ = env.step(action)
                chance = self.epsilon / count + (1 - self.epsilon) * (action == usual)
                rows.append((episode, time, action, reward, chance, terminated, *np.ravel(obs)))
                obs, time, is_over = following, time + 1, terminated or truncated
        features = [f"x{place}" for place in range(np.size(obs))]
        columns = ["episode", "time", "action", "reward", "propensity", "ended", *features]
        return pd.DataFrame(rows, columns=columns).sort_values(["time", "episode"])


LOGS = {
    "narrow-retention": Log(Retention, act_on_low_engagement, 0.05, 6000),
    "retention": Log(Retention, act_on_low_engagement, 0.15, 3000, has_propensities=False),
    "inventory": Log(flat_inventory, order_the_forecast, 0.3, 600),
    "cart-pole": Log(partial(gym.make, "CartPole-v1", max_episode_steps=100), follow_the_pole, 0.5, 800, False),
    "frozen-lake": Log(partial(gym.make, "FrozenLake-v1", max_episode_steps=25), head_for_the_far_corner, 0.9, 6000),
}
