import io
import platform

import gymnasium as gym
import numpy as np
import pytest
from ale_py import ALEInterface, AtariEnv
from stable_baselines3.common.atari_wrappers import AtariWrapper
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import load_results
from stable_baselines3.common.vec_env import VecFrameStack, VecTransposeImage

from sb3_ndqn.envs import NativeAtariVecEnv
from sb3_ndqn.envs.adapters.episode_cap import cap_inside
from sb3_ndqn.envs.atari import emulator, screens
from sb3_ndqn.envs.state.vec_state import EnvState
from sb3_ndqn.persistence.archive import read_archive, write_archive
from tests.helpers import PONG

BREAKOUT = "BreakoutNoFrameskip-v4"


def lasting(frames):
    return {"env_kwargs": {"max_num_frames_per_episode": frames}}


def wrapped(env_id, n_envs, seed, folder, env_kwargs=None, episode_cap=None, **wrapper_kwargs):
    def wrap(env):
        return AtariWrapper(cap_inside(env, episode_cap), **wrapper_kwargs)

    env = make_vec_env(env_id, n_envs, seed, 0, str(folder), wrap, (env_kwargs or {}) | {"frameskip": 1})
    return VecTransposeImage(VecFrameStack(env, 4))


def play(env, steps):
    """Everything that random actions lead to, but the clock."""
    played = []
    for actions in np.random.default_rng(0).integers(env.action_space.n, size=(steps, env.num_envs)):
        obs, rewards, dones, infos = env.step(actions)
        for info in infos:
            info.get("episode", {}).pop("t", None)
        played.append({"obs": obs.copy(), "rewards": rewards, "dones": dones, "infos": list(infos)})
    return played


def games(folder):
    return sorted(load_results(folder)[["r", "l"]].values.tolist())


@pytest.mark.parametrize(
    ("env_id", "n_envs", "steps", "settings"),
    [
        (BREAKOUT, 2, 220, {}),
        (BREAKOUT, 1, 120, {"terminal_on_life_loss": False, "action_repeat_probability": 0.3} | lasting(301)),
        ("SpaceInvadersNoFrameskip-v4", 1, 150, {"clip_reward": False, "episode_cap": {"score": 15}, "noop_max": 0}),
        ("ALE/Pong-v5", 1, 80, {"frame_skip": 3, "episode_cap": {"steps": 130}}),
        ("RiverraidNoFrameskip-v4", 1, 90, {"screen_size": 64} | lasting(250)),  # it scrolls
        ("FreewayNoFrameskip-v4", 1, 60, {"screen_size": 42, "frame_skip": 1} | lasting(60)),  # it has no FIRE
        (PONG, 1, 12, {"screen_size": 10, "frame_skip": 2} | lasting(22)),  # games end within their no-ops
    ],
)
def test_it_plays_as_sb3s_wrappers_do_bit_for_bit(env_id, n_envs, steps, settings, tmp_path):
    ours = NativeAtariVecEnv(env_id, n_envs, 3, tmp_path / "ours", frame_stack=4, **settings)
    theirs = wrapped(env_id, n_envs, 3, tmp_path / "theirs", **settings)
    assert (ours.observation_space, ours.action_space) == (theirs.observation_space, theirs.action_space)
    np.testing.assert_equal(ours.reset(), theirs.reset())
    np.testing.assert_equal(play(ours, steps), play(theirs, steps))
    assert games(tmp_path / "ours") == games(tmp_path / "theirs") != []


@pytest.mark.skipif(platform.machine() != "x86_64", reason="OpenCV rounds otherwise on Arm, where it shrinks itself.")
def test_the_usual_sizes_get_the_kernel():
    assert [screens._kernel_is_exact(210, 160, size) for size in (84, 64, 42, 10, 200)] == [True] * 3 + [False] * 2


@pytest.mark.parametrize(
    ("env_id", "settings"),
    [(BREAKOUT, {"action_repeat_probability": 0.5}), ("ALE/Pong-v5", {"screen_size": 10})],
)
def test_a_restored_env_goes_on_exactly(env_id, settings, tmp_path):
    first, second = (
        NativeAtariVecEnv(env_id, 1, seed, tmp_path / str(seed), frame_stack=4, **settings, **lasting(150))
        for seed in (0, 1)
    )
    first.reset()
    for steps in (45, 7, 0):
        play(first, steps)
        write_archive(file := io.BytesIO(), "env", 1, EnvState(first).state_dict())
        assert EnvState(second).load_state_dict(read_archive(file, "env", "env", 1)) is None
        np.testing.assert_equal(play(second, 35), play(first, 35))
    assert games(tmp_path / "0") == games(tmp_path / "1") != []


