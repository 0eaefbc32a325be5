"""A vector env as bytes, from which another process makes one of its own."""

import copy
import inspect
import io
import pickle
import random
from typing import Any, NamedTuple

import cloudpickle
import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.utils import EzPickle
from stable_baselines3.common.monitor import ResultsWriter
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper

from sb3_ndqn.aliases import StateDict

FACTORY = "ndqn_factory"  # a vector env's attribute: a function that builds it anew, without log files
RECORDED_METHODS = ("set_attr", "env_method")  # replaced on the learner's env, so that its copies repeat their calls


class Copy(NamedTuple):
    content: bytes
    is_whole: bool  # or some of it is built again, and lacks what was done to it since


def copy_of(env: VecEnv) -> Copy:
    """Pickle the env so that its copy has random generators of its own, and writes no Monitor file."""
    try:
        return _Copier(rebuilds=False).dumps(env)
    except Exception:  # pickling a user's env can raise anything
        try:
            return _Copier(rebuilds=True).dumps(env)
        except Exception as error:
            raise ValueError(
                f"actors need copies of the env, which cannot be pickled ({error}). Register it and build it with "
                "gym.make, so that each actor can build its own. In wrappers, open files and connections in `reset`."
            ) from error


class _Copier(cloudpickle.Pickler):
    """Pickles a vector env. With `rebuilds`, a registered env is made again from its spec, under copied wrappers."""

    def __init__(self, rebuilds: bool) -> None:
        self._file = io.BytesIO()
        self._rebuilds = rebuilds
        self._is_whole = not rebuilds
        super().__init__(self._file)

    def dumps(self, env: VecEnv) -> Copy:
        self.dump(env)
        return Copy(self._file.getvalue(), self._is_whole)

    def reducer_override(self, item: Any) -> Any:
        kind = type(item)
        if issubclass(kind, ResultsWriter):
            return type(None), ()
        if kind in (np.random.Generator, np.random.RandomState, random.Random):  # or all copies would draw alike
            return np.random.default_rng if kind is np.random.Generator else kind, ()
        if issubclass(kind, VecEnvWrapper):  # SB3's do not survive pickling, and VecNormalize drops its env
            state = {name: value for name, value in vars(item).items() if name != "class_attributes"}
            return object.__new__, (kind,), state, None, None, _fill_wrapper
        has_factory = issubclass(kind, VecEnv) and FACTORY in vars(item)
        self._is_whole &= not has_factory and not issubclass(kind, EzPickle)
        if has_factory:
            return vars(item)[FACTORY], ()
        if issubclass(kind, VecEnv) and RECORDED_METHODS[0] in vars(item):
            bare = copy.copy(item)
            for name in RECORDED_METHODS:
                delattr(bare, name)
            return bare.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        if self._rebuilds and issubclass(kind, gym.Env) and item.unwrapped is item and item.spec is not None:
            return _bare_env, (item.spec,)
        return super().reducer_override(item)


def _fill_wrapper(wrapper: VecEnvWrapper, state: StateDict) -> None:
    vars(wrapper).update(state, class_attributes=dict(inspect.getmembers(type(wrapper))))


def _bare_env(spec: EnvSpec) -> gym.Env:
    return gym.make(spec).unwrapped
