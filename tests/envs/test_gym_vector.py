import pickle
from collections import Counter
from copy import copy, deepcopy
from functools import partial
from typing import ClassVar

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from ale_py.vector_env import AtariVectorEnv
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper
from gymnasium.wrappers.vector import DictInfoToList, RecordEpisodeStatistics
from packaging.version import Version
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecFrameStack, VecMonitor, VecNormalize

from sb3_ndqn import NDQN
from sb3_ndqn.callbacks import EpisodeLog, StopAtMean
from sb3_ndqn.envs import as_vec_env
from sb3_ndqn.envs.adapters import realign
from sb3_ndqn.infos import LazyInfos
from tests.helpers import QUICK, weights

SMALL = QUICK | {"n_steps": 1, "backend": "torch", "policy_kwargs": {"net_arch": [8]}}
LENGTHS = (1, 3, 4)


class Counting(gym.Env):
    """Shows its episodes' length, the episode and the step. Odd episodes end at a time limit."""

    observation_space = gym.spaces.Box(0, 1000, (3,), np.float32)
    action_space = gym.spaces.Discrete(2)
    metadata: ClassVar = {"render_modes": []}

    def __init__(self, length):
        self.length, self.episode = length, -1

    def reset(self, *, seed=None, options=None):
        assert options is None
        self.episode, self.steps = self.episode + 1, 0
        return np.float32([self.length, self.episode, 0]), {}

    def step(self, action):
        self.steps += 1
        ends, is_odd = self.steps == self.length, self.episode % 2 == 1
        obs = np.float32([self.length, self.episode, self.steps])
        return obs, 10.0 * self.steps + action, ends and not is_odd, ends and is_odd, self.info()

    def info(self):
        return {"at": {"step": self.steps}} | ({"is_second": True} if self.steps == 2 else {})


MEMBERS = [partial(Counting, length) for length in LENGTHS]
ENVS = {
    **{f"sync {mode.value}": partial(SyncVectorEnv, MEMBERS, autoreset_mode=mode) for mode in AutoresetMode},
    **{
        f"async {mode.value}": partial(AsyncVectorEnv, MEMBERS, context="fork", autoreset_mode=mode)
        for mode in AutoresetMode
    },
    **{
        f"wrapped {mode.value}": lambda mode=mode: RecordEpisodeStatistics(SyncVectorEnv(MEMBERS, autoreset_mode=mode))
        for mode in AutoresetMode
    },
    "bare wrapper": lambda: VectorWrapper(SyncVectorEnv(MEMBERS)),
    "listed infos": lambda: DictInfoToList(SyncVectorEnv(MEMBERS)),
    "no copies": partial(SyncVectorEnv, MEMBERS, copy=False),
    "no shared memory": partial(AsyncVectorEnv, MEMBERS, context="fork", shared_memory=False),
}


def stored(model, column):
    cells = np.arange(model.replay_buffer.size()) * model.n_envs + column
    return model.training_run.replay.sample_at(cells)


@pytest.mark.parametrize("kind", ENVS)
def test_the_replay_holds_each_real_step_once_and_no_other(kind):
    if kind == "wrapped SameStep" and Version(gym.__version__) < Version("1.4"):
        pytest.skip("This RecordEpisodeStatistics drops the first step of each episode in that mode.")
    model = NDQN("MlpPolicy", ENVS[kind](), **SMALL | {"learning_starts": 100}).learn(36)
    model.learn(36, reset_num_timesteps=False).env.close()
    assert model.replay_buffer.size() >= 12
    for column, length in enumerate(LENGTHS):
        obs, actions, next_obs, dones, rewards = (field.tolist() for field in stored(model, column)[:5])
        for row, (action,) in enumerate(actions):
            episode, step = divmod(row, length)
            assert (obs[row], next_obs[row]) == ([length, episode, step], [length, episode, step + 1])
            assert rewards[row] == [10 * (step + 1) + action]
            assert dones[row] == [step + 1 == length and episode % 2 == 0]
    assert set(Counter(game["l"] for game in model.ep_info_buffer)) == set(LENGTHS)
    assert all(0 <= game["r"] - 5 * game["l"] * (game["l"] + 1) <= game["l"] for game in model.ep_info_buffer)
    assert model._episode_num == len(model.ep_info_buffer)


