import math

import numpy as np
import pytest
import torch as th
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ndqn import NDQN
from tests.helpers import IMAGE, MIXED, NoiseEnv, ScriptedEnv, small_model, weights

EPISODE = [0, (5, 1, False, False), (9, -3, True, False)]


def scripted(**options):
    return NDQN("MlpPolicy", ScriptedEnv(EPISODE), n_steps=1, train_freq=1, learning_starts=99, **options).learn(4)


def learnt_rewards(model):
    return model.replay_buffer.gather(np.arange(4), np.zeros(4, int)).rewards.flatten().tolist()


def test_the_count_bonus_is_learnt_from_and_logged_apart():
    model, first, second = scripted(bonus="counts"), 0.05 / math.sqrt(0.01), 0.05 / math.sqrt(1.01)
    assert learnt_rewards(model) == pytest.approx([1 + first, -3 + first, 1 + second, -3 + second])
    assert model.replay_buffer.rewards.flatten().tolist() == [1, -3, 1, -3]
    assert [episode["r"] for episode in model.ep_info_buffer] == [-2, -2]
    assert model.logger.name_to_value["rollout/bonus"] == pytest.approx((first + second) / 2)


def test_the_first_e_value_bonus():
    assert learnt_rewards(scripted(bonus="e_values"))[0] == pytest.approx(1 + 0.05 / math.sqrt(math.log(2) + 0.01))


def test_scaling_and_clipping_follow_the_bonus():
    assert learnt_rewards(scripted(bonus="counts", reward_scale=0.5, reward_clip=1))[:2] == pytest.approx([0.75, -1])


def test_each_reward_of_a_return_is_clipped_on_its_own():
    model = scripted(reward_clip=2, gamma=0.5)
    model.replay_buffer.n_steps = 2
    assert learnt_rewards(model)[0] == 1 + 0.5 * -2


def test_counts_are_of_raw_observations():
    env = VecNormalize(make_vec_env(lambda: ScriptedEnv(EPISODE)))
    model = NDQN("MlpPolicy", env, bonus="counts", learning_starts=99, train_freq=1).learn(6)
    assert model.training_run.player.guides[0].counter.visit(np.float32([[5]])).tolist() == [3]


@pytest.mark.parametrize("space", [IMAGE, MIXED], ids=["image", "dict"])
@pytest.mark.parametrize("options", [{"bonus": "counts"}, {"bonus": "e_values"}, {"exploration": "lll"}], ids=str)
def test_what_was_counted_is_saved_with_the_model(space, options, tmp_path):
    model = small_model(space, **options).learn(21)
    model.save(tmp_path / "model")
    loaded = NDQN.load(tmp_path / "model", make_vec_env(lambda: NoiseEnv(space), 2))
    saved, kept, fresh = (
        each.training_run.player.guides[0].state_dict() for each in (model, loaded, small_model(space, **options))
    )
    for state in (saved, kept, fresh):
        state.pop("waiting", None)
    np.testing.assert_equal(kept, saved)
    with pytest.raises(AssertionError):
        np.testing.assert_equal(fresh, saved)
    assert not th.equal(weights(loaded.learn(20)), weights(model))


def test_a_model_and_its_replay_load_with_other_exploration(tmp_path):
    model = scripted(bonus="counts")
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "replay")
    plain = NDQN.load(tmp_path / "model", bonus=None)
    plain.load_replay_buffer(tmp_path / "replay")
    assert learnt_rewards(plain) == [1, -3, 1, -3]

    plain.save_replay_buffer(tmp_path / "replay")
    other = NDQN.load(tmp_path / "model", ScriptedEnv(EPISODE), bonus="e_values")
    other.load_replay_buffer(tmp_path / "replay")
    assert learnt_rewards(other.learn(2)) == [1, -3, 1, -3]


def test_lll_takes_no_random_actions_and_logs_its_temperature():
    env = ScriptedEnv([0, (0, 0, True, False)])
    settings = {"exploration": {"kind": "lll", "temperature": 1e6, "final_temperature": 5e5}, "exploration_fraction": 1}
    model = NDQN("MlpPolicy", env, learning_starts=0, **settings).learn(40, log_interval=None)
    assert model.replay_buffer.actions.reshape(-1, 2).sum(axis=1).tolist() == [1] * 20  # the two take turns
    assert model.logger.name_to_value["rollout/temperature"] == 5e5


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"ensemble": 0}, "ensemble must be a whole number"),
        ({"ensemble": True}, "ensemble must be a whole number"),
        ({"ensemble": {"heads": 5, "mask_probability": 0}}, "mask_probability of ensemble"),
        ({"ensemble": {"prior": 1}}, "Did you mean 'prior_scale'"),
        ({"ensemble": {"shared": False}, "noisy": True}, "share their hidden layers"),
        ({"bonus": "count"}, "'counts', 'e_values'"),
        ({"bonus": {"kind": "counts", "beta": -1}}, "beta of the counts bonus"),
        ({"bonus": {"kind": "e_values", "gamma": 1}}, "gamma of the e_values bonus"),
        ({"exploration": "softmax"}, "'epsilon', 'lll'"),
        ({"exploration": "lll", "exploration_repeat": 5}, "takes none"),
        ({"reward_clip": 0}, "reward_clip must be"),
        ({"reward_scale": math.nan}, "reward_scale must be"),
        ({"bonus": "counts", "replay_buffer_class": ReplayBuffer}, "ReplayBuffer cannot apply bonus"),
        ({"reward_clip": 1, "replay_buffer_class": ReplayBuffer}, "ReplayBuffer cannot apply"),
    ],
)
def test_bad_settings_name_the_cause(options, cause):
    with pytest.raises(ValueError, match=cause):
        small_model(**options)
