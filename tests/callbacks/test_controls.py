import csv
import json
import warnings
from contextlib import ExitStack

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import ConvertCallback, EveryNTimesteps
from stable_baselines3.common.monitor import Monitor, load_results
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_ndqn import NDQN
from sb3_ndqn.callbacks import ControlFile, EpisodeLog, SnapshotCallback, StopAtMean
from sb3_ndqn.envs import EpisodeCap, NativeAtariVecEnv, VecCountBonus
from tests.helpers import NoiseEnv, ScriptedEnv, small_model, weights
from tests.persistence.test_atomic import files_limited_to


def scoring(*scores):
    return NDQN("MlpPolicy", ScriptedEnv(*([0, (0, score, True, False)] for score in scores)))


def test_training_stops_when_a_full_window_reaches_the_mean():
    assert scoring(9, 0, 0, 5, 7, 0).learn(99, StopAtMean(4, games=3)).num_timesteps == 5


def test_the_model_of_the_best_mean_is_kept(tmp_path):
    scoring(1, 5, 6, 0, 9, 0, 0, 0).learn(8, StopAtMean(games=2, save_path=tmp_path / "best"))
    assert NDQN.load(tmp_path / "best").num_timesteps == 3


def rates(model):
    return model.policy.optimizer.param_groups[0]["lr"], model.exploration_rate


def test_schedules_go_by_steps_and_survive_saving(tmp_path):
    model = small_model(learning_rate={0: "1e-2", "4e1": 0.002, 50: 0}, epsilon=[[10, 1], [30, 0.5], [40, 0.1]])
    assert rates(model.learn(20)) == pytest.approx((0.006, 0.75))
    model.save(tmp_path / "model")
    loaded = NDQN.load(tmp_path / "model", model.env)
    assert rates(loaded.learn(24, reset_num_timesteps=False)) == pytest.approx((0.0012, 0.1))


@pytest.mark.parametrize(
    ("schedule", "cause"),
    [
        ({}, "1 to 1,000 points"),
        ([0.1, 0.2], "points"),
        ({9: 0.1, 3: 0.2}, "must rise"),
        ({0: 2}, "at most 1"),
        ({0.5: 1}, "whole"),
    ],
)
def test_a_bad_schedule_names_the_cause(schedule, cause):
    with pytest.raises(ValueError, match=cause):
        small_model(epsilon=schedule)


def controlled(path, contents):
    """The rates at the end of a run in which the file gets `contents[step]`."""
    model = small_model(learning_rate=0.5, epsilon=0.25)

    def write(*_):
        if model.num_timesteps in contents:
            path.write_bytes(contents[model.num_timesteps])
        return True

    return rates(model.learn(32, [ConvertCallback(write), ControlFile(path, seconds=0)]))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_control_file_changes_a_run(tmp_path, encoding):
    content = "learning_rate: 1e-4\r\nepsilon: {0: 1, 64: 0}".encode(encoding)
    assert controlled(tmp_path / "control.yml", {20: content}) == (0.0001, 0.5)


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"learning_ra",
        b"learning_rate: 1e-",
        b"epsilon: {0: 1,",
        b"epsilon: 0.1\nlerning_rate: 1\n",
        b"epsilon: 3\n",
        b"epsilon: 0.1\nepsilon: 0.2\n",
        b"learning_rate: 2.5",
        b"epsilon: 0.0",
        b"\xff\x00\xfe",
        b"#" * 70_000,
    ],
    ids=range(11),
)
def test_a_bad_control_file_warns_once_and_changes_nothing(tmp_path, content):
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert controlled(tmp_path / "control.yml", {20: content}) == (0.5, 0.25)
    assert sum("changes nothing" in str(warning.message) for warning in caught) == 1


def test_a_number_that_is_still_being_written_is_not_used(tmp_path):
    assert controlled(tmp_path / "control.yml", {32: b"learning_rate: 0.1"}) == (0.5, 0.25)


def controlled_with_snapshot(folder, contents):
    """A run of 40 steps whose last snapshot is at step 20. Returns its model and its epsilons."""
    model, epsilons = small_model(env=gym.make("CartPole-v1"), epsilon=0.25), {}

    def watch(*_):
        if model.num_timesteps in contents:
            (folder / "control.yml").write_text(contents[model.num_timesteps])
        epsilons[model.num_timesteps] = model.exploration_rate
        return True

    snapshots = SnapshotCallback(folder, steps=20, resume=True)
    return model.learn(40, [snapshots, ConvertCallback(watch), ControlFile(folder / "control.yml", 0)]), epsilons


def test_a_resume_repeats_the_changes_after_its_snapshot_at_their_own_steps(tmp_path):
    whole, expected = controlled_with_snapshot(tmp_path, {10: "epsilon: 0.5\n", 26: "epsilon: 1\n", 32: "epsilon: 0\n"})
    resumed, epsilons = controlled_with_snapshot(tmp_path, {})
    assert epsilons == {step: expected[step] for step in range(21, 41)}
    assert th.equal(weights(resumed), weights(whole))


