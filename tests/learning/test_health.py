import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import torch as th

from sb3_ndqn.callbacks import SnapshotCallback
from sb3_ndqn.run.health import Health, ValueWatch
from tests.helpers import NoiseEnv, small_model

pytestmark = pytest.mark.filterwarnings("error")


def caught_in(job):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        job()
    return [str(each.message) for each in caught]


@pytest.mark.parametrize(
    ("values", "largest_return", "step"),
    [
        ([0.1, 90, 499, 501, 9e9], 100, 3),
        ([0.1, -501], 100, 1),
        ([0.1, 2, 9], 0.001, None),  # tiny rewards
        ([800, 3000, 10], 100, None),  # large inputs, on the first weights
        ([800, 9000], 100, 1),
    ],
)
def test_values_far_beyond_any_return_warn_once(values, largest_return, step):
    watch = ValueWatch()
    said = caught_in(lambda: [watch.see(value, at, lambda: largest_return) for at, value in enumerate(values)])
    assert [f"at step {step} " in message for message in said] == [True] * (step is not None)


def test_the_largest_return_is_that_of_the_rewards_as_they_are_learnt():
    model = small_model(gamma=0.9, reward_scale=2.0, learning_starts=100).learn(8)
    model.replay_buffer.rewards[3] = -7
    assert model.training_run.largest_return() == 14 * 8  # there have been only 8 steps
    model.gamma, model.reward_clip = 0.75, 3
    assert model.training_run.largest_return() == 3 * 4


def test_training_warns_of_diverging_values_and_a_resumed_run_does_not_again(tmp_path):
    def run(steps):
        options = {"learning_rate": 3.0, "target_update_interval": 1, "train_freq": 1, "gamma": 0.5, "backend": "torch"}
        small_model(**options).learn(steps, SnapshotCallback(tmp_path, steps=20, resume=True))

    assert ["values are diverging" in message for message in caught_in(lambda: run(24))] == [True]
    assert not any("diverging" in message for message in caught_in(lambda: run(28)))


def scores_warn(random, later, env=None, length=10, total=10_000):
    """Games of `length` steps each. The warm-up lasts 200 steps."""
    health = Health()

    def run():
        for step in range(10, total + 1, 10):
            score = random(step) if step <= 200 else later(step)
            health.see_step([{"episode": {"r": score, "l": length}}], step, 200, 0.05, total, env)
            if step == 3000:
                state = health.state_dict()
                health.restart()
                health.load_state_dict(state)

    return caught_in(run)


def around(mean):
    return lambda step: mean + np.sin(step**2)


def test_a_score_under_that_of_random_play_warns_once():
    (message,) = scores_warn(lambda step: 5 + step % 20 / 10, lambda _: 2)
    assert "at step 5,090 the last 100 games average 2, and the 20 of the warm-up 5.5" in message


@pytest.mark.parametrize(
    "case",
    [
        {"random": around(0), "later": around(0)},
        {"random": around(0), "later": around(3)},
        {"random": lambda _: 0, "later": lambda _: 0},
        {"random": lambda _: -0.1, "later": lambda _: -0.1},
        {"random": lambda step: step == 50, "later": lambda _: 0},  # one lucky game
        {"random": lambda _: 0, "later": lambda step: -(step % 40 == 0)},  # a rare penalty, which the warm-up missed
        {"random": around(0), "later": lambda step: -9 if step < 4000 else 1},  # a dip on the way
        {"random": around(5), "later": around(0), "length": 2},  # only the shortest games ended in the warm-up
        {"random": around(5), "later": around(0), "total": 2000},
        {
            "random": around(5),
            "later": around(0),
            "env": SimpleNamespace(has_attr="opponent_changes".__eq__, get_attr=lambda _: [True]),
        },
    ],
)
def test_no_false_alarm_from_scores(case):
    assert not [message for message in scores_warn(**case) if "stays under" in message]


@pytest.mark.parametrize(("later", "warnings"), [(around(0), 1), (lambda _: 0, 1), (around(1), 0)])
def test_a_score_that_stays_flat_warns_late_in_the_run(later, warnings):
    messages = scores_warn(around(0.2), later)
    assert ["stays flat, at about that of random play: at step 7,5" in message for message in messages] == [
        True
    ] * warnings


def test_training_compares_its_scores_with_the_warm_ups(monkeypatch):
    class Worsening(NoiseEnv):
        def step(self, action):
            obs, reward, *rest = super().step(action)
            return obs, reward - (len(self.actions) > 70), *rest

    monkeypatch.setattr("sb3_ndqn.run.health._FEWEST_STEPS", 0)
    model = small_model(env=Worsening(), learning_starts=70, gradient_steps=0, backend="torch")
    before = th.get_rng_state()
    assert ["under that of random play" in message for message in caught_in(lambda: model.learn(280))] == [True]
    assert th.equal(th.get_rng_state(), before)
