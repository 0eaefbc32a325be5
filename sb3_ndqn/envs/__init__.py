"""The envs and wrappers for users. The rest of this package is how NDQN reads, saves and rebuilds their envs."""

from sb3_ndqn.envs.adapters.adapting import as_vec_env
from sb3_ndqn.envs.adapters.episode_cap import EpisodeCap
from sb3_ndqn.envs.adapters.last_step import ReportFinalMask
from sb3_ndqn.envs.adapters.plain_spaces import PlainSpaces
from sb3_ndqn.envs.adapters.playing import pass_masks
from sb3_ndqn.envs.atari import rom  # noqa: F401 (it registers its env)
from sb3_ndqn.envs.atari.vec_env import NativeAtariVecEnv
from sb3_ndqn.envs.exploration import sparse  # noqa: F401 (it registers its envs)
from sb3_ndqn.envs.exploration.bonus_wrappers import VecCountBonus, VecEValueBonus
from sb3_ndqn.envs.games.both_seats import BothSeatsEnv
from sb3_ndqn.envs.games.padding import pad_seats
from sb3_ndqn.envs.games.self_play import SelfPlayEnv
from sb3_ndqn.envs.games.team import TeamVecEnv
from sb3_ndqn.envs.state.resumable import ResumableEnv

__all__ = [
    "BothSeatsEnv",
    "EpisodeCap",
    "NativeAtariVecEnv",
    "PlainSpaces",
    "ReportFinalMask",
    "ResumableEnv",
    "SelfPlayEnv",
    "TeamVecEnv",
    "VecCountBonus",
    "VecEValueBonus",
    "as_vec_env",
    "pad_seats",
    "pass_masks",
]