def test_an_env_that_runs_ahead_loses_whole_episodes_and_memory_stays_bounded(monkeypatch):
    monkeypatch.setattr(realign, "_MAX_LEAD", 2)
    model = NDQN("MlpPolicy", ENVS["wrapped NextStep"](), **SMALL | {"learning_starts": 999}).learn(300)
    assert model.training_run.realigner._waiting.max() <= 2 + max(LENGTHS)
    obs = stored(model, 2).observations
    assert obs[:, 2].tolist() == [row % 4 for row in range(len(obs))] and obs[-1, 1] > len(obs) // 4


class OnStep(BaseCallback):
    def __init__(self, see):
        super().__init__()
        self.see = see

    def _on_step(self):
        self.see(self.locals["infos"])
        return True


def warming_up(env, **options):
    return NDQN("MlpPolicy", env, **SMALL | {"learning_starts": 10**6} | options)


@pytest.mark.parametrize("kind", ["sync NextStep", "sync SameStep", "wrapped NextStep", "bare wrapper", "listed infos"])
def test_infos_that_are_read_long_after_their_step_are_a_list_of_that_steps_dicts(kind):
    seen = []
    warming_up(ENVS[kind]()).learn(15, OnStep(seen.append))
    first, second = seen[:2]
    assert len(second) == 3 and isinstance(second, list)
    assert second[-1] is second[2] is list(second)[2] and second[1:] == [second[1], second[np.int64(2)]]
    assert (second[2]["at"], second[2]["is_second"], second[2]["TimeLimit.truncated"]) == ({"step": 2}, True, False)
    assert first[2]["at"] == {"step": 1} and "is_second" not in first[2]
    for made in (copy(first), deepcopy(first), pickle.loads(pickle.dumps(first)), first[:], first.copy(), [] + first):  # noqa: RUF005
        assert type(made) is list and repr(made) == repr(first)


def test_training_builds_no_dict_for_an_env_in_mid_episode(monkeypatch, tmp_path):
    monkeypatch.setattr(LazyInfos, "data", property(lambda _: pytest.fail("All the infos were built.")))
    env = VecNormalize(as_vec_env(gym.make_vec("CartPole-v1", 16, max_episode_steps=12)))
    model = warming_up(env).learn(640, [EpisodeLog(tmp_path / "log.csv"), StopAtMean()])
    assert model.replay_buffer.timeouts.any() and model._episode_num == len(model.ep_info_buffer) > 16


@pytest.mark.parametrize("make", [partial(gym.make_vec, "CartPole-v1", 4, max_episode_steps=15), ENVS["bare wrapper"]])
def test_a_run_is_the_same_whether_or_not_its_infos_are_read(make, monkeypatch):
    read = warming_up(make()).learn(240, OnStep(list))
    monkeypatch.setattr(LazyInfos, "few", property(lambda _: pytest.fail("An info was built.")))
    unread = warming_up(make()).learn(240, StopAtMean())
    for name in ("observations", "next_observations", "rewards", "dones", "timeouts"):
        assert np.array_equal(getattr(read.replay_buffer, name), getattr(unread.replay_buffer, name))
    assert 0 < unread.replay_buffer.timeouts.sum() < unread.replay_buffer.dones.sum()
    first, second = ([(game["r"], game["l"]) for game in model.ep_info_buffer] for model in (read, unread))
    assert first == second


def test_successes_in_the_infos_of_a_late_end_are_logged():
    class Succeeding(Counting):
        def info(self):
            return {"is_success": True} if self.steps == self.length else {}

    model = warming_up(VectorWrapper(SyncVectorEnv([partial(Succeeding, 3)]))).learn(8)
    assert list(model.ep_success_buffer) == [True, True]


def test_what_a_callback_changes_in_infos_is_stored():
    def change(infos):
        if "terminal_observation" in infos[1]:
            infos[1]["terminal_observation"] = np.float32([7, 7, 7])
        infos[2] = infos[2] | {"TimeLimit.truncated": True, "episode": {"r": 0.5, "l": 9}}

    model = warming_up(ENVS["sync NextStep"]()).learn(12, OnStep(change))
    assert stored(model, 1).next_observations[2].tolist() == [7, 7, 7] and model.replay_buffer.timeouts[:, 2].all()
    assert [game["l"] for game in model.ep_info_buffer].count(9) == 4


