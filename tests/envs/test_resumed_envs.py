"""A resume takes the env's state from the snapshot, and its settings from the program."""

import threading
from collections import deque
from contextlib import nullcontext
from functools import partial
from itertools import cycle

import ale_py
import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium.wrappers import NormalizeReward, TransformReward
from stable_baselines3.common.atari_wrappers import EpisodicLifeEnv, MaxAndSkipEnv
from stable_baselines3.common.callbacks import ConvertCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor, load_results
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack, VecNormalize

from sb3_ndqn.callbacks import SnapshotCallback
from sb3_ndqn.envs import NativeAtariVecEnv, ResumableEnv, VecCountBonus
from tests.helpers import PONG, NoiseEnv, small_model, weights

pytestmark = pytest.mark.filterwarnings("error:This resume is not exact", "error:The program has")
CARTPOLE = "CartPole-v1"
TINY = {"backend": "torch", "policy_kwargs": {"net_arch": [4]}}


def run(env, folder, *callbacks, steps=40, every=24, **settings):
    """The first run in a folder leaves a snapshot of step 24 and goes on. A second resumes from there."""
    snapshots = SnapshotCallback(folder, steps=every, resume=True, verbose=0)
    return small_model(env=env, **TINY | settings).learn(steps, [snapshots, *callbacks])


def run_edited(env, folder, name, *callbacks, **settings):
    with pytest.warns(UserWarning, match=f"has changed .*{name}"):
        return run(env, folder, *callbacks, **settings)


def rewards(model):
    return model.replay_buffer.rewards[: model.replay_buffer.size(), 0].tolist()


def member(model):
    return model.get_env().unwrapped.envs[0]


class Scaled(gym.RewardWrapper):
    def __init__(self, env, factor):
        super().__init__(env)
        self.factor = factor

    def reward(self, reward):
        return self.factor * reward


class Noisy(gym.RewardWrapper):
    """Its setting has another name than its argument, and lies beside an unseeded generator."""

    def __init__(self, env, factor):
        super().__init__(env)
        self._rng = np.random.default_rng()
        self._scale = factor

    def reward(self, reward):
        return self._scale * reward + 1e-12 * self._rng.random()


class Summing(gym.RewardWrapper):
    """Its setting lives only in the size of its state."""

    def __init__(self, env, count):
        super().__init__(env)
        self.recent = deque([1.0] * int(count), maxlen=int(count))

    def reward(self, reward):
        self.recent.append(reward)
        return sum(self.recent)


class Configured(gym.RewardWrapper):
    def __init__(self, env, config):
        super().__init__(env)
        self.config = config

    def reward(self, reward):
        return self.config["factor"] * reward


class Paying(NoiseEnv):
    """It saves all its attributes, the setting too."""

    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, self.factor, *rest

    def state_dict(self):
        return {"steps": self.steps, "factor": self.factor}

    def load_state_dict(self, state):
        vars(self).update(state)


def in_a_worker(factor):
    return SubprocVecEnv([lambda: ResumableEnv(Scaled(gym.make(CARTPOLE), factor))], "fork")


PAYING_ENVS = {
    "attribute": lambda factor: Scaled(gym.make(CARTPOLE), factor),
    "renamed": lambda factor: Noisy(gym.make(CARTPOLE), factor),
    "size": lambda factor: Summing(gym.make(CARTPOLE), factor),
    "dict": lambda factor: Configured(gym.make(CARTPOLE), {"factor": factor}),
    "closure": lambda factor: TransformReward(gym.make(CARTPOLE), lambda reward: factor * reward),
    "own env": Paying,
    "worker": in_a_worker,
}


@pytest.mark.parametrize("kind", PAYING_ENVS)
def test_an_edited_reward_factor_applies_from_the_snapshot_on(kind, tmp_path):
    run(PAYING_ENVS[kind](2.0), tmp_path).env.close()
    model = run_edited(PAYING_ENVS[kind](3.0), tmp_path, "(factor|_scale|recent|config|func)")
    model.env.close()
    assert rewards(model) == [2] * 24 + [3] * 16


def test_edits_of_gravity_and_the_time_limit_apply_to_the_running_episode(tmp_path):
    def pole(gravity, limit):
        env = gym.make(CARTPOLE, max_episode_steps=limit)
        env.unwrapped.gravity = gravity
        return env

    first = run(pole(9.8, 5), tmp_path)
    model = run_edited(pole(1.0, 3), tmp_path, "gravity.*max_episode_steps")
    assert member(model).unwrapped.gravity == 1.0
    assert member(model).get_episode_lengths() == [5] * 5 + [3] * 5
    assert np.array_equal(model.replay_buffer.observations[24], first.replay_buffer.observations[24])


