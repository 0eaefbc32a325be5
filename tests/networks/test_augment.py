import numpy as np
import torch as th

from sb3_ndqn.networks.augment import random_shifts, shift
from tests.helpers import IMAGE, small_model


def test_a_shift_repeats_the_edge():
    images = th.arange(9.0).reshape(1, 1, 3, 3).repeat(2, 1, 1, 1)
    up, right = shift(images, np.array([[1, 0], [0, -2]]), 2)[:, 0].tolist()
    assert up == [[3, 4, 5], [6, 7, 8], [6, 7, 8]]
    assert right == [[0, 0, 0], [3, 3, 3], [6, 6, 6]]


def test_each_image_has_its_own_shift_and_its_frames_move_together():
    images, vector = th.zeros(200, 2, 5, 5), th.ones(200, 3)
    images[:, :, 2, 2] = 1
    shifted = random_shifts({"image": images, "vector": vector}, ["image"], 1, np.random.default_rng(0))
    first, second = shifted["image"].flatten(2).argmax(dim=2).T.tolist()
    assert first == second
    assert set(first) == {6, 7, 8, 11, 12, 13, 16, 17, 18}
    assert shifted["vector"] is vector


def test_predictions_are_not_shifted():
    obs = IMAGE.sample()
    assert np.array_equal(small_model(IMAGE, augment=True).q_values(obs), small_model(IMAGE).q_values(obs))
