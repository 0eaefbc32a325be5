"""All of actors but Ray itself, which tests/distributed has."""

import csv
import signal
import threading
import warnings
from pathlib import Path
from types import SimpleNamespace

import cloudpickle
import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import configure
from stable_baselines3.common.monitor import Monitor, load_results
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecMonitor, VecNormalize

from sb3_ndqn import NDQN
from sb3_ndqn.acting.ladder import rung
from sb3_ndqn.callbacks import EpisodeLog, SnapshotCallback, StopAtMean, TrainingInterrupted
from sb3_ndqn.config.options import DEFAULT
from sb3_ndqn.distributed import ray_nodes
from sb3_ndqn.distributed.actors import env_calls, fleet, shell, source, worker
from sb3_ndqn.distributed.actors.priorities import first_errors
from sb3_ndqn.envs import NativeAtariVecEnv, SelfPlayEnv, VecCountBonus
from sb3_ndqn.envs.state.copying import copy_of
from sb3_ndqn.spaces.actions import Actions
from tests.distributed.hosts_in_process import Hosts
from tests.distributed.stamps import StampEnv, Witness, assert_each_step_is_stored_once
from tests.games import Nim
from tests.helpers import IMAGE, MIXED, PONG, QUICK, VECTOR, NoiseEnv, ndqn, policy_for, small_model
from tests.masked_envs import InfoMaskEnv, KeyMaskEnv, MethodMaskEnv

FROZEN = {"learning_starts": 0, "gradient_steps": 0, "epsilon": 0.0}


@pytest.fixture(autouse=True)
def hosts(monkeypatch):
    hosts = Hosts()
    monkeypatch.setattr(source, "on_ray", hosts.on_ray)
    monkeypatch.setattr(shell, "edition", lambda: "same")  # which reads every file
    monkeypatch.setattr(source, "_SECONDS_PER_ORDER", 600)  # so that the machine's speed decides nothing
    monkeypatch.setattr(fleet, "_SECONDS_PER_LOOK", 600)
    return hosts


def stamping(count=3, n_envs=2, steps=8, timeout=600, env_kwargs=None, **options):
    env = make_vec_env(StampEnv, n_envs, env_kwargs=env_kwargs)
    actors = {"count": count, "steps": steps, "timeout": timeout}
    return NDQN("MlpPolicy", env, actors=actors, **QUICK | {"buffer_size": 10_000, "learning_starts": 10**6} | options)


def test_the_ladder_has_ape_xs_rates_and_the_schedule_as_its_floor():
    assert [rung(rank, 8, 0).epsilon for rank in range(8)] == pytest.approx([0.4**power for power in range(1, 9)])
    assert [rung(rank, 3, 0.1) for rank in range(3)] == [(0.4, True), (0.1, False), (0.1, False)]
    assert (rung(0, 3, 1.0), rung(0, 1, 0.05)) == ((1.0, False), (0.05, False))


@pytest.mark.filterwarnings("ignore:Actor . .*is replaced")
def test_each_counted_step_is_stored_once_while_actors_die_join_and_leave(hosts):
    hosts.chance_of_answer = 0.5

    def disturb(model):
        if model.num_timesteps % 100 == 0:
            hosts.rng.choice(hosts.alive).kill()
        if count := {600: 5, 1400: 1}.get(model.num_timesteps):
            model.actors = count

    model = stamping().learn(2000, witness := Witness(disturb))
    assert assert_each_step_is_stored_once(model, witness) > 2 * 15
    assert {each["number"] for each in witness.actors[300:700]} == {0, 1, 2, 3, 4}
    assert {each["number"] for each in witness.actors[710:]} == {0} and not hosts.alive


def test_an_actor_goes_on_with_its_batch_after_a_heartbeat(monkeypatch):
    ticks = iter(range(10**6))
    monkeypatch.setattr(worker, "time", type("Clock", (), {"monotonic": lambda: next(ticks)}))
    monkeypatch.setattr(source, "_SECONDS_PER_ORDER", 3)
    model = stamping(count=2).learn(96, witness := Witness())
    assert assert_each_step_is_stored_once(model, witness) == 4


def test_actors_stay_one_batch_ahead_and_the_replay_ratio_is_the_usual_one(hosts):
    leads = []

    def note_lead(model):
        leads.append(sum(host.batches for host in hosts.all) * 16 - model.num_timesteps)

    model = stamping(learning_starts=40, train_freq=2).learn(400, Witness(note_lead))
    assert 2 * 16 <= max(leads) <= (3 + 1) * 16 and model._n_updates == (400 - 40) // 4


