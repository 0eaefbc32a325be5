"""What native Atari needs of one game."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from sb3_ndqn.common.aliases import Info, StateDict

NOOP, FIRE, AFTER_FIRE = 0, 1, 2
Step = tuple[np.ndarray, float, bool, bool, Info]  # as in Gymnasium
Recorder = Callable[[float, int], Info]  # takes a finished game's score and frames, and returns its Monitor row


class Rules(NamedTuple):
    """The arguments of ale-py's `AtariEnv`, then of `EpisodeCap`, then of `AtariWrapper`."""

    game: str
    repeat_action_probability: float
    full_action_space: bool
    max_num_frames_per_episode: int | None
    max_score: float
    max_frames: float
    noop_max: int
    frame_skip: int
    screen_size: int
    terminal_on_life_loss: bool
    action_repeat_probability: float


class AtariGame(Protocol):
    """A frame that it returns is valid until the next call."""

    def action_meanings(self) -> list[str]: ...

    def send(self, action: int) -> None:
        """Begin a step, which `receive` finishes."""

    def receive(self) -> Step: ...

    def new_game(self, seed: int | None) -> np.ndarray: ...

    def next_episode(self) -> np.ndarray:
        """The first frame of a new game, or of the next life."""

    def state_dict(self) -> StateDict:
        """Raises NotImplementedError if the game cannot be saved."""

    def load_state_dict(self, state: StateDict) -> None: ...
