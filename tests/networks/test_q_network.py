import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn, tensor

from sb3_ndqn import NDQN
from sb3_ndqn.networks.streams import dueling_q
from sb3_ndqn.spaces.images import shrink
from tests.helpers import IMAGE, MIXED, VECTOR, small_model


def test_dueling_values_do_not_depend_on_the_rest_of_the_batch():
    assert dueling_q(tensor([[1.0], [50.0]]), tensor([[1.0, 3.0], [-9.0, 9.0]])).tolist() == [[0, 2], [41, 59]]


@pytest.mark.parametrize(("space", "hidden"), [(VECTOR, [64, 64]), (IMAGE, [512]), (MIXED, [64, 64])])
def test_each_stream_has_hidden_layers_of_its_own(space, hidden):
    streams = small_model(space).q_net.q_net
    assert [layer.out_features for layer in streams.value[::2]] == [*hidden, 1]
    assert [layer.out_features for layer in streams.advantage[::2]] == [*hidden, 3]


class Viewing(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 2 * 4 * 4)
        self.conv = nn.Conv2d(3, 2, 9, 9)

    def forward(self, images):
        return self.conv(images).view(len(images), -1)


def test_images_are_channels_last_unless_the_extractor_cannot_take_that():
    images = th.zeros(2, 3, 36, 36, dtype=th.uint8)
    assert small_model(IMAGE).q_net.inputs(images).is_contiguous(memory_format=th.channels_last)
    model = small_model(IMAGE, policy_kwargs={"features_extractor_class": Viewing}).learn(20)
    assert model.q_net.inputs(images).is_contiguous()


def test_shrinking_averages_and_rounds_alike_in_either_layout_and_in_the_network():
    assert shrink(np.uint8([[[[0, 1, 255, 255], [0, 1, 255, 254]]]]), 2).tolist() == [[[[1, 255]]]]
    images = np.random.default_rng(0).integers(0, 256, (5, 36, 36, 3), np.uint8).transpose(0, 3, 1, 2)
    in_network = small_model(IMAGE, torso="compact", downscale=2).q_net.inputs.pixels(th.from_numpy(images))
    assert np.array_equal(shrink(images, 2), in_network)
    assert np.array_equal(shrink(np.ascontiguousarray(images), 2), in_network)


def test_a_shrinking_centring_model_stores_small_frames_and_predicts_on_full_ones(tmp_path):
    model = small_model(IMAGE, torso="compact", downscale=2, center_frames=True).learn(40)
    stored = model.replay_buffer.sample(256).observations
    assert stored.shape[1:] == (3, 18, 18)
    assert model.q_net.inputs(stored).mean().abs() < 0.05  # uncentred, it would be 2
    assert th.equal(model.q_net.inputs(stored), model.q_net_target.inputs(stored))

    model.save(tmp_path / "model")
    loaded, full = NDQN.load(tmp_path / "model", env=model.env), IMAGE.sample()
    small = th.from_numpy(shrink(full.transpose(2, 0, 1)[None], 2))
    np.testing.assert_allclose(loaded.q_values(full), model.q_net(small)[0].detach(), atol=1e-6)
    assert th.equal(loaded.learn(20).q_net.inputs(stored), model.q_net.inputs(stored))  # the background is kept


@pytest.mark.parametrize("space", [VECTOR, IMAGE, spaces.MultiBinary(4)])
def test_the_policy_and_the_network_save_alone(space, tmp_path):
    model = small_model(space).learn(20)
    obs, _ = model.policy.obs_to_tensor(space.sample())
    model.policy.save(tmp_path / "policy")
    model.q_net.save(tmp_path / "network")
    assert th.equal(type(model.policy).load(tmp_path / "policy").q_net(obs), model.q_net(obs))
    assert th.equal(type(model.q_net).load(tmp_path / "network")(obs), model.q_net(obs))