def test_a_slow_actor_is_sent_on_while_the_learner_works_through_a_batch(hosts, monkeypatch):
    ticks, batches = iter(range(10**6)), []
    monkeypatch.setattr(worker, "time", type("Clock", (), {"monotonic": lambda: next(ticks)}))
    monkeypatch.setattr(source, "_SECONDS_PER_ORDER", 3)
    monkeypatch.setattr(fleet, "_SECONDS_PER_LOOK", -1)
    stamping(count=1).learn(16, Witness(lambda _: batches.append(hosts.all[0].batches)))
    assert batches == [1] * 4 + [2] * 4


def test_a_hung_actor_is_replaced(hosts):
    def hang(model):
        if model.num_timesteps == 20:
            hosts.all[0].state = "hung"

    with pytest.warns(UserWarning, match="Actor 0 on here is replaced, as it did not answer for 0.15 seconds"):
        model = stamping(count=1, timeout=0.1).learn(80, witness := Witness(hang))
    assert assert_each_step_is_stored_once(model, witness) == 4 and hosts.all[0].state == "dead"


@pytest.mark.filterwarnings("ignore:Actor . .*is replaced")
def test_an_env_that_fails_now_and_then_is_built_again(monkeypatch):
    monkeypatch.setattr(fleet, "_STEPS_THAT_FORGIVE", 16)
    model = stamping(count=1, n_envs=1, env_kwargs={"fails_at": 20}).learn(160, witness := Witness())
    assert assert_each_step_is_stored_once(model, witness) == 10


@pytest.mark.filterwarnings("ignore:Actor .*is replaced")
def test_an_actor_that_keeps_dying_early_ends_the_run(hosts):
    model = stamping(count=1, n_envs=1, steps=1)
    with pytest.raises(RuntimeError, match="Actor 0 on here has died 25 times in a row"):
        model.learn(100, Witness(lambda _: hosts.all[-1].kill()))
    assert model.num_timesteps == 25


@pytest.mark.filterwarnings("ignore:Actor . .*is replaced", "ignore:This resume is not exact")
def test_an_env_that_keeps_failing_ends_a_zoo_run_with_its_traceback_and_a_model(zoo, hosts, monkeypatch):
    monkeypatch.setitem(gym.registry, "Stamp-v0", gym.envs.registration.EnvSpec("Stamp-v0", StampEnv))
    Path("own.yml").write_text("default: {policy: MlpPolicy, n_timesteps: 200, actors: {count: 1, steps: 8}}")
    with pytest.raises(RuntimeError, match=r"(?s)failed 5 times.*stamps\.py.*ConnectionError: the simulator hung up"):
        zoo("-conf", "own.yml", "--env-kwargs", "fails_at:20", env="Stamp-v0")
    run = Path("logs/ndqn/Stamp-v0_1")
    assert NDQN.load(run / "Stamp-v0").num_timesteps == 5 * 16 and not hosts.alive

    ndqn("resume", run, "--actors", 8)
    model = NDQN.load(run / "Stamp-v0")
    assert (model.num_timesteps, model.actors) == (200, {"count": 8, "steps": 8, "timeout": 60})
    (run / "snapshots/finished").unlink()
    ndqn("resume", run)
    assert NDQN.load(run / "Stamp-v0").actors["count"] == 8


@pytest.mark.parametrize(("before", "after"), [(2, 3), (2, 0), (0, 2)])
def test_a_snapshot_resumes_with_another_number_of_actors(before, after, tmp_path):
    def stop(model):
        if model.num_timesteps == 40:
            signal.raise_signal(signal.SIGTERM)

    first, second, witness = stamping(), stamping(), Witness(stop)
    first.actors, second.actors = before, after
    with pytest.raises(TrainingInterrupted):
        first.learn(160, [SnapshotCallback(tmp_path, handle_signals=True), witness])
    with pytest.warns(UserWarning, match="not exact: the envs of actors are not saved"):
        second.learn(160, [SnapshotCallback(tmp_path, resume=True), witness := Witness()])
    names, steps = second.replay_buffer.observations[:, 0].T
    assert second.actors == after and len(names) == 80 and steps[:20].tolist() == list(range(20))
    assert second.replay_buffer.table["ends"][18:20, 0].tolist() == [False, True]


