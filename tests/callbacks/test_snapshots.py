import csv
import signal
import threading
from collections import defaultdict, deque
from functools import partial

import ale_py
import gymnasium as gym
import numpy as np
import pytest
import torch as th
from rl_zoo3.callbacks import RawStatisticsCallback
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback, EvalCallback, EveryNTimesteps
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import load_results
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack, VecNormalize

from sb3_ndqn import NDQN
from sb3_ndqn.callbacks import EpisodeLog, SnapshotCallback, StopAtMean, TrainingInterrupted
from sb3_ndqn.envs import NativeAtariVecEnv, ResumableEnv
from sb3_ndqn.persistence import migrations, snapshot_folder
from tests.helpers import IMAGE, MIXED, PONG, NoiseEnv, ScriptedEnv, small_model, weights
from tests.persistence.test_atomic import files_limited_to

pytestmark = pytest.mark.filterwarnings("error:This resume is not exact")


class SavingEnv(NoiseEnv):
    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


class Dropping(FlattenExtractor):
    def forward(self, obs):
        return th.nn.functional.dropout(obs, 0.3, self.training)


def at_step(step, action):
    return ConvertCallback(lambda local, _: local["self"].num_timesteps != step or action())


def interrupt(model, folder, total, step, number=signal.SIGTERM):
    send = at_step(step, lambda: signal.raise_signal(number) or True)
    with pytest.raises(TrainingInterrupted) as caught:
        model.learn(total, [send, SnapshotCallback(folder, handle_signals=True)])
    assert caught.value.code == 128 + number
    return model


def cartpole(n_envs=1, **kwargs):
    return make_vec_env("CartPole-v1", n_envs, **kwargs)


MODELS = {
    "plain": lambda: small_model(env=cartpole(), learning_rate=lambda left: 0.01 * left),
    "torch": lambda: small_model(env=cartpole(), backend="torch"),
    "parallel": lambda: small_model(env=cartpole(2), parallel=True, prioritized=True, buffer_size=30, train_freq=1),
    "parallel on torch": lambda: small_model(env=cartpole(2), parallel=True, prioritized=True, backend="torch"),
    "native Atari": lambda: small_model(
        IMAGE, env=NativeAtariVecEnv(PONG, 2, frame_stack=2, screen_size=36), torso="compact", parallel=True
    ),
    "normalised": lambda: small_model(env=VecNormalize(cartpole(3))),
    "stacked": lambda: small_model(env=VecFrameStack(cartpole(2), 3), tau=0.5),
    "held actions": lambda: small_model(env=cartpole(3), exploration_repeat=50, exploration_final_eps=0.5),
    "by episode": lambda: small_model(env=cartpole(), train_freq=(1, "episode")),
    "dropout": lambda: small_model(env=cartpole(), policy_kwargs={"features_extractor_class": Dropping}),
    "slippery": lambda: small_model(env=make_vec_env("FrozenLake-v1", 2)),
    "SB3's buffer": lambda: small_model(env=cartpole(), replay_buffer_class=ReplayBuffer, n_steps=1),
    "own env": lambda: small_model(MIXED, env=make_vec_env(partial(SavingEnv, MIXED), 3), buffer_size=30),
    "bf16": lambda: small_model(
        IMAGE, env=make_vec_env(partial(SavingEnv, IMAGE), 3), precision="bf16", torso="compact", center_frames=True
    ),
    "subprocesses": lambda: small_model(
        env=cartpole(2, wrapper_class=ResumableEnv, vec_env_cls=SubprocVecEnv, vec_env_kwargs={"start_method": "fork"})
    ),
}


@pytest.mark.parametrize("step", [6, 54])
@pytest.mark.parametrize("name", MODELS)
def test_a_resumed_run_ends_with_the_same_bits(name, step, tmp_path):
    whole = MODELS[name]().learn(120)
    assert interrupt(MODELS[name](), tmp_path, 120, step).num_timesteps < 120
    resumed = MODELS[name]()
    resumed.set_random_seed(99)  # nothing may come from the new process
    resumed.learn(120, SnapshotCallback(tmp_path, resume=True))
    assert th.equal(weights(resumed), weights(whole))
    assert [game["r"] for game in resumed.ep_info_buffer] == [game["r"] for game in whole.ep_info_buffer]


