"""`ndqn check`, on an env that has one flaw at a time."""

import itertools
import shlex
from fnmatch import fnmatchcase

import gymnasium as gym
import numpy as np
import pytest
from click.testing import CliRunner
from gymnasium import spaces

from sb3_ndqn import NDQN
from sb3_ndqn.cli import main

COUNTER = itertools.count()
LEGAL = np.array([1, 0, 1], np.int8)


class Flawed(gym.Env):
    def __init__(self, flaw=None):
        self.flaw = flaw
        bound = 1e4 if flaw == "large" else 1
        self.observation_space = spaces.Box(-bound, bound, (2,))
        if flaw == "grid":
            self.observation_space = spaces.Box(0, 255, (5, 5, 3), np.uint8)
        self.action_space = spaces.Box(-np.inf, 1) if flaw == "unbounded actions" else spaces.Discrete(3)
        masks = {"short mask": [1, 1], "empty mask": [0, 0, 0], "indices as mask": [0, 1, 2], "mask": LEGAL}
        if flaw in masks:
            self.action_masks = lambda: masks[flaw]
        if flaw == "misnamed method":
            self.legal_moves = lambda: [0, 2]
        self.illegal_actions, self.valid_range = 0, (0, 1)  # these only sound like masks

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self._obs(), {"action_mask": LEGAL} if self.flaw == "mask at reset only" else {}

    def step(self, action):
        self.steps += 1
        if action == 1 and self.flaw in ("raises", "mask"):
            raise KeyError("no such move")
        rewards = {"no reward": 0, "same reward": -1, "nan reward": np.nan, "large": 900.0 * action}
        reward, is_cut = rewards.get(self.flaw, action), self.steps == 9 and self.flaw != "endless"
        if self.flaw == "old step":
            return self._obs(), reward, is_cut, {}
        return self._obs(), reward, False, is_cut, {"legal_actions": LEGAL} if self.flaw == "misnamed key" else {}

    def _obs(self):
        if self.flaw == "grid":
            return self.np_random.integers(0, 9, (5, 5, 3), np.uint8)
        obs = self.np_random.uniform(-1, 1, 3 if self.flaw == "shape" else 2)
        factors = {"large": 5000, "outside": 3, "nan": np.nan if self.steps == 4 else 1}
        return np.float32(obs * factors.get(self.flaw, 1) / (2 + next(COUNTER) if self.flaw == "unseeded" else 1))


gym.register("Flawed-v0", Flawed)


def check(*arguments, env="Flawed-v0", steps=500):
    result = CliRunner().invoke(main, ["check", env, "--steps", str(steps), *arguments], catch_exceptions=False)
    findings = [" ".join(part.split()) for part in result.stdout.split("\n\n")]
    return result, [each for each in findings if each.startswith(("Error", "Warning", "Note"))]


@pytest.mark.parametrize(
    ("flaw", "expected"),
    [
        ("mask", []),
        ("large", ["Note: obs runs from -4", "Note: Rewards run from 0 to 1800"]),
        ("grid", ["Note: obs is a small grid"]),
        ("outside", ["Warning: obs lies outside Box"]),
        ("no reward", ["Warning: No reward came in 500"]),
        ("same reward", ["Warning: Every reward was -1"]),
        ("endless", ["Warning: A game had not ended after 500 steps"]),
        ("unseeded", ["Warning: The seed does not repeat"]),
        ("nan", ["Error: At step 4, on the action"]),
        ("nan reward", ["Error: Env 0 returned a NaN or infinite reward at step 1"]),
        ("shape", ["Error: After 0 steps and a reset, obs must have the shape (2,). Got (3,)"]),
        ("short mask", ["Error: An action mask needs 3 flags"]),
        ("indices as mask", ["Error: A mask must be a flag"]),
        ("empty mask", ["Error: The action mask of env 0 allows no action"]),
        ("misnamed method", ["Error: env.legal_moves() looks like an action mask"]),
        ("misnamed key", ["Error: info['legal_actions'] looks like an action mask"]),
        ("mask at reset only", ["Error: Some of the env's infos have an 'action_mask', and some have none"]),
        ("unbounded actions", ["Error: NDQN cuts a Box of actions into bins"]),
        ("raises", ["Error: At step ?, on the action 1, step raised KeyError: 'no such move'"]),
        ("old step", ["Error: At step 1*`step` returns (obs, reward, terminated, truncated, info)"]),
    ],
)
def test_each_flaw_is_named_with_its_fix_and_nothing_else_is(flaw, expected):
    result, findings = check("--env-kwarg", f"flaw={flaw}")
    for finding, start in zip(findings, expected, strict=True):
        assert fnmatchcase(finding, start.replace("[", "[[]") + "*")
    assert all(" Fix: " in finding for finding in findings)
    fails = any(start.startswith("Error") for start in expected)
    assert result.exit_code == fails and ("rl_zoo3.train" in result.stdout) != fails


@pytest.mark.parametrize("env", ["CartPole-v1", "Blackjack-v1"])
def test_a_sound_env_passes(env):
    result, findings = check("-n", "5e4", env=env)
    assert not findings and "No problems found" in result.stdout and "autoscale: True" in result.stdout
    assert result.stdout.endswith(f"--algo ndqn --env {env} -n 50000\n")


def test_an_env_that_cannot_be_made():
    result, (finding,) = check("--env-kwarg", "size=3")
    assert result.exit_code == 1 and "Making the env raised TypeError" in finding
    assert "--gym-packages" in check(env="Unknown-v0")[0].stderr


def test_a_check_that_was_cut_short_says_so():
    assert check("--seconds", "1e-9")[1][0].startswith("Warning: 1 steps are too few")


def test_the_wrapper_is_checked_and_the_command_trains(zoo):
    wrapper = "gymnasium.wrappers.TimeLimit: {max_episode_steps: 5}"
    result, findings = check("--env-kwarg", "flaw=endless", "--wrapper", wrapper, "-n", "10")
    assert not findings
    command = shlex.split(result.stdout.splitlines()[-1])
    logs = zoo(*command[command.index("Flawed-v0") + 1 :], env="Flawed-v0")
    model = NDQN.load(logs / "Flawed-v0_1/Flawed-v0.zip")
    assert model._episode_num == model.num_timesteps // 5 > 0
