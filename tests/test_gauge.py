"""The horizon that "auto" takes from a run."""

import gymnasium as gym
import numpy as np
import pytest

from sb3_ndqn import NDQN
from sb3_ndqn.run.gauge import memory_of
from tests.helpers import Forgetful

STEPS = 4000
NO_ENDS = np.zeros((STEPS, 1), bool)


@pytest.mark.parametrize(("kept", "expected"), [(0, 1), (0.55, 2), (0.83, 6), (0.99, None)])
def test_the_memory_of_a_number_that_fades(kept, expected):
    """The correlation at a lag is `kept` to that power, and counts as faded below 0.4."""
    numbers = np.random.default_rng(0).normal(size=STEPS)
    for step in range(1, STEPS):
        numbers[step] += kept * numbers[step - 1]
    assert memory_of(numbers[:, None, None], NO_ENDS) == expected


def test_a_pipeline_remembers_though_each_of_its_numbers_forgets():
    orders = np.random.default_rng(0).normal(size=STEPS)
    assert memory_of(np.stack([np.roll(orders, age) for age in range(3)], axis=1)[:, None], NO_ENDS) == 3


def rare_prize(env):
    return gym.wrappers.TransformReward(env, lambda reward: 1000.0 * (reward > 0.99))


@pytest.mark.parametrize(
    ("env", "given", "expected"),
    [
        (Forgetful(), {}, (0.75, 1)),
        (Forgetful(), {"gamma": 0.5}, (0.5, 1)),
        (Forgetful(), {"recurrent": {"size": 4}}, (0.953, 5)),
        (rare_prize(Forgetful()), {}, (0.953, 5)),
        (Forgetful(may_be_lost=True), {}, (0.953, 5)),
    ],
)
def test_auto_looks_less_far_only_where_that_loses_nothing(env, given, expected):
    model = NDQN("auto", env, seed=0, train_freq=100, gradient_steps=0, **given).learn(1500)
    assert (model.gamma, model.n_steps) == expected
