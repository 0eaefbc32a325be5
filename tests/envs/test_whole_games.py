import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from stable_baselines3.common.atari_wrappers import EpisodicLifeEnv
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecMonitor

from sb3_ndqn.callbacks import StopWhenSolved
from sb3_ndqn.use.models import open_model
from tests.helpers import NoiseEnv, small_model
from tests.lives_env import Clock, LivesEnv, MaskedLivesEnv

ENTRY = """
default:
  policy: MlpPolicy
  n_timesteps: 20
  env_wrapper: [stable_baselines3.common.atari_wrappers.EpisodicLifeEnv]
  callback: [tests.lives_env.Clock]
"""


def assert_each_game_was_played_in_its_own_evaluation(folder):
    (path,) = folder.rglob("evaluations.npz")
    with np.load(path) as log:
        assert len(set(log["timesteps"])) >= 2
        assert log["results"].tolist() == (log["ep_lengths"] * log["timesteps"][:, None]).tolist()


def two_games(env_class):
    return make_vec_env(env_class, 2, seed=0, wrapper_class=EpisodicLifeEnv)


@pytest.mark.parametrize("env_class", [LivesEnv, MaskedLivesEnv])
def test_sb3s_evalcallback_plays_whole_games_and_gets_its_env_back(env_class, tmp_path):
    env = two_games(env_class)
    evaluation = EvalCallback(env, n_eval_episodes=2, eval_freq=4, log_path=tmp_path)
    small_model(env=env_class()).learn(8, [Clock(), evaluation])
    assert_each_game_was_played_in_its_own_evaluation(tmp_path)
    assert "reset" not in vars(env)


@pytest.mark.parametrize("wrap", [lambda env: env, lambda env: VecFrameStack(env, 2)], ids=["bare", "stacked"])
@pytest.mark.parametrize("env_class", [LivesEnv, MaskedLivesEnv])
def test_each_evaluation_on_the_training_env_plays_whole_games(env_class, wrap):
    model = small_model(env=wrap(two_games(env_class))).learn(4, Clock())
    for Clock.now in (10, 20):
        scores, lengths = evaluate_policy(model, model.get_env(), 2, return_episode_rewards=True)
        assert scores == [Clock.now * length for length in lengths]


def test_the_stop_rule_confirms_on_whole_games(tmp_path):
    stand_in = make_vec_env(LivesEnv, 2, seed=0)
    stop = StopWhenSolved(
        stand_in, 0, every=4, games=2, confirm_env=two_games(LivesEnv), n_eval_episodes=2, log_path=tmp_path
    )
    for steps in (4, 8):
        stop.every = steps
        small_model(env=LivesEnv()).learn(steps, [Clock(), stop])
    assert_each_game_was_played_in_its_own_evaluation(tmp_path)


@pytest.mark.parametrize(
    "flags",
    [
        ["--eval-freq", 8],
        ["-params", "stop_when_solved:{'score': 1e9, 'every': 8}"],
        ["-optimize", "--n-trials", 1, "--n-evaluations", 2, "--optimization-log-path", "trials"],
    ],
    ids=["timer", "stop rule", "search"],
)
def test_the_zoos_evaluations_play_whole_games(zoo, tmp_path, flags):
    (tmp_path / "lives.yml").write_text(ENTRY)
    zoo("-conf", "lives.yml", "--n-eval-envs", 2, "--eval-episodes", 2, *flags, env="Lives-v0")
    assert_each_game_was_played_in_its_own_evaluation(tmp_path)


def test_a_reset_of_a_models_own_atari_env_starts_a_new_game(tmp_path):
    frames = Box(0, 255, (4, 42, 42), np.uint8)
    small_model(frames, env=NoiseEnv(frames, Discrete(4)), torso="data_efficient").save(tmp_path / "model")
    env = open_model(tmp_path / "model.zip", "BreakoutNoFrameskip-v4").make_env()
    env.reset()
    for _ in range(15):
        env.step(np.zeros(1, int))
    env.reset()
    assert env.get_attr("ale")[0].getEpisodeFrameNumber() <= 30 + 8  # the no-ops, and the two steps that fire


def test_a_vector_env_that_cannot_list_its_wrappers_is_still_evaluated():
    class Adapter(DummyVecEnv):
        def env_is_wrapped(self, wrapper_class, indices=None):
            raise AttributeError

    evaluation = EvalCallback(VecMonitor(Adapter([NoiseEnv])), eval_freq=4, n_eval_episodes=1)
    small_model().learn(4, evaluation)
    assert evaluation.last_mean_reward > 0
