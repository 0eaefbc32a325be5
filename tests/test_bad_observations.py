"""Observations, states and spaces that would give a wrong action or ruin a run."""

from inspect import signature
from unittest.mock import patch

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecMonitor, VecNormalize

from sb3_ndqn import NDQN
from sb3_ndqn.callbacks import SnapshotCallback
from sb3_ndqn.envs import ReportFinalMask
from sb3_ndqn.envs.vec_source import came_from_env
from tests.helpers import MIXED, VECTOR, NoiseEnv, small_model

TINY = {"n_steps": 1, "backend": "torch", "policy_kwargs": {"net_arch": [4]}}


class Strays(NoiseEnv):
    """Its observation number `at` is `value`. An episode has 8 of them."""

    def __init__(self, space, value, at):
        super().__init__(space)
        self.value, self.left = value, at

    def _observe(self):
        self.left -= 1
        return self.value if self.left == 0 else super()._observe()


@pytest.mark.parametrize(
    ("space", "value", "at", "when"),
    [
        (spaces.Discrete(5), 5, 1, "after its reset"),
        (spaces.Discrete(5), -1, 8, "at step 7"),
        (spaces.Discrete(5), 5, 9, "at step 7"),
        (spaces.MultiDiscrete([3, 2]), np.array([2, 2]), 4, "at step 3"),
        (spaces.Dict(cell=spaces.Discrete(5)), {"cell": 5}, 4, r"\(key 'cell'\) at step 3"),
    ],
)
def test_an_observation_outside_a_discrete_space_is_refused_at_its_step(space, value, at, when):
    with pytest.raises(ValueError, match=f"{when}, which lies outside"):
        small_model(space, env=Strays(space, value, at), **TINY).learn(20)


@pytest.mark.filterwarnings("ignore")
def test_a_run_that_met_one_resumes_from_its_last_snapshot(tmp_path):
    space = spaces.Discrete(5)
    with pytest.raises(ValueError, match="outside"):
        small_model(space, env=Strays(space, 5, 14), **TINY).learn(40, SnapshotCallback(tmp_path, resume=True))
    env = Strays(space, 0, 0)
    assert small_model(space, env=env, **TINY).learn(40, SnapshotCallback(tmp_path, resume=True)).num_timesteps >= 40
    assert len(env.actions) <= 40 - 11


class Counts(gym.Env):
    """Counts to 3 in one array, and is then cut short."""

    action_space = spaces.Discrete(2)

    def __init__(self, in_dict=False):
        self.count, box = np.zeros(1, np.float32), spaces.Box(0, 3, (1,))
        self.observation_space = spaces.Dict(count=box) if in_dict else box
        self.shown = {"count": self.count} if in_dict else self.count

    def reset(self, *, seed=None, options=None):
        self.count[0] = 0
        return self.shown, {}

    def step(self, action):
        self.count += 1
        return self.shown, 0.0, False, bool(self.count[0] == 3), {}


REUSING = {
    "alone": Counts,
    "in a dict": lambda: Counts(in_dict=True),
    "under a vector wrapper": lambda: VecMonitor(DummyVecEnv([Counts])),
    "same step": lambda: gym.vector.SyncVectorEnv([Counts], autoreset_mode="SameStep"),
    "in a worker": lambda: SubprocVecEnv([lambda: ReportFinalMask(Counts())], "fork"),
}


@pytest.mark.parametrize("kind", REUSING)
def test_the_last_observation_outlives_a_reset_into_the_same_array(kind):
    env = REUSING[kind]()
    model = NDQN("MultiInputPolicy" if kind == "in a dict" else "MlpPolicy", env, seed=0, **TINY).learn(8)
    sample = model.replay_buffer.sample(50)
    before, after = (each["count"] if kind == "in a dict" else each for each in sample[:3:2])
    assert (after - before == 1).all() and after.max() == 3
    model.env.close()


@pytest.mark.parametrize(
    ("space", "obs", "error"),
    [
        (VECTOR, np.float32([3e38, 0, 0]), "overflow"),
        (VECTOR, np.full((30, 3), -1e300), "overflow"),
        (spaces.MultiDiscrete([3, 2]), [1.7, 0.2], r"whole numbers from 0 to \[2, 1\]"),
        (spaces.MultiDiscrete([3, 2]), [[0, 0], [1, 2]], r"whole numbers from 0 to \[2, 1\]"),
    ],
)
def test_predict_refuses_numbers_that_the_network_would_misread(space, obs, error):
    with pytest.raises(ValueError, match=error):
        small_model(space, **TINY).predict(obs)


