"""Envs that raise at an illegal action."""

from typing import ClassVar

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from tests.helpers import VECTOR


class _MaskedEnv(gym.Env):
    metadata: ClassVar = {"render_modes": ["rgb_array"]}
    action_space = spaces.Discrete(9, start=-2)

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self._next(), {}

    def step(self, action):
        if not self.mask[action + 2]:
            raise RuntimeError(f"{action} is illegal")
        self.steps += 1
        return self._next(), 1.0, bool(self.np_random.random() < 0.1), self.steps == 6, {}

    def render(self):
        return np.zeros((9, 11, 3), np.uint8)

    def _next(self):
        self.mask = self.np_random.permutation(9) < 2
        return self.np_random.uniform(-1, 1, 3).astype(np.float32)


class MethodMaskEnv(_MaskedEnv):
    observation_space = VECTOR

    def action_masks(self):
        return self.mask


class KeyMaskEnv(_MaskedEnv):
    observation_space = spaces.Dict({"vector": VECTOR, "action_mask": spaces.Box(0, 1, (9,), np.int8)})

    def _next(self):
        return {"vector": super()._next(), "action_mask": self.mask.astype(np.int8)}


class InfoMaskEnv(_MaskedEnv):
    """Its observation is its mask. It writes each mask into the same array."""

    observation_space = spaces.Box(0, 1, (9,), np.float32)

    def __init__(self, render_mode=None):
        super().__init__(render_mode)
        self.info = {"action_mask": np.zeros(9, np.int8)}

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0], dict(self.info)

    def step(self, action):
        return *super().step(action)[:4], dict(self.info)

    def state_dict(self):
        return {"steps": self.steps, "mask": self.mask}

    def load_state_dict(self, state):
        vars(self).update(state)

    def _next(self):
        super()._next()
        self.info["action_mask"][:] = self.mask
        return self.mask.astype(np.float32)


gym.register("MethodMask-v0", f"{__name__}:MethodMaskEnv")
gym.register("InfoMask-v0", f"{__name__}:InfoMaskEnv", disable_env_checker=True)
