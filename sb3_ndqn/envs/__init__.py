"""Envs and wrappers."""

from sb3_ndqn.envs import rom, sparse  # noqa: F401 (they register their envs)
from sb3_ndqn.envs.adapting import as_vec_env
from sb3_ndqn.envs.bonus_wrappers import VecCountBonus, VecEValueBonus
from sb3_ndqn.envs.episode_cap import EpisodeCap
from sb3_ndqn.envs.last_step import ReportFinalMask
from sb3_ndqn.envs.masks import pass_masks
from sb3_ndqn.envs.native_atari import NativeAtariVecEnv
from sb3_ndqn.envs.plain_spaces import PlainSpaces
from sb3_ndqn.envs.resumable import ResumableEnv
from sb3_ndqn.envs.self_play import SelfPlayEnv
from sb3_ndqn.envs.self_play_padding import pad_seats

__all__ = [
    "EpisodeCap",
    "NativeAtariVecEnv",
    "PlainSpaces",
    "ReportFinalMask",
    "ResumableEnv",
    "SelfPlayEnv",
    "VecCountBonus",
    "VecEValueBonus",
    "as_vec_env",
    "pad_seats",
    "pass_masks",
]
