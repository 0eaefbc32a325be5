import os
import re
import shlex
import signal
import subprocess
import sys
import warnings
from contextlib import chdir, redirect_stdout
from io import StringIO
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch as th
from click.testing import CliRunner
from rl_zoo3.train import train
from stable_baselines3.common.monitor import get_monitor_files
from stable_baselines3.common.utils import set_random_seed
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from sb3_ndqn import NDQN, resume
from sb3_ndqn.cli import main
from sb3_ndqn.persistence.snapshot_folder import SnapshotFolder
from tests.helpers import PONG, ndqn, python, weights

SIGNALLER = """\
import os
from stable_baselines3.common.callbacks import BaseCallback

class Signaller(BaseCallback):
    def _on_step(self):
        if "SIGNAL" in os.environ and self.num_timesteps == 150:
            os.kill(int(os.environ["SIGNAL_TARGET"]), int(os.environ["SIGNAL"]))  # 0 is the whole process group
        return True
"""
ENTRIES = """\
default: &default
  policy: MlpPolicy
  n_timesteps: 240
  learning_starts: 20
  batch_size: 8
  learning_rate: lin_0.001
  target_update_interval: 50
  exploration_fraction: 0.9
  snapshots: {steps: 60}
  callback: signaller.Signaller
atari:
  <<: *default
  policy: CnnPolicy
  torso: compact
  downscale: 2
  frame_stack: 4
  env_wrapper: [stable_baselines3.common.atari_wrappers.AtariWrapper]
"""


def record(logs, env):
    """All that a run leaves behind, but for its times."""
    run = logs / "ndqn" / f"{env}_1"
    (curves,) = (logs / "tb" / env).iterdir()
    events = EventAccumulator(str(curves), purge_orphaned_data=False).Reload()
    return {
        "weights": [weights(NDQN.load(run / name)).numpy().tobytes() for name in (env, "best_model")],
        "games": [
            [row.split(",")[:2] for row in Path(file).read_text().splitlines()[1:]]
            for file in sorted(get_monitor_files(run))
        ],
        "evaluations": {key: values.tolist() for key, values in np.load(run / "evaluations.npz").items()},
        "curves": {
            tag: [(point.step, point.value) for point in events.Scalars(tag)]
            for tag in events.Tags()["scalars"]
            if not tag.startswith("time/")
        },
    }


SHORT_GAMES = ["--env-kwargs", "max_num_frames_per_episode:350"]


def stop_in_a_new_process(arguments, number):
    """The signal goes to the env workers too, as from a terminal or a scheduler. Returns the status and the output."""
    stopped = subprocess.run(
        [sys.executable, "-m", "rl_zoo3.train", *arguments],
        env=os.environ | {"SIGNAL": str(int(number)), "SIGNAL_TARGET": "0"},
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
        timeout=200,
    )
    return stopped.returncode, stopped.stdout


def stop_here(arguments, number):
    with (
        patch.dict(os.environ, SIGNAL=str(int(number)), SIGNAL_TARGET=str(os.getpid())),
        patch.object(sys, "argv", ["train", *arguments]),
        redirect_stdout(StringIO()) as output,
        pytest.raises(SystemExit) as stop,
    ):
        train()
    return stop.value.code, output.getvalue()


def resume_in_a_new_process(run):
    resumed = python(Path(sys.executable).with_name("ndqn"), "resume", run, cwd="/")
    return resumed.stdout + resumed.stderr


def resume_here(run):
    set_random_seed(999)  # as a new process shares no generator with the stopped one
    with chdir("/"), warnings.catch_warnings(record=True, action="always") as told:
        return ndqn("resume", run) + " ".join(str(warning.message) for warning in told)


@pytest.mark.parametrize(
    ("env", "n_envs", "extra", "number", "stop", "go_on"),
    [
        ("CartPole-v1", 1, ["normalize:True"], signal.SIGTERM, stop_here, resume_here),
        ("CartPole-v1", 3, [], signal.SIGKILL, stop_in_a_new_process, resume_in_a_new_process),
        ("CartPole-v1", 2, ["--vec-env", "subproc"], signal.SIGHUP, stop_in_a_new_process, resume_here),
        (PONG, 1, SHORT_GAMES, signal.SIGKILL, stop_in_a_new_process, resume_here),
        (PONG, 2, SHORT_GAMES, signal.SIGINT, stop_here, resume_here),
    ],
)
def test_a_run_resumed_after_a_signal_equals_the_uninterrupted_one(
    zoo, env, n_envs, extra, number, stop, go_on, tmp_path, monkeypatch
):
    Path("signaller.py").write_text(SIGNALLER)
    Path("own.yml").write_text(ENTRIES)
    monkeypatch.syspath_prepend(tmp_path)
    settings = ["-conf", "own.yml", "--eval-freq", "72", "--log-interval", "1", "-params", f"n_envs:{n_envs}", *extra]
    zoo("-tb", "logs/tb", *settings, env=env)

    status, output = stop([*sys.argv[1:], "-f", "cut", "-tb", "cut/tb"], number)
    run = tmp_path / "cut/ndqn" / f"{env}_1"
    if number == signal.SIGKILL:
        assert status == -number
    else:
        assert status == 128 + number
        assert shlex.split(output.splitlines()[-1]) == ["ndqn", "resume", str(run)]
        assert 150 <= NDQN.load(run / env).num_timesteps <= 160

    Path("own.yml").unlink()  # the run has its own settings
    output = go_on(run)
    assert 120 <= int(re.search(r"Resuming at step (\d+)", output)[1]) <= 160
    assert "not exact" not in output
    assert record(tmp_path / "cut", env) == record(tmp_path / "logs", env)


