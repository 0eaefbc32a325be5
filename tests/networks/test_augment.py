import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.dqn.policies import CnnPolicy, QNetwork

from sb3_ndqn import NDQN
from sb3_ndqn.learning.engine import TorchEngine
from sb3_ndqn.native.inputs import RowMaker
from sb3_ndqn.networks.augment import Shifts, shift
from tests.helpers import IMAGE, NoiseEnv, small_model, weights


def test_a_shift_repeats_the_edge():
    images = th.arange(9.0).reshape(1, 1, 3, 3).repeat(2, 1, 1, 1)
    up, right = shift(images, np.array([[1, 0], [0, -2]]), 2)[:, 0].tolist()
    assert up == [[3, 4, 5], [6, 7, 8], [6, 7, 8]]
    assert right == [[0, 0, 0], [3, 3, 3], [6, 6, 6]]


def test_each_image_has_its_own_shift_and_its_frames_move_together():
    images, vector = th.zeros(200, 2, 5, 5), th.ones(200, 3)
    images[:, :, 2, 2] = 1
    shifted = Shifts(1, share=1).apply({"image": images, "vector": vector}, ["image"], np.random.default_rng(0))
    first, second = shifted["image"].flatten(2).argmax(dim=2).T.tolist()
    assert first == second
    assert set(first) == {6, 7, 8, 11, 12, 13, 16, 17, 18}
    assert shifted["vector"] is vector


def test_only_a_share_of_the_images_is_shifted():
    offsets = Shifts(1, share=0.25).offsets(9000, np.random.default_rng(0))
    assert offsets.any(axis=1).sum() == pytest.approx(9000 * 0.25 * 8 / 9, abs=120)  # one draw in nine is (0, 0)


def test_with_a_share_of_0_a_model_learns_as_without_shifts():
    shares = [False, {"share": 0}, {"share": 0.5}]
    off, none, half = (weights(small_model(IMAGE, augment=augment).learn(24)) for augment in shares)
    assert th.equal(none, off)
    assert not th.equal(half, off)


class OneLeft(Shifts):
    def offsets(self, count, rng):
        return np.array([[0, 1]])


@pytest.mark.parametrize("backend", ["torch", "native"])
def test_a_centred_image_moves_over_its_background_and_stays_within_the_grey_levels(backend):
    torso = {"kind": "nature", "convs": [[1, 1, 1]]}
    model = small_model(spaces.Box(0, 255, (1, 2, 6), np.uint8), torso=torso, center_frames=True)
    layer = model.q_net.inputs
    background = th.tensor([200.0, 10, 10, 10, 90, 10]).expand(1, 1, 2, 6)
    layer.centering.fit(background)
    image = th.tensor([200, 110, 10, 40, 10, 15], dtype=th.uint8).expand(1, 1, 2, 6)
    if backend == "torch":
        moved = TorchEngine(model.policy).inputs(image, OneLeft(1, share=1), None) * 64 + background
    else:
        moved = RowMaker(layer).shifted(image.reshape(1, -1).numpy(), np.array([[0, 1]]))
    # The differences 0, 100, 0, 30, -80, 5 become 100, 0, 30, -80, 5, 5.
    assert moved.reshape(2, 6).tolist() == [[255, 10, 40, 0, 95, 15]] * 2


def test_predictions_are_not_shifted():
    obs = IMAGE.sample()
    assert np.array_equal(small_model(IMAGE, augment=True).q_values(obs), small_model(IMAGE).q_values(obs))


def test_a_network_with_a_forward_of_its_own_gets_shifted_images():
    class Spy(QNetwork):
        def forward(self, obs):
            seen.extend(obs.flatten(1).argmax(dim=1).tolist() if th.is_grad_enabled() else [])
            return super().forward(obs)

    class SpyPolicy(CnnPolicy):
        def make_q_net(self):
            return Spy(**self._update_features_extractor(self.net_args, features_extractor=None))

    class Dot(NoiseEnv):
        def _observe(self):
            image = np.zeros((1, 36, 36), np.uint8)
            image[0, 1, 1] = 255
            return image

    seen, env = [], Dot(spaces.Box(0, 255, (1, 36, 36), np.uint8))
    NDQN(SpyPolicy, env, augment={"shift": 1}, dueling=False, batch_size=128, learning_starts=4, seed=0).learn(8)
    assert set(seen) == {0, 1, 2, 36, 37, 38, 72, 73, 74}