def test_a_callbacks_changes_to_the_env_reach_the_actors_of_a_resumed_run_once(tmp_path, monkeypatch):
    monkeypatch.setattr(StampEnv, "double", lambda env: env.pay(2 * env.reward), raising=False)

    def change_and_stop(model):
        if model.num_timesteps == 4:
            model.get_env().env_method("double")
            signal.raise_signal(signal.SIGTERM)

    def program():
        model = small_model(env=Rebuilt(), actors=1)
        model.get_env().reset()
        model.get_env().env_method("double")
        return model.learn(12, [SnapshotCallback(tmp_path, resume=True), Witness(change_and_stop)])

    with pytest.raises(TrainingInterrupted):
        program()
    with pytest.warns(UserWarning, match="not exact"):
        assert program().replay_buffer.rewards.ravel().tolist() == [2] * 4 + [4] * 8


def test_a_signal_is_heard_while_no_actor_answers(hosts, tmp_path):
    def fall_silent(model):
        if model.num_timesteps == 16:
            hosts.all[0].state = "hung"
            signal.raise_signal(signal.SIGTERM)

    model = stamping(count=1, timeout=5, train_freq=100)
    with pytest.raises(TrainingInterrupted):
        model.learn(1000, [SnapshotCallback(tmp_path, handle_signals=True), Witness(fall_silent)])
    assert [*tmp_path.glob("*step-16.snapshot")] and not model.training_run.while_waiting


def test_a_later_run_without_actors_starts_new_episodes():
    model = stamping(count=1, train_freq=1).learn(20)
    model.actors = 0
    model.learn(10, reset_num_timesteps=False)
    assert model.replay_buffer.observations[:, 0, 1].tolist() == [*range(10), *range(5)]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"backend": "torch"},
        {"autoscale": True, "average_weights": 3},
        {"head": "c51", "prioritized": True},
        {"bonus": "e_values", "parallel": True},
        {"space": MIXED},
        {"space": IMAGE, "torso": "compact", "downscale": 2, "center_frames": True},
    ],
    ids=str,
)
def test_actors_act_on_the_learners_weights(options):
    model = small_model(actors={"count": 1, "steps": 4}, epsilon=0.0, learning_rate=0.01, **options).learn(40)
    gaps, before = [], model.q_values(probe := model.observation_space.sample())

    def compare(names, _):
        if model.num_timesteps == 4:
            model.gradient_steps = 0
        if model.num_timesteps > 16:  # by when the last updates have reached them
            gaps.append(abs(model.training_run.player.last_values[:, 0] - model.q_values(model._last_obs)).max())
        return True

    model.learning_starts, model.train_freq = 0, model.train_freq._replace(frequency=1)
    model.learn(28, compare)
    assert max(gaps) < 1e-4 < abs(model.q_values(probe) - before).max()


def test_each_episode_of_an_ensemble_follows_one_head():
    steps = []

    def note(model):
        steps.append(model.training_run.player.last_values[0].argmax(axis=1))

    model = small_model(actors={"count": 1}, ensemble={"heads": 4, "prior_scale": 30}, **FROZEN).learn(
        140, Witness(note)
    )
    agrees = (np.array(steps) == model.replay_buffer.actions[:, 0]).reshape(20, 7, 4).all(axis=1)
    assert agrees.any(axis=1).all() and not agrees.all(axis=0).any()


def test_a_recurrent_replay_has_each_actors_own_states():
    recurrent = {"size": 4, "length": 2, "burn_in": 1}
    model = small_model(actors={"count": 2, "steps": 5}, recurrent=recurrent, **FROZEN).learn(40, witness := Witness())
    rows = [row for row, actor in enumerate(witness.actors) if actor["number"] == 1]
    state = None
    for step, row in enumerate(rows):
        expected = np.zeros(8) if step % 7 == 0 else np.concatenate(state, axis=None)
        np.testing.assert_allclose(model.replay_buffer.table["states"][row, 0], expected, atol=1e-3)
        _, state = model.predict(model.replay_buffer.observations[row, 0], state, np.array([step % 7 == 0]), True)
    assert len(rows) == 20
    model.train(2, 8)


@pytest.mark.parametrize("env_class", [MethodMaskEnv, KeyMaskEnv, InfoMaskEnv])
def test_actors_obey_masks_and_the_replay_gets_them(env_class):
    with warnings.catch_warnings(action="error"):  # an illegal action raises, and its actor would be replaced
        model = NDQN(policy_for(env_class.observation_space), env_class(), actors=2, prioritized=True, **QUICK)
        model.learn(100)
    sample = model.training_run.replay.draw(50)
    assert (sample.illegal.sum(dim=1) == 7).all() and not sample.illegal.gather(1, sample.actions).any()


