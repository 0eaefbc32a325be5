"""The statistics of `autoscale` under outliers, rare events and large offsets."""

import re
import tracemalloc

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from sb3_ndqn import NDQN
from sb3_ndqn.learning import autoscale
from tests.helpers import NoiseEnv, small_model

NORMAL = np.random.default_rng(0).normal(size=512)


class Bandit(gym.Env):
    """Action 1 pays 1 if the feature is above its `base`, and action 0 if not. `special` has other rewards by step."""

    action_space = spaces.Discrete(2)

    def __init__(self, base=0, width=1, dtype=np.float32, offset=0, special=None, length=1):
        self.observation_space = spaces.Box(-(2**62), 2**62, (1,), dtype)
        self.base, self.width, self.offset, self.special, self.length = base, width, offset, special or {}, length
        self.steps = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._observe(), {}

    def step(self, action):
        self.steps += 1
        reward = self.special.get(self.steps, self.offset + float(action == (self.feature > 0)))
        return self._observe(), reward, self.steps % self.length == 0, False, {}

    def observations(self, features):
        return (self.base + self.width * np.float64(features)[..., None]).astype(self.observation_space.dtype)

    def _observe(self):
        self.feature = self.np_random.uniform(-1, 1)
        return self.observations(self.feature)


def trained(env, steps=200, **options):
    settings = {"learning_starts": 100, "train_freq": 20, "gradient_steps": 40, "batch_size": 32, "n_steps": 1}
    settings |= {"learning_rate": 0.003, "loss": "mse", "exploration_final_eps": 1, "autoscale": True, "seed": 0}
    return NDQN("MlpPolicy", env, policy_kwargs={"net_arch": [16]}, **settings | options).learn(steps)


def share_right(model, env):
    features = np.linspace(-1, 1, 100)
    return np.mean(model.predict(env.observations(features), deterministic=True)[0] == (features > 0))


def scaled(batches, values):
    """What the network gets for these values of a feature, once it has been fitted to the batches."""
    inputs = small_model(spaces.Box(-np.inf, np.inf, (1,)), autoscale=True).q_net.inputs
    for batch in batches:
        inputs.scale.fit({key: np.float32(batch)[:, None] for key in inputs.scale.places})
    return inputs(th.tensor(values, dtype=th.float32)[:, None]).flatten().numpy()


@pytest.mark.parametrize("faults", [[], [65535], [65535] * 25, [-3e38, 1e4, 2e4, 3e38]])
def test_faulty_readings_leave_the_scale_of_the_others(faults):
    assert scaled([[*NORMAL, *faults]], [-1, 1, 65535]) == pytest.approx([-1, 1, 10], abs=0.2)


def test_one_spoilt_batch_does_little_harm_and_a_spoilt_start_fades():
    spoilt = 1e6 + 1e4 * NORMAL
    assert abs(scaled([NORMAL, np.r_[NORMAL, spoilt[:50]]], [-1, 1])).max() < 1
    assert scaled([spoilt, *[NORMAL] * 25], [-1, 1]) == pytest.approx([-1, 1], abs=0.1)


def test_a_rare_flag_keeps_its_size_through_batches_that_lack_it():
    assert scaled([[1000] + [0] * 511, *[np.zeros(512)] * 50], [0, 1000]) == pytest.approx([0, 5])


def test_the_levels_of_a_sparse_count_stay_apart():
    assert np.diff(scaled([[1, 2, 4] + [0] * 2045], [0, 1, 2, 4])) == pytest.approx([1.25, 1.25, 2.5])


def test_large_values_count_in_full_if_they_are_not_rare():
    batch = np.r_[NORMAL, 1000 + 100 * NORMAL[:25]]
    assert scaled([batch], [1000]) == pytest.approx((1000 - batch.mean()) / batch.std(), rel=0.15)


@pytest.mark.parametrize(
    ("settings", "backend"),
    [
        ({"base": 1.7e9 + 37, "width": 60, "dtype": np.float64}, "native"),
        ({"base": 1.7e9 + 37, "width": 60, "dtype": np.int64}, "torch"),
        ({"base": 1e7, "width": 8}, "native"),
        ({"offset": 1e6}, "native"),
    ],
)
def test_small_differences_in_large_numbers_are_learnt(settings, backend):
    env = Bandit(**settings)
    model = trained(env, backend=backend)
    assert share_right(model, env) > 0.9
    obs = env.observations([-0.5, 0.1, 0.5])
    assert model.q_values(obs) == pytest.approx(model.q_net(th.from_numpy(obs)).detach().numpy(), rel=1e-6, abs=1e-5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"base": 1.7e9 + 37, "width": 60}, "observation[0] is about 1.7e+09 and varies by only 128"),
        ({"base": 1.7e9, "width": 1, "dtype": np.float64}, "observation[0] is about 1.7e+09 and varies by only 1.9"),
        ({"offset": 1e6, "length": 10}, "rewards are all about 1e+06, and differ by at most 1."),
    ],
)
def test_differences_that_float32_loses_are_refused_by_name(settings, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        trained(Bandit(**settings))


def test_a_time_that_float32_has_made_constant_is_named():
    with pytest.warns(UserWarning, match=r"observation\[0\] has stayed at 1.7e\+09"):
        trained(Bandit(base=1.7e9, width=60), 120)


def test_one_huge_reward_does_not_set_the_units():
    assert trained(Bandit(special={50: 1e6}), 120).q_net.units == pytest.approx((0.5, 0.5), abs=0.1)


@pytest.mark.parametrize("steps", [[50], [50, 60]])
def test_huge_rewards_are_forgotten_once_they_have_left_the_replay(steps):
    env = Bandit(special=dict.fromkeys(steps, 1e6))
    assert share_right(trained(env, 500, buffer_size=200), env) > 0.95


def test_a_rare_large_reward_that_recurs_counts_in_full():
    env = Bandit(width=0, special=dict.fromkeys(range(50, 1001, 100), 1e6))
    model = trained(env, 1000, learning_starts=999, gradient_steps=300, batch_size=512, learning_rate=0.001)
    actions, rewards = (column[:1000].ravel() for column in (model.replay_buffer.actions, model.replay_buffer.rewards))
    means = [rewards[actions == action].mean() for action in (0, 1)]
    assert model.q_values(np.float32([0])) == pytest.approx(means, rel=0.25)


def test_a_fit_to_wide_observations_takes_bounded_memory(monkeypatch):
    monkeypatch.setattr(autoscale, "_NUMBERS_PER_DRAW", 2**18, raising=False)
    env = NoiseEnv(spaces.Box(-1, 1, (4000,)))
    model = small_model(env=env, autoscale=True, backend="torch", policy_kwargs={"net_arch": []}).learn(8)
    tracemalloc.start()
    model.train(1, 8)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert model.q_net.inputs.scale.rows_seen and peak < 2048 * 4000 * 4  # the observations of the whole sample
