"""Small envs and models for the tests."""

import os
import subprocess
import sys
from contextlib import redirect_stdout
from io import StringIO
from unittest.mock import patch

import gymnasium as gym
import numpy as np
import torch as th
from click.testing import CliRunner
from gymnasium import spaces

from sb3_ndqn import NDQN
from sb3_ndqn.cli import main

VECTOR = spaces.Box(-1, 1, (3,), np.float32)
IMAGE = spaces.Box(0, 255, (36, 36, 3), np.uint8)
MIXED = spaces.Dict({"image": IMAGE, "vector": VECTOR, "choice": spaces.Discrete(3)})
QUICK = {"learning_starts": 10, "batch_size": 8, "buffer_size": 500, "target_update_interval": 16, "seed": 0}
PONG = "PongNoFrameskip-v4"


class NoiseEnv(gym.Env):
    """Random observations and rewards, in episodes of 7 steps."""

    def __init__(self, observation_space=VECTOR, action_space=None):
        self.observation_space = observation_space
        self.action_space = action_space or spaces.Discrete(3)
        self.actions = []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self._observe(), {}

    def step(self, action):
        self.actions.append(int(action))
        self.steps += 1
        return self._observe(), self.np_random.random(), self.steps == 7, False, {}

    def _observe(self):
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample()


class Forgetful(gym.Env):
    """Each observation and reward is drawn anew. Games last 20 steps, unless they `may_be_lost` sooner."""

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, may_be_lost=False):
        self.may_be_lost = may_be_lost

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.np_random.random(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        obs = self.np_random.random(1, np.float32)
        return obs, self.np_random.random(), bool(self.may_be_lost and obs[0] < 0.1), self.steps == 20, {}

    def state_dict(self):
        return {"steps": self.steps, "rng": self.np_random.bit_generator.state}

    def load_state_dict(self, state):
        self.steps, self.np_random.bit_generator.state = state["steps"], state["rng"]


class ScriptedEnv(gym.Env):
    """Plays back episodes, each a first observation and steps of (observation, reward, terminated, truncated)."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,), np.float32)
    action_space = spaces.Discrete(2)

    def __init__(self, *episodes):
        self.episodes, self.started = episodes, 0

    def reset(self, *, seed=None, options=None):
        first, *self.steps = self.episodes[self.started % len(self.episodes)]
        self.started += 1
        return np.float32([first]), {}

    def step(self, action):
        obs, *outcome = self.steps.pop(0)
        return np.float32([obs]), *outcome, {}


def policy_for(space):
    if isinstance(space, spaces.Dict):
        return "MultiInputPolicy"
    return "CnnPolicy" if len(space.shape) == 3 else "MlpPolicy"


def small_model(space=VECTOR, algorithm=NDQN, env=None, **kwargs):
    return algorithm(policy_for(space), env or NoiseEnv(space), **QUICK | kwargs)


def weights(model):
    return th.cat([tensor.flatten().float() for tensor in model.policy.state_dict().values()])


def python(*arguments, cwd, check=True, env=None):
    """Run a new interpreter, as a user would."""
    variables = (
        os.environ
        | {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MPLBACKEND": "Agg", "SDL_VIDEODRIVER": "dummy"}
        | (env or {})
    )
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, cwd=cwd, env=variables, capture_output=True, text=True, timeout=300)
    assert not check or result.returncode == 0, result.stdout[-2000:] + result.stderr[-4000:]
    return result


def enjoy(*arguments):
    """Run the Zoo's `enjoy` in this process. Returns what it printed."""
    from rl_zoo3.enjoy import enjoy

    with patch("sys.argv", ["enjoy", "--no-render", *map(str, arguments)]), redirect_stdout(StringIO()) as output:
        enjoy()
    return output.getvalue()


def ndqn(*arguments, fails=False):
    """Run the `ndqn` command in this process. Returns what it printed, or if it `fails`, its error."""
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert bool(result.exit_code) == fails, result.output
    return result.stderr if fails else result.stdout
