"""Envs from other people's packages, each with a rule. A package is imported only when its env is made."""

from importlib import import_module
from importlib.resources import files
from types import SimpleNamespace
from typing import Any

import gymnasium as gym
import numpy as np

Observation = Any


def swing_up(obs: np.ndarray) -> np.ndarray:
    """Pump the pendulum's energy towards that of standing upright, and balance it near the top."""
    cosine, sine, speed = obs
    if cosine > 0.85:
        torque = -10 * np.arctan2(sine, cosine) - 2 * speed
    else:
        torque = 2 * np.sign((speed or 1) * (15 * (1 - cosine) - speed**2 / 2))
    return np.clip([torque], -2, 2).astype(np.float32)


def push_along(obs: np.ndarray) -> np.ndarray:
    """Push the mountain car the way that it rolls."""
    return np.array([1 if obs[1] > 0 else -1], np.float32)


def swing_along(obs: np.ndarray) -> int:
    """Turn the acrobot's lower link against the swing of the upper one."""
    return 0 if obs[4] > 0 else 2


def land(obs: np.ndarray, continuous: bool = False) -> Any:
    """Use the controller that comes with Gymnasium's lander."""
    lander = SimpleNamespace(unwrapped=SimpleNamespace(continuous=continuous))
    return import_module("gymnasium.envs.box2d.lunar_lander").heuristic(lander, obs)


def flappy_bird(scores_pipes: bool = False) -> gym.Env:
    """Make Flappy Bird with its 12 numbers, cut at 100 pipes."""
    env = gym.make("flappy_bird_gymnasium:FlappyBird-v0", use_lidar=False, score_limit=100)
    return _PipesAsRewards(env) if scores_pipes else env


class _PipesAsRewards(gym.Wrapper):
    def reset(self, **arguments: Any) -> Any:
        self._passed = 0
        return self.env.reset(**arguments)

    def step(self, action: Any) -> Any:
        obs, _, terminated, truncated, info = self.env.step(action)
        before, self._passed = self._passed, info["score"]
        return obs, self._passed - before, terminated, truncated, info


def flap_when_low(obs: np.ndarray) -> int:
    has_passed_first = obs[0] * 288 <= 5
    bottom_of_gap = obs[5] if has_passed_first else obs[2]
    return int((obs[9] - min(bottom_of_gap, 0.65)) * 512 > -36)


def minatar(game: str) -> gym.Env:
    env = import_module("minatar.gym").BaseEnv(game, use_minimal_action_set=True)
    return gym.wrappers.TimeLimit(env, 5000)


def follow_the_ball(obs: np.ndarray) -> int:
    paddle, ball, trail = (int(obs[..., channel].any(axis=0).argmax()) for channel in range(3))
    target = 2 * ball - trail
    return 0 if target == paddle else 1 if target < paddle else 2


def dodge_and_fire(obs: np.ndarray) -> int:
    cannon = int(obs[9, :, 0].argmax())
    if obs[6:, cannon, 5].any():
        return 1 if cannon > 4 else 2
    return 3


def twenty_forty_eight() -> gym.Env:
    """A move that shifts nothing is allowed, so games get a limit."""
    return gym.make("gymnasium_2048:gymnasium_2048/TwentyFortyEight-v0", max_episode_steps=1000)


def keep_to_a_corner(obs: np.ndarray) -> int:
    """Take the first of left, down, right and up that moves a tile."""
    rules = import_module("gymnasium_2048.envs").TwentyFortyEightEnv
    board = obs.argmax(axis=2).astype(np.uint8)
    return next((move for move in (3, 2, 1) if rules.apply_action(board, move)[2]), 0)


class JobShop(gym.Env):
    """One of Taillard's job shops in JSSEnv, whose `reset` has an older form.

    :param scores_makespan: Whether the only reward is minus the time at which the last job ends
    """

    def __init__(self, instance: str, scores_makespan: bool = False) -> None:
        path = files("JSSEnv.envs") / "instances" / instance
        self._shop = import_module("JSSEnv.envs").JssEnv({"instance_path": path})
        self._scores_makespan = scores_makespan
        self.observation_space = self._shop.observation_space
        self.action_space = self._shop.action_space

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Observation, dict[str, Any]]:
        return self._shop.reset(), {}

    def step(self, action: int) -> Any:
        obs, reward, terminated, truncated, info = self._shop.step(action)
        if self._scores_makespan:
            reward = -self._shop.current_time_step * terminated
        return obs, reward, terminated, truncated, info


def most_work_left(obs: Observation) -> int:
    is_legal = obs["action_mask"][:-1] > 0
    return int(np.where(is_legal, obs["real_obs"][:, 3], np.inf).argmin()) if is_legal.any() else len(is_legal)


def higher_lower() -> gym.Env:
    return import_module("popgym.envs.higher_lower").HigherLowerEasy()


def guess_towards_the_middle(rank: int) -> int:
    return int(rank > 6)


def drive_slowly(obs: np.ndarray) -> int:
    return 4


def spread() -> Any:
    return import_module("mpe2.simple_spread_v4").parallel_env()


def go_to_a_free_landmark(obs: np.ndarray) -> int:
    """Steer, with damping, to the landmark at which this agent has the largest lead over the others."""
    landmarks, others = obs[4:10].reshape(3, 2), obs[10:14].reshape(2, 2)
    nearest_other = np.linalg.norm(landmarks[:, None] - others, axis=2).min(axis=1)
    pull = landmarks[(np.linalg.norm(landmarks, axis=1) - nearest_other).argmin()] - 0.3 * obs[:2]
    axis = int(abs(pull).argmax())
    return 1 + 2 * axis + int(pull[axis] > 0)


def pursuit() -> Any:
    game = import_module("pettingzoo.sisl.pursuit.pursuit")
    return game.parallel_env(x_size=10, y_size=10, n_evaders=8, n_pursuers=6, max_cycles=100)


def chase_the_nearest(obs: np.ndarray) -> int:
    offsets = np.argwhere(obs[..., 2]) - 3
    if not len(offsets):
        return int(np.random.randint(4))
    down, right = offsets[abs(offsets).sum(axis=1).argmin()]
    if abs(down) + abs(right) == 1:
        return 4
    return int(right > 0) if abs(right) > abs(down) else 3 - int(down > 0)
