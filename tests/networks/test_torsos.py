import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from torch import nn

from sb3_ndqn import NDQN
from sb3_ndqn.networks.layers import SpectralConv2d
from tests.helpers import IMAGE, small_model, weights

ATARI = spaces.Box(0, 255, (4, 84, 84), np.uint8)


@pytest.mark.parametrize(
    ("torso", "convs", "features", "hidden"),
    [
        ("nature", 3, 64 * 7 * 7, 512),
        ("data_efficient", 2, 64 * 3 * 3, 256),
        ("impala", 15, 32 * 11 * 11, 512),
        ({"kind": "impala", "width": 2, "pool": 6}, 15, 64 * 6 * 6, 512),
    ],
)
def test_the_papers_sizes(torso, convs, features, hidden):
    network = small_model(ATARI, torso=torso).q_net
    assert sum(isinstance(layer, nn.Conv2d) for layer in network.modules()) == convs
    assert network.q_net.value[0].weight.shape == (hidden, features)
    assert network(th.zeros(2, *ATARI.shape)).shape == (2, 3)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("kind", [{"kind": "compact"}, {"kind": "impala", "width": 0.1}], ids=["compact", "impala"])
@pytest.mark.parametrize(
    ("setting", "layer"),
    [({"norm": "layer"}, nn.GroupNorm), ({"norm": "spectral"}, SpectralConv2d), ({"activation": "prelu"}, nn.PReLU)],
)
def test_each_setting_trains_and_loads(kind, setting, layer, precision, tmp_path):
    model = small_model(IMAGE, torso=kind | setting, precision=precision, batch_size=2)
    before, obs = weights(model), IMAGE.sample()
    model.learn(16).save(tmp_path / "model")
    assert any(isinstance(module, layer) for module in model.q_net.modules())
    assert not th.equal(weights(model), before)
    assert np.array_equal(NDQN.load(tmp_path / "model").q_values(obs), model.q_values(obs))


def test_spectral_norm_divides_by_the_largest_singular_value():
    layer = SpectralConv2d(2, 2, 1, 1, 0)
    layer.load_state_dict({"weight": th.tensor([4.0, 0, 0, 1]).reshape(2, 2, 1, 1), "bias": th.zeros(2)}, strict=False)
    for _ in range(10):
        outputs = layer(th.ones(1, 2, 1, 1))
    assert outputs.ravel().tolist() == pytest.approx([1, 0.25])


def test_initial_weights():
    def last_conv(init):
        return small_model(ATARI, torso={"kind": "nature", "init": init}).q_net.features_extractor.convs[-2].weight

    assert last_conv("kaiming").std().item() == pytest.approx((2 / 576) ** 0.5, rel=0.02)
    rows = last_conv("orthogonal").flatten(1)
    th.testing.assert_close(rows @ rows.T, 2 * th.eye(64), atol=1e-4, rtol=0)


def test_the_padded_torso_is_dopamines_network():
    network = small_model(ATARI, torso="padded").q_net
    layers = [layer for layer in network.modules() if isinstance(layer, nn.Conv2d | nn.Linear)]
    assert [tuple(layer.weight.shape) for layer in layers[3:]] == [(512, 11 * 11 * 64), (1, 512), (3, 512)]
    pads = [layer.padding for layer in network.modules() if isinstance(layer, nn.ZeroPad2d)]
    assert pads == [(2, 2, 2, 2), (1, 2, 1, 2), (1, 1, 1, 1)]
    for layer in layers:
        fans = sum(layer.weight.shape[:2]) * layer.weight[0, 0].numel()
        assert layer.weight.abs().max().item() == pytest.approx((6 / fans) ** 0.5, rel=0.02) and not layer.bias.any()


def test_the_padded_torso_trains_and_loads_on_oblong_images(tmp_path):
    space = spaces.Box(0, 255, (1, 9, 22), np.uint8)
    model = small_model(space, torso={"kind": "padded", "features_dim": 8})
    before, obs = weights(model), space.sample()
    model.learn(16).save(tmp_path / "model")
    assert not th.equal(weights(model), before)
    assert np.array_equal(NDQN.load(tmp_path / "model").q_values(obs), model.q_values(obs))
