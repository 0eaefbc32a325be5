from copy import deepcopy

import numpy as np
import optuna
import pytest
import torch as th
import yaml
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from torch import nn, tensor

from sb3_ndqn import NDQN
from sb3_ndqn.learning.targets import mean_of_learning_heads
from sb3_ndqn.networks.branches import Whole
from sb3_ndqn.networks.ensemble import GroupedLinear, make_ensemble_stream, vote
from sb3_ndqn.networks.layers import initialise
from sb3_ndqn.use.scoring import GreedyPolicy
from sb3_ndqn.zoo import search_space
from sb3_ndqn.zoo.config_file import SHIPPED
from tests.helpers import VECTOR, NoiseEnv, ScriptedEnv, small_model


def test_the_majority_wins_and_the_mean_breaks_a_tie():
    assert vote(tensor([[[1.0, 0.0], [1.0, 0.0], [0.0, 99.0]]]), Whole()).tolist() == [0]
    assert vote(tensor([[[3.0, 0.0, 2.9], [0.0, 4.0, 3.9]]]), Whole()).tolist() == [1]


def test_a_grouped_layer_equals_a_layer_per_head():
    layer, features = GroupedLinear(3, 4, 2), th.randn(5, 7, 12)
    parts = zip(features.split(4, -1), layer.weight.split(2), layer.bias.split(2), strict=True)
    assert th.allclose(layer(features), th.cat([nn.functional.linear(*part) for part in parts], -1), atol=1e-6)


def test_what_the_heads_share_gets_the_mean_of_their_gradients():
    stream, features = make_ensemble_stream(1, [], 1, None, nn.ReLU, 2, True), th.ones(1, 1, requires_grad=True)
    stream[-1].load_state_dict({"weight": tensor([[2.0], [6.0]]), "bias": th.zeros(2)})
    outputs = stream(features)
    outputs.sum().backward()
    assert (outputs.tolist(), features.grad.item(), stream[-1].weight.grad.tolist()) == ([[2], [6]], 4, [[1], [1]])


def with_constant_heads(env, values, **options):
    """A model whose heads have the given Q-values, whatever they see."""
    settings = {"dueling": False, "learning_starts": 0, "exploration_initial_eps": 0, "exploration_final_eps": 0}
    ensemble = {"heads": len(values)} | options.pop("ensemble", {})
    model = NDQN("MlpPolicy", env, ensemble=ensemble, policy_kwargs={"net_arch": []}, seed=0, **settings | options)
    for network in (model.q_net, model.q_net_target):
        network.q_net[-1].weight.data.zero_()
        network.q_net[-1].bias.data = tensor(values).flatten()
    return model


def test_each_env_follows_one_head_per_episode():
    env = make_vec_env(NoiseEnv, 2)
    with_constant_heads(env, np.eye(3).tolist(), learning_rate=0).learn(7 * 2 * 32)
    first, second = (np.reshape(actions, (-1, 7)) for actions in env.get_attr("actions"))
    assert (first == first[:, :1]).all() and (second == second[:, :1]).all()
    assert set(first[:, 0]) == {0, 1, 2} and (first != second).any()


def test_predict_votes_or_follows_a_head_through_its_state():
    model, obs = with_constant_heads(NoiseEnv(), [[1.0, 0, 0], [1.0, 0, 0], [0, 0, 9.0]]), np.zeros((200, 3), "f")
    assert model.q_values(obs[0]) == pytest.approx([2 / 3, 0, 3])
    assert model.predict(obs[0], deterministic=True)[0] == 0
    assert model.predict(obs[0])[0].shape == ()
    actions, state = model.predict(obs)
    assert set(actions) == {0, 2}
    later, _ = model.predict(obs, state, episode_start=np.arange(200) >= 100)
    assert (later[:100] == actions[:100]).all() and (later[100:] != actions[100:]).any()