def test_a_resume_on_another_backend_says_so(tmp_path):
    interrupt(MODELS["torch"](), tmp_path, 40, 14)
    with pytest.warns(UserWarning, match="not exact: the backend was torch and is now native"):
        resumed = small_model(env=cartpole()).learn(40, SnapshotCallback(tmp_path, resume=True))
    assert resumed.backend_in_use == "native"


@pytest.mark.parametrize("how", ["snapshot", "zip, the rest", "zip, more than the rest"])
def test_epsilon_goes_on_down_the_same_line(how, tmp_path):
    build = partial(small_model, exploration_fraction=1, train_freq=5, gradient_steps=0)
    interrupt(build(env=cartpole()), tmp_path, 500, 250).save(tmp_path / "model")
    rates = {}
    watch = ConvertCallback(
        lambda local, _: rates.update({local["self"].num_timesteps - 1: local["self"].exploration_rate}) or True
    )
    if how == "snapshot":
        build(env=cartpole()).learn(500, [watch, SnapshotCallback(tmp_path, resume=True)])
    else:
        steps = 250 if how == "zip, the rest" else 500
        NDQN.load(tmp_path / "model", cartpole()).learn(steps, watch, reset_num_timesteps=False)
    assert (min(rates), rates[250], rates[400]) == pytest.approx((250, 0.525, 0.24))


@pytest.mark.parametrize(
    ("make_env", "reason"),
    [
        (lambda folder: VecNormalize(make_vec_env(NoiseEnv, monitor_dir=folder)), "NoiseEnv cannot save"),
        (lambda folder: make_vec_env("LunarLander-v3", monitor_dir=folder), "LunarLander cannot save"),
    ],
)
def test_an_inexact_resume_says_so_and_keeps_the_rest(make_env, reason, tmp_path):
    first = interrupt(small_model(env=make_env(tmp_path)), tmp_path, 200, 100)
    games = load_results(tmp_path)["r"].tolist()
    model = small_model(env=make_env(tmp_path))
    with pytest.warns(UserWarning, match=f"not exact: .*{reason}"):
        model.learn(200, [at_step(101, lambda: False), SnapshotCallback(tmp_path, resume=True)])
    th.testing.assert_close(model.policy.optimizer.state_dict()["state"], first.policy.optimizer.state_dict()["state"])
    assert np.array_equal(model.replay_buffer.observations[:100], first.replay_buffer.observations)
    assert load_results(tmp_path)["r"].tolist()[: len(games)] == games
    # No return runs from the old episode into the new one.
    assert model.replay_buffer.gather(np.array([99]), np.array([0])).discounts.item() == pytest.approx(0.99)
    if normalizer := model.get_vec_normalize_env():
        assert normalizer.obs_rms.count > 100


def two_snapshots(folder):
    small_model(env=cartpole()).learn(70, SnapshotCallback(folder, steps=20))
    return sorted(folder.glob("*.snapshot"))


@pytest.mark.parametrize("damage", [lambda data: data[:-30], lambda data: data[:900] + b"flip" + data[904:]])
def test_two_are_kept_and_a_damaged_newest_falls_back(damage, tmp_path, capsys):
    older, newest = two_snapshots(tmp_path)
    newest.write_bytes(damage(newest.read_bytes()))
    with pytest.warns(UserWarning, match=f"damaged. Falling back to {older.name}"):
        resumed = small_model(env=cartpole()).learn(70, SnapshotCallback(tmp_path, resume=True))
    assert "Resuming at step 40" in capsys.readouterr().out
    assert th.equal(weights(resumed), weights(small_model(env=cartpole()).learn(70)))


