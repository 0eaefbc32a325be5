import json
import shutil
import sys
from zipfile import ZipFile

import gymnasium as gym
import numpy as np
import pytest
from ale_py import roms
from gymnasium.envs.registration import EnvSpec
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from sb3_ndqn import NDQN, Agent
from sb3_ndqn.use.models import open_model
from tests import lives_env
from tests.helpers import PONG, NoiseEnv, small_model


class Tap(gym.Wrapper):
    """Notes what the bare env returns, and the actions that it gets."""

    def reset(self, **kwargs):
        obs, info = self.env.reset(**kwargs)
        self.frames, self.actions = [obs], []
        return obs, info

    def step(self, action):
        result = self.env.step(action)
        self.frames.append(result[0])
        self.actions.append(int(action))
        return result


def seen_by(model):
    seen, predict = [], model.predict
    model.predict = lambda obs, **kwargs: (seen.append(obs.copy()), predict(obs, **kwargs))[1]
    return seen


def assert_agent_equals_wrappers(path, steps):
    wrapped, bare = NDQN.load(path), NDQN.load(path)
    env, expected, seen = wrapped.make_env(seed=3), seen_by(wrapped), seen_by(bare)
    monitor = env.unwrapped.envs[0]
    while not isinstance(monitor.env, gym.wrappers.OrderEnforcing):
        monitor = monitor.env
    tap = monitor.env = Tap(monitor.env)
    obs = env.reset()
    noops = next((index for index, action in enumerate(tap.actions) if action), 0)
    for _ in range(steps):
        obs = env.step(wrapped.predict(obs, deterministic=True)[0])[0]
    agent = Agent(bare, epsilon=0)
    assert [agent.act(frame) for frame in tap.frames[noops:-1]] == tap.actions[noops:]
    assert np.array_equal(seen, expected) and len(seen) == steps


def test_an_agent_on_raw_frames_sees_what_sb3s_wrappers_show(pong_zip):
    assert_agent_equals_wrappers(pong_zip, 40)
    agent = Agent(pong_zip)
    with pytest.raises(ValueError, match=r"one raw Box\(\(210, 160, 3\), uint8\). Got shape \(84, 84\)"):
        agent.act(np.zeros((84, 84), np.uint8))
    with pytest.raises(ValueError, match="from 0 to 255"):
        agent.act(np.full((210, 160, 3), 0.5))
    with pytest.raises(ValueError, match="observation, info"):
        agent.act(gym.make(PONG).reset())


def test_an_agent_normalises_and_stacks(lone_zip):
    assert_agent_equals_wrappers(lone_zip("-params", "normalize:True", "frame_stack:3", "learning_starts:0"), 5)


def test_a_model_from_python_records_a_plain_env_and_its_statistics(tmp_path):
    env = VecFrameStack(VecNormalize(make_vec_env("Acrobot-v1"), clip_obs=2), 2)
    NDQN("MlpPolicy", env).learn(50).save(tmp_path / "model")
    rebuilt, env.venv.training = NDQN.load(tmp_path / "model").make_env(seed=1), False
    env.seed(1)
    assert np.array_equal(rebuilt.reset(), env.reset())


@pytest.mark.parametrize("env", [NoiseEnv(), gym.wrappers.TransformReward(gym.make("CartPole-v1"), abs)])
def test_an_env_that_cannot_be_rebuilt_is_not_guessed(env):
    with pytest.raises(ValueError, match="does not record its env"):
        small_model(env=env).make_env()


def test_an_agent_refuses_a_wrapper_that_it_cannot_repeat(lone_zip):
    wrapper = "env_wrapper:[{'gymnasium.wrappers.FrameStackObservation': {'stack_size': 2}}]"
    with pytest.raises(ValueError, match="cannot repeat FrameStackObservation"):
        Agent(lone_zip("-params", wrapper, "learning_starts:0"))


@pytest.mark.parametrize(("preset", "shape"), [(None, (1, 84, 84, 4)), ("ram", (1, 128))])
def test_atari_from_a_rom_file(lone_zip, tmp_path, monkeypatch, preset, shape):
    shutil.copy(roms.get_rom_path("breakout"), tmp_path / "my game.bin")
    arguments = [
        "--env-kwargs",
        "rom:'my game.bin'",
        "-params",
        "learning_starts:32",
        *["-conf", preset] * bool(preset),
    ]
    model = NDQN.load(lone_zip(*arguments, env="ndqn/AtariRom-v0"))
    monkeypatch.chdir("/")
    assert model.make_env().reset().shape == shape and model.action_space.n == 4


