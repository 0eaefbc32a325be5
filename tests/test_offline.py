import warnings

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.callbacks import CheckpointCallback, ConvertCallback, EvalCallback
from stable_baselines3.common.logger import KVWriter, Logger
from stable_baselines3.common.monitor import Monitor
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from sb3_ndqn import NDQN
from sb3_ndqn.callbacks import StopAtMean
from sb3_ndqn.run import offline
from tests.helpers import VECTOR, NoiseEnv, small_model, weights
from tests.logs import counting_log


def with_data(log=None, **kwargs):
    settings = {"policy_kwargs": {"net_arch": [8]}, "conservative": 0, "target_update_interval": 4}
    return small_model(**settings | kwargs).add_data(log or counting_log())


class Entries(KVWriter):
    def __init__(self, model):
        self.by_step = {}
        model.set_logger(Logger(None, [self]))

    def write(self, key_values, key_excluded, step=0):
        self.by_step[step] = dict(key_values)


def is_synced(model):
    return all(map(th.equal, model.q_net.parameters(), model.q_net_target.parameters()))


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_groups_of_updates_equal_single_ones_with_syncs_between(backend, monkeypatch):
    monkeypatch.setattr(offline, "_SCHEDULE_STAGES", 2)
    grouped, single = (with_data(backend=backend, conservative=0.5) for _ in range(2))
    grouped.learn_offline(14)
    Entries(single)
    for update in range(1, 15):
        single.train(1, single.batch_size)
        if update % 4 == 0:
            single.q_net_target.load_state_dict(single.q_net.state_dict())
    th.testing.assert_close(weights(grouped), weights(single), rtol=0, atol=1e-6)
    assert (grouped._n_updates, grouped.num_timesteps, grouped.env.envs[0].unwrapped.actions) == (14, 0, [])


def test_syncs_are_counted_across_calls():
    model = with_data().learn_offline(5)
    assert not is_synced(model) and is_synced(model.learn_offline(3))


def test_values_reach_those_worked_by_hand():
    log = counting_log(2) | {"actions": [0, 0], "rewards": [0, 1], "terminations": [0, 1]}
    model = with_data(log, n_steps=1, gamma=0.5, learning_rate=0.01, conservative=0.1, dueling=False)
    q_values = model.learn_offline(400).q_values(log["observations"])
    assert q_values[:, 0] == pytest.approx([0.5, 1], abs=0.1) and q_values.argmax(axis=1).tolist() == [0, 0]


@pytest.mark.parametrize(
    ("rate", "rates"), [(lambda left: left / 100, [0.007, 0.003, 0.001]), ({0: 0.01, 10: 0.0}, [0.007, 0.003, 0.001])]
)
def test_the_log_and_the_learning_rate_go_by_updates(rate, rates):
    entries = Entries(model := with_data(learning_rate=rate))
    model.learn_offline(10, log_interval=4)
    assert [entry["train/n_updates"] for entry in entries.by_step.values()] == list(entries.by_step) == [4, 8, 10]
    assert [entry["train/learning_rate"] for entry in entries.by_step.values()] == pytest.approx(rates)
    assert all(entry["train/loss"] > 0 for entry in entries.by_step.values())


def test_tensorboard_and_the_progress_bar(tmp_path, capsys):
    with_data(tensorboard_log=str(tmp_path)).learn_offline(6, log_interval=3, progress_bar=True)
    events = EventAccumulator(str(tmp_path / "NDQN_offline_1")).Reload()
    assert [event.step for event in events.Scalars("train/loss")] == [3, 6] and "6/6" in capsys.readouterr().err


def test_priorities_follow_the_errors():
    log = counting_log() | {"rewards": np.eye(12)[5] * 1000, "terminations": np.ones(12)}
    sampler = with_data(log, prioritized=True).learn_offline(8).replay_buffer.sampler
    assert sampler.state_dict()["weights"].argmax() == 5 and sampler.beta > 0.9


def test_a_loaded_model_without_an_env_is_evaluated_and_checkpointed(tmp_path):
    with_data().save(tmp_path / "model")
    model = NDQN.load(tmp_path / "model")
    with pytest.raises(ValueError, match="replay is empty"):
        model.learn_offline(8)
    evaluation = EvalCallback(Monitor(NoiseEnv()), eval_freq=3, n_eval_episodes=1, log_path=tmp_path, verbose=0)
    model.add_data(counting_log()).learn_offline(8, [evaluation, CheckpointCallback(4, str(tmp_path))])
    assert evaluation.evaluations_timesteps == [3, 6] and model.env is None
    assert NDQN.load(tmp_path / "rl_model_4_steps")._n_updates == 4
    assert th.equal(weights(NDQN.load(tmp_path / "rl_model_8_steps")), weights(model))


