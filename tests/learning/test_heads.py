import math

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from sb3_contrib import QRDQN
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import Logger
from torch import tensor

from sb3_ndqn import NDQN
from sb3_ndqn.networks.heads import CategoricalHead, ImplicitQuantileHead, Target
from sb3_ndqn.networks.losses import TDLoss, project, quantile_loss
from tests.helpers import ScriptedEnv, small_model, weights


@pytest.mark.parametrize(
    ("returns", "expected"),
    [
        ([-1, 0, 1], [0.2, 0.3, 0.5]),  # on an atom, where floor and ceiling agree, no mass is lost
        ([-0.25, 0.25, 0.75], [0.05, 0.5, 0.45]),
        ([-9, 9, 9], [0.2, 0, 0.8]),
    ],
)
def test_projection(returns, expected):
    projected = project(tensor([returns], dtype=th.float32), tensor([[0.2, 0.3, 0.5]]), -1, 1)
    assert projected[0].tolist() == pytest.approx(expected)


def test_the_categorical_loss():
    head, logits = CategoricalHead(atoms=3, v_min=0, v_max=2), tensor([[0.25, 0.25, 0.5]] * 2).log()
    # The next return is surely 2. Row 0 wants 0.5 + 0.5 * 2, and row 1, which is terminal, 0.
    target = Target(tensor([0.5, 0]), tensor([0.5, 0]), tensor([[0.0, 0, 1]] * 2))
    losses, errors = head.loss(logits, target, TDLoss())
    assert losses.tolist() == pytest.approx([1.5 * math.log(2), 2 * math.log(2)])
    assert errors.tolist() == pytest.approx([-0.25, 1.25])
    assert head.q_values(logits[:, :, None]).ravel().tolist() == pytest.approx([1.25, 1.25])


@pytest.mark.parametrize(
    ("delta", "expected"), [(1, 0.25 * 1.625 / 2 + 0.25 * 0.125 / 2 + 0.75 * 0.5 / 2), (2, 0.234375)]
)
def test_the_quantile_loss(delta, expected):
    # Targets 0.5 and 2 lie 0.5 and 2 above the first quantile, and 0.5 below and 1 above the second.
    loss = quantile_loss(tensor([[0.0, 1]]), tensor([[0.5, 2]]), tensor([[0.25, 0.75]]), TDLoss("huber", delta))
    assert loss.item() == pytest.approx(expected)


def test_iqn_weighs_each_row_by_its_own_fractions():
    head = ImplicitQuantileHead(quantiles=1, acting_quantiles=1, cosines=1)
    target = Target(tensor([1.0, 1]), tensor([0.5, 0.5]), tensor([[4.0], [4]]), fractions=tensor([[0.1], [0.2]]))
    losses, errors = head.loss(tensor([[0.0], [5]]), target, TDLoss())
    assert (losses.tolist(), errors.tolist()) == (pytest.approx([0.1 * 2.5, 0.8 * 1.5]), [-3, 2])


def test_a_qr_update_equals_sb3_contribs():
    shared = {"learning_rate": 1e-2, "max_grad_norm": 10}
    optimizer = {"optimizer_class": th.optim.SGD, "optimizer_kwargs": {}}
    theirs = small_model(algorithm=QRDQN, policy_kwargs=optimizer | {"n_quantiles": 7}, **shared).learn(28)
    plain = {"n_steps": 1, "double": False, "dueling": False}
    ours = small_model(head={"kind": "qr", "quantiles": 7}, policy_kwargs=optimizer, **plain, **shared)
    ours.policy.load_state_dict(dict(zip(ours.policy.state_dict(), theirs.policy.state_dict().values(), strict=True)))
    batch = theirs.replay_buffer.sample(8)
    for model in (ours, theirs):
        model.set_logger(Logger(None, []))
        model.replay_buffer.sample = lambda *_, **__: batch
        model.train(1, 8)
    assert ours.logger.name_to_value["train/loss"] == pytest.approx(theirs.logger.name_to_value["train/loss"], rel=1e-5)
    th.testing.assert_close(weights(ours), weights(theirs))


class Gamble(gym.Env):
    """At the start, action 0 pays 1 and ends, and action 1 goes on. Then 0 pays 1, and 1 pays 0 or 8 on a coin."""

    observation_space, action_space = spaces.Discrete(2), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = 0
        return 0, {}

    def step(self, action):
        if action == 0:
            return 0, 1.0, True, False, {}
        self.state += 1
        return 1, 8.0 * (self.state == 2 and self.np_random.random() < 0.5), self.state == 2, False, {}


@pytest.mark.parametrize(
    "options",
    [
        {"loss": "mse"},
        {"head": {"kind": "c51", "atoms": 9, "v_min": 0, "v_max": 8}},
        # A wide Huber loss would pull the quantiles together.
        {"head": {"kind": "qr", "quantiles": 8}, "huber_delta": 0.01},
        {"head": {"kind": "iqn", "cosines": 16}, "huber_delta": 0.01},
    ],
    ids=["scalar", "c51", "qr", "iqn"],
)
def test_each_head_learns_the_true_values_and_their_spread(options):
    settings = {"gamma": 0.5, "n_steps": 1, "train_freq": 1, "batch_size": 128, "target_update_interval": 320}
    settings |= {"exploration_final_eps": 1, "learning_rate": lambda left: 0.01 * left, "seed": 0}
    model = NDQN("MlpPolicy", make_vec_env(Gamble, 16), policy_kwargs={"net_arch": [32]}, **settings, **options)
    states = th.arange(2)
    np.testing.assert_allclose(model.learn(12_000).q_values(states.numpy()), [[1, 2], [1, 4]], atol=0.3)
    if "head" in options:
        outputs = model.q_net.outputs(model.q_net.inputs(states)).detach()
        if options["head"]["kind"] == "c51":
            chances, support = outputs.softmax(dim=1), th.arange(9.0)[:, None]
            variance = (chances * support**2).sum(dim=1) - (chances * support).sum(dim=1) ** 2
        else:
            variance = outputs.var(dim=1, correction=0)
        np.testing.assert_allclose(variance.sqrt(), [[0, 2], [0, 4]], atol=0.4)


def test_c51_says_when_the_returns_lie_outside_its_range():
    env = ScriptedEnv([0, (0, 50, True, False)])
    with pytest.warns(UserWarning, match="reached the v_max of head, 10"):
        small_model(env=env, head={"kind": "c51", "v_max": 10}, learning_rate=0.05, train_freq=1).learn(80)
