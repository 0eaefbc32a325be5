"""Exploration bonuses as vector env wrappers, for any algorithm."""

from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from sb3_ndqn.acting.guides import Bonus, CountBonus, EValueBonus
from sb3_ndqn.config.extensions import Kind, settings_of
from sb3_ndqn.config.options import checked
from sb3_ndqn.envs.vec_envs import final_observations, layers_of, warn_without_monitor
from sb3_ndqn.replay.returns import RewardShaping
from sb3_ndqn.transition import Transition


class VecBonus(VecEnvWrapper):
    """Adds a bonus to each reward while `training`, and reports it as `info["bonus"]`. Monitors belong inside."""

    def __init__(self, venv: VecEnv, bonus: Bonus, reward_scale: float, reward_clip: float | None) -> None:
        super().__init__(venv)
        shaping = checked({"reward_scale": reward_scale, "reward_clip": reward_clip})
        warn_without_monitor(venv, "scores measured outside this wrapper will include the bonus")
        self.training = True
        self._bonus = bonus
        self._shaping = RewardShaping(*shaping.values())

    def reset(self) -> VecEnvObs:
        self._bonus.restart(self.num_envs, np.random.default_rng(0))
        return self.venv.reset()

    def step_wait(self) -> VecEnvStepReturn:
        obs: Any
        obs, rewards, dones, infos = self.venv.step_wait()
        if not self.training:
            return obs, rewards, dones, infos
        arrived = final_observations(obs, dones, infos)
        bonuses = self._bonus.bonuses(Transition(arrived, np.zeros(self.num_envs, int), rewards, arrived, dones, infos))
        for info, bonus in zip(infos, bonuses.tolist(), strict=True):
            info["bonus"] = bonus
        return obs, self._shaping(rewards + bonuses), dones, infos


class VecCountBonus(VecBonus):
    """Adds a bonus for seldom seen states to each reward, for any algorithm. `info["bonus"]` reports it.

    :param venv: The env to wrap. Its Monitors must be inside, so that scores leave the bonus out.
    :param reward_scale: Multiplies each reward, with its bonus
    :param reward_clip: If given, limits the size of each reward
    :param settings: Those of NDQN's `bonus="counts"`: `beta` and `bins`
    """

    def __init__(self, venv: VecEnv, reward_scale: float = 1.0, reward_clip: float | None = None, **settings: object):
        bonus = CountBonus(venv.observation_space, **_checked("counts", settings))
        super().__init__(venv, bonus, reward_scale, reward_clip)


class VecEValueBonus(VecBonus):
    """Adds a bonus for states that lead somewhere new to each reward, for any algorithm and any kind of action.

    :param venv: The env to wrap. Its Monitors must be inside, so that scores leave the bonus out.
    :param reward_scale: Multiplies each reward, with its bonus
    :param reward_clip: If given, limits the size of each reward
    :param settings: Those of NDQN's `bonus="e_values"`: `beta`, `bins`, `gamma` and `learning_rate`
    """

    def __init__(self, venv: VecEnv, reward_scale: float = 1.0, reward_clip: float | None = None, **settings: object):
        bonus = EValueBonus(venv.observation_space, None, **_checked("e_values", settings))
        super().__init__(venv, bonus, reward_scale, reward_clip)


def _checked(kind: str, settings: Kind) -> Kind:
    return settings_of(checked({"bonus": settings | {"kind": kind}})["bonus"])


def switch_bonuses_off(env: VecEnv) -> VecEnv:
    for layer in layers_of(env):
        if isinstance(layer, VecBonus):
            layer.training = False
    return env
