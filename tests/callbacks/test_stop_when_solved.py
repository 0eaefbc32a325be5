from functools import partial

from stable_baselines3.common.env_util import make_vec_env

from sb3_ndqn import NDQN
from sb3_ndqn.callbacks import StopWhenSolved
from tests.helpers import ScriptedEnv


def games(*scores):
    return make_vec_env(partial(ScriptedEnv, *[[0, (0, score, True, False)] for score in scores]))


def run(training, evaluation, **kwargs):
    stop = StopWhenSolved(evaluation, score=10, every=10, games=2, n_eval_episodes=1, **kwargs)
    return NDQN("MlpPolicy", training, train_freq=1).learn(50, stop), stop


def test_it_waits_for_training_to_look_promising():
    model, stop = run(games(*[0] * 20, *[8] * 30), games(10), start_at=5)
    assert (model.num_timesteps, stop.solved) == (24, True)  # by step 24, three of the last four games scored 8


def test_one_lucky_evaluation_is_not_enough():
    # Each evaluation resets the env, which skips every second game: the first scores 10, and its confirmation 0.
    model, _ = run(games(0), games(10, 0, 0, 0, *[10] * 20))
    assert model.num_timesteps == 20


def test_a_run_that_never_came_close_still_gets_a_best_model(tmp_path):
    model, stop = run(games(0), games(3), start_at=5, best_model_save_path=str(tmp_path))
    assert (stop.solved, stop.best_mean_reward, model.exploration_rate) == (False, 3, 0.05)
    assert NDQN.load(tmp_path / "best_model").num_timesteps == 50


def test_success_on_a_stand_in_must_be_confirmed_on_the_real_env():
    assert not run(games(0), games(10), confirm_env=games(9))[1].solved
    assert run(games(0), games(10), confirm_env=games(10).envs[0])[1].solved


def test_the_last_steps_get_an_evaluation_too(tmp_path):
    stop = StopWhenSolved(
        games(0, 0, *[10] * 9), 10, every=10, games=1, n_eval_episodes=1, best_model_save_path=tmp_path
    )
    NDQN("MlpPolicy", games(0), train_freq=1).learn(15, stop).save(tmp_path / "final")
    assert NDQN.load(tmp_path / "final")._is_solved


def test_without_a_score_to_start_at_it_does_not_wait_for_a_game_to_end():
    long_game = partial(ScriptedEnv, [0, *[(0, 0, False, False)] * 34, (0, 0, True, False)])
    assert run(make_vec_env(long_game), games(10))[0].num_timesteps == 10
    assert run(make_vec_env(long_game), games(10), start_at=0)[0].num_timesteps == 36  # the step after its end
