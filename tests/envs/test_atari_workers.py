import copy
import os
import pickle
import signal
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch as th

from sb3_ndqn import NDQN
from sb3_ndqn.envs import NativeAtariVecEnv
from sb3_ndqn.envs.atari import pool
from sb3_ndqn.envs.source import EnvFailedError
from tests.envs.test_native_atari import BREAKOUT, games, lasting, play
from tests.helpers import PONG

pytestmark = pytest.mark.skipif(os.name != "posix", reason="There are no workers on Windows.")
NO_KERNELS = {"screen_size": 10, "noop_max": 2}  # so that a worker starts without Numba


def worker_of(env):
    return env._games.workers[-1].process


def test_games_and_states_are_the_same_with_workers(tmp_path):
    alone, shared = (
        NativeAtariVecEnv(BREAKOUT, 3, 1, tmp_path / str(workers), frame_stack=4, workers=workers, **lasting(200))
        for workers in (0, 1)
    )
    np.testing.assert_equal(shared.reset(), alone.reset())
    np.testing.assert_equal(play(shared, 60), play(alone, 60))
    assert games(tmp_path / "0") == games(tmp_path / "1") != []
    for saved, loaded in ((alone, shared), (shared, alone)):
        play(saved, 7)
        loaded.load_state_dict(saved.state_dict())
        np.testing.assert_equal(play(loaded, 40), play(saved, 40))
    if (libraries := Path(f"/proc/{worker_of(shared).pid}/maps")).exists():
        assert "libtorch" not in libraries.read_text()
    shared.close()
    assert worker_of(shared).returncode is not None


@pytest.mark.parametrize(
    ("n_envs", "cores", "workers", "parallel_batch", "sizes"),
    [
        (8, 1, None, 64, [8]),
        (1, 8, None, 0, [1]),
        (8, 2, None, 0, [4, 4]),
        (8, 6, None, 0, [2, 2, 2, 2]),
        (5, 2, None, 0, [2, 3]),
        (8, 8, 0, 0, [8]),
        (3, 1, 9, 0, [1, 1, 1]),
        (8, 2, None, 64, [6, 2]),
        (8, 2, None, 4096, [7, 1]),
        (4, 16, None, 64, [1, 1, 1, 1]),
    ],
)
def test_each_core_that_helps_gets_a_share(n_envs, cores, workers, parallel_batch, sizes, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
    th.set_num_threads(cores)
    shares = pool.share_out(n_envs, workers, parallel_batch)
    assert list(map(len, shares)) == sizes
    assert [env for share in shares for env in share] == list(range(n_envs))


def test_a_worker_outlives_errors_and_signals_but_not_the_main_process():
    env = NativeAtariVecEnv(PONG, 2, workers=1, **NO_KERNELS)
    with pytest.raises(RuntimeError, match="Call reset"):
        play(env, 1)
    env.reset()
    state = env.state_dict()
    expected = play(env, 3)
    broken = copy.deepcopy(state)
    broken["games"][1]["emulator"]["start"]["version"] = "0.1"
    with pytest.raises(ValueError, match=r"ale-py was 0\.1"):
        env.load_state_dict(broken)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        worker_of(env).send_signal(number)
    env.step_async(np.ones(2, int))  # and no one waits for it, as after Ctrl-C
    env.load_state_dict(state)
    np.testing.assert_equal(play(env, 3), expected)
    for end in (env._games.workers[0]._replies, env._games.workers[0]._socket):
        end.close()  # all that the system does for a process that is killed
    assert worker_of(env).wait(timeout=60) == 0


def test_after_ctrl_c_within_a_step_the_games_of_all_processes_begin_anew(monkeypatch):
    env = NativeAtariVecEnv(PONG, 2, workers=1, **NO_KERNELS | {"noop_max": 0})
    model = NDQN("MlpPolicy", env, learning_starts=100, buffer_size=100, backend="torch").learn(8)
    with monkeypatch.context() as patches, pytest.raises(KeyboardInterrupt):
        patches.setattr(env._games, "answers", lambda: signal.default_int_handler(signal.SIGINT, None))
        model.learn(8, reset_num_timesteps=False)
    model.learn(8, reset_num_timesteps=False)
    own, workers = (info["episode_frame_number"] for info in env.step(np.zeros(2, int))[3])
    assert own == workers


def test_a_copy_has_its_own_worker_which_ends_with_it():
    env = NativeAtariVecEnv(PONG, 2, workers=1, **NO_KERNELS)
    copied = pickle.loads(pickle.dumps(env))
    process = worker_of(copied)
    del copied
    assert not psutil.pid_exists(process.pid)
    assert worker_of(env).poll() is None


def test_a_dead_worker_ends_the_run_with_a_saved_model(zoo, monkeypatch):
    step_async = NativeAtariVecEnv.step_async

    def kill_and_step(env, actions):
        worker_of(env).kill()
        step_async(env, actions)

    monkeypatch.setattr(NativeAtariVecEnv, "step_async", kill_and_step)
    with pytest.raises(EnvFailedError, match=r"envs \[1\] was ended by signal 9"):
        zoo("-params", "n_envs:2", "atari_workers:1", "stop_when_solved:None", "--eval-freq", "-1", env=PONG)
    NDQN.load(f"logs/ndqn/{PONG}_1/{PONG}.zip")


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="Only Linux lets a program choose its cores.")
def test_workers_leave_a_core_to_the_main_process_which_keeps_all():
    allowed = sorted(os.sched_getaffinity(0))
    env = NativeAtariVecEnv(PONG, 2, workers=1, **NO_KERNELS)
    assert sorted(os.sched_getaffinity(worker_of(env).pid)) == (allowed[1:] or allowed)
    assert sorted(os.sched_getaffinity(0)) == allowed
    env.close()
