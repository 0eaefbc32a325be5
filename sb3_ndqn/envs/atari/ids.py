"""Reading the rules of a game from its registered id."""

import math

import gymnasium as gym
from ale_py import AtariEnv, roms

from sb3_ndqn.aliases import Settings
from sb3_ndqn.config.values import Count, Fraction, check, reject_unknown

_GAME_DEFAULTS: Settings = {  # those of ale-py's AtariEnv
    "game": None,
    "mode": None,
    "difficulty": None,
    "repeat_action_probability": 0.25,
    "full_action_space": False,
    "max_num_frames_per_episode": None,
}
_ENTRY_POINTS = "ale_py.env:AtariEnv", "ale_py:AtariEnv", AtariEnv
_FIXED: Settings = {"obs_type": "rgb", "continuous": False, "sound_obs": False}
_USE_WRAPPERS = "Use SB3's make_atari_env, or in the Zoo add -params native_atari:False."


def is_playable(env_id: str, env_kwargs: Settings) -> bool:
    """Say whether native Atari takes this id with these arguments."""
    try:
        game_settings(env_id, env_kwargs)
        frame_limit(env_id, env_kwargs)
    except ValueError:
        return False
    return True


def game_settings(env_id: str, env_kwargs: Settings) -> Settings:
    """Return the arguments of `AtariEnv` that are `GameRules`. Refuses an id that those would not describe in full."""
    spec = gym.spec(env_id)
    if spec.entry_point not in _ENTRY_POINTS:  # a subclass does not count, as its code would not run
        raise ValueError(
            f"Native Atari needs one of ale-py's games, such as PongNoFrameskip-v4, not {env_id}. {_USE_WRAPPERS}"
        )
    reject_unknown(env_kwargs, (*_GAME_DEFAULTS, "frameskip", "max_episode_steps"), "native Atari")
    lacking = [f"{key}={spec.kwargs[key]!r}" for key, only in _FIXED.items() if spec.kwargs.get(key, only) != only]
    lacking += [f"the wrapper {wrapper.name}" for wrapper in spec.additional_wrappers]
    if lacking:
        raise ValueError(f"{env_id} is registered with {lacking[0]}, which native Atari lacks. {_USE_WRAPPERS}")
    settings = {key: (spec.kwargs | env_kwargs).get(key, default) for key, default in _GAME_DEFAULTS.items()}
    if settings["game"] not in roms.get_all_rom_ids():  # ALE would end the process
        raise ValueError(f"ale-py has no ROM named {settings['game']!r}.")
    stickiness = check(Fraction, "repeat_action_probability", settings["repeat_action_probability"])
    return settings | {"repeat_action_probability": stickiness}


def frame_limit(env_id: str, env_kwargs: Settings) -> float:
    """Return the game's `max_episode_steps`. Those steps are frames, as under `AtariWrapper` the env skips none."""
    spec = gym.spec(env_id)
    if (given := env_kwargs.get("max_episode_steps")) is not None:
        return math.inf if given == -1 else check(Count, "max_episode_steps", given)  # as in gym.make
    if spec.max_episode_steps is not None and spec.kwargs.get("frameskip") != 1:
        raise ValueError(
            f"{env_id} counts its max_episode_steps in steps of several frames, and native Atari counts single frames. "
            "Give the limit in frames, as the env argument max_episode_steps."
        )
    return spec.max_episode_steps or math.inf
