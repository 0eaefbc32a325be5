"""Asking a vector env questions that other libraries' vector envs may have no means to answer."""

from contextlib import suppress

from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper


def layers_of(env: VecEnv) -> list[VecEnv]:
    """The env's wrappers, outermost first, and then its base. SuperSuit's base wraps something that is no `VecEnv`."""
    inner = vars(env).get("venv")
    if inner is None or not (isinstance(env, VecEnvWrapper) and isinstance(inner, VecEnv)):
        return [env]
    return [env, *layers_of(inner)]


def members_have(env: VecEnv, name: str) -> bool:
    """Whether the envs inside have this attribute. DQN never asks, so a vector env that cannot tell has none."""
    try:
        return env.has_attr(name)
    except (AttributeError, NotImplementedError):
        return False


def seed_if_able(env: VecEnv, seed: int) -> None:
    """DQN seeds a vector env only if the user gives a seed, so one may lack the means."""
    with suppress(AttributeError, NotImplementedError):
        env.seed(seed)
