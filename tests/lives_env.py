"""A game with lives, whose score shows when its steps were played."""

from types import SimpleNamespace

import gymnasium as gym
import numpy as np
from stable_baselines3.common.callbacks import BaseCallback

from tests.helpers import VECTOR


class Clock(BaseCallback):
    now = 0

    def _on_step(self):
        Clock.now = self.num_timesteps
        return True


class LivesEnv(gym.Env):
    """Each step earns the Clock's time. A game lasts 5 steps, or 7 after an odd seed."""

    observation_space, action_space = VECTOR, gym.spaces.Discrete(2)

    def __init__(self, render_mode=None):
        self.length = 5

    @property
    def ale(self):
        return SimpleNamespace(lives=lambda: (self.left + 3) // 4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.length = self.length if seed is None else 5 + 2 * (seed % 2)
        self.left = self.length
        return np.zeros(3, np.float32), {}

    def step(self, action):
        self.left -= 1
        return np.zeros(3, np.float32), Clock.now, not self.left, False, {}


class MaskedLivesEnv(LivesEnv):
    def action_masks(self):
        return np.ones(2, bool)


gym.register("Lives-v0", f"{__name__}:LivesEnv")
