import json
import re
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.registration import EnvSpec
from stable_baselines3 import DQN
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_ndqn import NDQN
from sb3_ndqn.use.atari_scores import human_normalized, reference_scores
from sb3_ndqn.use.scoring import acting_for, interval, play_games
from tests.helpers import ScriptedEnv, ndqn


def lasting(steps):
    return Monitor(ScriptedEnv([0, *[(0, 1, False, False)] * (steps - 1), (0, 1, True, False)]))


def scores(**budget):
    env = DummyVecEnv([partial(lasting, 2), partial(lasting, 50)])
    return [game.score for game in play_games(env, lambda *_: np.zeros(2, int), **budget)]


def test_a_long_game_counts_even_if_short_ones_fill_the_budget_first():
    assert scores(episodes=3) == [2, 2, 50]
    assert scores(frames=5) == [2, 2, 2, 50]
    assert scores(episodes=1) == [2]


def test_without_a_monitor_the_rewards_are_added_up():
    env = DummyVecEnv([lambda: lasting(3).env])
    assert [game[:2] for game in play_games(env, lambda *_: np.zeros(1, int), 2)] == [(3, 3), (3, 3)]


def test_another_algorithm_plays_at_the_given_epsilon_and_keeps_its_own():
    model, obs = DQN("MlpPolicy", "CartPole-v1"), np.zeros((1, 4))
    model.exploration_rate = 0.25
    assert [len({acting_for(model, rate, 0)(obs, None).item() for _ in range(40)}) for rate in (1e-9, 1)] == [1, 2]
    assert model.exploration_rate == 0.25


def test_the_interval_and_the_human_scale():
    assert interval([1, 2, 3]) == pytest.approx([2 - 2.484, 2 + 2.484], abs=1e-3)
    assert interval([1]) is None
    assert (human_normalized("pong", -20.7), human_normalized("pong", 14.6), len(reference_scores())) == (0, 1, 57)


def test_the_zip_alone_is_scored_on_pong(pong_zip):
    result = json.loads(ndqn("eval", pong_zip, "--episodes", 2, "--max-frames", 600, "--sticky", 0.25, "--json"))
    assert (result["frames"], result["truncated"], result["epsilon"]) == ([600, 600], 2, 0.001)
    assert -5 <= result["mean"] == np.mean(result["scores"]) <= 0
    assert result["human_normalized"] == pytest.approx((result["mean"] + 20.7) / 35.3)


def test_repeats_of_a_game_are_counted(tmp_path):
    NDQN("MlpPolicy", gym.make("ALE/Pong-v5", obs_type="ram"), seed=0).save(path := tmp_path / "ram.zip")
    short = [path, "--episodes", 3, "--envs", 1, "--max-frames", 200]
    repeated = ndqn("eval", *short, "--epsilon", 0, "--env-kwarg", "repeat_action_probability=0")
    assert re.search(r"Distinct games: [12] of 3.*--sticky 0.25", repeated)
    varied = json.loads(ndqn("eval", *short, "--epsilon", 1, "--json"))
    assert (varied["distinct"], len(set(varied["scores"])), len(set(varied["frames"]))) == (3, 1, 1)


def test_a_run_folder_is_scored_the_same_each_time(zoo):
    run = zoo("-n", 64, "-params", "learning_starts:0") / "CartPole-v1_1"
    first, second = (ndqn("eval", run, "--frames", "2e2", "--epsilon", 0.5) for _ in range(2))
    assert first == second and "95% interval" in first


def test_the_seed_reaches_an_env_that_draws_from_numpy_and_its_arguments_read_as_in_python(tmp_path, monkeypatch):
    def make(between=(0, 1)):
        assert isinstance(between, tuple)
        return ScriptedEnv([0, (0, np.random.uniform(*between), True, False)])

    monkeypatch.setitem(gym.registry, "Dice-v0", EnvSpec("Dice-v0", make, disable_env_checker=True))
    NDQN("MlpPolicy", gym.make("Dice-v0")).save(path := tmp_path / "dice.zip")
    flags = ["--episodes", 1, "--env-kwarg", "between=(5, 6)", "--json"]
    first, again, other = (json.loads(ndqn("eval", path, *flags, "--seed", seed))["mean"] for seed in (1, 1, 2))
    assert 5 < first == again != other


def test_a_masked_env_is_scored_and_played(lone_zip):
    path = lone_zip("--gym-packages", "tests.masked_envs", "-params", "learning_starts:0", env="MethodMask-v0")
    assert len(json.loads(ndqn("eval", path, "--epsilon", 0.5, "--json"))["scores"]) == 30
    assert "Game 3" in ndqn("play", path, "--episodes", 3, "--video", path.with_name("odd size.mp4"))


def test_errors_take_one_line(tmp_path):
    DQN("MlpPolicy", "CartPole-v1").save(path := tmp_path / "dqn.zip")
    (tmp_path / "cut.zip").write_bytes(path.read_bytes()[:999])
    assert "over 2 games" in ndqn("eval", path, "--env", "CartPole-v1", "--episodes", 2)
    for arguments, cause in [
        ([path], "--env"),
        ([path, "--env", "Acrobot-v1"], "this env gives Box((6,)"),
        ([path, "--env", "Nope-v0"], "no env Nope-v0"),
        ([path, "--env", "CartPole-v1", "--sticky", 0.2], "for Atari"),
        ([path, "--env", "CartPole-v1", "--env-kwarg", "gravity=3"], "gravity"),
        ([tmp_path / "cut.zip"], "cut short"),
        ([tmp_path / "none.zip"], "none.zip"),
        ([tmp_path], "holds no model"),
    ]:
        (line,) = ndqn("eval", *arguments, fails=True).splitlines()
        assert cause in line
