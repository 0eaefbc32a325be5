import numpy as np
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_ndqn.envs.adapters.last_step import is_stock_dummy, step_dummy
from tests.helpers import MIXED, NoiseEnv, small_model


class ReusesItsInfo(NoiseEnv):
    def step(self, action):
        self.info = getattr(self, "info", {})
        self.info |= {"steps": self.steps} | ({"history": self.actions} if self.steps % 2 else {})
        return *super().step(action)[:4], self.info


def test_each_outcome_is_sb3s_and_stays_so():
    ours, theirs = (DummyVecEnv([ReusesItsInfo] * 2) for _ in range(2))
    for env in (ours, theirs):
        env.seed(0)
        env.reset()
    actions = np.random.default_rng(0).integers(3, size=(20, 2))
    np.testing.assert_equal([tuple(step_dummy(ours, each)) for each in actions], list(map(theirs.step, actions)))


def test_any_other_env_steps_itself():
    env = make_vec_env(NoiseEnv)
    assert is_stock_dummy(env)
    assert not is_stock_dummy(make_vec_env(lambda: NoiseEnv(MIXED)))
    model, calls, step_wait = small_model(env=env).learn(4), [], env.step_wait
    env.step_wait = lambda: calls.append(1) or step_wait()
    model.learn(4)
    assert len(calls) == 4
