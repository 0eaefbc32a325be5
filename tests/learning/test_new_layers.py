"""Layers that users put into a model after it is built."""

import numpy as np
import pytest
import torch as th
from stable_baselines3.common.callbacks import ConvertCallback
from torch import nn

from tests.helpers import IMAGE, small_model


class Recording(nn.Dropout):
    def __init__(self):
        super().__init__(0.5)
        self.seen = set()

    def forward(self, features):
        self.seen.add((len(features), th.is_grad_enabled(), self.training))
        return super().forward(features)


@pytest.mark.parametrize("step", [1, 18])
def test_a_new_encoder_drops_out_only_in_the_pass_that_learns(step):
    model, online, target = small_model(epsilon=0), Recording(), Recording()

    def swap(*_):
        if model.num_timesteps == step:
            model.q_net.features_extractor, model.q_net_target.features_extractor = online, target
        return True

    model.learn(28, ConvertCallback(swap))
    assert online.seen == {(1, False, False), (8, False, False), (8, True, True)}
    assert target.seen == {(8, False, False)}


def test_predictions_do_not_drop_out_in_a_layer_added_at_any_depth():
    model, obs = small_model(), np.ones(3, np.float32)
    before = model.q_values(obs)
    model.q_net.q_net.advantage.insert(2, nn.Dropout(0.5))
    assert np.array_equal(model.q_values(obs), before)


def test_a_new_encoders_batch_statistics_reach_the_target():
    model = small_model()
    online, target = (nn.BatchNorm1d(3, affine=False) for _ in range(2))
    model.q_net.features_extractor, model.q_net_target.features_extractor = online, target
    model.learn(12)
    learnt = online.running_mean.clone()
    model.gradient_steps = 0
    model.learn(4, reset_num_timesteps=False)
    assert learnt.any() and th.equal(target.running_mean, learnt)


def test_a_new_encoder_may_view_its_images_and_change_them_in_place():
    class Crude(nn.Module):
        def forward(self, images):
            brightest.append(images.max().item())
            return images.mul_(100).view(len(images), -1)[:, :4]

    model, brightest = small_model(IMAGE, policy_kwargs={"features_extractor_kwargs": {"features_dim": 4}}), []
    model.q_net.features_extractor, model.q_net_target.features_extractor = Crude(), Crude()
    model.learn(12)
    assert max(brightest) == 1
