from operator import attrgetter

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.callbacks import ConvertCallback
from stable_baselines3.dqn.policies import DQNPolicy
from torch import nn

from sb3_ndqn import NDQN
from sb3_ndqn.acting.weights import share_of_round
from sb3_ndqn.callbacks.self_play_pool import FrozenPlayer, current_weights
from tests.helpers import IMAGE, VECTOR, NoiseEnv, small_model, weights

OBS = np.random.default_rng(0).uniform(-1, 1, (40, 3)).astype(np.float32)


def averaged(space=VECTOR, **options):
    return small_model(space, **{"average_weights": 4, "learning_rate": 0.05, "train_freq": 1} | options)


def flat(network):
    return th.cat([parameter.detach().flatten() for parameter in network.parameters()])


@th.no_grad()
def values_of(network):
    return network(th.from_numpy(OBS)).numpy()


def with_another_opinion(model):
    """The average prefers action 2 everywhere, and the online network action 0."""
    for network, action in ((model.policy.q_net_average, 2), (model.q_net, 0)):
        network.q_net.advantage[-1].bias.data[action] += 1000
    return model


@pytest.mark.parametrize(
    ("done", "count", "horizon", "share"),
    [(0, 1, 100, 1), (27, 1, 100, 0.25), (5000, 1, 100, 0.01), (5000, 2, 10, 0.19), (5000, 1, 1, 1), (5000, 1, 0, 1)],
)
def test_the_share_of_a_round(done, count, horizon, share):
    assert share_of_round(done, count, horizon) == pytest.approx(share)


@pytest.mark.parametrize("options", [{"backend": "native"}, {"backend": "torch"}, {"parallel": True}], ids=str)
def test_the_average_follows_the_online_weights(options):
    th.set_num_threads(2)
    model, seen = averaged(**options), {}

    def note(*_):
        model.get_parameters()
        seen[model._n_updates] = flat(model.q_net)
        return True

    model.learn(60, ConvertCallback(note))
    note()
    expected = seen[0]
    for done in range(50):
        expected = expected + max(1 / 4, 9 / (done + 9)) * (seen[done + 1] - expected)
    assert th.allclose(flat(model.policy.q_net_average), expected, atol=1e-5)
    assert not th.allclose(expected, seen[50], atol=1e-3)


def test_it_changes_what_is_learnt_only_through_the_actions():
    plain, kept = (averaged(average_weights=horizon, epsilon=1).learn(40) for horizon in (0, 4))
    assert th.equal(flat(plain.q_net), flat(kept.q_net))


def test_the_number_of_threads_does_not_matter():
    results = []
    for threads in (1, 2):
        th.set_num_threads(threads)
        results.append(weights(averaged(parallel=True, epsilon=0.1).learn(80)))
    assert th.equal(*results)


@pytest.mark.parametrize("options", [{"backend": "native"}, {"backend": "torch"}, {"recurrent": True}], ids=str)
def test_everything_that_plays_uses_the_average(options):
    env = NoiseEnv()
    model = with_another_opinion(averaged(env=env, epsilon=0, learning_starts=0, train_freq=100, **options))
    masks = np.ones((len(OBS), 3), bool)
    opponent = FrozenPlayer(model, current_weights(model))
    assert set(model.predict(OBS, deterministic=True)[0]) == {2}
    assert set(model.predict(OBS, deterministic=True, action_masks=masks)[0]) == {2}
    assert set(model.policy.predict(OBS)[0]) == {2}
    assert set(model.q_values(OBS).argmax(axis=1)) == {2}
    assert opponent.move(OBS[0], None, None)[0] == 2
    model.learn(1, ConvertCallback(lambda *_: model.num_timesteps < 5))
    assert env.actions == [2] * 5