def test_first_errors_by_hand():
    q_values = np.array([[1, 0], [2, 4], [3, -np.inf], [5, 6], [7, 1], [0, 9], [2, 8]])[:, None]
    actions, rewards = np.array([0, 0, 0, 1, 0, 1, 0])[:, None], np.array([1, 2, 3, 1, 9, 1, 9.0])[:, None]
    dones, timeouts = (np.isin(np.arange(7), steps)[:, None] for steps in ([2, 4], [4]))
    rows = zip(actions, rewards, dones, timeouts, strict=True)
    rows = [SimpleNamespace(actions=a, rewards=r, dones=d, timeouts=t) for a, r, d, t in rows]
    steps = [
        SimpleNamespace(values=q[:, None], transition=row, outcome=row) for q, row in zip(q_values, rows, strict=True)
    ]
    errors = first_errors(
        steps, DEFAULT.changed(n_steps=2, gamma=0.5, reward_scale=2, reward_clip=5), Actions(gym.spaces.Discrete(2))
    )
    targets = [2 + 4 / 2 + 3 / 4, 4 + 5 / 2, 5, 2 + 7 / 2, np.nan, 2 + 2 / 2, np.nan]
    np.testing.assert_allclose(errors[:, 0], np.abs(np.subtract(targets, [1, 2, 3, 6, 7, 9, 2])))


def test_transitions_arrive_with_their_priorities():
    model = small_model(actors={"count": 1, "steps": 7}, n_steps=1, prioritized={"alpha": 1}, **FROZEN | {"epsilon": 1})
    buffer = model.learn(28).replay_buffer
    now, after = (model.q_values(each[:, 0]) for each in (buffer.observations, buffer.next_observations))
    targets = buffer.rewards[:, 0] + 0.99 * (1 - buffer.dones[:, 0]) * after.max(axis=1)
    expected = np.abs(targets - now[np.arange(28), buffer.actions.ravel()])
    np.testing.assert_allclose(buffer.sampler.state_dict()["weights"], expected, atol=1e-4)


@pytest.mark.filterwarnings("ignore:The environment is already wrapped")
def test_monitors_and_the_episode_log_have_every_game_and_the_mean_leaves_out_explorers(tmp_path):
    env = make_vec_env(StampEnv, 2, monitor_dir=tmp_path / "each", env_kwargs={"length": 12})
    env = VecMonitor(env, str(tmp_path / "all"))
    model = NDQN("MlpPolicy", env, actors={"count": 2, "steps": 8}, **FROZEN | {"epsilon": 0.05})
    model.learn(2 * 2 * 48, [EpisodeLog(tmp_path / "games.csv"), mean := StopAtMean()])
    assert load_results(tmp_path / "each")["l"].tolist() == load_results(tmp_path)["l"].tolist() == [12] * 16
    assert env.venv.envs[0].get_episode_rewards() == [12] * 8
    games = [*csv.DictReader((tmp_path / "games.csv").read_text().splitlines())]
    assert sorted((game["env"], game["epsilon"]) for game in games) == sorted(
        [("0", "0.4"), ("1", "0.4"), ("2", "0.05"), ("3", "0.05")] * 4
    )
    assert {int(game["action_0"]) + int(game["action_1"]) for game in games} == {12}
    assert len(model.ep_info_buffer) == len(mean.recent) == 8


@pytest.mark.parametrize("is_stacked", [False, True])
def test_the_learners_vec_normalize_sees_every_actors_steps(is_stacked, hosts):
    normalizer = VecNormalize(make_vec_env(StampEnv, 1), gamma=1)
    env = VecFrameStack(normalizer, 2) if is_stacked else normalizer
    model = NDQN("MlpPolicy", env, actors={"count": 2, "steps": 5}, **QUICK).learn(40)
    assert normalizer.obs_rms.mean[1] == pytest.approx(2 * sum(range(21)) / 41, rel=1e-3)  # with its own reset's 0
    assert normalizer.ret_rms.mean == pytest.approx(10.5, rel=1e-3) and (model.replay_buffer.rewards == 1).all()
    assert hosts.all[0].shell.worker.env.obs_rms.count > 25  # more than it has seen itself
    assert (model.replay_buffer.observations.max() > 10) != is_stacked


