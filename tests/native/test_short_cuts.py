"""The short cuts through a small model's steps and draws give the bits of the general code."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3.common.callbacks import ConvertCallback
from stable_baselines3.common.env_util import make_vec_env

from sb3_ndqn.native.batches import FlatBatches
from sb3_ndqn.native.sum_tree import CompiledSumTree
from sb3_ndqn.replay.buffer import CompressedReplayBuffer
from sb3_ndqn.replay.samplers import SumTree
from sb3_ndqn.run.run import Run
from tests.helpers import small_model, weights


def meddle(names, _):
    """Change a step's arrays, and now and then make an observation jump."""
    names["rewards"] *= 0.5
    if names["self"].num_timesteps % 7 == 0:
        names["self"]._last_obs += 1
    return True


@pytest.mark.parametrize(
    ("n_envs", "callback", "options"),
    [
        (1, None, {}),
        (1, meddle, {"autoscale": True, "gradient_steps": 3}),
        (3, meddle, {"prioritized": True, "reward_clip": 0.3}),
        (2, None, {"head": "c51", "noisy": True}),
        (2, None, {"exploration_repeat": 3, "replay_buffer_kwargs": {"handle_timeout_termination": False}}),
    ],
)
def test_a_run_is_the_same_without_the_short_cuts(n_envs, callback, options, monkeypatch):
    def train():
        env = make_vec_env(lambda: gym.make("CartPole-v1", max_episode_steps=11), n_envs, seed=0)
        model = small_model(env=env, backend="native", buffer_size=90, exploration_final_eps=0.3, **options)
        return model.learn(200, ConvertCallback(callback))

    stored, store_by = [], CompressedReplayBuffer.store_by
    monkeypatch.setattr(CompressedReplayBuffer, "store_by", lambda *args: stored.append(store_by(*args)) or stored[-1])
    quick = train()
    monkeypatch.setattr(Run, "has_plain_steps", False)
    monkeypatch.setattr(FlatBatches, "draw", lambda *_: None)
    general = train()
    assert sum(stored) > 150 / n_envs and th.equal(weights(quick), weights(general))
    assert all(map(np.array_equal, quick.replay_buffer.flat_memory(), general.replay_buffer.flat_memory()))
    assert np.array_equal(quick._last_original_obs, general._last_original_obs)
    assert [game["r"] for game in quick.ep_info_buffer] == [game["r"] for game in general.ep_info_buffer]
    assert quick.training_run.health.state_dict() == general.training_run.health.state_dict()


@pytest.mark.parametrize("size", [1, 33, 1025])
def test_the_compiled_tree_has_numpys_bits(size):
    rng = np.random.default_rng(size)
    leaves = rng.random(size) * rng.integers(2, size=size)
    trees = SumTree(leaves), CompiledSumTree(leaves)
    for new in (rng.random(9), 0.0, 2.5):
        changed, shares = rng.integers(size, size=9), np.append(rng.random(50), [0, 1])
        for tree in trees:
            tree.set(changed, new)
        assert np.array_equal(trees[0]._sums, trees[1]._sums)
        assert np.array_equal(trees[0].find(shares), trees[1].find(shares))
    with pytest.raises(IndexError):
        trees[1].set(np.array([10**6]), 1.0)