def test_a_new_change_cancels_those_that_a_resume_has_yet_to_repeat(tmp_path):
    controlled_with_snapshot(tmp_path, {32: "epsilon: 1\n"})
    for contents in ({24: "epsilon: 0.5\n"}, {}):
        _, epsilons = controlled_with_snapshot(tmp_path, contents)
        assert (epsilons[25], epsilons[26], epsilons[40]) == (0.25, 0.5, 0.5)


def test_a_resume_repeats_the_changes_in_a_history_of_version_1(tmp_path):
    controlled_with_snapshot(tmp_path, {32: "epsilon: 1\n"})
    change = json.loads((history := tmp_path / "control.yml.history").read_text())
    content = "epsilon: 1\n".encode("utf-16").decode("latin-1")
    history.write_text(json.dumps({"run": change["run"], "step": change["step"], "content": content}))
    _, epsilons = controlled_with_snapshot(tmp_path, {})
    assert (epsilons[33], epsilons[34]) == (0.25, 1)


def test_a_new_run_repeats_no_change_of_an_older_one(tmp_path):
    controlled(tmp_path / "control.yml", {20: b"epsilon: 1\n"})
    (tmp_path / "control.yml").unlink()
    assert controlled(tmp_path / "control.yml", {}) == (0.5, 0.25)


@pytest.mark.parametrize("cap", [{"score": 5}, {"steps": 2}])
def test_a_cap_is_a_time_limit(cap):
    env = EpisodeCap(ScriptedEnv([0, (1, 2, False, False), (2, 3, False, False), (3, 0, True, False)]), **cap)
    model = NDQN("MlpPolicy", env, n_steps=1).learn(4)
    assert [(game["r"], game["l"]) for game in model.ep_info_buffer] == [(5, 2), (5, 2)]
    assert model.replay_buffer.sample(50).dones.sum() == 0


def test_a_cap_outside_the_monitor_is_refused():
    with pytest.raises(ValueError, match="episode_cap"):
        EpisodeCap(Monitor(gym.make("CartPole-v1")), steps=5)


def test_native_atari_takes_a_cap():
    env = NativeAtariVecEnv("PongNoFrameskip-v4", episode_cap={"steps": 100})
    env.reset()
    ends = [info for _ in range(60) for info in env.step(np.zeros(1, int))[3] if "episode" in info]
    assert len(ends) >= 2 and all(100 <= end["episode"]["l"] < 104 and end["TimeLimit.truncated"] for end in ends)


def test_the_episode_log(tmp_path):
    env = ScriptedEnv([0, (0, 1.5, False, False), (0, 2, False, False), (0, 0, True, False)])
    settings = {"dueling": False, "learning_rate": 0, "policy_kwargs": {"net_arch": []}, "train_freq": 1}
    model = NDQN("MlpPolicy", env, learning_starts=3, epsilon=0, **settings)
    model.q_net.load_state_dict({"q_net.0.weight": th.zeros(2, 1), "q_net.0.bias": th.tensor([1.0, 7.0])})
    model.learn(7, EpisodeLog(tmp_path / "log.csv"))
    first, second = csv.DictReader((tmp_path / "log.csv").read_text().splitlines())
    columns = ("step", "score", "length", "epsilon", "mean_max_q", "action_0", "action_1")
    assert [second[column] for column in columns] == ["6", "3.5", "3", "0", "7", "0", "3"]
    assert (first["epsilon"], first["mean_max_q"], first["loss"]) == ("1", "", "")


def test_the_controls_work_from_yaml(zoo, tmp_path):
    (tmp_path / "mine.yml").write_text(
        "CartPole-v1:\n  policy: MlpPolicy\n  n_timesteps: 1e4\n  learning_starts: 10\n"
        "  learning_rate: {0: 1e-3, 1_000: 1e-4}\n  epsilon: {0: 1, 5e2: 0.1}\n"
        "  episode_cap: {steps: 7}\n  stop_at_mean: {score: 7, games: 5}\n"
    )
    run = zoo("-conf", "mine.yml") / "CartPole-v1_1"
    model = NDQN.load(run / "best_mean_model")
    assert (model.num_timesteps, model.learning_rate) == (35, ((0, 0.001), (1000, 0.0001)))
    assert load_results(run)["l"].tolist() == [7] * 5
    assert len((run / "episodes.csv").read_text().splitlines()) == 6


def test_a_new_episode_log_goes_on_from_the_models_step(tmp_path):
    scoring(1).learn(8, EpisodeLog(tmp_path / "log.csv"))
    scoring(2).learn(4).learn(4, EpisodeLog(tmp_path / "log.csv"), reset_num_timesteps=False)
    rows = csv.DictReader((tmp_path / "log.csv").read_text().splitlines())
    assert [float(row["score"]) for row in rows] == [1] * 4 + [2] * 4


