"""C51's range follows the values, unless the user gives one."""

import numpy as np
import pytest
import torch as th

from sb3_ndqn import NDQN
from sb3_ndqn.learning import autoscale
from sb3_ndqn.networks.scales import Units
from sb3_ndqn.networks.value_range import ValueRange
from tests.helpers import ScriptedEnv, small_model


@pytest.mark.parametrize("reward", [50, -0.001])
def test_returns_of_any_size_are_learnt_and_saved(reward, monkeypatch, tmp_path):
    monkeypatch.setattr(autoscale, "UPDATES_PER_FIT", 20)
    env = ScriptedEnv([0, (0, reward, False, True)])
    options = {"gamma": 0.8, "n_steps": 1, "train_freq": 1, "target_update_interval": 4, "exploration_final_eps": 1}
    model = small_model(env=env, head="c51", learning_rate=0.03, **options).learn(200)
    model.save(tmp_path / "model")
    q_values = NDQN.load(tmp_path / "model").q_values(np.float32([0]))
    assert q_values == pytest.approx([5 * reward] * 2, rel=0.1)


def test_the_range_grows_only_for_returns_that_pass_an_end():
    grid = ValueRange()
    grid.begin(np.array([0.0, 2.0]))
    assert grid.ends == pytest.approx((0, 4), abs=1e-6)
    rewards, discounts = np.array([3.0]), np.array([0.5])
    grid.widen(rewards, discounts, np.array([[0.5, 0.5, 0]]))  # returns of 3 and 4
    assert grid.ends == pytest.approx((0, 4), abs=1e-6)
    grid.widen(rewards, discounts, np.array([[0.5, 0.4, 0.1]]))  # and of 5
    assert grid.ends == pytest.approx((0, 5 * 1.25), abs=1e-6)


@pytest.mark.parametrize("options", [{}, {"dueling": False, "noisy": True}, {"ensemble": 2}])
def test_a_wider_range_keeps_the_q_values(options):
    model, obs = small_model(head="c51", **options), np.float32([0.5, -0.2, 0.1])
    network = model.q_net
    last = (network.q_net.advantage if model.dueling else network.q_net)[-1]
    last.bias.data.view(network.heads, 51, 3).add_(th.linspace(-1, 1, 51)[:, None] * th.tensor([-3, 0, 3]))
    before = model.q_values(obs)
    network.convert_outputs(Units(), Units(5, 1.5))
    network.value_scale.moments[:] = th.tensor([5, 1.5])
    assert np.ptp(before) > 10 and model.q_values(obs) == pytest.approx(before, abs=0.4)


def test_weights_of_the_fixed_grid_from_minus_10_to_10_keep_their_q_values():
    fixed, obs = small_model(head={"kind": "c51", "v_min": -10, "v_max": 10}).learn(20), np.float32([0.5, -0.2, 0.1])
    model = small_model(head="c51").learn(20)
    model.policy.load_state_dict(fixed.policy.state_dict())
    assert np.array_equal(model.q_values(obs), fixed.q_values(obs))
