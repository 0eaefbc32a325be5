"""The horizon and the exploration that "auto" takes from a run."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_ndqn import NDQN
from sb3_ndqn.run.gauge import Games, memory_of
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
        (Forgetful(), {}, (0.938, 1)),
        (Forgetful(), {"gamma": 0.5}, (0.5, 1)),
        (Forgetful(), {"recurrent": {"size": 4}}, (0.953, 5)),
        (rare_prize(Forgetful()), {}, (0.953, 5)),
        (Forgetful(may_be_lost=True), {}, (0.953, 5)),
    ],
)
def test_auto_looks_less_far_only_where_that_loses_nothing(env, given, expected):
    model = NDQN("auto", env, seed=0, train_freq=100, gradient_steps=0, **given).learn(1500)
    assert (model.gamma, model.n_steps) == expected


class Timed(gym.Env):
    """Shows the time, which is never forgotten. A game ends after `length()` steps, and pays at a `share` of them."""

    observation_space = gym.spaces.Box(0, np.inf, (1,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, length, is_limit=False, share=1.0):
        self.length, self.is_limit, self.share = length, is_limit, share
        self.games = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.games += 1
        self.steps = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        reward = self.np_random.random() * (self.np_random.random() < self.share)
        is_over = self.steps == self.length(self.games)
        return np.float32([self.steps]), reward, is_over and not self.is_limit, is_over and self.is_limit, {}


def varied(game):
    return 40 + game % 2


def watched(env, steps, **given):
    return NDQN("auto", env, seed=0, train_freq=100, gradient_steps=0, **given).learn(steps)


@pytest.mark.parametrize(("is_limit", "expected"), [(True, (0.96, 2)), (False, (0.971, 5))])
def test_auto_looks_no_further_than_a_time_limit(is_limit, expected):
    """The budget's horizon is 0.55 times the root of 4,000, or 34.8. A real end may hold a payoff."""
    model = watched(Timed(lambda game: 25, is_limit), 4000)
    assert (model.gamma, model.n_steps) == expected


def test_auto_explores_for_longer_where_no_game_can_be_lost_and_says_so(capsys):
    assert watched(Timed(lambda game: 25, is_limit=True), 4000).epsilon == ((100, 1), (2000, 0.1), (4000, 0.03))
    assert "auto chose at step 100, as every game is cut off after 25 steps: " in capsys.readouterr().out


@pytest.mark.parametrize(
    ("env", "is_careful"),
    [
        (Timed(varied), True),
        (Timed(lambda game: 40 if game < 30 else 60), True),  # at first, and again at last, all have one length
        (Timed(lambda game: 40), False),
        (Timed(lambda game: 20 + game % 2), False),
        (Timed(varied, is_limit=True), False),
        (Timed(varied, share=0.3), False),
    ],
)
def test_auto_takes_care_only_in_long_games_that_pay_often_and_can_be_lost(env, is_careful):
    model = watched(env, 9000)
    assert (bool(model.munchausen), model.exploration_rate) == (is_careful, 0.002 if is_careful else 0.03)


def test_the_users_settings_stand_in_a_game_that_can_be_lost():
    model = watched(Timed(varied), 2000, munchausen=False, epsilon=0.2)
    assert (bool(model.munchausen), model.exploration_rate) == (False, 0.2)


def test_learning_offline_leaves_munchausen_out():
    model = watched(Timed(varied), 2000)
    assert model.munchausen and not model.learn_offline(1).munchausen


def test_whole_games_are_read_across_the_replays_seam_and_a_reset():
    model = watched(Timed(lambda game: 40), 1100, buffer_size=1010).learn(100)
    games = Games.of(model.replay_buffer)
    assert (games.common_length, len(games.lengths)) == (40, 22 + 2)  # the steps 200 to 1,080, and 80 after the reset


def test_many_envs_are_not_judged_by_their_shortest_games():
    envs = [partial(Timed, lambda game: 40)] * 4 + [partial(Timed, lambda game: 50, is_limit=True)] * 12
    model = NDQN("auto", DummyVecEnv(envs), learning_starts=700, train_freq=1, gradient_steps=0).learn(2000)
    assert model.training_run.gauge.findings.is_fragile is False


def test_good_play_does_not_undo_the_care():
    env = Timed(varied)
    model = watched(env, 2000, buffer_size=500)
    env.length, env.is_limit = (lambda game: 50), True
    model.learn(6000, reset_num_timesteps=False)
    assert model.munchausen and model.exploration_rate == 0.002


def test_a_finding_leaves_the_rest_of_an_assigned_group():
    def assign(names, _):
        names["self"].tau = 0.5
        return True

    model = NDQN("auto", Timed(varied), gradient_steps=0).learn(1500, assign)
    assert model.munchausen and (model.tau, model.target_update_interval) == (0.5, 100)
