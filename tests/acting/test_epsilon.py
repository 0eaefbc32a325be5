from itertools import groupby

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env

from sb3_ndqn.acting.epsilon import Explorer
from sb3_ndqn.spaces.actions import Actions
from tests.helpers import NoiseEnv, small_model

MANY = spaces.Discrete(1000)  # so that a random action is rarely the greedy one


def check_each_has_its_own_coin(explored):
    counts = np.bincount(explored.sum(axis=1), minlength=9) / len(explored)
    np.testing.assert_allclose(counts, np.array([1, 8, 28, 56, 70, 56, 28, 8, 1]) / 256, atol=0.04)


def half_random_model():
    env = make_vec_env(lambda: NoiseEnv(action_space=MANY), 8)
    epsilon = {"exploration_initial_eps": 0.5, "exploration_final_eps": 0.5}
    model = small_model(env=env, learning_starts=0, gradient_steps=0, buffer_size=16000, dueling=False, **epsilon)
    model.q_net.q_net[-1].bias.data[7] = 100
    return model


def test_each_env_draws_its_own_coin_in_training():
    check_each_has_its_own_coin(half_random_model().learn(16000).replay_buffer.actions[..., 0] != 7)


def test_each_observation_draws_its_own_coin_in_predict():
    model = half_random_model().learn(8)
    check_each_has_its_own_coin(np.array([model.predict(np.zeros((8, 3)))[0] for _ in range(2000)]) != 7)


def test_held_actions_last_as_the_zeta_distribution_says():
    explorer = Explorer(Actions(spaces.Discrete(4 * 10**6)), 2, 3, np.random.default_rng(0))
    actions = np.array([explorer.act(None, epsilon=1.0) for _ in range(4000)])
    durations = np.array([len(list(held)) for column in actions.T for _, held in groupby(column)])
    one = 6 / np.pi**2
    np.testing.assert_allclose(np.bincount(durations) / len(durations), [0, one, one / 4, 1 - 1.25 * one], atol=0.025)
    greedy = [explorer.act(lambda: np.array([7, 7]), epsilon=0.0).tolist() for _ in range(5)]
    assert greedy[2:] == [[7, 7]] * 3


def test_actions_that_do_not_start_at_zero():
    env = NoiseEnv(action_space=spaces.Discrete(3, start=-1))
    model = small_model(env=env, exploration_final_eps=0.5).learn(80)
    assert set(env.actions) == {-1, 0, 1}
    assert model.predict(np.zeros(3), deterministic=True)[0] == model.q_values(np.zeros(3)).argmax() - 1
