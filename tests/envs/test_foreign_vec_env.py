"""A vector env of another library, which has no more than DQN needs. It is built as SuperSuit builds its own."""

import numpy as np
import pytest
from stable_baselines3 import DQN
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnvWrapper, VecMonitor

from sb3_ndqn import NDQN
from sb3_ndqn.callbacks import SnapshotCallback, StopWhenSolved
from tests.helpers import NoiseEnv
from tests.masked_envs import InfoMaskEnv

TINY = {"learning_starts": 8, "policy_kwargs": {"net_arch": []}}


class Inner:
    def __init__(self, env_class):
        env = DummyVecEnv([env_class] * 2)
        self.unwrapped, self.step_async, self.step_wait = self, env.step_async, env.step_wait
        self.reset, self.spaces = (
            lambda: (env.reset(), list(env.reset_infos)),
            (env.observation_space, env.action_space),
        )


class Foreign(VecEnvWrapper):
    def __init__(self, env_class=NoiseEnv):
        self.venv, self.num_envs, self.render_mode = Inner(env_class), 2, None
        self.observation_space, self.action_space = self.venv.spaces

    def reset(self):
        obs, self.reset_infos = self.venv.reset()
        return obs

    def step_wait(self):
        obs, rewards, dones, infos = self.venv.step_wait()
        return obs, rewards, dones.astype(np.uint8), infos

    def env_is_wrapped(self, wrapper_class, indices=None):
        return [False] * self.num_envs

    def get_attr(self, name, indices=None):
        return [None] * self.num_envs if name == "render_mode" else self.venv.get_attr(name)

    def __getattr__(self, name):
        raise AttributeError(name)


@pytest.mark.filterwarnings("ignore:.*cannot save its state")
@pytest.mark.parametrize("wrap", [lambda env: env, VecMonitor], ids=["bare", "monitored"])
def test_it_trains_resumes_and_saves(wrap, tmp_path):
    assert DQN("MlpPolicy", wrap(Foreign()), **TINY).learn(16).num_timesteps == 16
    stop = StopWhenSolved(Foreign(), 99, every=8, games=2)
    NDQN("MlpPolicy", wrap(Foreign()), backend="torch", **TINY).learn(32, stop).save(tmp_path / "model")
    for steps in (16, 32):
        model = NDQN.load(tmp_path / "model", wrap(Foreign()))
        model.learn(steps, SnapshotCallback(tmp_path / "snapshots", steps=8, resume=True))
    assert model.num_timesteps == 32 and model.replay_buffer.dones.any()


def test_masks_in_its_infos_are_refused_once_a_reset_hides_them():
    with pytest.raises(ValueError, match="info of every `reset`"):
        NDQN("MlpPolicy", Foreign(InfoMaskEnv), backend="torch", **TINY).learn(32)
