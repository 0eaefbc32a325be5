"""CQL's penalty, and demonstrations in the replay."""

import numpy as np
import pytest
import torch as th

from sb3_ndqn.learning.targets import conservative_penalty, margin_penalty, only_legal
from tests.helpers import small_model, weights


def show(model, count=6, action=2):
    """Demonstrations, whose rewards of 100 tell them from the env's."""
    shown, rng = model.replay_buffer.for_demonstrations(), np.random.default_rng(0)
    for _ in range(count):
        model.observation_space.seed(int(rng.integers(100)))
        obs = model.observation_space.sample()
        shown.add(obs, obs, np.array([action]), np.array([100.0]), np.array([True]), [{}])
    return model


def test_the_conservative_penalty_leaves_out_illegal_actions():
    q_values = only_legal(th.tensor([[1.0, 3, 99]]).log(), th.tensor([[False, False, True]]))
    assert conservative_penalty(q_values, th.tensor([[0]])).item() == pytest.approx(np.log(4))


def test_the_margin_penalty_ends_once_the_action_leads_by_the_margin():
    q_values = th.tensor([[1.0, 3], [3, 2.5], [3, 2]])
    assert margin_penalty(q_values, th.zeros(3, 1, dtype=th.long)).tolist() == pytest.approx([2.8, 0.3, 0])


@pytest.mark.parametrize("name", ["conservative", "imitation"])
def test_each_weight_changes_what_is_learnt(name):
    assert not th.equal(*(weights(show(small_model(**{name: weight})).learn(20)) for weight in (0, 1)))


def test_demonstrations_outlast_the_ring_and_fill_a_quarter_of_each_batch(tmp_path):
    model = show(small_model(buffer_size=10, prioritized=True))
    assert model.training_run.replay.draw(4).demonstrated.all()
    model.learn(40).save_replay_buffer(tmp_path / "replay")
    (model := small_model(prioritized=True)).load_replay_buffer(tmp_path / "replay")
    replay = model.training_run.replay
    sample = replay.draw(8)
    assert sample.demonstrated.tolist() == (sample.rewards[:, 0] == 100).tolist() == [False, False, False, True] * 2
    replay.reprioritise(sample.cells, np.where(sample.demonstrated, 1e6, 1.0))
    assert model.replay_buffer.sampler.state_dict()["weights"].max() < 100