def test_a_users_buffer_gets_each_realigned_step_with_its_own_info():
    rows = []

    class Keeping(ReplayBuffer):
        def add(self, obs, next_obs, action, reward, done, infos):
            rows.append((next_obs, done, infos))

    warming_up(ENVS["wrapped NextStep"](), replay_buffer_class=Keeping).learn(144)
    assert len(rows) == 24
    for next_obs, dones, infos in rows:
        assert type(infos) is list
        for (_, episode, step), done, info in zip(next_obs, dones, infos, strict=True):
            assert info["TimeLimit.truncated"] == (done and episode % 2 == 1)
            assert done or info["at"] == {"step": step}


def test_sb3s_wrappers_work_on_top():
    env = VecFrameStack(as_vec_env(ENVS["wrapped NextStep"]()), 2)
    with pytest.warns(UserWarning, match="already wrapped"):
        model = warming_up(VecMonitor(env)).learn(60)
    steps = stored(model, 2).next_observations[:8, [2, 5]].tolist()
    assert steps == [[0, 1], [1, 2], [2, 3], [3, 4]] * 2 and model.replay_buffer.timeouts[7, 2]


def test_a_step_of_all_envs_makes_at_most_one_entry_in_the_log():
    model, entries = warming_up(SyncVectorEnv([partial(Counting, 2)] * 3)), []
    model.dump_logs = lambda: entries.append((model.num_timesteps, model._episode_num))
    model.learn(12, log_interval=1).learn(24, log_interval=4)
    assert entries == [(6, 3), (12, 6), (12, 6), (18, 9), (24, 12)]


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_seed_gives_the_weights_that_it_gives_on_sb3s_vector_env(mode):
    theirs = gym.make_vec("CartPole-v1", 2, "sync", {"autoreset_mode": mode})
    first, second = (NDQN("MlpPolicy", env, **SMALL).learn(80) for env in (theirs, make_vec_env("CartPole-v1", 2)))
    assert first._episode_num > 0 and th.equal(weights(first), weights(second))


def test_an_env_that_is_vectorised_by_itself(tmp_path):
    def train():
        return NDQN("MlpPolicy", gym.make_vec("CartPole-v1", 3), **SMALL | {"learning_starts": 1}).learn(150)

    model, single = train(), gym.make("CartPole-v1").unwrapped
    assert th.equal(weights(model), weights(train())) and stored(model, 0).dones.any()
    for obs, action, next_obs, done, reward in zip(*(field.numpy() for field in stored(model, 0)[:5]), strict=True):
        single.state, single.steps_beyond_terminated = obs, None
        expected, *outcome = single.step(action[0])[:3]
        assert next_obs == pytest.approx(expected, abs=1e-5) and outcome == [reward[0], done[0]]
    scores, lengths = evaluate_policy(model, as_vec_env(gym.make_vec("CartPole-v1", 2)), 4, return_episode_rewards=True)
    assert scores == lengths
    model.save(tmp_path / "model")
    assert NDQN.load(tmp_path / "model").make_env().reset().shape == (1, 4)
    assert NDQN.load(tmp_path / "model", gym.make_vec("CartPole-v1", 2)).learn(20).n_envs == 2


def test_a_vector_env_keeps_its_mode_when_another_is_built_later():
    def pong(mode):
        return AtariVectorEnv("pong", 1, max_num_frames_per_episode=400, noop_max=0, autoreset_mode=mode)

    same_step, next_step = pong(AutoresetMode.SAME_STEP), pong(AutoresetMode.NEXT_STEP)
    env, is_over = as_vec_env(same_step), False
    env.reset(), next_step.reset()
    while not is_over:
        first, _, (is_over,), (info,) = env.step(np.zeros(1, int))
        last, _, _, (is_cut_short,), _ = next_step.step(np.zeros(1, int))
        assert is_over == is_cut_short
    assert np.array_equal(info["terminal_observation"], last[0]) and not np.array_equal(first, last)
