"""Transitions that users add to the replay themselves."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack

from sb3_ndqn.replay.buffer import CompressedReplayBuffer
from sb3_ndqn.replay.samplers import Sampler
from tests.helpers import VECTOR, small_model, weights
from tests.masked_envs import KeyMaskEnv

ZEROS = np.zeros((1, 3), np.float32)
STEP = {"obs": ZEROS, "next_obs": ZEROS, "action": np.array([1]), "reward": np.ones(1), "done": [False], "infos": [{}]}


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("reward", np.array([np.nan]), "reward holds NaN"),
        ("reward", np.array([1e39]), "float32 cannot hold"),
        ("reward", np.ones(2), r"reward has the shape \(2,\).*takes \(1,\)"),
        ("action", np.array([7]), r"must lie in Discrete\(2\). Got \[7"),
        ("action", np.array([-1]), "must lie in.*-1"),
        ("action", np.array([0.5]), "0.5, which int64 cannot hold"),
        ("action", np.array([[0, 1]]), r"action has the shape \(1, 2\)"),
        ("obs", ZEROS + np.nan, "^obs holds NaN"),
        ("obs", ZEROS + 1e30, "would overflow"),
        ("next_obs", ZEROS + np.inf, "next_obs holds NaN or inf"),
        ("next_obs", np.zeros((1, 4)), r"next_obs has the shape \(1, 4\).*takes \(1, 3\)"),
        ("obs", {"vector": ZEROS}, "takes one array"),
        ("done", np.array([np.nan]), "done holds NaN"),
        ("infos", {}, "infos as a list"),
        ("infos", [], "a dict for each of its 1 envs"),
    ],
)
def test_a_bad_transition_is_refused_and_leaves_the_replay_as_it_was(name, value, message):
    buffer = CompressedReplayBuffer(1, VECTOR, spaces.Discrete(2))
    buffer.add(**STEP | {"obs": ZEROS + 1})
    with pytest.raises(ValueError, match=message):
        buffer.add(**STEP | {name: value})
    assert (buffer.observations.sum(), buffer.rewards.item(), buffer.actions.item()) == (3, 1, 1)


@pytest.mark.parametrize(
    ("image", "message"),
    [(np.zeros((1, 8, 3, 8), np.uint8), "has the shape"), (np.full((1, 3, 8, 8), 0.5), "uint8 cannot hold")],
)
def test_an_image_that_would_be_stored_wrongly_is_refused(image, message):
    buffer = CompressedReplayBuffer(4, spaces.Box(0, 255, (3, 8, 8), np.uint8), spaces.Discrete(2))
    with pytest.raises(ValueError, match=message):
        buffer.add(**STEP | {"obs": image, "next_obs": image})


def test_an_image_with_its_channels_last_is_stored_with_them_first():
    buffer = CompressedReplayBuffer(4, spaces.Box(0, 255, (3, 8, 8), np.uint8), spaces.Discrete(2))
    image = np.arange(192, dtype=np.uint8).reshape(1, 8, 8, 3)
    buffer.add(**STEP | {"obs": image, "next_obs": image})
    assert (buffer.observations[0] == image.transpose(0, 3, 1, 2)).all()


def test_actions_are_checked_from_the_spaces_start():
    buffer = CompressedReplayBuffer(4, VECTOR, spaces.Discrete(2, start=-2))
    buffer.add(**STEP | {"action": np.array([-2])})
    with pytest.raises(ValueError, match=r"must lie in.*start=-2"):
        buffer.add(**STEP | {"action": np.array([0])})


@pytest.mark.parametrize("frames", [1, 2])
def test_masks_in_added_observations_are_kept_as_training_keeps_them(frames):
    def model():
        env = make_vec_env(KeyMaskEnv, 2)
        return small_model(KeyMaskEnv.observation_space, env=VecFrameStack(env, frames), learning_starts=99)

    trained, filled = model().learn(40).replay_buffer, model().replay_buffer
    obs, next_obs = trained.observations, trained.next_observations
    for row in range(trained.size()):
        infos = [{"TimeLimit.truncated": timeout} for timeout in trained.timeouts[row]]
        both = ({key: part[row] for key, part in side.items()} for side in (obs, next_obs))
        filled.add(*both, trained.actions[row], trained.rewards[row], trained.dones[row], infos)
    ours, theirs = (buffer.state_dict()["table"] for buffer in (filled, trained))
    assert theirs["illegal"].any()
    np.testing.assert_equal(ours, theirs)


def test_a_mask_without_a_legal_action_needs_the_episode_to_end():
    buffer = small_model(KeyMaskEnv.observation_space, env=KeyMaskEnv()).replay_buffer
    obs, stuck = ({"vector": ZEROS, "action_mask": np.full((1, 9), flag, np.int8)} for flag in (1, 0))
    with pytest.raises(ValueError, match="allows no action"):
        buffer.add(**STEP | {"obs": obs, "next_obs": stuck})
    buffer.add(**STEP | {"obs": obs, "next_obs": stuck, "done": [True], "infos": [{"TimeLimit.truncated": True}]})
    assert buffer.sample(1).dones.item() == 1


def test_training_skips_the_checks_but_calls_an_override_of_add(monkeypatch):
    class Counting(CompressedReplayBuffer):
        calls = 0

        def add(self, *arguments):
            self.calls += 1
            super().add(*arguments)

    overridden = small_model(replay_buffer_class=Counting).learn(16)
    monkeypatch.setattr("sb3_ndqn.replay.buffer.checked_step", None)
    stock = small_model().learn(16)
    assert overridden.replay_buffer.calls == 16
    assert th.equal(weights(overridden), weights(stock))
    stock.replay_buffer.add = lambda *_: 1 / 0
    with pytest.raises(ZeroDivisionError):
        stock.learn(4)


def test_prioritized_does_not_replace_a_users_sampler_nor_give_way_to_it():
    class Choosy(CompressedReplayBuffer):
        def __init__(self, *arguments, **settings):
            super().__init__(*arguments, **settings | {"sampler": Sampler()})

    for own in ({"replay_buffer_kwargs": {"sampler": Sampler()}}, {"replay_buffer_class": Choosy}):
        with pytest.raises(ValueError, match=r"sampler.*prioritized.*Drop one"):
            small_model(prioritized=True, **own)