def test_a_callbacks_changes_to_the_env_reach_present_and_later_actors(monkeypatch):
    monkeypatch.setattr(env_calls, "_MAX_CALLS", 2)
    monkeypatch.setattr(StampEnv, "render_nothing", lambda _: None, raising=False)

    def change(model):
        if model.num_timesteps == 8:
            model.get_env().env_method("pay", 3.0)
            model.actors = 2
        model.get_env().env_method("render_nothing")

    model = stamping(count=1, n_envs=1, steps=4).learn(40, witness := Witness(change))
    assert model.replay_buffer.rewards[:, 0].tolist() == [1] * 12 + [3] * 28
    assert witness.actors[-1]["number"] + witness.actors[-5]["number"] == 1  # still in batches of 4


class Rebuilt(StampEnv, gym.utils.EzPickle):
    def __init__(self):
        StampEnv.__init__(self)
        gym.utils.EzPickle.__init__(self)


class Connecting(StampEnv):
    def reset(self, **kwargs):
        self.connection = threading.Lock()
        return super().reset(**kwargs)


@pytest.mark.parametrize("env_class", [StampEnv, Rebuilt, Connecting])
def test_calls_between_two_runs_reach_the_actors_once(env_class, monkeypatch):
    monkeypatch.setattr(StampEnv, "double", lambda env: env.pay(2 * env.reward), raising=False)
    model = small_model(env=env_class(), actors=1)
    for _ in range(3):
        model.learn(4, reset_num_timesteps=False).get_env().env_method("double")
    assert model.replay_buffer.rewards.ravel().tolist() == [1] * 4 + [2] * 4 + [4] * 4


def test_each_monitor_gets_its_own_score():
    inner = Monitor(StampEnv(length=4))
    outer = Monitor(gym.wrappers.TransformReward(inner, lambda reward: reward / 2))
    small_model(env=outer, actors=1).learn(8)
    assert (inner.get_episode_rewards(), outer.get_episode_rewards()) == ([4, 4], [2, 2])


def test_native_ataris_games_reach_its_monitor_files(tmp_path):
    env = NativeAtariVecEnv(PONG, 2, monitor_dir=tmp_path, frame_stack=2, noop_max=0, episode_cap={"steps": 40})
    model = NDQN("CnnPolicy", env, actors=1, torso="compact", backend="torch", learning_starts=100).learn(40)
    assert load_results(tmp_path)["l"].tolist() == [game["l"] for game in model.ep_info_buffer] == [40] * 4


def test_rates_by_hand():
    timings = [(100, 1.0, 0.1, 10), (100, 3.0, 0.4, 20)]
    assert source.rates(timings, 4) == {"actors_fps": 200, "learner_fps": 400, "weights_age": 15, "limit": "actors"}
    assert source.rates(timings, 9)["limit"] == "learner"


def test_the_log_has_the_rates_and_the_weights_age(tmp_path):
    model = stamping(count=2, n_envs=1, learning_starts=0, train_freq=1, env_kwargs={"length": 200})
    model.set_logger(configure(str(tmp_path), ["csv"]))
    model.learn(420, log_interval=1)
    row = [*csv.DictReader((tmp_path / "progress.csv").read_text().splitlines())][-1]
    assert [row[f"actors/{key}"] for key in ("count", "replaced", "weights_age")] == ["2", "0", "16"]
    assert float(row["actors/actors_fps"]) > 0 < float(row["actors/learner_fps"])
    assert row["actors/limit"] in ("actors", "learner")


class Locked(NoiseEnv):
    def __init__(self):
        super().__init__()
        self.lock, self.rng = threading.Lock(), np.random.default_rng(0)


def test_an_env_that_cannot_be_pickled_is_built_from_its_spec_or_refused():
    env = gym.make(gym.envs.registration.EnvSpec("Locked-v0", Locked, max_episode_steps=3))
    assert small_model(env=env, actors=1).learn(12).replay_buffer.timeouts.ravel().tolist() == [0, 0, 1] * 4
    with pytest.raises(ValueError, match=r"cannot be pickled \(cannot pickle '_thread.lock' object\). Register it"):
        small_model(env=Locked(), actors=1).learn(12)


def test_a_call_of_the_env_that_actors_could_not_repeat_is_refused():
    env = small_model(actors=1).get_env()
    with pytest.raises(ValueError, match=r"Actors cannot repeat set_attr\('lock'\)"):
        env.set_attr("lock", threading.Lock())


