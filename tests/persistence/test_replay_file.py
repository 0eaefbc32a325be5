import numpy as np
import pytest
import torch as th
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_vec_env

from sb3_ndqn import NDQN
from sb3_ndqn.persistence import replay_file
from tests.helpers import IMAGE, MIXED, VECTOR, NoiseEnv, ScriptedEnv, small_model
from tests.logs import counting_log

COUNTING = [0, *[(step, 1, False, False) for step in range(1, 20)]]


@pytest.mark.parametrize("space", [VECTOR, IMAGE, MIXED], ids=str)
def test_a_wrapped_ring_comes_back_whole_without_pickle(space, tmp_path, monkeypatch):
    first = small_model(space, buffer_size=70, gradient_steps=0).learn(200)
    first.save_replay_buffer(tmp_path / "replay")
    second = small_model(space, seed=1)
    second.replay_buffer = None
    monkeypatch.setattr("pickle.load", None)
    second.load_replay_buffer(tmp_path / "replay")
    th.testing.assert_close(second.replay_buffer.sample(500), first.replay_buffer.sample(500), rtol=0, atol=0)
    assert second.learn(20).replay_buffer.pos == 220 % 70


@pytest.mark.parametrize(
    ("algorithm", "kwargs", "first"),
    [
        (NDQN, {"n_steps": 1}, 2),
        (DQN, {}, 2),
        (DQN, {"optimize_memory_usage": True, "replay_buffer_kwargs": {"handle_timeout_termination": False}}, 3),
    ],
)
def test_a_one_step_file_gives_three_step_returns(algorithm, kwargs, first, tmp_path):
    algorithm("MlpPolicy", ScriptedEnv(COUNTING), buffer_size=6, **kwargs).learn(8).save_replay_buffer(tmp_path / "r")
    model = NDQN("MlpPolicy", ScriptedEnv(COUNTING), gamma=0.5, seed=0)
    model.load_replay_buffer(tmp_path / "r")
    sample = model.replay_buffer.sample(200)
    returns = dict(zip(sample.observations.ravel().tolist(), sample.rewards.ravel().tolist(), strict=True))
    assert returns == dict.fromkeys(range(first, 6), 1.75) | {6: 1.5, 7: 1}


@pytest.mark.parametrize("algorithm", [NDQN, DQN])
@pytest.mark.parametrize(
    ("other", "message"),
    [({"space": IMAGE}, "observation space Box"), ({"env": make_vec_env(NoiseEnv, 2)}, "n_envs 2"), ({}, "cut short")],
)
def test_a_file_that_does_not_fit_is_refused_and_the_replay_stays(algorithm, other, message, tmp_path):
    path = tmp_path / "replay.pkl"
    small_model(algorithm=algorithm, **other).learn(8).save_replay_buffer(path)
    if not other:
        path.write_bytes(path.read_bytes()[:600])
    model = small_model().learn(20)
    before = model.replay_buffer.observations
    with pytest.raises(ValueError, match=rf"replay\.pkl .*{message}"):
        model.load_replay_buffer(path)
    assert np.array_equal(model.replay_buffer.observations, before)


def test_a_file_from_a_newer_version_or_of_another_kind_is_refused(tmp_path, monkeypatch):
    model = small_model().learn(8)
    model.save(tmp_path / "model")
    with monkeypatch.context() as patch:
        patch.setattr(replay_file, "VERSION", 99)
        model.save_replay_buffer(tmp_path / "replay")
    with pytest.raises(ValueError, match=r"version 99.*Upgrade"):
        model.load_replay_buffer(tmp_path / "replay")
    with pytest.raises(ValueError, match="not an sb3-ndqn replay file"):
        model.load_replay_buffer(tmp_path / "model.zip")


def test_a_loaded_replay_follows_the_models_device_and_extends_with_sb3s_arrays(tmp_path):
    model, theirs = small_model().learn(8), small_model(algorithm=DQN, buffer_size=4).learn(4).replay_buffer
    model.save_replay_buffer(tmp_path / "replay")
    model.device = th.device("cuda")
    model.load_replay_buffer(tmp_path / "replay")
    assert model.replay_buffer.device == model.device
    theirs.timeouts[2] = 1
    columns = theirs.observations, theirs.next_observations, theirs.actions, theirs.rewards, theirs.dones
    model.replay_buffer.extend(*columns, [[{"TimeLimit.truncated": row}] for row in theirs.timeouts])
    assert model.replay_buffer.timeouts[8:].ravel().tolist() == [0, 0, 1, 0]
    assert np.array_equal(model.replay_buffer.observations[8:], theirs.observations)


def test_a_nan_in_dqns_replay_is_refused(tmp_path):
    theirs = small_model(algorithm=DQN).learn(8)
    theirs.replay_buffer.rewards[5] = np.nan
    theirs.save_replay_buffer(tmp_path / "replay.pkl")
    with pytest.raises(ValueError, match=r"replay\.pkl has a bad transition in row 5.*NaN"):
        small_model().load_replay_buffer(tmp_path / "replay.pkl")


def test_a_model_that_loads_a_replay_with_masks_does_not_act_without_them(tmp_path):
    log = counting_log() | {"action_masks": np.ones((12, 3))}
    small_model().add_data(log).save_replay_buffer(tmp_path / "replay")
    model = small_model()
    model.load_replay_buffer(tmp_path / "replay")
    with pytest.raises(ValueError, match="action masks"):
        model.predict(log["observations"][0])
