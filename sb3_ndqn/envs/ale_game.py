"""One game on ale-py's C++ vector env: that env's frames, with the episode rules of SB3's AtariWrapper."""

import numpy as np
from ale_py.vector_env import AtariVectorEnv

from sb3_ndqn.common.aliases import StateDict
from sb3_ndqn.envs.atari_game import AFTER_FIRE, FIRE, NOOP, Recorder, Rules, Step

_NO_STATE = "ale-py's C++ env does not give access to it"


class AleGame:
    """Wraps a vector env of one, as SB3's restarts step a single game while the others stand still."""

    def __init__(self, rules: Rules, record: Recorder) -> None:
        # ALE's own life and FIRE handling differ from SB3's. In its default autoreset mode, the step that ends a
        # game returns that game's last frame and counters.
        self._ale = AtariVectorEnv(
            rules.game,
            num_envs=1,
            num_threads=1,
            stack_num=1,
            reward_clipping=False,
            use_fire_reset=False,
            repeat_action_probability=1 - (1 - rules.repeat_action_probability) * (1 - rules.action_repeat_probability),
            full_action_space=rules.full_action_space,
            max_num_frames_per_episode=rules.max_num_frames_per_episode,  # type: ignore[arg-type]
            noop_max=rules.noop_max,
            frameskip=rules.frame_skip,
            img_height=rules.screen_size,
            img_width=rules.screen_size,
        )
        self._rules, self._record = rules, record
        self._lives, self._game_over, self._score = 0, True, 0.0

    def action_meanings(self) -> list[str]:
        return [action.name for action in self._ale.ale.get_action_set()]

    def send(self, action: int) -> None:
        self._ale.send(np.array([action]))  # the step runs on the game's own thread

    def receive(self) -> Step:
        frames, rewards, terminations, truncations, infos = self._ale.recv()
        info = {key: infos[key].item() for key in ("lives", "episode_frame_number", "frame_number")}
        reward, terminated, truncated = float(rewards[0]), bool(terminations[0]), bool(truncations[0])
        self._score += reward
        truncated |= self._score >= self._rules.max_score or info["episode_frame_number"] >= self._rules.max_frames
        self._game_over = terminated or truncated
        if self._game_over:
            info["episode"] = self._record(self._score, info["episode_frame_number"])
        lost_life = self._rules.terminal_on_life_loss and 0 < info["lives"] < self._lives
        self._lives = info["lives"]
        return frames[0, 0], reward, terminated or lost_life, truncated, info

    def new_game(self, seed: int | None) -> np.ndarray:
        return self._press_fire(self._reset(seed))

    def next_episode(self) -> np.ndarray:
        return self._press_fire(self._next_life())

    def state_dict(self) -> StateDict:
        raise NotImplementedError(_NO_STATE)

    def load_state_dict(self, state: StateDict) -> None:
        raise NotImplementedError(_NO_STATE)

    def _reset(self, seed: int | None = None) -> np.ndarray:
        frames, infos = self._ale.reset(seed=None if seed is None else int(seed) % 2**31)
        self._lives, self._game_over, self._score = infos["lives"].item(), False, 0.0
        return frames[0, 0]

    def _next_life(self) -> np.ndarray:
        if not self._game_over:
            self.send(NOOP)
            frame = self.receive()[0]
        return self._reset() if self._game_over else frame

    def _press_fire(self, frame: np.ndarray) -> np.ndarray:
        for action in (FIRE, AFTER_FIRE) if "FIRE" in self.action_meanings() else ():
            self.send(action)
            frame, _, terminated, truncated, _ = self.receive()
            if terminated or truncated:
                frame = self._next_life()
        return frame