def test_copies_of_an_env_have_generators_of_their_own():
    env = Locked()
    del env.lock
    copy = copy_of(DummyVecEnv([lambda: env])).content
    assert len({cloudpickle.loads(copy).envs[0].rng.random() for _ in range(3)}) == 3


def test_a_copy_of_native_atari_plays_as_the_original(tmp_path):
    env = NativeAtariVecEnv(PONG, 2, monitor_dir=tmp_path, frame_stack=2, frame_skip=9, noop_max=3, screen_size=42)
    copy, frames = cloudpickle.loads(copy_of(env).content), []
    for each in (env, copy):
        each.seed(1)
        each.reset()
        frames.append([each.step(np.array([2, 3]))[0] for _ in range(9)])
    assert np.array_equal(*frames) and not copy.results_writers


def test_the_zoos_wrappers_and_files_work(zoo):
    Path("own.yml").write_text(
        "default: {policy: MlpPolicy, n_timesteps: 128, n_envs: 2, frame_stack: 2, normalize: true, actors: 2,"
        " env_wrapper: [{gymnasium.wrappers.TimeLimit: {max_episode_steps: 4}}], episode_cap: {steps: 4}}"
    )
    run = zoo("-conf", "own.yml", "--eval-freq", 64) / "CartPole-v1_1"
    assert load_results(run)["l"].tolist() == [4] * 32 and (run / "best_model.zip").exists()
    assert NDQN.load(run / "CartPole-v1").training_run.record.normalization is not None


class OwnPredict(NDQN):
    def predict(self, *args, **kwargs):
        return super().predict(*args, **kwargs)


@pytest.mark.parametrize(
    ("build", "name"),
    [
        (lambda: small_model(actors=2, exploration="lll"), "exploration='lll'"),
        (
            lambda: small_model(actors=2, replay_buffer_class=ReplayBuffer, n_steps=1),
            "replay_buffer_class ReplayBuffer",
        ),
        (lambda: small_model(actors=2, algorithm=OwnPredict), "your own predict"),
        (lambda: small_model(actors=2, env=gym.make_vec("CartPole-v1", 2)), "vector env of Gymnasium's"),
        (lambda: small_model(actors=2, env=VecCountBonus(make_vec_env("FrozenLake-v1"))), "bonus wrapper"),
        (lambda: NDQN("auto", SelfPlayEnv(Nim()), actors=2), "self-play"),
        (lambda: NDQN.from_spaces(VECTOR, gym.spaces.Discrete(2), actors=2), "from_spaces"),
    ],
)
def test_what_cannot_work_is_refused_by_name(build, name):
    with pytest.raises(ValueError, match=f"actors cannot be used with .*{name}.*or set actors=0"):
        build()


@pytest.mark.parametrize(
    ("actors", "message"),
    [
        (-1, "actors must be a whole number, at least 0"),
        (True, "actors must be a whole number"),
        ({"steps": 3}, "actors must be a number, or a dict that has their count"),
        ({"count": 2, "timout": 3}, "Did you mean 'timeout'"),
    ],
)
def test_a_bad_value_is_named(actors, message):
    with pytest.raises(ValueError, match=message):
        small_model(actors=actors)


def test_without_ray_actors_give_the_install_command_and_a_model_still_loads(tmp_path, monkeypatch):
    small_model(actors=2).save(tmp_path / "model")
    monkeypatch.setattr(ray_nodes, "find_spec", lambda name: None)
    with pytest.raises(ImportError, match=r"actors needs the ray extra. Run: pip install 'sb3-ndqn\[ray\]'"):
        small_model(actors=2)
    assert NDQN.load(tmp_path / "model").q_values(th.zeros(3).numpy()).shape == (3,)
    assert NDQN.load(tmp_path / "model", NoiseEnv(), actors=0).learn(12).num_timesteps == 12


def test_actors_play_the_models_bins_and_branches():
    env = gym.wrappers.TransformAction(gym.make("Pendulum-v1"), lambda both: both[:1], gym.spaces.Box(-2, 2, (2,)))
    model = NDQN("MlpPolicy", env, actors=1, branches=True, bins=3, prioritized=True, backend="torch", **QUICK)
    stored = model.learn(80).replay_buffer.actions
    assert stored.shape == (80, 1, 2) and set(stored.ravel().tolist()) == {0, 1, 2}