@pytest.mark.parametrize(
    "lake", [partial(gym.make, "FrozenLake-v1"), partial(gym.make, "FrozenLake8x8-v1", map_name=None)]
)
def test_a_lake_that_is_made_firm_is_firm(lake, tmp_path):
    run(lake(is_slippery=True), tmp_path)
    model = run_edited(lake(is_slippery=False), tmp_path, "FrozenLakeEnv.is_slippery")
    assert len(member(model).unwrapped.P[0][1]) == 1


def test_edits_of_vector_wrappers_apply_and_their_statistics_stay(tmp_path):
    def env(clip, beta):
        return VecNormalize(VecCountBonus(make_vec_env("FrozenLake-v1"), beta=beta), norm_obs=False, clip_reward=clip)

    def noting(bonuses):
        return ConvertCallback(lambda local, _: bonuses.append(local["infos"][0]["bonus"]) or True)

    before, after = [], []
    first = run(env(10.0, 1.0), tmp_path, noting(before), learning_starts=99)
    model = run_edited(env(0.01, 2.0), tmp_path, "beta.*clip_reward", noting(after), learning_starts=99)
    assert after == pytest.approx([2 * bonus for bonus in before[24:]])
    assert (model.env.clip_reward, model.env.ret_rms.count) == (0.01, first.env.ret_rms.count)


