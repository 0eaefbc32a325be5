"""Envs of the kind that users bring, for the benchmarks. Importing this registers them."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Cue(gym.Env):
    """Shows a sign, then 19 steps of noise, and then asks for the sign. The answer earns 1 or -1."""

    observation_space = spaces.Box(-1, 1, (3,))
    action_space = spaces.Discrete(2)
    DELAY = 20

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.sign, self.steps = int(self.np_random.integers(2)), 0
        return self._observation(), {}

    def step(self, action: int) -> Any:
        self.steps += 1
        is_answer = self.steps > self.DELAY
        return self._observation(), is_answer * (1.0 if action == self.sign else -1.0), is_answer, False, {}

    def _observation(self) -> np.ndarray:
        sign = 2 * self.sign - 1 if self.steps == 0 else 0
        return np.array([sign, self.steps == self.DELAY, self.np_random.uniform(-1, 1)], np.float32)


class Reservoir(gym.Env):
    """Sell the water behind a dam as power, over 3 days of hours. Prices swing by the day, and a full lake spills.

    Action n runs n turbines, and is legal only if there is water for them.
    """

    CAPACITY, TURBINE, HOURS = 400_000, 10_000, 72

    def __init__(self, mask_in: str = "observation") -> None:
        self.mask_in, self.illegal_actions, self.action_space = mask_in, 0, spaces.Discrete(5)
        parts: dict[str, spaces.Space] = {
            "water": spaces.Box(0, self.CAPACITY, (1,)),
            "price": spaces.Box(0, 1, (1,)),
            "hour": spaces.Discrete(24),
        }
        self.observation_space = spaces.Dict(
            parts | ({} if mask_in == "info" else {"action_mask": spaces.MultiBinary(5)})
        )

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.water, self.hour = self.CAPACITY / 4, 0
        return self._next_hour()

    def step(self, action: int) -> Any:
        flow = int(action) * self.TURBINE
        if flow > self.water:
            self.illegal_actions, flow = self.illegal_actions + 1, 0
        income = flow * self.price
        self.water = min(self.water - flow + self.np_random.uniform(0, 2 * self.TURBINE), self.CAPACITY)
        self.hour += 1
        obs, info = self._next_hour()
        return obs, income, False, self.hour == self.HOURS, info

    def _next_hour(self) -> Any:
        self.price = 0.05 * np.exp(0.6 * np.sin(np.pi * self.hour / 12) + 0.2 * self.np_random.uniform(-2, 2))
        water, price = np.array([[self.water], [self.price]], np.float32)
        obs = {"water": water, "price": price, "hour": self.hour % 24}
        mask = {"action_mask": (np.arange(5) * self.TURBINE <= self.water).astype(np.int8)}
        return (obs, mask) if self.mask_in == "info" else (obs | mask, {})


def cartpole_without_velocities() -> gym.Env:
    env: Any = gym.make("CartPole-v1")
    space = spaces.Box(env.observation_space.low[::2], env.observation_space.high[::2])
    return gym.wrappers.TransformObservation(env, lambda obs: obs[::2], space)


def in_units(env: gym.Env, factor: float) -> gym.Env:
    """Multiplies the rewards, and the observations if they are measurements and not codes."""
    space: Any = env.observation_space
    if isinstance(space, spaces.Box):
        space = spaces.Box(-np.inf, np.inf, space.shape)
        env = gym.wrappers.TransformObservation(env, lambda obs: obs * np.float32(factor), space)
    return gym.wrappers.TransformReward(env, lambda reward: float(reward) * factor)


gym.register("Cue-v0", f"{__name__}:Cue")
gym.register("CartPoleWithoutVelocities-v0", f"{__name__}:cartpole_without_velocities")
gym.register("Reservoir-v0", f"{__name__}:Reservoir")