class Counting(gym.Env):
    """Each step is a game, whose score is its number."""

    observation_space, action_space, steps = ScriptedEnv.observation_space, ScriptedEnv.action_space, 0

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        return np.zeros(1, np.float32), self.steps, True, False, {}

    def state_dict(self):
        return self.steps

    def load_state_dict(self, steps):
        self.steps = steps


def logged(folder, until, *others):
    """The steps and scores in the log of a run with a snapshot at step 8, which is resumed if it can be."""
    callbacks = [SnapshotCallback(folder, steps=8, resume=True), *others, EpisodeLog(folder / "log.csv")]
    NDQN("MlpPolicy", Counting()).learn(until, callbacks)
    with (folder / "log.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert not any(None in row for row in rows), "two rows were spliced"
    return [(int(row["step"]), float(row["score"])) for row in rows]


def reversed_rows(data):
    header, *rows = data.splitlines(keepends=True)
    return b"".join([header, *reversed(rows)])


RESAVED = {
    "LF": lambda data: data.replace(b"\r\n", b"\n"),
    "short numbers": lambda data: data.replace(b"0.00", b"0"),
    "BOM": lambda data: b"\xef\xbb\xbf" + data,
    "blank lines": lambda data: data.replace(b"\r\n", b"\r\n\r\n") + b",,,\r\n",
    "quoted": lambda data: b"\n".join(b'"%s"' % row.replace(b",", b'","') for row in data.splitlines()),
    "sorted": reversed_rows,
    "cut in a later step": lambda data: data[: data.index(b"\n12,") + 2],
}
UNREADABLE = {
    "semicolons": lambda data: data.replace(b",", b";"),
    "UTF-16": lambda data: data.decode().encode("utf-16"),
    "a note": lambda data: data.replace(b"\n3,", b"\nbest so far\r\n3,"),
}


@pytest.mark.parametrize("how", RESAVED)
def test_a_resaved_episode_log_resumes_with_every_row_once(tmp_path, how):
    logged(tmp_path, 12)
    (tmp_path / "log.csv").write_bytes(RESAVED[how]((tmp_path / "log.csv").read_bytes()))
    assert sorted(logged(tmp_path, 16)) == [(step, step) for step in range(1, 17)]


@pytest.mark.parametrize("how", UNREADABLE)
def test_an_unreadable_episode_log_is_set_aside_whole(tmp_path, how):
    logged(tmp_path, 12)
    (tmp_path / "log.csv").write_bytes(data := UNREADABLE[how]((tmp_path / "log.csv").read_bytes()))
    with pytest.warns(UserWarning, match=r"kept as log\.old-1\.csv"):
        assert logged(tmp_path, 16) == [(step, step) for step in range(9, 17)]
    assert (tmp_path / "log.old-1.csv").read_bytes() == data


def test_an_episode_log_that_is_resaved_during_the_run_keeps_its_rows(tmp_path):
    def resave(local, _):
        if local["self"].num_timesteps == 5:
            (tmp_path / "log.csv").write_bytes(RESAVED["LF"]((tmp_path / "log.csv").read_bytes()))
        return True

    assert logged(tmp_path, 8, ConvertCallback(resave)) == [(step, step) for step in range(1, 9)]


def test_rows_that_a_full_disk_refused_are_written_later(tmp_path):
    with ExitStack() as full:

        def fill_and_free(local, _):
            if local["self"].num_timesteps == 3:
                full.enter_context(files_limited_to((tmp_path / "log.csv").stat().st_size + 10))
            if local["self"].num_timesteps == 6:
                full.close()
            return True

        with pytest.warns(UserWarning, match=r"log\.csv could not be written"):
            assert logged(tmp_path, 8, ConvertCallback(fill_and_free)) == [(step, step) for step in range(1, 9)]


def test_an_episode_log_that_would_miss_steps_or_has_another_algorithm_is_refused(tmp_path):
    with pytest.raises(ValueError, match="Give EpisodeLog to `learn` itself"):
        small_model().learn(1, EveryNTimesteps(4, EpisodeLog(tmp_path / "log.csv")))
    with pytest.raises(TypeError, match="EpisodeLog works with NDQN, not with DQN"):
        small_model(algorithm=DQN).learn(1, EpisodeLog(tmp_path / "log.csv"))


def test_what_needs_a_monitor_says_so(tmp_path):
    env = DummyVecEnv([NoiseEnv])
    for callback in (StopAtMean(1), EpisodeLog(tmp_path / "log.csv")):
        with pytest.warns(UserWarning, match=f"no Monitor, so {type(callback).__name__}"):
            small_model(env=env).learn(1, callback)
    with pytest.warns(UserWarning, match="will include the bonus"):
        VecCountBonus(env)


def test_a_cap_that_the_first_step_would_reach_is_refused():
    with pytest.raises(ValueError, match="score must be"):
        EpisodeCap(NoiseEnv(), score=-100)
