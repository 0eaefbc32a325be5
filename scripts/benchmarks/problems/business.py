"""Three small problems of the kinds that users bring: ordering, packing and keeping stock."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

Step = tuple[Any, float, bool, bool, dict[str, Any]]


class Ordering(gym.Env):
    """Order 0 to 4 packs of each of 8 products, for 50 days. They come the next day, on one truck that costs 3."""

    DEMAND = np.array([4, 6, 3, 8, 5, 2, 7, 4.0])
    MARGIN = np.array([3, 2, 5, 1.5, 3, 6, 2, 4.0])
    PACK = np.ceil(DEMAND / 2)
    SHELF = 60

    def __init__(self) -> None:
        self.observation_space = spaces.Box(0, self.SHELF, (8,))
        self.action_space = spaces.MultiDiscrete([5] * 8)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.day = 0
        self.stock = self.np_random.poisson(self.DEMAND).astype(np.float32)
        return self.stock, {}

    def step(self, action: np.ndarray) -> Step:
        sold = np.minimum(self.stock, self.np_random.poisson(self.DEMAND))
        unsold = self.stock - sold
        profit = sold @ self.MARGIN - 0.5 * unsold.sum() - 3.0 * action.any()
        self.stock = np.minimum(unsold + action * self.PACK, self.SHELF).astype(np.float32)
        self.day += 1
        return self.stock, float(profit), False, self.day == 50, {}


def order_up_to_a_level(stock: np.ndarray) -> np.ndarray:
    demand = Ordering.DEMAND
    lacking = demand + 1.3 * np.sqrt(demand) - np.maximum(stock - demand, 0)
    return np.clip(np.round(lacking / Ordering.PACK), 0, 4).astype(int)


class Knapsack(gym.Env):
    """Pack a sack that holds a weight of 4. A row has an item's weight, its value, whether it fits, and the room."""

    def __init__(self, rows: int = 50) -> None:
        self.rows = rows
        self.observation_space = spaces.Box(0, 5, (rows, 4))
        self.action_space = spaces.Discrete(rows)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.is_on_offer = np.arange(self.rows) < self.np_random.integers(self.rows * 2 // 5, self.rows + 1)
        self.weights, self.values = self.np_random.uniform(0.05, 1, (2, self.rows)) * self.is_on_offer
        self.room = 4.0
        return self._table(), {}

    def action_masks(self) -> np.ndarray:
        return self.is_on_offer & (self.weights <= self.room)

    def step(self, action: int) -> Step:
        self.is_on_offer[action] = False
        self.room -= self.weights[action]
        return self._table(), float(self.values[action]), not self.action_masks().any(), False, {}

    def _table(self) -> np.ndarray:
        columns = self.weights, self.values, self.action_masks(), np.full(self.rows, self.room)
        return np.column_stack(columns).astype(np.float32)


def best_value_per_weight(table: np.ndarray) -> int:
    weights, values, fits, _ = table.T
    return int(np.argmax(np.where(fits > 0, values / np.maximum(weights, 1e-9), -1)))


class Inventory(gym.Env):
    """Order 0 to 7 lots a week, for a year. They come two weeks later, and unmet demand is lost."""

    LOT, CAPACITY = 250, 5000

    def __init__(self) -> None:
        self.action_space = spaces.Discrete(8)
        self.observation_space = spaces.Dict(
            stock=spaces.Box(0, self.CAPACITY, (1,)),
            pipeline=spaces.Box(0, 7 * self.LOT, (2,)),
            forecast=spaces.Box(0, 2000, (1,)),
            action_mask=spaces.MultiBinary(8),
        )

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.week = 0
        self.stock = 1500.0
        self.pipeline = [750.0, 750.0]
        return self._observation(), {}

    def step(self, action: int) -> Step:
        ordered = float(self.LOT * action)
        self.stock += self.pipeline.pop(0)
        self.pipeline.append(ordered)
        demand = max(0.0, self.np_random.normal(self._forecast(), 150))
        sold = min(demand, self.stock)
        self.stock -= sold
        self.week += 1
        costs = 0.5 * ordered + 0.15 * self.stock + 0.3 * (demand - sold) + 30 * (ordered > 0)
        return self._observation(), sold - costs, False, self.week == 52, {}

    def _forecast(self) -> float:
        return 800 + 300 * np.sin(2 * np.pi * self.week / 26)

    def _observation(self) -> dict[str, np.ndarray]:
        fits = self.stock + sum(self.pipeline) + self.LOT * np.arange(8) <= self.CAPACITY
        numbers = {"stock": [self.stock], "pipeline": self.pipeline, "forecast": [self._forecast()]}
        return {key: np.array(each, np.float32) for key, each in numbers.items()} | {
            "action_mask": fits.astype(np.int8)
        }


def cover_three_weeks(obs: dict[str, np.ndarray]) -> int:
    lacking = 3 * obs["forecast"][0] - obs["stock"][0] - obs["pipeline"].sum()
    return int(np.clip(round(lacking / Inventory.LOT), 0, obs["action_mask"].sum() - 1))