class Tilted(gym.RewardWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.tilt = np.random.default_rng().normal(size=3)

    def reward(self, reward):
        return reward + self.tilt.sum()


class Curious(gym.ObservationWrapper):
    """It trains a network of its own, whose first weights are unseeded."""

    def __init__(self, env, width=4):
        super().__init__(env)
        th.seed()
        self.network = th.nn.Linear(4, width)
        self.optimizer = th.optim.SGD(self.network.parameters(), 0.1)

    def observation(self, observation):
        output = self.network(th.as_tensor(observation))
        output.square().mean().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return output.detach().numpy()


def played_before(env_id):
    """The first build stands as far into an episode as its snapshot will, and the second at the start of one."""
    env = Monitor(gym.make(env_id, max_episode_steps=7))
    env.reset()
    for _ in range(next(STEPS_BEFORE)):
        if any(env.step(env.action_space.sample())[2:4]):
            env.reset()
    return env


STEPS_BEFORE = cycle([3, 0])
UNSEEDED_ENVS = {
    "a map": (lambda: gym.make("FrozenLake8x8-v1", map_name=None), "FrozenLakeEnv.desc"),
    "a wrapper's table": (lambda: Tilted(gym.make(CARTPOLE)), "Tilted.tilt"),
    "a wrapper's network": (lambda: Curious(gym.make(CARTPOLE)), None),
    "a pole that was played": (lambda: played_before(CARTPOLE), None),
    "a lake that was played": (lambda: played_before("FrozenLake-v1"), None),
    "stacked and normalised": (lambda: VecFrameStack(VecNormalize(make_vec_env(CARTPOLE)), 2), None),
}


@pytest.mark.parametrize("every", [24, 99])  # the second resumes from step 0
@pytest.mark.parametrize("kind", UNSEEDED_ENVS)
def test_tables_drawn_at_random_and_earlier_play_are_no_edits(kind, every, tmp_path):
    build, drawn = UNSEEDED_ENVS[kind]
    whole = run(build(), tmp_path, every=every, seed=None)
    with pytest.warns(UserWarning, match=f"has built .*{drawn}") if drawn else nullcontext():
        resumed = run(build(), tmp_path, every=every, seed=None)
    assert np.array_equal(resumed.replay_buffer.observations, whole.replay_buffer.observations)
    assert rewards(resumed) == rewards(whole) and th.equal(weights(resumed), weights(whole))


def test_a_map_that_the_program_hands_in_counts_as_an_edit(tmp_path):
    run(gym.make("FrozenLake-v1", desc=["SF", "FG"]), tmp_path)
    model = run_edited(gym.make("FrozenLake-v1", desc=["SH", "FG"]), tmp_path, "desc")
    assert member(model).unwrapped.P[1][0] == [(1.0, 1, 0, True)]


def test_a_callbacks_changes_of_the_env_stay_and_go_on(tmp_path):
    def curriculum():
        config = {"factor": 1.0}
        env = Scaled(Configured(gym.make(CARTPOLE), config), 1.0)

        def change(local, _):
            if local["self"].num_timesteps == 10:
                env.factor = 2.0
            if local["self"].num_timesteps == 30:
                config["factor"] = 5.0
            return True

        return run(env, tmp_path, ConvertCallback(change))

    assert rewards(curriculum()) == rewards(curriculum()) == [1] * 10 + [2] * 20 + [10] * 10


class Counting(gym.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.lock, self.steps = threading.Lock(), 0

    def step(self, action):
        self.steps += 1
        return self.env.step(action)


def test_an_attribute_that_cannot_be_saved_is_named_and_the_rest_is_kept(tmp_path):
    run(Counting(gym.make(CARTPOLE)), tmp_path)
    with pytest.warns(UserWarning, match=r"not exact: Counting\.lock cannot be saved"):
        run(env := Counting(gym.make(CARTPOLE)), tmp_path)
    assert env.steps == 40


def test_the_wrappers_of_an_env_that_cannot_be_saved_keep_their_state_and_their_links(tmp_path):
    def build():
        env = NormalizeReward(NoiseEnv())
        env.log = env.unwrapped.actions
        return DummyVecEnv([lambda: env])

    run(build(), tmp_path)
    with pytest.warns(UserWarning, match="not exact: NoiseEnv cannot save"):
        env = member(run(build(), tmp_path))
    assert env.return_rms.count == pytest.approx(40, abs=0.01) and env.log is env.unwrapped.actions


def plain_pong(folder=None, skip=4, **kwargs):
    def wrap(env):
        return EpisodicLifeEnv(MaxAndSkipEnv(env, skip))

    return make_vec_env(PONG, monitor_dir=folder, wrapper_class=wrap, env_kwargs={"obs_type": "ram"} | kwargs)


def native_pong(skip=4, **kwargs):
    return NativeAtariVecEnv(PONG, screen_size=8, noop_max=0, frame_skip=skip, env_kwargs=kwargs)


def frames_seen(env, folder):
    """Each step's frame number within its game, and the model."""
    frames = []
    note = ConvertCallback(lambda local, _: frames.append(local["infos"][0]["episode_frame_number"]) or True)
    return frames, run(env, folder, note, learning_starts=99)


@pytest.mark.parametrize("pong", [plain_pong, native_pong])
def test_an_edited_frame_skip_applies(pong, tmp_path):
    frames_seen(pong(skip=4), tmp_path)
    with pytest.warns(UserWarning, match="_skip"):
        frames, _ = frames_seen(pong(skip=2), tmp_path)
    assert set(np.diff(frames)) == {2}


def test_an_edited_atari_mode_applies_to_a_new_game(tmp_path):
    run(plain_pong(), tmp_path)
    with pytest.warns(UserWarning) as told:
        model = run(plain_pong(mode=1), tmp_path)
    assert member(model).unwrapped.ale.cloneState().getCurrentMode() == 1
    assert any("arguments have changed" in str(warning.message) for warning in told)


@pytest.mark.parametrize(
    ("pong", "cause"), [(plain_pong, "garbage"), (native_pong, "garbage"), (native_pong, "version")]
)
def test_games_restart_if_ale_cannot_read_their_state(pong, cause, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        if cause == "version":
            patch.setattr(ale_py, "__version__", "0.1")
        else:
            whole = ale_py.ALEState.__getstate__
            patch.setattr(ale_py.ALEState, "__getstate__", lambda state: whole(state)[:9000])
        frames, first = frames_seen(pong(), tmp_path)
    with pytest.warns(UserWarning, match="not exact: .*ale-py"):
        resumed_frames, model = frames_seen(pong(), tmp_path)
    assert resumed_frames == frames[:16]
    assert np.array_equal(model.replay_buffer.observations[:24], first.replay_buffer.observations[:24])


def monitored(folder, **kwargs):
    return Monitor(gym.make(CARTPOLE, max_episode_steps=4), str(folder / "0"), **kwargs)


def test_a_monitor_file_keeps_a_byte_that_is_not_utf_8(tmp_path):
    path = tmp_path / "0.monitor.csv"

    def add_note(local, _):
        if local["self"].num_timesteps == 22:
            path.write_bytes(path.read_bytes().replace(b"CartPole", b"Caf\xe9Pole"))
        return True

    run(monitored(tmp_path), tmp_path, ConvertCallback(add_note))
    before = path.read_bytes().splitlines()
    run(monitored(tmp_path), tmp_path)
    after = path.read_bytes().splitlines()
    assert b"Caf\xe9Pole" in after[0] and after[:8] == before[:8] and len(after) == 12


def test_a_monitor_that_appends_doubles_no_row(tmp_path):
    for _ in range(2):
        run(monitored(tmp_path, override_existing=False), tmp_path)
    assert len((tmp_path / "0.monitor.csv").read_text().splitlines()) == 10


def test_a_monitor_with_new_columns_begins_a_new_file(tmp_path):
    class Tagging(gym.Wrapper):
        def step(self, action):
            return *self.env.step(action)[:4], {"tag": 7}

    def env(*columns):
        return Monitor(Tagging(gym.make(CARTPOLE, max_episode_steps=4)), str(tmp_path / "0"), info_keywords=columns)

    run(env(), tmp_path)
    with pytest.warns(UserWarning, match="had other columns|info_keywords"):
        run(env("tag"), tmp_path)
    assert load_results(tmp_path)["tag"].tolist() == [7] * 4
    assert len((tmp_path / "0.monitor.csv.old").read_text().splitlines()) == 8