def test_files_keep_it(tmp_path):
    model = averaged().learn(40)
    wanted = values_of(model.policy.q_net_average)
    model.save(tmp_path / "model")
    model.policy.save(tmp_path / "policy")
    model.save_weights(tmp_path / "weights")
    assert np.array_equal(NDQN.load(tmp_path / "model").q_values(OBS), wanted)
    assert np.array_equal(values_of(type(model.policy).load(tmp_path / "policy").q_net_average), wanted)
    for horizon in (0, 4):
        other = averaged(average_weights=horizon)
        other.load_weights(tmp_path / "weights")
        assert np.array_equal(other.q_values(OBS), wanted)


@pytest.mark.parametrize(("saved", "loaded"), [(0, 4), (4, 0)])
def test_switched_at_loading_it_starts_from_the_online_weights(saved, loaded, tmp_path):
    model = averaged(average_weights=saved).learn(40)
    model.save(tmp_path / "model")
    other = NDQN.load(tmp_path / "model", NoiseEnv(), average_weights=loaded)
    assert np.array_equal(other.q_values(OBS), values_of(model.q_net))
    assert hasattr(other.learn(20).policy, "q_net_average") == bool(loaded)


@pytest.mark.parametrize("name", ["q_net", "policy.q_net", "policy.q_net.q_net", "policy"])
def test_weights_set_for_the_online_network_alone_are_played(name):
    source, model = small_model(seed=5), averaged()
    given = attrgetter(name)(source).state_dict()
    own = model.get_parameters()["policy"] if name == "policy" else {}  # with the average as it is
    model.set_parameters({name: own | given}, exact_match=False)
    assert np.array_equal(model.q_values(OBS), source.q_values(OBS))


def test_setting_what_was_got_keeps_the_average_apart():
    source, model = averaged().learn(40), averaged()
    for each in (source, model):
        each.set_parameters(source.get_parameters())
    assert th.equal(flat(model.policy.q_net_average), flat(source.policy.q_net_average))
    assert not th.equal(flat(model.policy.q_net_average), flat(model.q_net))


def test_it_never_enters_training_mode():
    model = averaged()
    model.policy.train()
    assert model.q_net.training and not any(layer.training for layer in model.policy.q_net_average.modules())


def test_a_replaced_way_to_choose_is_obeyed():
    model = with_another_opinion(averaged())
    model.q_net._predict = lambda obs, deterministic: th.ones(len(obs), dtype=th.long)
    assert set(model.predict(OBS, deterministic=True)[0]) == {1}


def test_it_keeps_its_values_while_autoscale_changes_the_units():
    far = spaces.Box(900, 1000, (3,))
    model = averaged(far, autoscale=True, reward_scale=100, average_weights=1000).learn(210)
    model.learning_rate, model._n_updates = 0.0, 10**6
    model._setup_lr_schedule()
    units, before = model.q_net.units, model.q_values(OBS + 950)
    model.q_net.inputs.scale.fit = lambda _: None
    model.train(1, 8)
    assert model.policy.q_net_average.units == model.q_net.units != units
    assert model.q_values(OBS + 950) == pytest.approx(before, rel=5e-3)


def test_it_has_the_background():
    model = averaged(IMAGE, torso="compact", center_frames=True).learn(12)
    backgrounds = [network.inputs.centering.background for network in (model.q_net, model.policy.q_net_average)]
    assert th.equal(*backgrounds) and backgrounds[0].mean() > 100


def test_it_takes_in_layers_that_the_user_puts_in():
    model = averaged().learn(20)
    for network in (model.q_net, model.q_net_target):
        network.q_net.advantage[1] = nn.Tanh()
    model.learn(20)
    assert type(model.policy.q_net_average.q_net.advantage[1]) is nn.Tanh


def test_a_policy_that_cannot_keep_it_is_refused():
    class Own(DQNPolicy):
        pass

    with pytest.raises(ValueError, match="average_weights will have no effect"):
        NDQN(Own, NoiseEnv(), dueling=False, average_weights=4)