def test_a_finished_run_is_left_alone_and_a_busy_one_is_refused(zoo, capsys):
    run = zoo("-n", 1100) / "CartPole-v1_1"
    files = {path: path.read_bytes() for path in run.glob("*.*")}
    resume(run)
    assert "already finished" in capsys.readouterr().out
    (run / "snapshots/finished").unlink()
    with SnapshotFolder(run / "snapshots").locked():
        result = CliRunner().invoke(main, ["resume", str(run)])
    assert (result.exit_code, "Error: Another process is training" in result.output) == (1, True)
    assert {path: path.read_bytes() for path in run.glob("*.*")} == files


def test_a_moved_run_resumes_where_it_now_is(zoo, tmp_path):
    run = (zoo("-n", 1100) / "CartPole-v1_1").rename(tmp_path / "moved")
    expected = weights(NDQN.load(run / "CartPole-v1"))
    for name in ("snapshots/finished", "CartPole-v1.zip"):
        (run / name).unlink()
    resume(run)
    assert th.equal(weights(NDQN.load(run / "CartPole-v1")), expected)


def test_a_folder_without_a_run_gets_one_line(tmp_path):
    result = CliRunner().invoke(main, ["resume", str(tmp_path)])
    assert (result.exit_code, len(result.output.splitlines())) == (1, 1)
    assert "not the folder of an ndqn run" in result.output


@pytest.mark.parametrize(("flags", "updates"), [(["--save-replay-buffer"], 25), ([], 23)])
def test_continuing_from_a_zip_keeps_the_count_and_the_schedule(zoo, flags, updates):
    Path("own.yml").write_text(
        "default: {policy: MlpPolicy, n_timesteps: 200, learning_starts: 160, exploration_fraction: 2.5}"
    )
    logs = zoo("-conf", "own.yml", *flags)
    zoo("-conf", "own.yml", "-n", 100, "-i", logs / "CartPole-v1_1/CartPole-v1.zip")
    model = NDQN.load(logs / "CartPole-v1_2/CartPole-v1")
    assert (model.num_timesteps, model._n_updates) == (300, 10 + updates)
    assert model.exploration_rate == pytest.approx(1 - 0.95 * 300 / 500)


def test_a_continued_run_resumes_without_the_zip_that_it_began_with(zoo):
    Path("own.yml").write_text("default: {policy: MlpPolicy, n_timesteps: 200, snapshots: {steps: 60}}")
    logs = zoo("-conf", "own.yml")
    zoo("-conf", "own.yml", "-n", 100, "-i", logs / "CartPole-v1_1/CartPole-v1.zip")
    run = logs / "CartPole-v1_2"
    expected = weights(NDQN.load(run / "CartPole-v1"))
    for path in (logs / "CartPole-v1_1/CartPole-v1.zip", run / "snapshots/finished", run / "CartPole-v1.zip"):
        path.unlink()
    resume(run)
    assert th.equal(weights(NDQN.load(run / "CartPole-v1")), expected)


def test_the_death_of_one_env_worker_ends_the_run_with_the_command_to_resume(tmp_path):
    kill = "import os; os.kill(self.training_env.processes[0].pid, 9); return True"
    (tmp_path / "signaller.py").write_text(SIGNALLER[: SIGNALLER.index("if ")] + kill)
    (tmp_path / "own.yml").write_text(ENTRIES)
    flags = ["--algo", "ndqn", "-conf", "own.yml", "--vec-env", "subproc", "--eval-freq", -1, "-params", "n_envs:2"]
    result = python("-m", "rl_zoo3.train", *flags, cwd=tmp_path, check=False)
    assert (result.returncode, "ndqn resume" in result.stdout) == (1, True)
    assert "To go on from step 2," in result.stdout