@pytest.mark.filterwarnings("ignore:The program has changed")
def test_the_state_of_another_game_is_refused():
    state = EnvState(NativeAtariVecEnv(PONG)).state_dict()
    assert "its game was 'pong' and is now 'breakout'" in EnvState(NativeAtariVecEnv(BREAKOUT)).load_state_dict(state)


def test_each_rom_is_loaded_once_and_a_reset_starts_whole_games(monkeypatch):
    loads = []

    class Counting(ALEInterface):
        def loadROM(self, rom):
            loads.append(rom)
            super().loadROM(rom)

    monkeypatch.setattr(emulator, "ALEInterface", Counting)
    env = NativeAtariVecEnv(BREAKOUT, 2)
    with pytest.raises(RuntimeError, match="Call reset"):
        play(env, 1)
    env.seed(1)
    env.reset()
    assert all(info["lives"] < 5 for info in play(env, 100)[-1]["infos"])
    env.reset()
    assert [info["lives"] for info in play(env, 1)[0]["infos"]] == [5, 5]
    assert len(loads) == 2


def test_evaluation_counts_whole_games():
    class Firing:
        def predict(self, obs, **_):
            return np.ones(len(obs), int), None

    _, lengths = evaluate_policy(Firing(), NativeAtariVecEnv(BREAKOUT), 1, return_episode_rewards=True)
    assert lengths[0] > 400  # five lives, of about 100 frames each


def test_large_seeds_work_and_fix_the_no_op_starts():
    env = NativeAtariVecEnv("ALE/Pong-v5", 2)

    def starts(seed):
        env.seed(seed)
        assert env.reset().shape == (2, 84, 84, 1)
        first, second = ([info["episode_frame_number"] for info in env.step(np.zeros(2, int))[3]] for _ in range(2))
        assert np.subtract(second, first).tolist() == [4, 4]
        return first

    first = starts(2**32 - 2)
    assert starts(2**32 - 2) == first
    assert len(set(first)) > 1
    with pytest.raises(ValueError, match="not all in Discrete"):
        env.step(np.array([0, 6]))


@pytest.mark.parametrize(
    ("env_id", "settings", "message"),
    [
        ("CartPole-v1", {}, "ale-py's games"),
        (PONG, {"env_kwargs": {"game": "pnog"}}, "no ROM"),
        (PONG, {"env_kwargs": {"mode": 9}}, r"mode of pong must be one of \[0, 1\]"),
        (PONG, {"env_kwargs": {"obs_type": "ram"}}, "'obs_type' is not"),
    ],
)
def test_what_it_cannot_run_is_refused(env_id, settings, message):
    with pytest.raises(ValueError, match=message):
        NativeAtariVecEnv(env_id, **settings)


@pytest.fixture
def register_breakout():
    def register(entry_point="ale_py.env:AtariEnv", limit=None, **kwargs):
        usual = {"game": "breakout", "frameskip": 1, "repeat_action_probability": 0.0}
        gym.register("OwnBreakout-v0", entry_point, max_episode_steps=limit, kwargs=usual | kwargs)
        return "OwnBreakout-v0"

    yield register
    del gym.registry["OwnBreakout-v0"]


def test_an_id_is_played_with_its_mode_difficulty_and_time_limit(register_breakout, tmp_path):
    env_id = register_breakout(limit=150, mode=8, difficulty=1)
    ours, theirs = NativeAtariVecEnv(env_id, 1, 3, tmp_path, frame_stack=4), wrapped(env_id, 1, 3, tmp_path / "theirs")
    np.testing.assert_equal(ours.reset(), theirs.reset())
    np.testing.assert_equal(play(ours, 70), play(theirs, 70))
    assert {frames for _, frames in games(tmp_path)} == {150}


class OwnAtariEnv(AtariEnv):
    pass


@pytest.mark.parametrize(
    ("registered", "message"),
    [
        ({"obs_type": "ram"}, "obs_type='ram'"),
        ({"entry_point": OwnAtariEnv}, "ale-py's games"),
        ({"limit": 100, "frameskip": 4}, "Give the limit in frames"),
    ],
)
def test_an_id_of_a_game_that_it_would_not_play_is_refused(register_breakout, registered, message):
    with pytest.raises(ValueError, match=message):
        NativeAtariVecEnv(register_breakout(**registered))
