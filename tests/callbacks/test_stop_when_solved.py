from functools import partial

import pytest
from stable_baselines3.common.env_util import make_vec_env

from sb3_ndqn import NDQN
from sb3_ndqn.callbacks import StopWhenSolved
from sb3_ndqn.callbacks.stop_when_solved import verdict
from tests.helpers import ScriptedEnv


def games(*scores):
    return make_vec_env(partial(ScriptedEnv, *[[0, (0, score, True, False)] for score in scores]))


def run(training, evaluation, **kwargs):
    stop = StopWhenSolved(evaluation, score=10, every=10, **{"games": 2, "n_eval_episodes": 1} | kwargs)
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
    assert NDQN.load(tmp_path / "final").was_solved


def test_without_a_score_to_start_at_it_does_not_wait_for_a_game_to_end():
    long_game = partial(ScriptedEnv, [0, *[(0, 0, False, False)] * 34, (0, 0, True, False)])
    assert run(make_vec_env(long_game), games(10))[0].num_timesteps == 10
    assert run(make_vec_env(long_game), games(10), start_at=0)[0].num_timesteps == 36  # the step after its end


@pytest.mark.parametrize(
    ("scores", "training_scores", "expected"),
    [
        ([9], [20] * 4, False),
        ([12] * 3, [], None),
        ([12] * 4, [], True),
        ([10, 12, 10, 12], [], None),  # 11 - 3.18 * 0.577 = 9.2
        ([11, 12, 11, 12], [], True),  # 11.5 - 3.18 * 0.289 = 10.6
        ([0, 20] * 4, [], True),
        ([12] * 2, [12, 12], True),
        ([12] * 2, [9.5, 10], None),
    ],
)
def test_the_verdict_on_a_target_of_10_in_at_most_8_games(scores, training_scores, expected):
    assert verdict(scores, training_scores, 10, 8) is expected


def test_a_sequential_test_gives_up_after_one_bad_game_and_accepts_after_half(tmp_path):
    # Each round resets the env, which skips every second game.
    evaluation = games(3, 0, *[11] * 30)
    model, stop = run(games(0), evaluation, sequential=True, games=10, n_eval_episodes=2, log_path=str(tmp_path))
    assert (model.num_timesteps, stop.solved, evaluation.envs[0].unwrapped.started) == (20, True, 2 * (1 + 5))
    assert stop.evaluations_results == [[11, 11], [11, 11]]


def test_a_sequential_success_is_logged_however_few_games_it_took(tmp_path):
    _, stop = run(games(0), games(11), sequential=True, games=2, n_eval_episodes=3, best_model_save_path=str(tmp_path))
    assert stop.best_mean_reward == 11 and NDQN.load(tmp_path / "best_model").num_timesteps == 10
    assert not run(games(0), games(11, 0, 0, 0), sequential=True, games=1, n_eval_episodes=2)[1].solved


def rallies(*rewards):
    """An env whose games all have these rewards, and then a last one of 20."""
    script = [0, *[(0, reward, False, False) for reward in rewards], (0, 20, True, False)]
    return make_vec_env(partial(ScriptedEnv, script))


@pytest.mark.parametrize(("give_up_at", "is_solved"), [(3, False), (3.5, True), (None, True)])
def test_a_test_is_given_up_by_the_negative_rewards_of_one_game(give_up_at, is_solved, tmp_path):
    evaluation = rallies(-1, 5, -2)  # which scores 22
    _, stop = run(games(0), evaluation, sequential=True, games=4, give_up_at=give_up_at, log_path=str(tmp_path))
    assert stop.solved is is_solved
    assert stop.evaluations_results == ([[22], [22]] if is_solved else [])


def test_only_a_sequential_test_can_be_given_up():
    with pytest.raises(ValueError, match="Add sequential=True"):
        StopWhenSolved(games(0), 10, give_up_at=3)


@pytest.mark.parametrize("give_up_at", [1, None])
def test_a_run_that_ends_on_a_test_that_is_not_logged_still_gets_a_best_model(give_up_at, tmp_path):
    rule = {"sequential": True, "give_up_at": give_up_at, "n_eval_episodes": 2}
    _, stop = run(games(0), rallies(-17), **rule, best_model_save_path=str(tmp_path))
    assert (stop.solved, stop.best_mean_reward) == (False, 3)
    assert NDQN.load(tmp_path / "best_model").num_timesteps == 50
