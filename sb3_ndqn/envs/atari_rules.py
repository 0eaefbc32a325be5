"""The rules of a game on native Atari, and reading them from a registered id."""

from typing import NamedTuple

import gymnasium as gym
from ale_py import roms

from sb3_ndqn.common.aliases import Settings
from sb3_ndqn.common.values import Fraction, check, reject_unknown

_GAME_DEFAULTS: Settings = {  # those of ale-py's AtariEnv
    "game": None,
    "repeat_action_probability": 0.25,
    "full_action_space": False,
    "max_num_frames_per_episode": None,
}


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


def game_settings(env_id: str, env_kwargs: Settings) -> Settings:
    spec = gym.spec(env_id)
    if "AtariEnv" not in str(spec.entry_point) or "game" not in spec.kwargs:
        raise ValueError(
            f"Native Atari needs one of ale-py's games, such as PongNoFrameskip-v4, not {env_id}. "
            "In the Zoo, add -params native_atari:False."
        )
    reject_unknown(env_kwargs, (*_GAME_DEFAULTS, "frameskip"), "native Atari")
    settings = {key: (spec.kwargs | env_kwargs).get(key, default) for key, default in _GAME_DEFAULTS.items()}
    if settings["game"] not in roms.get_all_rom_ids():  # ALE would end the process
        raise ValueError(f"ale-py has no ROM named {settings['game']!r}.")
    stickiness = check(Fraction, "repeat_action_probability", settings["repeat_action_probability"])
    return settings | {"repeat_action_probability": stickiness}
