import numpy as np
import pytest
import torch as th

from sb3_ndqn.replay.samplers import PrioritizedSampler, SumTree
from tests.helpers import ScriptedEnv, small_model
from tests.learning.test_learner import constant_q


def sampler_with(priorities, capacity=8, alpha=1.0):
    sampler = PrioritizedSampler(alpha, beta=1.0, final_beta=1.0, epsilon=0.0)
    sampler.reset(capacity)
    sampler.add(np.arange(len(priorities)))
    sampler.reprioritise(np.arange(len(priorities)), np.array(priorities))
    return sampler


def chances(sampler):
    return (np.bincount(sampler.draw(np.random.default_rng(0), 0, 1000)) / 1000).tolist()


@pytest.mark.parametrize(("priorities", "alpha"), [([1, 3], 1), ([1, 9], 0.5)])
def test_chances_and_weights(priorities, alpha):
    sampler = sampler_with(priorities, alpha=alpha)
    assert chances(sampler) == [0.25, 0.75]
    assert sampler.weights(np.arange(2)).tolist() == pytest.approx([1, 1 / 3])


def test_a_new_row_has_the_highest_priority_whatever_is_reported_for_the_row_it_replaced():
    model = small_model(prioritized={"alpha": 1, "epsilon": 1e-12}, buffer_size=2, train_freq=1).learn(2)
    replay, sampler = model.training_run.replay, model.replay_buffer.sampler
    cells = replay.draw(2).cells
    replay.reprioritise(cells, np.array([1.0, 3]))
    model.learn(1, reset_num_timesteps=False)
    replay.reprioritise(cells, np.array([100.0, 1]))
    assert chances(sampler) == [0.75, 0.25]


@pytest.mark.parametrize("size", [1, 31, 32, 33, 1025])
def test_the_tree_agrees_with_a_running_total(size):
    rng = np.random.default_rng(size)
    plain = rng.integers(3, size=size).astype(float)
    tree = SumTree(plain)
    for _ in range(20):
        changed = rng.permutation(size)[:5]
        plain[changed] = rng.integers(1, 100, len(changed))
        tree.set(changed, plain[changed])
        shares = np.append(rng.random(50), 0)
        assert np.array_equal(tree.find(shares), np.searchsorted(plain.cumsum(), shares * plain.sum(), side="right"))
        assert tree.find(np.ones(1)) == np.flatnonzero(plain)[-1]


def test_an_update_weighs_its_loss_and_reports_its_td_errors():
    env = ScriptedEnv([0, (0, 1, True, False)], [0, (0, 3, True, False)])
    settings = {"dueling": False, "policy_kwargs": {"net_arch": []}, "learning_rate": 0, "train_freq": 1}
    model = small_model(env=env, prioritized={"alpha": 1}, loss="mse", **settings).learn(2)
    constant_q(model.q_net, [0.0, 0.0])
    for expected in ((1 + 1 + 9 + 9) / 4, (1 + 9 / 3 + 9 / 3 + 9 / 3) / 4):
        model.train(1, 4)
        assert model.logger.name_to_value["train/loss"] == pytest.approx(expected, rel=1e-4)


def test_beta_follows_the_run():
    model, seen = small_model(prioritized={"beta": 0.5}, train_freq=20), []
    model.policy.optimizer.register_step_pre_hook(lambda *_: seen.append(model.replay_buffer.sampler.beta))
    model.learn(80)
    assert seen == [0.625, 0.75, 0.875, 1]


@pytest.mark.parametrize("saved_with", [True, False])
def test_a_saved_replay_keeps_its_priorities_or_gets_equal_ones(saved_with, tmp_path):
    saved, model = small_model(prioritized=saved_with, buffer_size=30).learn(40), small_model(prioritized=True)
    saved.save_replay_buffer(tmp_path / "replay")
    model.load_replay_buffer(tmp_path / "replay")
    expected = saved.replay_buffer.sampler.state_dict()["weights"] if saved_with else np.ones(30)
    assert np.array_equal(model.replay_buffer.sampler.state_dict()["weights"], expected)
    assert (len(set(expected)) > 1) == saved_with


def test_parallel_priorities_do_not_depend_on_timing():
    def priorities(threads):
        th.set_num_threads(threads)
        model = small_model(prioritized=True, noisy=True, parallel=True, buffer_size=30).learn(120)
        return model.replay_buffer.sampler.state_dict()["weights"]

    assert np.array_equal(priorities(2), priorities(1))
