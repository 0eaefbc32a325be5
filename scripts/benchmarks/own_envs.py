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
