"""One game on ale-py's C++ vector env, with the episode rules of SB3's AtariWrapper."""

import math
from typing import Any, NamedTuple

import numpy as np
from ale_py.vector_env import AtariVectorEnv

from sb3_ndqn.common.aliases import Info

_NOOP, _FIRE, _AFTER_FIRE = 0, 1, 2


class Step(NamedTuple):
    frame: np.ndarray
    reward: float
    terminated: bool
    truncated: bool
    info: Info


class AtariGame:
    """Wraps a vector env of one, as SB3's restarts step a single game while the others stand still."""

    def __init__(self, terminal_on_life_loss: bool, cap: dict[str, float], **settings: Any) -> None:
        # ALE's own life and FIRE handling differ from SB3's. In its default autoreset mode, the step that ends a
        # game returns that game's last frame and counters.
        self._ale = AtariVectorEnv(
            num_envs=1, num_threads=1, stack_num=1, reward_clipping=False, use_fire_reset=False, **settings
        )
        self.actions = [action.name for action in self._ale.ale.get_action_set()]
        self._terminal_on_life_loss = terminal_on_life_loss
        self._max_score, self._max_frames = cap.get("score", math.inf), cap.get("steps", math.inf)
        self._lives = 0
        self._game_over = True
        self.score = 0.0

    def send(self, action: int) -> None:
        """Start a step on the game's own thread."""
        self._ale.send(np.array([action]))

    def receive(self) -> Step:
        frames, rewards, terminations, truncations, infos = self._ale.recv()
        info = {key: infos[key].item() for key in ("lives", "episode_frame_number", "frame_number")}
        reward, terminated, truncated = float(rewards[0]), bool(terminations[0]), bool(truncations[0])
        self.score += reward
        truncated |= self.score >= self._max_score or info["episode_frame_number"] >= self._max_frames
        self._game_over = terminated or truncated
        if self._game_over:
            info["episode"] = {"r": self.score, "l": info["episode_frame_number"]}
        lost_life = self._terminal_on_life_loss and 0 < info["lives"] < self._lives
        self._lives = info["lives"]
        return Step(frames[0, 0], reward, terminated or lost_life, truncated, info)

    def new_game(self, seed: int | None = None) -> np.ndarray:
        return self._press_fire(self._reset(seed))

    def next_episode(self) -> np.ndarray:
        """The first frame of a new game, or of the next life."""
        return self._press_fire(self._next_life())

    def _reset(self, seed: int | None = None) -> np.ndarray:
        frames, infos = self._ale.reset(seed=None if seed is None else int(seed) % 2**31)
        self._lives, self._game_over, self.score = infos["lives"].item(), False, 0.0
        return frames[0, 0]

    def _next_life(self) -> np.ndarray:
        if not self._game_over:
            self.send(_NOOP)
            frame = self.receive().frame
        return self._reset() if self._game_over else frame

    def _press_fire(self, frame: np.ndarray) -> np.ndarray:
        for action in (_FIRE, _AFTER_FIRE) if "FIRE" in self.actions else ():
            self.send(action)
            step = self.receive()
            frame = self._next_life() if step.terminated or step.truncated else step.frame
        return frame
