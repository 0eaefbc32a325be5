import math
from collections import defaultdict

import numpy as np
import pytest
from gymnasium import spaces

from sb3_ndqn.acting.e_values import EValues
from sb3_ndqn.acting.guides import LLL
from sb3_ndqn.transition import Transition

STATES = spaces.Discrete(5)


def e_values(gamma=0.9, learning_rate=0.1):
    return EValues(STATES, 2, gamma, learning_rate, bins=16)


def visit(model, state, action, done=False, timeout=False):
    return model.visit(*(np.array([value]) for value in (state, action, done, timeout)))[0]


def table(model):
    return np.exp(-model.counts(np.arange(5)))


def test_without_discount_e_halves_at_first_and_then_decays_with_each_visit():
    model = e_values(gamma=0)
    counts = [visit(model, 3, 1, done=True) for _ in range(10_000)]  # by then E is below the smallest float
    assert counts == pytest.approx([math.log(2) - visits * math.log(0.9) for visits in range(10_000)])
    assert table(model)[3, 0] == pytest.approx(0.5)


@pytest.mark.parametrize(("timeout", "value"), [(False, 0.25), (True, 0.375)])
def test_a_time_limit_is_no_dead_end(timeout, value):
    model = e_values(gamma=0.5, learning_rate=0.5)
    visit(model, 0, 0, done=True, timeout=timeout)
    assert table(model)[0, 0] == pytest.approx(value)


def test_it_equals_tabular_sarsa_with_several_envs():
    rng, model, naive, last = np.random.default_rng(0), e_values(), defaultdict(lambda: 0.5), {}
    for _ in range(300):
        states, actions, dones = rng.integers(5, size=3), rng.integers(2, size=3), rng.random(3) < 0.2
        model.visit(states, actions, dones, np.zeros(3, bool))
        for env, pair in enumerate(zip(states, actions, strict=True)):
            if env in last:
                naive[last[env]] += 0.1 * (0.9 * naive[pair] - naive[last[env]])
            last[env] = pair
            if dones[env]:
                naive[last.pop(env)] *= 0.9
    assert table(model) == pytest.approx(np.array([[naive[s, a] for a in range(2)] for s in range(5)]))


def test_nothing_is_learnt_across_a_reset():
    model = e_values()
    visit(model, 0, 0)
    model.restart()
    visit(model, 1, 0)
    assert table(model) == pytest.approx(0.5)


def lll():
    return LLL(STATES, 2, temperature=2.0, final_temperature=0.0, gamma=0.0, learning_rate=0.5, bins=16)


@pytest.mark.parametrize(("progress", "temperature"), [(0, 2), (0.5, 1), (3, 0)])
def test_lll_takes_t_log_minus_log_e_off_q(progress, temperature):
    guide, state = lll(), np.array([4])
    guide.observe(Transition(state, np.array([0]), None, state, np.array([True]), [{}]), None)  # E = [1/4, 1/2]
    steered = guide.steer(np.array([[[1.0, 0.0]]]), state, progress)
    expected = [1 - temperature * math.log(math.log(4)), -temperature * math.log(math.log(2))]
    assert steered[0, 0] == pytest.approx(expected)


def test_lll_spreads_envs_that_are_in_one_state():
    assert lll().steer(np.zeros((4, 1, 2)), np.zeros(4, int), 0)[:, 0].argmax(axis=1).tolist() == [0, 1, 0, 1]


def test_no_state_looks_newer_than_an_unvisited_one():
    model = EValues(spaces.Box(0, 1, (1,)), 1, 0.9, 0.1, bins=16)
    for _ in range(2000):
        visit(model, [0.5], 0, done=True)
    visit(model, [0.53], 0)
    visit(model, [0.9], 0)
    assert model.counts(np.linspace(0, 1, 101)[:, None]).min() == pytest.approx(math.log(2))
