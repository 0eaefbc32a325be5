"""What a Zoo run leaves behind when a signal comes, or its env or its disk fails."""

import csv
import errno
import os
import pickle
import shlex
import signal
import sys
from contextlib import ExitStack
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.classic_control import CartPoleEnv
from gymnasium.envs.registration import EnvSpec
from stable_baselines3.common.monitor import load_results

from sb3_ndqn import NDQN, resume
from tests.helpers import enjoy
from tests.persistence.test_atomic import files_limited_to

POLE, DOTTED = "Pole-v0", "Pole0.5-v0"
ENTRY = "default: {policy: MlpPolicy, n_timesteps: 80, learning_starts: 20, policy_kwargs: 'dict(net_arch=[8])'}"


class Pole(CartPoleEnv):
    """At a step in `events`, its outcome goes through that function."""

    events, steps = {}, 0

    def step(self, action):
        self.steps += 1
        return self.events.pop(self.steps, lambda *outcome: outcome)(*super().step(action))

    def state_dict(self):
        return {"state": self.state, "steps": self.steps, "steps_beyond_terminated": self.steps_beyond_terminated}

    def load_state_dict(self, state):
        vars(self).update(state)


def crash(*_):
    raise RuntimeError("The simulator is gone.")


FAILURES = {
    "raises": (crash, 49),
    "NaN observation": (lambda obs, *rest: (obs * np.nan, *rest), 50),
    "NaN reward": (lambda obs, _, *rest: (obs, np.nan, *rest), 50),
}


@pytest.fixture
def train(zoo, monkeypatch):
    """Returns the run's folder."""
    monkeypatch.setattr(Pole, "events", {})
    for env in (POLE, DOTTED):
        monkeypatch.setitem(gym.registry, env, EnvSpec(env, f"{__name__}:Pole", max_episode_steps=5))
    Path("own.yml").write_text(ENTRY)
    return lambda *arguments, env=POLE: zoo("-conf", "own.yml", *arguments, env=env) / f"{env}_1"


@pytest.fixture
def run(tmp_path):
    return tmp_path / "logs/ndqn" / f"{POLE}_1"


def test_an_env_id_with_a_dot_is_saved_watched_and_trained_further(train):
    flags = ["--save-replay-buffer", "--save-freq", 40, "--eval-freq", 40, "-params", "normalize:True"]
    run = train(*flags, env=DOTTED)
    for name in (f"{DOTTED}.zip", "best_model.zip", "rl_model_40_steps.zip", f"{DOTTED}/vecnormalize.pkl"):
        assert (run / name).is_file()
    assert f"{DOTTED}.zip" in enjoy("--algo", "ndqn", "--env", DOTTED, "-f", "logs", "-n", 5)
    train("-i", run / f"{DOTTED}.zip", "-n", 8, *flags, env=DOTTED)
    model = NDQN.load(run.with_name(f"{DOTTED}_2") / DOTTED)
    assert (model.num_timesteps, model._n_updates) == (88, 17)


@pytest.mark.parametrize("failure", FAILURES)
def test_a_failing_env_costs_no_step(train, run, failure, capsys):
    Pole.events[50], step = FAILURES[failure]
    with pytest.raises((RuntimeError, ValueError), match=r"simulator|NaN"):
        train("--save-replay-buffer", "-params", "normalize:True")
    assert capsys.readouterr().out.endswith(f"To go on from step {step}, run:\n  ndqn resume {run}\n")
    assert NDQN.load(run / POLE).num_timesteps == step
    normalizer = pickle.loads((run / POLE / "vecnormalize.pkl").read_bytes())
    assert np.isfinite([*normalizer.obs_rms.mean, normalizer.ret_rms.var]).all() and normalizer.obs_rms.count > 49

    with pytest.warns(UserWarning, match=f"not exact: the env failed .* at step {step}"):
        resume(run)
    assert f"Resuming at step {step}" in capsys.readouterr().out
    model = NDQN.load(run / POLE)
    model.load_replay_buffer(run / "replay_buffer.pkl")
    assert (model.num_timesteps, model._n_updates, model.train_freq.frequency) == (80, 15, 4)
    assert model.replay_buffer.size() == 80 - (step - 49)  # all but the NaN
    assert pickle.loads((run / POLE / "vecnormalize.pkl").read_bytes()).obs_rms.count > 79
    steps = [int(row["step"]) for row in csv.DictReader((run / "episodes.csv").read_text().splitlines())]
    assert steps == [*range(5, step + 1, 5), *range(step + 5, model.num_timesteps + 1, 5)]
    assert len(load_results(run)) == len(steps)


def test_without_snapshots_a_failing_env_leaves_the_model_and_the_replay(train, run, capsys):
    Pole.events[49] = crash
    with pytest.raises(RuntimeError, match="simulator"):
        train("-params", "snapshots:False")
    train("--save-replay-buffer", *shlex.split(capsys.readouterr().out.splitlines()[-1]))
    model = NDQN.load(run.with_name(f"{POLE}_2") / POLE)
    model.load_replay_buffer(run.with_name(f"{POLE}_2") / "replay_buffer.pkl")
    assert (model.num_timesteps, model.replay_buffer.size()) == (80, 80)


@pytest.fixture
def send():
    """Sends this process a signal. One that the run leaves unhandled fails the test, and does not end pytest."""

    def unhandled(*_):
        pytest.fail("The signal would have killed the run.")

    previous = {number: signal.signal(number, unhandled) for number in (signal.SIGTERM, signal.SIGINT)}
    yield signal.raise_signal
    for number, handler in previous.items():
        assert signal.signal(number, handler) is unhandled


