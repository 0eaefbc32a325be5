"""The Replay is made once, and must still see what happens to its buffer and to the options."""

import pytest

from tests.helpers import small_model
from tests.logs import counting_log


def test_one_replay_serves_all_steps_and_sees_demonstrations_come_and_go():
    model, used = small_model(backend="torch"), set()
    model.learn(24, lambda *_: used.add(model.training_run.replay) or True)
    (replay,) = used
    model.add_data(counting_log(), demonstrations=True)
    assert not replay.is_plain and replay.draw(8).demonstrated.sum() == 2
    model.replay_buffer.reset()
    assert replay.is_plain and not replay.has_data


@pytest.mark.parametrize("demonstrations", [False, True])
def test_changed_options_reach_the_next_sample(demonstrations):
    model = small_model(backend="torch", n_steps=3).add_data(counting_log(2, first=3), demonstrations)
    model.gamma, model.n_steps, model.reward_clip = 0.25, 1, 2.0
    sample = model.training_run.replay.draw(8)
    assert (sample.rewards == 2).all() and (sample.discounts == 0.25).all()


def test_recurrent_refuses_a_sample_that_was_replaced_later():
    model = small_model(recurrent={"size": 4}, learning_starts=99).learn(12)
    model.replay_buffer.sample = print
    with pytest.raises(ValueError, match="its own sample"):
        model.train(1, 8)