def test_each_head_has_its_own_target_and_learns_only_from_its_share():
    env, options = ScriptedEnv([0, (0, 1, False, False)]), {"gamma": 0.5, "loss": "mse", "learning_starts": 9}
    model = with_constant_heads(env, [[2.0, 2.0], [8.0, 8.0], [4.0, 4.0]], train_freq=1, **options).learn(1)
    model.replay_buffer.actions[:] = 0
    model.replay_buffer.table["left_out"][:] = False, False, True
    model.train(1, 1)
    assert model.q_net.q_net[-1].bias.grad.tolist() == [0, 0, 2 * (8 - 5), 0, 0, 0]


def test_masks_have_the_set_probability_and_stay_with_their_transition():
    model = small_model(ensemble={"mask_probability": 0.8}, learning_starts=999).learn(400)
    seen = []
    for rows in (np.arange(400), np.arange(400)[::-1]):
        seen.append(model.training_run.replay.sample_at(rows).weights.numpy() == 0)
    assert seen[0].mean() == pytest.approx(0.2, abs=0.03) and (seen[0] == seen[1][::-1]).all()


@pytest.mark.parametrize("head", ["scalar", "c51", "qr", "iqn"])
@pytest.mark.parametrize("shared", [True, False])
def test_a_prior_never_learns_and_raises_the_actions_that_it_favours(head, shared):
    model = small_model(ensemble={"heads": 3, "prior_scale": 2, "shared": shared}, head=head, tau=0.3)
    before, obs = deepcopy(model.q_net.prior), th.from_numpy(np.stack([VECTOR.sample() for _ in range(4)]))
    model.learn(60)
    for network in (model.q_net, model.q_net_target):
        assert th.equal(network.prior(obs), before(obs))
    with_prior, model.q_net.prior = model.q_net.by_head(obs), None
    assert th.equal((with_prior - model.q_net.by_head(obs)).sign().flatten(0, 1), before(obs).sign())


def test_a_priority_counts_only_the_heads_that_learn_from_the_row():
    weights = tensor([1.0, 0.0, 0.5, 0.5, 0.0, 0.0])
    errors = tensor([2.0, 50.0, -1.0, 3.0, 50.0, 50.0])
    assert mean_of_learning_heads(errors.abs(), weights, heads=2).tolist() == [2, 2, 0]


def test_a_prior_on_floats_prefers_other_actions_at_other_scales():
    env = NoiseEnv(spaces.Box(0, 4, (1,), np.float32))
    prior = small_model(env=env, ensemble={"heads": 10, "prior_scale": 1}).q_net.prior
    choices = prior(th.linspace(0.01, 4, 50)[:, None]).argmax(dim=1).view(50, 10)
    assert (choices != choices[0]).any()


def test_a_prior_takes_layers_without_biases():
    layer = nn.Linear(2, 2, bias=False)
    before = layer.weight.clone()
    initialise([layer], "kaiming")
    assert not th.equal(layer.weight, before)


def test_heads_with_nothing_to_separate_are_refused():
    with pytest.raises(ValueError, match="no hidden layer to separate"):
        small_model(ensemble={"shared": False}, head="iqn", policy_kwargs={"net_arch": [8]})


def test_evaluation_at_an_epsilon_takes_the_vote():
    model = with_constant_heads(ScriptedEnv(), [[1.0, 0.0], [1.0, 0.0], [0.0, 1.0]])
    assert not GreedyPolicy(model, 1e-9, 0).act(np.zeros((50, 1), np.float32)).any()
    assert model.predict(np.zeros((50, 1), np.float32))[0].any()


def test_a_search_draws_only_what_the_ensemble_preset_can_use():
    entry = yaml.safe_load((SHIPPED / "ensemble.yml").read_text())["default"]
    drawn = search_space.sample(optuna.create_study().ask(), 2, 1, {"entry": entry})
    assert not drawn.keys() & {"noisy", "exploration_fraction", "exploration_final_eps"}
