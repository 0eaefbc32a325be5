import os
import resource
import signal
import threading
import time
from contextlib import contextmanager

import pytest
import torch as th

from sb3_ndqn import NDQN
from sb3_ndqn.learning.metrics import DivergenceError
from tests.helpers import ScriptedEnv, small_model, weights

SAVERS = {"save": "file.zip", "save_replay_buffer": "file.pkl", "save_weights": "file.safetensors"}


@contextmanager
def files_limited_to(size):
    """Writing past `size` fails, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("method", SAVERS)
def test_a_full_disk_leaves_the_old_file(method, tmp_path):
    model, path = small_model().learn(20), tmp_path / SAVERS[method]
    getattr(model, method)(tmp_path / "file")
    old = path.read_bytes()
    model.learn(20)
    with pytest.raises((OSError, RuntimeError)), files_limited_to(500):
        getattr(model, method)(path)
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (old, [path])


@pytest.mark.parametrize("method", SAVERS)
def test_a_dotted_name_that_is_a_folder_gets_the_suffix(method, tmp_path):
    (tmp_path / "file0.5").mkdir()
    getattr(small_model(), method)(tmp_path / "file0.5")
    assert (tmp_path / SAVERS[method].replace("file", "file0.5")).is_file()


def test_a_full_disk_is_reported_with_the_files_name(tmp_path):
    model = small_model().learn(8)
    with pytest.raises(OSError, match=r"replay\.pkl"), files_limited_to(500):
        model.save_replay_buffer(tmp_path / "replay")


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "replay.pkl")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        small_model().save_replay_buffer(pipe)
        assert (pipe.is_fifo(), reader.read(2)) == (True, b"PK")


def test_a_file_that_windows_holds_open_is_waited_for_and_then_named(tmp_path, monkeypatch):
    model, replace, refusals = small_model(), os.replace, 2

    def replace_unless_open(*paths):
        nonlocal refusals
        if (refusals := refusals - 1) >= 0:
            raise PermissionError(13, "Access is denied")
        replace(*paths)

    monkeypatch.setattr(os, "replace", replace_unless_open)
    monkeypatch.setattr(time, "sleep", lambda _: None)
    model.save(tmp_path / "model")
    refusals = 99
    with pytest.raises(PermissionError, match=r"Close any program that has it open.*model\.zip"):
        model.save(tmp_path / "model")
    assert [path.name for path in tmp_path.iterdir()] == ["model.zip"]


def test_an_unpicklable_attribute_leaves_the_old_file(tmp_path):
    model = small_model()
    model.save(tmp_path / "model")
    model.lock = threading.Lock()
    with pytest.raises(TypeError, match="pickle"):
        model.save(tmp_path / "model")
    assert th.equal(weights(NDQN.load(tmp_path / "model")), weights(model))


@pytest.mark.filterwarnings("ignore:.*multi-threaded")
def test_a_kill_during_a_save_leaves_a_whole_file(tmp_path):
    model = small_model()
    model.save(tmp_path / "model")
    for delay in range(10):
        if (child := os.fork()) == 0:
            try:
                while True:
                    model.save(tmp_path / "model")
            finally:
                os._exit(1)
        time.sleep(0.05 + 0.003 * delay)
        os.kill(child, signal.SIGKILL)
        assert os.waitpid(child, 0)[1] == signal.SIGKILL
        assert th.equal(weights(NDQN.load(tmp_path / "model")), weights(model))


@pytest.mark.parametrize("parallel", [False, True])
def test_an_infinite_loss_stops_the_run_and_cannot_replace_a_checkpoint(parallel, tmp_path):
    th.set_num_threads(2)
    model = small_model(env=ScriptedEnv([0, (0, 1e30, True, False)]), loss="mse", parallel=parallel)
    model.save(tmp_path / "model")
    with pytest.raises(DivergenceError, match="the loss is"):
        model.learn(1000)
    assert model.num_timesteps <= 16
    with pytest.raises(DivergenceError):
        model.save(tmp_path / "model")
    assert NDQN.load(tmp_path / "model").num_timesteps == 0
