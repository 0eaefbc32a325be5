"""Making `reset` start new games.

Under SB3's `EpisodicLifeEnv`, which `AtariWrapper` adds even to games without lives, a reset in mid-game plays on.
An evaluation leaves its envs in mid-game, so the next would score games that older weights had begun.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from stable_baselines3.common.atari_wrappers import EpisodicLifeEnv
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv

from sb3_ndqn.envs.vec_envs import layers_of


def abandon_games(env: VecEnv) -> None:
    """Make the `reset` that follows at once start new games."""
    if indices := _playing_on(env):
        env.env_method("set_wrapper_attr", "was_real_done", True, indices=indices)


def real_reset(env: VecEnv) -> Any:
    """Call the `reset` of the env's class, and start new games with it."""
    abandon_games(env)
    return type(env).reset(env)


def attach_real_resets(env: VecEnv) -> Callable[[], None]:
    """Make every `reset` of this env start new games, also in loops such as `evaluate_policy`. Returns the undoing."""
    base = layers_of(env)[-1]
    if "reset" in vars(base) or not _playing_on(base):
        return lambda: None
    vars(base)["reset"] = partial(real_reset, base)
    return partial(delattr, base, "reset")


def _playing_on(env: VecEnv) -> list[int]:
    """List the envs that would play on after a reset."""
    with suppress(AttributeError, NotImplementedError):  # from a subclass for another library's envs
        if isinstance(layers_of(env)[-1], DummyVecEnv | SubprocVecEnv):  # no other holds wrappers of SB3's
            return [index for index, is_wrapped in enumerate(env.env_is_wrapped(EpisodicLifeEnv)) if is_wrapped]
    return []