@pytest.mark.parametrize(
    ("number", "step", "saved"), [(signal.SIGTERM, 30, 32), (signal.SIGINT, 30, 32), (signal.SIGTERM, 79, 80)]
)
def test_without_snapshots_a_signal_leaves_the_model_and_the_replay(train, run, send, capsys, number, step, saved):
    Pole.events[step] = lambda *outcome: send(number) or outcome
    with pytest.raises(SystemExit) as stop:
        train("-params", "snapshots:False")
    assert stop.value.code == 128 + number
    assert capsys.readouterr().out.endswith(f"  -i {run / POLE}.zip -n {max(80 - saved, 1)}\n")
    model = NDQN.load(run / POLE)
    model.load_replay_buffer(run / "replay_buffer.pkl")
    assert (model.num_timesteps, model.replay_buffer.size()) == (saved, saved)


@pytest.mark.parametrize(("events", "saved"), [([], 80), ([30], 32)], ids=["at the end", "after a first signal"])
def test_a_signal_waits_until_the_model_is_saved(train, run, send, monkeypatch, events, saved):
    save = NDQN.save
    monkeypatch.setattr(NDQN, "save", lambda *args: send(signal.SIGTERM) or save(*args))
    Pole.events |= dict.fromkeys(events, lambda *outcome: send(signal.SIGTERM) or outcome)
    with pytest.raises(SystemExit, match="143"):
        train("-params", "snapshots:False")
    assert NDQN.load(run / POLE).num_timesteps == saved


def test_a_diverged_run_names_the_step_of_its_last_snapshot(train, run, capsys):
    Pole.events[30] = lambda obs, _, *rest: (obs, 1e30, *rest)
    with pytest.raises(ValueError, match="diverged"):
        train("-params", "loss:'mse'", "batch_size:256", "snapshots:{'steps': 24}")
    assert "To go on from step 24, run:" in capsys.readouterr().out
    assert not (run / f"{POLE}.zip").exists()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")  # TensorBoard's
def test_a_full_disk_stops_only_the_final_save_which_gives_the_command(train, run, capsys):
    with ExitStack() as full, pytest.warns(UserWarning) as caught, pytest.raises((OSError, RuntimeError)):
        Pole.events[50] = lambda *outcome: full.enter_context(files_limited_to(1)) or outcome
        train("-tb", "tb", "--log-interval", 1, "-params", "snapshots:{'steps': 20}")
    for log in ("episodes.csv", "monitor.csv", "TensorBoardOutputFormat"):
        assert any(f"{log} could not be written" in str(warning.message) for warning in caught)
    assert capsys.readouterr().out.endswith(f"at step 80. To go on from step 40, run:\n  ndqn resume {run}\n")
    resume(run)
    assert (NDQN.load(run / POLE).num_timesteps, len(load_results(run))) == (80, 16)


def test_a_terminal_that_has_gone_costs_nothing(train, monkeypatch):
    class Terminal:
        is_open = True

        def write(self, _):
            if not self.is_open:
                raise OSError(errno.EIO, os.strerror(errno.EIO))

        def flush(self):
            pass

    monkeypatch.setattr(sys, "stdout", Terminal())
    Pole.events[50] = lambda *outcome: setattr(Terminal, "is_open", False) or outcome
    with pytest.warns(UserWarning, match="could not be written"):
        assert NDQN.load(train() / POLE).num_timesteps == 80


def on_a_full_disk(write):
    def write_little(*args, **kwargs):
        with files_limited_to(10):
            write(*args, **kwargs)
            for file in args:
                getattr(file, "flush", int)()

    return write_little


@pytest.mark.parametrize("params", ["gamma:0.9", "stop_when_solved:{'score': 9}"])
def test_evaluations_stay_whole_and_their_failure_only_warns(train, params, monkeypatch):
    Pole.events[50] = lambda *outcome: monkeypatch.setattr(np, "savez", on_a_full_disk(np.savez)) or outcome
    with pytest.warns(UserWarning, match=r"evaluations\.npz could not be written"):
        run = train("--eval-freq", 40, "-params", params)
    assert np.load(run / "evaluations.npz")["timesteps"].tolist() == [40]


@pytest.mark.parametrize("first_save", [[], ["--eval-freq", 40]], ids=["final", "best"])
def test_normalisation_statistics_are_whole_or_absent(train, run, first_save, monkeypatch):
    monkeypatch.setattr(pickle, "dump", on_a_full_disk(pickle.dump))
    with pytest.raises(OSError):
        train(*first_save, "-params", "normalize:True")
    assert not list(run.glob("*/*vecnormalize*"))


def test_the_resume_command_needs_no_single_quotes(train, tmp_path, capsys):
    Pole.events[2] = crash
    with pytest.raises(RuntimeError):
        train("-f", "Ann's runs")
    assert capsys.readouterr().out.splitlines()[-1] == f'''  ndqn resume "{tmp_path}/Ann's runs/ndqn/{POLE}_1"'''


@pytest.mark.parametrize(
    ("params", "evaluated"),
    [([], [25_008]), (["eval_freq:25_000"], [25_000, 25_008]), (["--eval-freq", 25_000], [25_000, 25_008])],
)
def test_an_eval_freq_is_obeyed_even_if_it_equals_the_zoos_default(train, params, evaluated, monkeypatch):
    def skip_ahead(self, *args, **kwargs):
        total, callback = set_up(self, *args, **kwargs)
        for each in callback.callbacks:
            each.n_calls = self.num_timesteps = 24_992
        return total, callback

    set_up = NDQN._setup_learn
    monkeypatch.setattr(NDQN, "_setup_learn", skip_ahead)
    run = train("-n", 25_008, "-params", "stop_when_solved:{'score': 9, 'start_at': 9}", *params)
    assert np.load(run / "evaluations.npz")["timesteps"].tolist() == evaluated
