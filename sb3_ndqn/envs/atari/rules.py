"""The rules of a game on native Atari."""

from typing import NamedTuple


class GameRules(NamedTuple):
    """The arguments of ale-py's `AtariEnv`, then of `EpisodeCap`, then of `AtariWrapper`."""

    game: str
    mode: int | None
    difficulty: int | None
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
