"""A resume restores state, and never settings: each edit of the program applies, or an error names it."""

import numpy as np
import pytest
import torch as th
from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback, EvalCallback, StopTrainingOnMaxEpisodes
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
    with pytest.raises(ValueError, match=r"gives Cooling another heat .* cannot go on from 60"):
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
        ({"policy_kwargs": {"activation_fn": th.nn.Tanh}}, "activation_fn was None"),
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


def test_what_a_callback_derives_from_an_edited_argument_follows_it(tmp_path):
    run(tmp_path, StopTrainingOnMaxEpisodes(50), until=41)
    run(tmp_path, stop := StopTrainingOnMaxEpisodes(70))
    assert stop._total_max_episodes == 70


def test_another_number_of_games_does_not_fit_the_log_of_evaluations(tmp_path):
    def evaluation(games):
        return EvalCallback(make_vec_env("CartPole-v1"), n_eval_episodes=games, eval_freq=30, log_path=tmp_path)

    run(tmp_path, evaluation(1), until=41)
    with pytest.raises(ValueError, match="another n_eval_episodes"):
        run(tmp_path, evaluation(2))


class Recorder(BaseCallback):
    def __init__(self, steps):
        super().__init__()
        self.steps = steps

    def _on_step(self):
        self.steps.append(self.num_timesteps)
        if self.num_timesteps == 5:
            self.model.lr_schedule, self.model.exploration_schedule = lambda left: 1e-6, lambda left: 0.7
        return True


def test_the_programs_list_and_a_callbacks_schedules_come_back(tmp_path):
    run(tmp_path, Recorder([]), until=41)
    model = run(tmp_path, Recorder(steps := []))
    assert steps == list(range(1, 81))
    assert (model.policy.optimizer.param_groups[0]["lr"], model.exploration_rate) == (1e-6, 0.7)


class Saving(BaseCallback):
    """Has state that is no plain data, and an attribute that it leaves out."""

    def __init__(self):
        super().__init__()
        self.total, self.since_start = th.zeros(()), 0

    def _on_step(self):
        self.total += 1
        self.since_start += 1
        return True

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


class Inheriting(Saving):
    pass


@pytest.mark.parametrize(("kind", "since_start"), [(Saving, 40), (Inheriting, 80)])
def test_a_callback_may_state_its_own_state(kind, since_start, tmp_path):
    run(tmp_path, kind(), until=41)
    run(tmp_path, callback := kind())
    assert (callback.total, callback.n_calls, callback.since_start) == (80, 80, since_start)