def test_a_recurrent_model_refuses_a_lost_or_ruined_state():
    model, obs = small_model(recurrent={"size": 2}, **TINY), np.zeros((2, 3), np.float32)
    ruined = (np.full((1, 2, 2), np.nan),) * 2
    for method in (model.predict, model.q_values):
        with pytest.raises(ValueError, match=r"state=None in mid-episode.*stable_baselines3.*evaluate_policy"):
            method(obs, None, np.array([True, False]))
        with pytest.raises(ValueError, match="state holds NaN"):
            method(obs, ruined)
    assert np.array_equal(model.q_values(obs, ruined, np.ones(2, bool)), model.q_values(obs))


@pytest.mark.skipif("dtype" not in signature(spaces.Discrete).parameters, reason="This Gymnasium has only int64.")
@pytest.mark.parametrize("dtype", [np.int32, np.uint8])
def test_actions_have_the_type_of_their_space(dtype):
    class Typed(NoiseEnv):
        def step(self, action):
            assert action.dtype == dtype and action in self.action_space
            return super().step(action)

    model = small_model(env=make_vec_env(lambda: Typed(VECTOR, spaces.Discrete(3, start=1, dtype=dtype)), 2), **TINY)
    model.learn(24)
    assert {model.predict(VECTOR.sample(), deterministic=each)[0].dtype for each in (True, False)} == {np.dtype(dtype)}


@pytest.mark.parametrize(
    ("observations", "actions", "error"),
    [
        (VECTOR, spaces.Discrete(10**9), "each action, up to 4,000,000"),
        (spaces.Discrete(10**9), None, "discrete observation, up to 4,000,000"),
        (spaces.Tuple([VECTOR, spaces.MultiDiscrete([3, 10**9])]), None, "discrete observation, up to 4,000,000"),
        (spaces.Box(0, 1, (0,)), None, "holds no numbers"),
    ],
)
def test_a_space_that_no_network_fits_is_refused(observations, actions, error):
    with pytest.raises(ValueError, match=error):
        NDQN("MlpPolicy", NoiseEnv(observations, actions))


@pytest.mark.parametrize("space", [VECTOR, MIXED, spaces.Discrete(4)], ids=["box", "dict", "discrete"])
def test_a_batch_of_none_gets_no_actions(space):
    model = small_model(space, env=NoiseEnv(space, spaces.MultiDiscrete([2, 3])), autoscale=True, **TINY)
    obs = gym.vector.utils.create_empty_array(space, 0)
    assert (model.predict(obs)[0].shape, model.q_values(obs).shape) == ((0, 2), (0, 6))
    assert model.predict(obs, action_masks=np.ones((0, 5), bool))[0].shape == (0, 2)


class Breaks(NoiseEnv):
    def step(self, action):
        raise ConnectionError


def test_an_envs_error_keeps_its_type_and_is_told_from_a_callbacks():
    for env, callback, kind, is_the_envs in [
        (Breaks(), None, ConnectionError, True),
        (Strays(VECTOR, np.full(3, np.nan), 3), None, ValueError, True),
        (NoiseEnv(), lambda *_: Breaks().step(0), ConnectionError, False),
    ]:
        with pytest.raises(kind) as caught:
            small_model(env=env, **TINY).learn(8, callback)
        assert came_from_env(caught.value) == is_the_envs


@pytest.mark.parametrize("algorithm", [NDQN, DQN])
def test_only_a_model_that_was_trained_on_fractions_takes_them_for_whole_numbers(algorithm, tmp_path):
    space, fractions = spaces.Box(0, 9, (3,), np.int64), np.full(3, 0.5)

    def trained_and_loaded(env):
        model = small_model(space, algorithm, env).learn(4)
        model.save(tmp_path / "model")
        return [model] * (algorithm is NDQN) + [NDQN.load(tmp_path / "model")]

    for model in trained_and_loaded(NoiseEnv(space)):
        with pytest.raises(ValueError, match="whole numbers, unscaled"):
            model.predict(fractions)
    for model in trained_and_loaded(VecNormalize(DummyVecEnv([lambda: NoiseEnv(space)]))):
        assert model.predict(fractions)[0] in model.action_space


@pytest.mark.parametrize("error", [KeyboardInterrupt, ConnectionError])
def test_no_transition_spans_a_step_that_was_broken_off(error):
    model = NDQN("MlpPolicy", DummyVecEnv([Counts, Counts]), seed=0, **TINY).learn(2)
    with patch.object(model.env.envs[1], "step", side_effect=error), pytest.raises(error):
        model.learn(2, reset_num_timesteps=False)
    sample = model.learn(8, reset_num_timesteps=False).replay_buffer.sample(200)
    assert (sample.next_observations - sample.observations == 1).all()
