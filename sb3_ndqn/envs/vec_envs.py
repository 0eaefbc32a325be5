"""Reaching into envs of any library: their wrappers, the envs inside a vector env, and what those report."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from gymnasium.wrappers import RecordEpisodeStatistics
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecEnvWrapper, VecMonitor, is_vecenv_wrapped

from sb3_ndqn.infos import digest_of
from sb3_ndqn.spaces.observations import Observation, by_key, from_keys
from sb3_ndqn.transition import Infos


def layers_of(env: Any) -> list[Any]:
    """List the wrappers of an env of SB3's, Gymnasium's or PettingZoo's, outermost first, and then its base."""
    if isinstance(env, VecEnv):  # SuperSuit's base is a VecEnvWrapper around something that is no VecEnv
        is_wrapper = isinstance(env, VecEnvWrapper) and isinstance(vars(env).get("venv"), VecEnv)
        return [env, *layers_of(env.venv)] if is_wrapper else [env]  # type: ignore[attr-defined]
    return [env, *layers_of(env.env)] if "env" in vars(env) and env is not env.unwrapped else [env]


def members_of(env: VecEnv | None) -> list[Any]:
    """List the envs inside a DummyVecEnv, under any wrappers. Those of other vector envs are out of reach."""
    base = None if env is None else layers_of(env)[-1]
    return list(base.envs) if isinstance(base, DummyVecEnv) else []


def members_have(env: VecEnv, name: str) -> bool:
    """Tell whether the envs inside have this attribute. DQN never asks, so a vector env may be unable to answer."""
    try:
        return env.has_attr(name)
    except (AttributeError, NotImplementedError):
        return False


def seed_if_able(env: VecEnv, seed: int) -> None:
    """Seed a vector env. DQN does that only if the user gives a seed, so an env may lack the means."""
    with suppress(AttributeError, NotImplementedError):
        env.seed(seed)


def call_intercepting(call: Callable[[], Any], envs: list[Any], name: str, around: Callable[..., Any]) -> Any:
    """Make a call in which each env's method of that name becomes `around(env, method, *arguments)`.

    The envs are not wrapped, as a user's vector wrapper may reach into them.
    """
    own_methods = [vars(env).get(name) for env in envs]
    for env in envs:
        vars(env)[name] = partial(around, env, getattr(env, name))
    try:
        return call()
    finally:
        for env, own in zip(envs, own_methods, strict=True):
            vars(env).pop(name, None)
            if own is not None:
                vars(env)[name] = own


def final_observations(
    obs: Observation, dones: np.ndarray, infos: Infos, convert: Callable[[Any], Any] | None = None
) -> Observation:
    """Return where the step led each env. In `obs`, those that ended have already been reset."""
    if not (ended := dones.nonzero()[0].tolist()):
        return obs
    if (digest := digest_of(infos)) and (ends := digest.reported) and ends.games and convert is None:
        parts = {key: part.copy() for key, part in by_key(obs).items()}
        for key, part in parts.items():
            part[ends.envs] = by_key(ends.finals)[key]
        return from_keys(parts)
    finals = {env: final for env in ended if (final := infos[env].get("terminal_observation")) is not None}
    if convert is not None:
        finals = {env: convert(final) for env, final in finals.items()}
    if isinstance(obs, dict):
        return {key: _with_rows(part, {env: finals[env][key] for env in finals}) for key, part in obs.items()}
    return _with_rows(obs, finals)


def _with_rows(batch: np.ndarray, rows: dict[int, np.ndarray]) -> np.ndarray:
    batch = batch.copy()
    for env, row in rows.items():
        batch[env] = row
    return batch


def has_monitor(env: VecEnv) -> bool:
    return is_vecenv_wrapped(env, VecMonitor) or any(
        env.env_is_wrapped(wrapper)[0] for wrapper in (Monitor, RecordEpisodeStatistics)
    )


def warn_without_monitor(env: VecEnv, consequence: str) -> None:
    if not has_monitor(env):
        warnings.warn(
            f"The env has no Monitor, so {consequence}. Wrap it in Monitor or VecMonitor first.", stacklevel=3
        )
