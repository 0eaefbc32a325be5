"""Preparing a vector env for loops that know nothing of masks and lives, such as SB3's `evaluate_policy`.

Its observations then bring their action masks to `predict`, and its `reset` starts new games. Under SB3's
`EpisodicLifeEnv`, a reset in mid-game would play on, so an evaluation would score games that the last one had begun.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from weakref import WeakSet

from stable_baselines3.common.atari_wrappers import EpisodicLifeEnv
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv

from sb3_ndqn.envs.adapters.adapting import AnyEnv, as_vec_env
from sb3_ndqn.envs.masks import MaskReader, mask_source
from sb3_ndqn.envs.vec_envs import layers_of
from sb3_ndqn.spaces.masks import with_masks

_IN_TRAINING: WeakSet[VecEnv] = WeakSet()


def pass_masks(env: AnyEnv) -> VecEnv:
    """Return the env as a `VecEnv` whose observations bring their action masks to `predict`.

    Use it for loops that pass no masks, as in `evaluate_policy(model, pass_masks(env))`. Apply it after all wrappers.

    :param env: A single env, or a vector env. One of SB3's is changed in place.
    """
    prepare_to_play(vector := as_vec_env(env))
    return vector


def prepare_to_play(env: VecEnv) -> Callable[[], object]:
    """Give the env methods that pass masks and start new games, and return a function that takes them away.

    The env is changed in place, as SB3 pairs an evaluation env's wrappers one by one with the training env's. The
    methods hold no state, as a VecNormalize is saved with them.
    """
    if "reset" in vars(env):
        return lambda: None
    vars(env)["reset"] = partial(_reset, env)
    _follow_masks(env)
    return partial(_make_plain, env)


def prepare_if_it_has_lives(env: VecEnv) -> None:
    if _members_with_lives(env):
        prepare_to_play(layers_of(env)[-1])  # so that it also holds under the user's own name for the env


def prepare_unless_training(env: VecEnv) -> None:
    if env not in _IN_TRAINING:
        prepare_to_play(env)


@contextmanager
def in_training(env: VecEnv) -> Iterator[None]:
    """Keep the env's observations plain for the length of the block, as training reads the masks itself."""
    with ExitStack() as afterwards:
        if _make_plain(env):
            afterwards.callback(prepare_to_play, env)
        _IN_TRAINING.add(env)
        afterwards.callback(_IN_TRAINING.discard, env)
        abandon_games(env)
        yield


def abandon_games(env: VecEnv) -> None:
    """Make a `reset` before the next step start new games."""
    if indices := _members_with_lives(env):
        env.env_method("set_wrapper_attr", "was_real_done", True, indices=indices)


def _members_with_lives(env: VecEnv) -> list[int]:
    with suppress(AttributeError, NotImplementedError):  # from a subclass for another library's envs
        if isinstance(layers_of(env)[-1], DummyVecEnv | SubprocVecEnv):  # no other holds wrappers of SB3's
            return [index for index, is_wrapped in enumerate(env.env_is_wrapped(EpisodicLifeEnv)) if is_wrapped]
    return []


def _make_plain(env: VecEnv) -> list[object]:
    """Take away the methods that `prepare_to_play` gave, and return them."""
    ours = [name for name, own in vars(env).items() if isinstance(own, partial) and own.func in (_reset, _step_wait)]
    return [vars(env).pop(name) for name in ours]


def _follow_masks(env: VecEnv) -> str | None:
    if (source := mask_source(env)) is not None:
        vars(env)["step_wait"] = partial(_step_wait, env, source == "info")
    return source


def _reset(env: VecEnv) -> object:
    abandon_games(env)
    obs = type(env).reset(env)
    source = _follow_masks(env)  # masks in infos show only now
    return obs if source is None else with_masks(obs, MaskReader(env, source).read())


def _step_wait(env: VecEnv, in_info: bool = False) -> object:
    reader = MaskReader(env, "info" if in_info else "method")
    obs, *outcome = reader.step(type(env).step_wait, env)
    return with_masks(obs, reader.read()), *outcome