def test_a_callback_can_stop_it_and_one_that_needs_an_env_is_refused():
    model = with_data().learn_offline(50, lambda locals_, _: locals_["self"].num_timesteps < 3)
    with pytest.raises(ValueError, match="StopAtMean follows the steps of an env"):
        model.learn_offline(50, [StopAtMean()])
    assert (model._n_updates, model.num_timesteps) == (3, 0)


def test_a_named_policy_gets_a_penalty_and_target_syncs_for_as_long_as_it_learns_offline():
    model, seen = NDQN("MlpPolicy", NoiseEnv(), seed=0, batch_size=4).add_data(counting_log()), set()
    note = ConvertCallback(lambda *_: seen.add((model.conservative, model.target_update_interval)) or True)
    with warnings.catch_warnings(action="error"):
        model.learn_offline(100, note)
    assert seen == {(0.5, 100)} and (model.conservative, model.target_update_interval) == (0, 10_000)
    th.testing.assert_close(model.q_net_target.state_dict(), model.q_net.state_dict())
    model.conservative, model.target_update_interval = 0, 500
    with pytest.warns(UserWarning, match="before the first sync"):
        model.learn_offline(1, note)
    assert seen == {(0.5, 100), (0, 500)}


def test_logged_rows_shorten_the_warm_up_and_offline_training_ends_it():
    model = with_data(learning_starts=20, train_freq=1).learn(10)
    assert (model._n_updates, model.learning_starts) == (2, 20)
    model = with_data(learning_starts=20, train_freq=1, epsilon=0.0, learning_rate=0.0).learn_offline(4).learn(10)
    played = model.replay_buffer.observations[12:, 0]
    assert model.env.envs[0].unwrapped.actions == model.q_values(played).argmax(axis=1).tolist()
    assert (model._n_updates, model.num_timesteps) == (14, 10)


def test_a_run_goes_on_in_its_own_log_after_offline_updates():
    model = with_data(gradient_steps=0).learn(8)
    logger = model.logger
    model.learn_offline(4)
    assert (model.num_timesteps, model._current_progress_remaining) == (8, 0) and model.logger is logger


def test_auto_is_conservative_offline_alone_and_demonstrations_are_imitated():
    log = counting_log(3) | {"rewards": np.zeros(3)}
    model = NDQN("auto", NoiseEnv(), seed=0, batch_size=8).add_data(log, demonstrations=True).learn_offline(200)
    assert model.conservative > 0 and model.predict(log["observations"], deterministic=True)[0].tolist() == [0, 1, 2]
    assert model.learn(1).conservative == 0


def test_the_users_own_loop_starts_pretrained_and_keeps_its_settings_across_offline_updates():
    model = NDQN.from_spaces(VECTOR, spaces.Discrete(3), 1000, seed=0, batch_size=8, train_freq=1)
    model.add_data(counting_log()).learn_offline(100)

    def step():
        model.act(np.zeros(3, np.float32))
        model.observe(np.zeros(3, np.float32), 1.0, False, False)
        return model.conservative, model.gamma, model.target_update_interval, model.lr_schedule(0.5)

    settings = step()
    model.learn_offline(3)
    assert step() == settings and (model.num_timesteps, model._n_updates, model.conservative) == (2, 105, 0)


def test_the_penalty_cannot_widen_the_scale_that_it_is_measured_in():
    log = counting_log() | {"rewards": np.ones(12), "terminations": np.arange(12) == 11}
    model = with_data(log, autoscale=True, conservative=4, learning_rate=0.01).learn_offline(4)
    first = model.q_net.units
    last = model.learn_offline(400).q_net.units
    assert last.deviation == first.deviation and last.mean != first.mean


def test_offline_updates_within_a_parallel_loop_leave_torch_its_threads():
    th.set_num_threads(2)
    model = NDQN.from_spaces(VECTOR, spaces.Discrete(3), 8, policy="MlpPolicy", parallel=True, backend="torch")
    for step in range(8):
        model.act(np.zeros(3, np.float32))
        model.observe(np.zeros(3, np.float32), 1.0, False, False)
        if step == 4:
            model.learn_offline(2)
    assert th.get_num_threads() == 2
