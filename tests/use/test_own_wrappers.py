"""Envs that were wrapped or configured in Python."""

import json
import shlex

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers import (
    ClipReward,
    FrameStackObservation,
    NormalizeObservation,
    RescaleObservation,
    ReshapeObservation,
    TimeAwareObservation,
)
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

from sb3_ndqn import NDQN, Agent
from sb3_ndqn.use.playback import moments
from sb3_ndqn.use.scoring import GreedyPolicy
from tests.helpers import NoiseEnv, ndqn
from tests.masked_envs import MethodMaskEnv

STACK = "gymnasium.wrappers.FrameStackObservation: {stack_size: 2}"


def stacked():
    return FrameStackObservation(gym.make("MethodMask-v0"), 2)


class Configured(NoiseEnv):
    def __init__(self, config=None):
        super().__init__()
        self.config = self.default_config()
        self.configure(config or {})

    @classmethod
    def default_config(cls):
        return {"lanes": 3, "cars": 20}

    def configure(self, config):
        self.config.update(config)


gym.register("Configured-v0", Configured)


def test_the_commands_take_wrappers_and_name_those_that_are_missing(tmp_path):
    NDQN("MlpPolicy", stacked(), backend="torch").save(path := tmp_path / "model.zip")
    fix = '--env MethodMask-v0 --wrapper "gymnasium.wrappers.stateful_observation.FrameStackObservation: {stack'
    assert fix in ndqn("eval", path, fails=True)
    error = ndqn("eval", path, "--wrapper", "gymnasium.Wrapper", fails=True)
    assert "takes Box((2, 3), float32), but this env gives Box((3,), float32)" in error and fix in error
    assert len(json.loads(ndqn("eval", path, "--wrapper", STACK, "--episodes", 2, "--json"))["scores"]) == 2
    assert "Game 1" in ndqn("play", path, "--env", "MethodMask-v0", "--wrapper", STACK, "--dump", tmp_path / "a.npz")
    assert "cannot be imported" in ndqn("eval", path, "--wrapper", "no.Such", fails=True)
    assert "stack_size" in ndqn("eval", path, "--wrapper", STACK.partition(":")[0], fails=True)
    assert "module.Name" in ndqn("eval", path, "--wrapper", "[1]", fails=True)


def test_what_configure_changed_is_recorded():
    env = gym.make("Configured-v0")
    env.unwrapped.configure({"lanes": 5})
    assert NDQN("MlpPolicy", env).make_env().get_attr("config") == [{"lanes": 5, "cars": 20}]


def test_an_agent_on_a_users_env_adds_the_models_own_layers_and_asks_for_masks(tmp_path):
    training = VecFrameStack(VecNormalize(DummyVecEnv([stacked])), 2)
    model = NDQN("MlpPolicy", training, backend="torch").learn(20)
    model.save(tmp_path / "model")
    training.venv.training, env = False, stacked()
    agent, seen = Agent(tmp_path / "model", env=env), []
    predict = agent.model.predict
    agent.model.predict = lambda obs, **kwargs: seen.append(obs.copy()) or predict(obs, **kwargs)
    training.seed(3)
    expected, obs = training.reset(), env.reset(seed=3)[0]
    for _ in range(2):
        action = agent.act(obs)
        assert np.array_equal(seen[-1], expected)
        expected, obs = training.step(np.array([action]))[0], env.step(action)[0]


def test_an_agent_refuses_an_env_that_does_not_fit():
    model = NDQN("MlpPolicy", stacked())
    with pytest.raises(ValueError, match=r"this env gives Box\(\(3,\).*FrameStackObservation"):
        Agent(model, env=MethodMaskEnv())
    with pytest.raises(ValueError, match="acts in Discrete"):
        Agent(model, env=FrameStackObservation(NoiseEnv(), 2))
    with pytest.raises(ValueError, match="one Gymnasium env"):
        Agent(model, env=model.env)


