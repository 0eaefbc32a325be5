import math

import numpy as np
import pytest

from sb3_ndqn.zoo.config_file import find_config, read_entry
from sb3_ndqn.zoo.entry import clean


def preset(name):
    return clean(read_entry(find_config(name), "BreakoutNoFrameskip-v4", is_atari=True))


def epsilon_at(name, steps):
    return np.interp(steps, *zip(*preset(name)["epsilon"].items(), strict=True))


@pytest.mark.parametrize("name", ["dqn2015", "rainbow", "data_efficient_rainbow", "drq_eps", "beyond_the_rainbow"])
def test_a_papers_preset_trains_in_fp32_on_any_machine(name):
    assert preset(name)["precision"] == "fp32"


@pytest.mark.parametrize(("name", "length", "floor"), [("dqn2015", 1_000_000, 0.1), ("drq_eps", 5000, 0.01)])
def test_epsilon_starts_to_fall_after_the_warm_up(name, length, floor):
    steps = preset(name)["learning_starts"] + length * np.array([0, 0.5, 1, 2])
    assert epsilon_at(name, steps) == pytest.approx([1, (1 + floor) / 2, floor, floor])


def test_beyond_the_rainbow_decays_epsilon_exponentially_and_ends_it_half_way():
    steps = np.arange(0, 25_000_000, 50_000)
    assert epsilon_at("beyond_the_rainbow", steps) == pytest.approx(0.01 + 0.99 * np.exp(-steps / 2e6), abs=0.02)
    assert epsilon_at("beyond_the_rainbow", [24_000_000, 25_000_000]).tolist() == [0.01, 0]


def test_drq_has_dopamines_network_and_does_not_clip():
    assert (preset("drq_eps")["torso"], preset("drq_eps")["max_grad_norm"]) == ("padded", math.inf)