def test_what_cannot_be_resumed_is_refused_and_left_alone(tmp_path, monkeypatch):
    files = two_snapshots(tmp_path)
    with pytest.raises(FileExistsError, match="resume=True"):
        small_model().learn(70, SnapshotCallback(tmp_path))
    with pytest.raises(ValueError, match="another network or space"):
        small_model().learn(70, SnapshotCallback(tmp_path, resume=True))
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="Upgrade"):
        patch.setattr(migrations, "VERSION", 0)
        small_model().learn(70, SnapshotCallback(tmp_path, resume=True))
    for path in files:
        path.write_bytes(b"")
    with pytest.raises(ValueError, match="Every snapshot"):
        small_model().learn(70, SnapshotCallback(tmp_path, resume=True))
    assert sorted(tmp_path.glob("*.snapshot")) == files


def test_a_full_disk_costs_neither_the_run_nor_its_snapshots(tmp_path):
    files = two_snapshots(tmp_path)
    with pytest.warns(UserWarning, match="No snapshot was written"), files_limited_to(5000):
        model = small_model(env=cartpole()).learn(120, SnapshotCallback(tmp_path, steps=20, resume=True, verbose=0))
    assert model.num_timesteps == 120
    assert [path for path in sorted(tmp_path.iterdir()) if path.name != ".lock"] == files


def signalled(folder, number, **settings):
    send = at_step(5, lambda: signal.raise_signal(number) or True)
    return small_model(env=cartpole()).learn(12, [SnapshotCallback(folder, **settings), send])


@pytest.mark.parametrize(
    ("number", "error"), [(signal.SIGTERM, TrainingInterrupted), (signal.SIGINT, KeyboardInterrupt)]
)
def test_by_default_a_signal_writes_a_snapshot_and_then_ends_the_program_as_usual(number, error, tmp_path):
    usual = signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL
    before = signal.signal(number, usual)
    try:
        with pytest.raises(error):
            signalled(tmp_path, number)
        assert signal.getsignal(number) == usual
    finally:
        signal.signal(number, before)
    assert len(list(tmp_path.glob("*-step-8.snapshot"))) == 1


@pytest.mark.parametrize(("settings", "snapshots"), [({}, 1), ({"handle_signals": False}, 0)])
def test_the_programs_own_handler_keeps_the_last_word(settings, snapshots, tmp_path):
    heard = []
    before = signal.signal(signal.SIGTERM, lambda number, _: heard.append(number))
    try:
        model = signalled(tmp_path, signal.SIGTERM, **settings)
    finally:
        signal.signal(signal.SIGTERM, before)
    assert (heard, model.num_timesteps) == ([signal.SIGTERM], 12)
    assert len(list(tmp_path.glob("*-step-8.snapshot"))) == snapshots


class Annealing(BaseCallback):
    """Changes a setting, from state in a container and a global generator."""

    def _on_training_start(self):
        self.recent = deque([np.random.random()], maxlen=3)

    def _on_rollout_start(self):
        self.recent.append(np.random.random())
        self.model.gamma *= 1 - 0.01 * sum(self.recent)

    def _on_step(self):
        return True


