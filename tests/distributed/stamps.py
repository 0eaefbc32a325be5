"""An env whose every step can be told from all others, and what must then hold of a replay."""

from collections import defaultdict

import gymnasium as gym
import numpy as np
from stable_baselines3.common.callbacks import BaseCallback


class StampEnv(gym.Env):
    """An observation is the env's own random name, and the steps that it has taken. Each step pays 1."""

    observation_space = gym.spaces.Box(0, 2**24, (2,), np.float32)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, length=50, fails_at=None):
        self.length, self.fails_at, self.name, self.steps, self.reward = length, fails_at, None, 0, 1.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.name = self.name or self.np_random.integers(1, 2**24)
        return np.float32([self.name, self.steps]), {}

    def step(self, action):
        if self.steps == self.fails_at:
            raise ConnectionError("the simulator hung up")
        self.steps += 1
        return np.float32([self.name, self.steps]), self.reward, self.steps % self.length == 0, False, {}

    def pay(self, reward):
        assert self.name, "It has not been reset."
        self.reward = reward


class Witness(BaseCallback):
    """Notes the stamp of each transition that the learner counts, and its actor's part of the info."""

    def __init__(self, act=None):
        super().__init__()
        self.stamps, self.actors, self.act = [], [], act

    def _on_step(self):
        self.stamps += map(tuple, self.model._last_obs.tolist())
        self.actors.append(self.locals["infos"][0].get("ndqn_actor"))
        return self.act is None or self.act(self.model) is not False


def assert_each_step_is_stored_once(model, witness):
    """And that no env's steps have a hole, and no return runs from one env's steps into another's."""
    buffer = model.replay_buffer
    stored = list(map(tuple, buffer.observations.reshape(-1, 2).tolist()))
    assert stored == witness.stamps and len(set(stored)) == len(stored) == model.num_timesteps
    steps = defaultdict(list)
    for name, step in stored:
        steps[name].append(step)
    assert all(own == list(range(len(own))) for own in steps.values())

    buffer.gamma, buffer.n_steps = 1, model.n_steps
    sample = buffer.gather(*np.divmod(np.arange(len(stored)), buffer.n_envs))
    (names, spans), rewards = (sample.next_observations - sample.observations).T, sample.rewards[:, 0]
    assert not names.any() and spans.tolist() == rewards.tolist() and spans.max() == model.n_steps
    return len(steps)