def test_predict_is_told_where_episodes_start():
    model, starts = NDQN("MlpPolicy", "MethodMask-v0", backend="torch"), []
    predict = model.predict
    model.predict = lambda obs, **kwargs: starts.append(*kwargs["episode_start"]) or predict(obs, **kwargs)
    agent = Agent(model)
    for _ in range(2):
        agent.reset()
        for _ in range(2):
            agent.act(np.zeros(3, np.float32), np.ones(9))
    assert starts == [True, False, True, False]
    starts.clear()
    played = list(moments(model, model.make_env(seed=1, render_mode="rgb_array"), GreedyPolicy(model, 0, 0), 2))
    assert starts == [True, *(moment.game is not None for moment in played[:-1])]


@pytest.mark.parametrize(
    "make",
    [
        lambda: TimeAwareObservation(FrameStackObservation(gym.make("CartPole-v1"), 3, padding_type="zero")),
        lambda: ReshapeObservation(NormalizeObservation(gym.make("CartPole-v1"), 1e-6), (2, 2)),
        lambda: pytest.importorskip("gymnasium", "1.2.1").wrappers.DiscretizeAction(gym.make("Pendulum-v1"), bins=7),
    ],
    ids=["words", "tuple", "bins"],
)
def test_the_suggested_flags_work(make, tmp_path):
    NDQN("MlpPolicy", make(), backend="torch").save(path := tmp_path / "model.zip")
    flags = shlex.split(ndqn("eval", path, fails=True).partition("that is: ")[2])
    assert len(json.loads(ndqn("eval", path, *flags, "--episodes", 1, "--json"))["scores"]) == 1


def test_a_wrapper_that_keeps_the_spaces_cannot_be_forgotten(tmp_path):
    env = ClipReward(RescaleObservation(gym.make("MountainCar-v0"), np.float32(0), np.float32(1)), 0, 1)
    NDQN("MlpPolicy", env, backend="torch").save(path := tmp_path / "model.zip")
    assert "under the wrappers RescaleObservation, and" in ndqn("eval", path, "--env", "MountainCar-v0", fails=True)
    assert "mean" in ndqn("eval", path, "--wrapper", "gymnasium.Wrapper", "--episodes", 1, "--max-frames", 2)


@pytest.mark.filterwarnings("ignore:The statistics of NormalizeObservation")
def test_the_statistics_of_gymnasiums_normalizer_are_kept_and_frozen(zoo):
    wrapper = "env_wrapper:['gymnasium.wrappers.NormalizeObservation']"
    (run,) = zoo("-n", 64, "--eval-freq", -1, "-params", wrapper, "n_envs:1", "learning_starts:100").iterdir()
    env = NDQN.load(run / "CartPole-v1").make_env(seed=3)
    obs, (statistics,) = env.reset()[0], env.get_attr("obs_rms")
    count, raw = statistics.count, gym.make("CartPole-v1").reset(seed=3)[0]
    env.step(np.array([0]))
    assert statistics.count == count > 64
    np.testing.assert_allclose(obs, (raw - statistics.mean) / np.sqrt(statistics.var + 1e-8), rtol=1e-5)


def test_ales_own_vector_env_gives_no_recipe():
    model = NDQN("CnnPolicy", gym.make_vec("ALE/Pong-v5"), torso="compact", buffer_size=8, backend="torch")
    with pytest.raises(ValueError, match="does not record its env"):
        model.make_env()


class Split(NoiseEnv):
    def __init__(self, split="train", size=(1, 1)):
        super().__init__()
        self.reward = {"train": 0, "val": 1}[split] * size[1]

    def step(self, action):
        return self._observe(), self.reward, True, False, {}


gym.register("Split-v0", Split)


def test_eval_takes_the_runs_evaluation_env_and_says_so(zoo):
    arguments = "--env-kwargs", "split:'train'", "--eval-env-kwargs", "split:'val'", "size:(1,2)"
    (run,) = zoo("-n", 4, "--eval-freq", -1, *arguments, env="Split-v0").iterdir()
    printed = ndqn("eval", run, "--episodes", 1)
    assert "mean 2.00" in printed and "size=(1, 2), split='val'" in printed and str(run / "Split-v0.zip") in printed
    assert json.loads(ndqn("eval", run, "--episodes", 1, "--env-kwarg", "split=train", "--json"))["mean"] == 0