class Averaging(gym.RewardWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.window = 0.0  # a name that Gymnasium's own envs use for their display

    def reward(self, reward):
        self.window += 0.1 * (reward - self.window)
        return self.window


def test_the_state_of_a_users_callback_and_wrapper_comes_back(tmp_path):
    def run(*first, last=None):
        model = small_model(env=cartpole(wrapper_class=Averaging))
        return model.learn(80, [*first, Annealing(), ConvertCallback(last)])

    whole = run()
    run(SnapshotCallback(tmp_path, steps=20), last=lambda local, _: local["self"].num_timesteps < 50)
    resumed = run(SnapshotCallback(tmp_path, resume=True))
    assert resumed.gamma == whole.gamma
    assert th.equal(weights(resumed), weights(whole))


def test_a_subclass_with_its_own_state_keeps_that_of_its_base(tmp_path):
    class Own(EvalCallback):
        def state_dict(self):
            return {}

        def load_state_dict(self, state):
            pass

    def best_after_a_run():
        evaluation = Own(make_vec_env(SavingEnv), eval_freq=8, n_eval_episodes=1, verbose=0)
        small_model(env=SavingEnv()).learn(14, [SnapshotCallback(tmp_path, steps=12, resume=True), evaluation])
        return evaluation.best_mean_reward

    assert best_after_a_run() == best_after_a_run() > -np.inf


def test_a_folder_serves_one_call_of_learn(tmp_path):
    snapshots = SnapshotCallback(tmp_path, resume=True)
    model = small_model().learn(8, snapshots)
    for callback in (snapshots, SnapshotCallback(tmp_path, resume=True)):
        with pytest.raises(ValueError, match="each call"):
            model.learn(8, callback, reset_num_timesteps=False)
    with pytest.raises(ValueError, match="would never run"):
        model.learn(8, EveryNTimesteps(4, SnapshotCallback(tmp_path)))


def test_what_cannot_be_pickled_is_left_out_and_the_rest_resumes(tmp_path):
    def run(last=None):
        model, callback = small_model(env=cartpole(), replay_buffer_class=ReplayBuffer, n_steps=1), Annealing()
        model.replay_buffer.lock = threading.Lock()
        callback.locks, callback.ring = defaultdict(partial(id, threading.Lock())), []
        callback.ring.append(callback.ring)
        model.learn(40, [SnapshotCallback(tmp_path, steps=20, resume=True), callback, ConvertCallback(last)])
        assert model.replay_buffer.lock.acquire()
        return weights(model)

    run(lambda local, _: local["self"].num_timesteps < 30)
    assert len(list(tmp_path.glob("*-step-20.snapshot"))) == 1
    whole = small_model(env=cartpole(), replay_buffer_class=ReplayBuffer, n_steps=1).learn(40, Annealing())
    assert th.equal(run(), weights(whole))


def test_a_run_that_can_get_no_snapshot_is_refused_at_its_start(tmp_path):
    model = small_model()
    with pytest.raises(OSError, match="too large"), files_limited_to(5000):
        model.learn(20, SnapshotCallback(tmp_path))
    model.policy.optimizer.param_groups[0]["note"] = object()
    with pytest.raises(ValueError, match="cannot be saved as a snapshot"):
        model.learn(20, SnapshotCallback(tmp_path))
    assert model.num_timesteps == 0


def test_a_signal_in_the_last_rollout_still_ends_the_program(tmp_path):
    assert interrupt(small_model(), tmp_path, 8, 7).num_timesteps == 8
    assert len(list(tmp_path.glob("*-step-8.snapshot"))) == 1


def test_another_runs_curves_in_the_same_folder_are_left_alone(tmp_path):
    def run(**kwargs):
        model = small_model(env=cartpole(), tensorboard_log=str(tmp_path / "tb"))
        return model.learn(60, log_interval=1, **kwargs)

    run(callback=SnapshotCallback(tmp_path))
    ours = set(tmp_path.glob("tb/*/*"))
    run(reset_num_timesteps=False)
    (other,) = set(tmp_path.glob("tb/NDQN_1/*")) - ours
    before = other.read_bytes()
    run(callback=[RawStatisticsCallback(), SnapshotCallback(tmp_path, resume=True)])  # it holds on to the output
    assert other.read_bytes() == before


def test_an_inexact_resume_keeps_a_better_model_from_after_the_snapshot(tmp_path):
    def run(*scores):
        games = make_vec_env(partial(ScriptedEnv, *[[0, (0, score, True, False)] for score in scores for _ in "ab"]))
        evaluation = EvalCallback(games, None, None, 1, 10, str(tmp_path), str(tmp_path))
        model = small_model(env=ScriptedEnv([0, (0, 0, True, False)]))
        model.learn(28, [SnapshotCallback(tmp_path, steps=16, resume=True), evaluation])
        return (tmp_path / "best_model.zip").read_bytes()

    best = run(10, 19)
    with pytest.warns(UserWarning, match="not exact"):
        assert run(12) == best
    assert np.load(tmp_path / "evaluations.npz")["results"].tolist() == [[10], [12]]


@pytest.mark.parametrize("parallel", [False, True])
def test_a_resumed_run_logs_the_same_losses(parallel, tmp_path):
    th.set_num_threads(1 + parallel)

    def run(folder, *first):
        model = small_model(env=make_vec_env(SavingEnv, 8), parallel=parallel)
        model.learn(256, [*first, EpisodeLog(folder / "log.csv")], log_interval=16)
        return [row["loss"] for row in csv.DictReader((folder / "log.csv").read_text().splitlines())]

    whole = run(tmp_path / "whole")
    run(tmp_path, SnapshotCallback(tmp_path, steps=160))
    assert run(tmp_path, SnapshotCallback(tmp_path, resume=True)) == whole
    assert whole[-1]


def test_a_resume_on_another_device_says_so(tmp_path):
    small_model(env=cartpole()).learn(4, SnapshotCallback(tmp_path))
    folder = snapshot_folder.SnapshotFolder(tmp_path)
    _, content = folder.read_newest()
    content["platform"]["the device"] = "cuda"
    folder.write(0, content, keep=1)
    with pytest.warns(UserWarning, match="not exact: the device was cuda and is now cpu"):
        small_model(env=cartpole(), device="cpu").learn(4, SnapshotCallback(tmp_path, resume=True))


def test_another_version_of_ale_matters_only_to_atari(tmp_path, monkeypatch):
    def run(name):
        env = cartpole() if name == "pole" else make_vec_env(PONG, env_kwargs={"obs_type": "ram"})
        small_model(env=env).learn(4, SnapshotCallback(tmp_path / name, resume=True))

    run("pole"), run("pong")
    monkeypatch.setattr(ale_py, "__version__", "9.9")
    run("pole")
    with pytest.warns(UserWarning, match=r"not exact: .*ale-py was .* and is now 9\.9"):
        run("pong")


def test_a_closed_terminal_stops_the_run_with_a_snapshot_unless_under_nohup(tmp_path):
    before = signal.signal(signal.SIGHUP, lambda *_: None)
    try:
        interrupt(small_model(), tmp_path / "terminal", 40, 7, signal.SIGHUP)
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        hang_up = at_step(7, lambda: signal.raise_signal(signal.SIGHUP) or True)
        model = small_model().learn(12, [hang_up, SnapshotCallback(tmp_path / "nohup", handle_signals=True)])
    finally:
        signal.signal(signal.SIGHUP, before)
    assert (len(list(tmp_path.glob("terminal/*-step-8.snapshot"))), model.num_timesteps) == (1, 12)


def test_a_game_that_scored_nan_does_not_end_the_resumed_run(tmp_path):
    def run(*scores):
        model = small_model(env=ScriptedEnv(*([0, (0, score, True, False)] for score in scores)))
        return model.learn(12, [SnapshotCallback(tmp_path, resume=True), StopAtMean(games=3)])

    with pytest.raises(ValueError, match="NaN") as caught:
        run(1, 1, 1, 1, 1, np.nan)
    assert "starts at step 6" in caught.value.__notes__[0]
    with pytest.warns(UserWarning, match="the env failed"):
        model = run(1)
    assert model.num_timesteps == 12 and {game["r"] for game in model.ep_info_buffer} == {1}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", None])
def test_a_monitor_file_that_was_resaved_or_deleted_stays_readable(encoding, tmp_path, recwarn):
    def resave():
        path = tmp_path / "0.monitor.csv"
        text = path.read_text()
        path.unlink()
        return not encoding or path.write_text(text.rstrip(), encoding) > 0

    def run(*others):
        model = small_model(env=make_vec_env(SavingEnv, monitor_dir=tmp_path))
        model.learn(28, [SnapshotCallback(tmp_path, steps=16, resume=True), *others])

    run(at_step(15, resave))
    run()
    assert load_results(tmp_path)["l"].tolist() == [7] * (4 if encoding == "utf-8-sig" else 2)
    is_told = any("0.monitor.csv.old" in str(warning.message) for warning in recwarn)
    assert is_told == (tmp_path / "0.monitor.csv.old").exists() == (encoding == "utf-16")


def test_ctrl_c_that_also_ends_the_envs_workers_stays_a_keyboard_interrupt(tmp_path):
    class Interrupted(SavingEnv):
        def step(self, action):
            if self.steps == 5:
                signal.raise_signal(signal.SIGINT)
                raise BrokenPipeError
            return super().step(action)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        small_model(env=Interrupted()).learn(12, SnapshotCallback(tmp_path))
    assert len(list(tmp_path.glob("*-step-5.snapshot"))) == 1