@pytest.mark.parametrize(("content", "cause"), [(None, "no ROM file"), (b"", "not a ROM"), (b"x" * 4096, "not a ROM")])
def test_a_bad_rom_is_refused(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "pong.bin").write_bytes(content)
    with pytest.raises((ValueError, OSError), match=cause):
        gym.make("ndqn/AtariRom-v0", rom=tmp_path / "pong.bin")


def test_ram_under_the_picture_wrapper_is_refused(zoo):
    with pytest.raises(ValueError, match="-conf ram"):
        zoo("--env-kwargs", "obs_type:'ram'", env="ALE/Breakout-v5")


def test_another_id_brings_its_own_arguments(pong_zip, tmp_path):
    assert open_model(pong_zip, "ALE/Pong-v5").make_env().get_attr("_frameskip") == [1]
    NDQN("MlpPolicy", gym.make("ALE/Pong-v5", obs_type="ram")).save(tmp_path / "ram")
    assert open_model(tmp_path / "ram", "ALE/Qbert-v5").make_env().get_attr("_game") == ["qbert"]


def test_a_tuple_among_the_envs_arguments_stays_one(tmp_path):
    NDQN("MlpPolicy", gym.make("ALE/Pong-v5", obs_type="ram", frameskip=(2, 4))).save(tmp_path / "model")
    assert NDQN.load(tmp_path / "model").make_env().get_attr("_frameskip") == [(2, 4)]


@pytest.mark.parametrize("ram", [np.full(128, 0.5), np.full(128, 1000)])
def test_scaled_memory_is_refused(ram):
    model = NDQN("MlpPolicy", gym.make("ALE/Pong-v5", obs_type="ram"))
    for act in (model.predict, Agent(model).act):
        with pytest.raises(ValueError, match="whole numbers, unscaled"):
            act(ram)


def test_holding_an_action_pools_only_what_training_pooled():
    model = NDQN("MlpPolicy", "CartPole-v1")
    seen, agent = seen_by(model), Agent(model, frame_skip=2)
    for value in (0, 1, -1):
        agent.act(np.full(4, value, np.float32))
    assert [obs[0, 0] for obs in seen] == [0, -1]


def test_training_on_from_a_lone_zip_keeps_its_statistics(lone_zip, zoo):
    settings = ("-params", "normalize:True", "learning_starts:0", "n_envs:1")
    path = lone_zip(*settings, steps=200)
    (run,) = zoo("-i", path, "-n", 3, "--eval-freq", -1, *settings).iterdir()
    (statistic,) = NDQN.load(run / "CartPole-v1").training_run.record.normalization["parts"].values()
    assert statistic["count"] > 200


def test_statistics_that_no_model_keeps_are_warned_of(lone_zip):
    with pytest.warns(UserWarning, match="key normalize"):
        lone_zip("-params", "env_wrapper:['gymnasium.wrappers.NormalizeObservation']", "learning_starts:0")


def test_an_empty_env_kwargs_entry_takes_the_flags(lone_zip):
    path = lone_zip("--env-kwargs", "sutton_barto_reward:True", "-params", "env_kwargs:{}", "learning_starts:0")
    assert NDQN.load(path).training_run.record.recipe["env_kwargs"] == {"sutton_barto_reward": True}


def test_the_packages_that_register_an_env_outlast_a_load_with_a_plain_env(lone_zip, tmp_path, monkeypatch):
    path = lone_zip("--gym-packages", "tests.lives_env", "-params", "learning_starts:0", env="Lives-v0", steps=4)
    for name, module in [("Sibling-v0", "tests.lives_env"), ("Stranger-v0", "elsewhere")]:
        monkeypatch.setitem(sys.modules, module, lives_env)
        monkeypatch.setitem(gym.registry, name, EnvSpec(name, f"{module}:LivesEnv"))
    for env_id, kept in [("Lives-v0", ["tests.lives_env"]), ("Sibling-v0", ["tests.lives_env"]), ("Stranger-v0", None)]:
        NDQN.load(path, env=gym.make(env_id)).save(tmp_path / "again")
        recipe = json.loads(ZipFile(tmp_path / "again.zip").read("data"))["_parts"]["record"]["recipe"]
        assert (recipe["env_id"], recipe.get("gym_packages")) == (env_id, kept)
