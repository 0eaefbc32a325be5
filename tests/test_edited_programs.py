"""A resume restores state, and never settings: each edit of the program applies, or an error names it."""

import numpy as np
import pytest
from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env

from sb3_ndqn.callbacks import SnapshotCallback, StopAtMean
from tests.helpers import small_model
from tests.logs import counting_log

SEEN = ("observations", "next_observations")


def run(folder, *callbacks, until=None, rows=0, **options):
    """A run of 80 steps, which leaves a snapshot of step 40 if it is stopped there."""
    model = small_model(env=make_vec_env("CartPole-v1"), **options)
    if rows:
        model.add_data(counting_log(rows) | {"actions": np.zeros(rows, int)} | dict.fromkeys(SEEN, np.zeros((rows, 4))))
    stop = ConvertCallback(lambda *_: model.num_timesteps != until)
    return model.learn(80, [SnapshotCallback(folder, steps=40, resume=True, verbose=0), *callbacks, stop])


def test_a_callbacks_settings_follow_the_program_and_its_state_the_snapshot(tmp_path):
    def evaluation(every):
        return EvalCallback(
            make_vec_env("CartPole-v1"), n_eval_episodes=1, eval_freq=every, log_path=tmp_path, verbose=0
        )

    run(tmp_path, evaluation(20), first := StopAtMean(1000, games=1), until=41)
    run(tmp_path, evaluating := evaluation(25), second := StopAtMean(2000, games=50))
    assert evaluating.evaluations_timesteps == [20, 40, 50, 75]
    assert (second.score, second.recent.maxlen, second.best_mean) == (2000, 50, first.best_mean)


class Cooling(BaseCallback):
    def __init__(self, heat):
        super().__init__()
        self.heat = heat

    def _on_step(self):
        self.heat -= 1
        return True


def test_an_argument_that_a_callback_also_changes_goes_on_or_is_named(tmp_path):
    run(tmp_path, Cooling(100), until=41)
    with pytest.raises(ValueError, match=r"gives Cooling another heat .* moved it to 60"):
        run(tmp_path, Cooling(500))
    run(tmp_path, cooling := Cooling(100))
    assert cooling.heat == 20


@pytest.mark.parametrize(("edit", "gamma"), [({}, 0.5), ({"gamma": 0.9}, 0.9)])
def test_what_a_callback_set_comes_back_unless_the_program_has_changed_it_too(edit, gamma, tmp_path):
    def change(local, _):
        if local["self"].num_timesteps == 5:
            local["self"].gamma, local["self"].munchausen = 0.5, True
        return True

    run(tmp_path, ConvertCallback(change), until=41)
    model = run(tmp_path, ConvertCallback(change), stats_window_size=1, **edit)
    assert (model.gamma, model.munchausen["tau"], len(model.ep_info_buffer)) == (gamma, 0.03, 1)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"seed": 1}, "seed was 0, and it is now 1"),
        ({"buffer_size": 1000}, "buffer_size was 500"),
        ({"dueling": False}, "dueling was True"),
        ({"average_weights": 10}, "average_weights was False"),
        ({"policy_kwargs": {"optimizer_kwargs": {"eps": 0.1}}}, "optimizer_kwargs was None"),
        ({"rows": 9}, "rows from add_data was 3, and it is now 9"),
    ],
)
def test_an_edit_that_the_snapshot_would_undo_is_named(edit, message, tmp_path):
    run(tmp_path, rows=3, until=1)
    with pytest.raises(ValueError, match=message):
        run(tmp_path, **edit)


def test_a_folder_of_learn_is_not_taken_for_one_of_learn_offline(tmp_path):
    small_model().learn(1, SnapshotCallback(tmp_path))
    with pytest.raises(ValueError, match=r"a call of `learn` .* this call of `learn_offline`"):
        small_model().add_data(counting_log()).learn_offline(20, SnapshotCallback(tmp_path, resume=True))
