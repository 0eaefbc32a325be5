import math
from collections import Counter, defaultdict

import numpy as np
import pytest
from gymnasium import spaces

from sb3_ndqn.acting.counts import HashedCounts, PseudoCounts, pseudo_count
from sb3_ndqn.acting.cts import FrameDensity

STACK = spaces.Box(0, 255, (4, 84, 84), np.uint8)


class NaiveTree:
    """One pixel's model, by recursion on the unnormalised weights of staying and splitting."""

    def __init__(self):
        self.counts, self.stay, self.split, self.children = Counter(), 0.5, 0.5, defaultdict(NaiveTree)

    def estimate(self, symbol):
        return (self.counts[symbol] + 1 / 8) / (self.counts.total() + 1)

    def probability(self, context, symbol):
        if not context:
            return self.estimate(symbol)
        deeper = self.children[context[0]].probability(context[1:], symbol)
        return (self.stay * self.estimate(symbol) + self.split * deeper) / (self.stay + self.split)

    def learn(self, context, symbol, rate):
        if context:
            child = self.children[context[0]]
            stayed, split = self.stay * self.estimate(symbol), self.split * child.probability(context[1:], symbol)
            self.stay, self.split = (1 - rate) * stayed + rate * split, (1 - rate) * split + rate * stayed
            child.learn(context[1:], symbol, rate)
        self.counts[symbol] += 1


@pytest.mark.parametrize("levels", [2, 8])
def test_the_fast_density_equals_a_naive_one(levels):
    rng, fast, trees = np.random.default_rng(levels), FrameDensity(3, 4), defaultdict(NaiveTree)
    for number in range(1, 60):
        frame = rng.integers(levels, size=(3, 4))
        pixels, before, after = dict(np.ndenumerate(frame)), 0.0, 0.0
        for (y, x), symbol in pixels.items():
            context = [pixels.get(place, 0) for place in ((y, x - 1), (y - 1, x), (y - 1, x - 1), (y - 1, x + 1))]
            before += math.log(trees[y, x].probability(context, symbol))
            trees[y, x].learn(context, symbol, 1 / (number + 1))
            after += math.log(trees[y, x].probability(context, symbol))
        assert fast.update(frame) == pytest.approx((before, after), rel=1e-9)


def test_the_pseudo_count_of_an_empirical_distribution_is_the_count():
    assert pseudo_count(math.log(3 / 10), math.log(4 / 11)) == pytest.approx(3)


@pytest.mark.parametrize(
    ("before", "after", "count"),
    [(-5000, -5000 + math.log(1.25), 4), (-9000, -10, 0), (-3, -3, math.inf), (-3, -4, math.inf)],
)
def test_pseudo_counts_at_the_extremes(before, after, count):
    assert pseudo_count(before, after) == pytest.approx(count)


def test_pseudo_counts_of_one_pixel_are_the_true_counts_plus_the_prior():
    density, seen = FrameDensity(1, 1), Counter()
    for level in np.random.default_rng(0).choice(3, 200, p=[0.7, 0.25, 0.05]):
        assert pseudo_count(*density.update(np.array([[level]]))) == pytest.approx(seen[level] + 1 / 8)
        seen[level] += 1


def sprite_at(place):
    stack = np.zeros((1, *STACK.shape), np.uint8)
    stack[0, -1, 40:42, 20 * place : 20 * place + 2] = 255
    return stack


def test_pseudo_counts_of_frames_follow_the_true_counts():
    counter, places = PseudoCounts(STACK), np.random.default_rng(0).choice(3, 400, p=[0.8, 0.17, 0.03])
    for place in places:
        counter.visit(sprite_at(place))
    common, rare, rarest, unseen = (counter.visit(sprite_at(place))[0] for place in range(4))
    assert common > 1.5 * rare > 4 * rarest > 20 * unseen


@pytest.mark.parametrize(
    "space",
    [
        spaces.Discrete(50, start=-7),
        spaces.MultiDiscrete([4, 5]),
        spaces.MultiBinary([2, 3]),
        spaces.Box(-300, -280, (1,), np.int32),
        spaces.Dict({"a": spaces.Discrete(3), "b": spaces.MultiBinary(3)}),
    ],
)
def test_whole_numbers_are_counted_exactly(space):
    space.seed(0)
    counter, seen = HashedCounts(space, bins=2), Counter()
    for _ in range(100):
        batch = [space.sample() for _ in range(4)]
        stacked = (
            {key: np.array([obs[key] for obs in batch]) for key in space}
            if isinstance(space, spaces.Dict)
            else np.array(batch)
        )
        for obs, count in zip(batch, counter.visit(stacked), strict=True):
            assert count == seen[repr(obs)]
            seen[repr(obs)] += 1


@pytest.mark.parametrize("high", [4.0, np.inf, np.finfo(np.float32).max])
def test_close_floats_share_a_count(high):
    counter = HashedCounts(spaces.Box(-high, high, (1,), np.float32), bins=16)
    assert counter.visit(np.float32([[0.0], [0.001], [0.6], [0.0], [3e38]])).tolist() == [0, 1, 0, 2, 0]
