"""One game that plays as ale-py's `AtariEnv` does under SB3's `Monitor` and `AtariWrapper`, bit for bit."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from sb3_ndqn.aliases import Info, StateDict
from sb3_ndqn.envs.atari.emulator import Emulator
from sb3_ndqn.envs.atari.rules import GameRules
from sb3_ndqn.envs.atari.screens import PalettePair, RgbPair, screen_pair, shrink

NOOP, FIRE, AFTER_FIRE = 0, 1, 2
GameStep = tuple[np.ndarray, float, bool, bool, Info]  # as in Gymnasium
Recorder = Callable[[float, int], Info]  # takes a finished game's score and frames, and returns its Monitor row
Frames = tuple[tuple[int, ...], ...]  # for each frame to play, the slots of the screen pair that it fills
_ONE_UNSEEN_FRAME: Frames = ((),)
_COUNTERS = ("_score", "_frames", "_lives", "_held_action", "_game_over")


class AtariGame:
    """A game and its emulator. A frame that a method returns is valid until the next call.

    As in SB3, a step that the game's end cuts short shows screens of the step before.
    """

    def __init__(self, rules: GameRules, record: Recorder) -> None:
        self._rules, self._record = rules, record
        self._emulator = Emulator(rules)
        self._ale = self._emulator.ale
        self._rng = np.random.default_rng()
        skip = rules.frame_skip
        self._schedule: Frames = ((0, 1),) if skip == 1 else (*_ONE_UNSEEN_FRAME * (skip - 2), (0,), (1,))
        self._score, self._frames, self._lives = 0.0, 0, 0
        self._held_action = NOOP
        self._game_over = True

    def prepare(self) -> None:
        """Load the ROM and the kernels, which the first reset would do otherwise."""
        self.action_meanings()
        self._screens.frame()

    def action_meanings(self) -> list[str]:
        if not self._emulator.actions:
            self._emulator.load()
        return [action.name for action in self._emulator.actions]

    def step(self, action: int) -> GameStep:
        if self._game_over:
            raise RuntimeError("Native Atari has no game under way. Call reset() before step().")
        return self._step(action)

    def new_game(self, seed: int | None) -> np.ndarray:
        self._game_over = True
        return self.next_episode(seed)

    def next_episode(self, seed: int | None = None) -> np.ndarray:
        """Return the first frame of the next life, or of a new game if this one is over."""
        frame = self._next_life(seed)
        for action in (FIRE, AFTER_FIRE) if "FIRE" in self.action_meanings() else ():
            frame, _, terminated, truncated, _ = self._step(action)
            if terminated or truncated:
                frame = frame.copy()  # SB3 shows this one, although it goes on to the next life
                self._next_life(seed)
        return frame

    def state_dict(self) -> StateDict:
        has_played = self._emulator.has_played
        return {
            "counters": [getattr(self, name) for name in _COUNTERS],
            "rng": self._rng.bit_generator.state,
            "emulator": self._emulator.state_dict() if has_played else None,
            "screens": self._screens.state_dict() if has_played else None,
        }

    def load_state_dict(self, state: StateDict) -> None:
        if state["emulator"] is not None:
            self._emulator.load_state_dict(state["emulator"])
            self._screens.load_state_dict(state["screens"])
        vars(self).update(zip(_COUNTERS, state["counters"], strict=True))
        self._rng.bit_generator.state = state["rng"]

    @cached_property
    def _screens(self) -> RgbPair | PalettePair:
        """The two latest screens, whose size is known once the ROM is loaded."""
        return screen_pair(self._ale, self._rules.screen_size)

    def _step(self, action: int) -> GameStep:
        ale = self._ale
        reward, lives = self._play(action, self._schedule), ale.lives()
        info: Info = {
            "lives": lives,
            "episode_frame_number": ale.getEpisodeFrameNumber(),
            "frame_number": ale.getFrameNumber(),
        }
        terminated, truncated = 0 < lives < self._lives and self._rules.terminal_on_life_loss, False
        self._lives = lives
        if self._game_over:
            terminated = terminated or ale.game_over(with_truncation=False)
            truncated = (
                ale.game_truncated() or self._score >= self._rules.max_score or self._frames >= self._rules.max_frames
            )
            info["episode"] = self._record(self._score, self._frames)
        return self._screens.frame(), reward, terminated, truncated, info

    def _play(self, action: int, schedule: Frames) -> float:
        """Hold an action until the schedule or the game ends. Returns the reward."""
        act, actions, is_over = self._emulator.act, self._emulator.actions, self._ale.game_over
        rules, score = self._rules, self._score
        stickiness, max_score, max_frames = rules.action_repeat_probability, rules.max_score, rules.max_frames
        for slots in schedule:
            if not stickiness or self._rng.random() >= stickiness:
                self._held_action = action
            score += act(actions[self._held_action])
            self._frames += 1
            for slot in slots:
                self._screens.take(slot)
            if is_over() or score >= max_score or self._frames >= max_frames:
                self._game_over = True
                break
        reward, self._score = score - self._score, score
        return reward

    def _next_life(self, seed: int | None) -> np.ndarray:
        if not self._game_over:
            frame = self._step(NOOP)[0]
        return self._start_with_noops(seed) if self._game_over else frame

    def _start_with_noops(self, seed: int | None) -> np.ndarray:
        self._reset(seed)
        for _ in range(self._rng.integers(1, self._rules.noop_max + 1) if self._rules.noop_max else 0):
            self._play(NOOP, _ONE_UNSEEN_FRAME)
            if self._game_over:
                self._record(self._score, self._frames)
                self._reset(seed)
        self._lives = self._ale.lives()
        return shrink(self._ale.getScreenRGB(), self._rules.screen_size)

    def _reset(self, seed: int | None) -> None:
        if seed is not None:
            own_seed, emulator_seed = np.random.SeedSequence(seed).generate_state(2)  # as in AtariEnv
            self._rng = np.random.default_rng(int(own_seed))
            self._emulator.seed(emulator_seed)
        self._emulator.reset()
        self._score, self._frames, self._held_action, self._game_over = 0.0, 0, NOOP, False
