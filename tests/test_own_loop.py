"""`from_spaces`, `act` and `observe`. The oracle is `learn`, on the same env."""

import os
import signal
import warnings

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ndqn import NDQN
from sb3_ndqn.callbacks import SnapshotCallback, TrainingInterrupted
from tests.helpers import IMAGE, MIXED, QUICK, VECTOR, NoiseEnv, policy_for, weights
from tests.logs import counting_log
from tests.masked_envs import KeyMaskEnv, MethodMaskEnv

STEPS = 48
SMALL = QUICK | {"backend": "torch", "learning_rate": lambda left: 1e-2 * left, "exploration_fraction": 0.5}
TINY = {"net_arch": [8]}
OBS = np.zeros(3, np.float32)


class JointEnv(NoiseEnv):
    def __init__(self):
        super().__init__(action_space=spaces.MultiDiscrete([2, 3]))

    def step(self, action):
        obs, reward, *rest = super().step(0)
        return obs, reward * action[0] - action[1], *rest


class NestedEnv(NoiseEnv):
    def __init__(self):
        observations = spaces.Tuple((spaces.Discrete(3, start=1), spaces.Dict(vector=VECTOR)))
        super().__init__(observations, spaces.Dict(turn=spaces.Discrete(2), lamps=spaces.MultiBinary(2)))

    def step(self, action):
        obs, reward, *rest = super().step(0)
        return obs, reward * action["turn"] - action["lamps"][0], *rest


def timed(space=VECTOR):
    return gym.wrappers.TimeLimit(NoiseEnv(space), 5)


def options_for(env, **options):
    if options.get("policy") == "auto":
        return QUICK | options
    return SMALL | {"policy": policy_for(env.observation_space), "policy_kwargs": TINY} | options


def own_model(env=None, steps=STEPS, **options):
    env = env or timed()
    return NDQN.from_spaces(env.observation_space, env.action_space, steps, **options_for(env, **options))


def learnt(env, callback=None, **options):
    return NDQN(env=env, **options_for(env, **options)).learn(STEPS, callback)


def scribble(obs):
    for part in obs.values() if isinstance(obs, dict) else [obs]:
        if isinstance(part, np.ndarray):
            part[...] = 0


def play(model, env, steps=10**6, obs=None):
    """As a user would, who also overwrites each array once the model has had it. Returns the next observation."""
    masks = getattr(env, "action_masks", lambda: None)
    obs = env.reset(seed=0)[0] if obs is None else obs
    for _ in range(steps):
        action = model.act(obs, masks())
        scribble(obs)
        obs, reward, terminated, truncated, _ = env.step(action)
        is_last = truncated or model.num_timesteps == STEPS - 1
        goes_on = model.observe(obs, reward, terminated, truncated, action_masks=masks() if is_last else None)
        if terminated or truncated:
            scribble(obs)
            obs = env.reset()[0]
        if not goes_on and steps == 10**6:
            break
    return obs


CASES = {
    "torch": (timed, {}),
    "native": (timed, {"backend": "native"}),
    "auto": (timed, {"policy": "auto"}),
    "autoscale on torch": (timed, {"autoscale": True}),
    "prioritized": (timed, {"prioritized": True, "backend": "native"}),
    "episodes": (NoiseEnv, {"train_freq": (1, "episode"), "gradient_steps": -1, "learning_rate": 1e-2}),
    "a rollout past the budget": (timed, {"train_freq": 5, "learning_rate": 1e-2}),
    "guides": (timed, {"ensemble": 3, "bonus": "counts", "noisy": True, "exploration_repeat": 4}),
    "parallel": (timed, {"parallel": True, "prioritized": True}),
    "recurrent": (timed, {"recurrent": {"size": 8, "length": 4, "burn_in": 2}, "train_freq": 16}),
    "joint actions": (JointEnv, {}),
    "nested spaces": (NestedEnv, {"policy": "auto", "train_freq": 16, "gradient_steps": 2}),
    "mask argument": (MethodMaskEnv, {"train_freq": 2, "prioritized": True}),
    "mask key": (KeyMaskEnv, {"backend": "auto"}),
    "image": (lambda: timed(IMAGE), {"torso": "compact", "train_freq": 16}),
    "image in a dict": (lambda: timed(MIXED), {"train_freq": 24}),
}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("case", CASES)
def test_the_same_transitions_give_the_same_weights_as_learn(case):
    make_env, options = CASES[case]
    expected = learnt(make_env(), **options)
    model = own_model(make_env(), **options)
    play(model, make_env())
    assert model._n_updates == expected._n_updates > 0 and model.num_timesteps == expected.num_timesteps
    assert th.equal(weights(model), weights(expected))
    assert [game["r"] for game in model.ep_info_buffer] == [game["r"] for game in expected.ep_info_buffer] != []


class Diary(BaseCallback):
    def __init__(self, last_step=None):
        super().__init__()
        self.events, self.last_step = [], last_step

    def _on_step(self):
        logged = self.logger.name_to_value.get("rollout/exploration_rate")
        self.events.append((self.num_timesteps, logged, *(self.locals[k][0] for k in ("actions", "rewards", "dones"))))
        return self.num_timesteps != self.last_step

    def _on_training_start(self):
        self.events.append(self.locals["total_timesteps"])

    def _on_rollout_start(self):
        self.events.append("rollout")

    def _on_rollout_end(self):
        self.events.append(self.model._n_updates)

    def _on_training_end(self):
        self.events.append("end")


@pytest.mark.parametrize("last_step", [None, 22])
def test_callbacks_see_what_they_see_in_learn(last_step):
    expected = learnt(timed(), theirs := Diary(last_step))
    model = own_model(callback=(ours := Diary(last_step)))
    assert not ours.events
    obs = play(model, env := timed())
    assert ours.events == theirs.events
    if last_step:
        play(model, env, 12, obs)
        assert ours.events == theirs.events and model._n_updates == expected._n_updates


def test_the_log_has_the_scores(capsys):
    model = own_model(verbose=1, log_interval=2)
    for reward in (1, 2, 4, 8):
        model.act(OBS)
        model.observe(OBS, reward, reward in (2, 8), False)
    assert "ep_rew_mean       | 7.5 " in capsys.readouterr().out


def test_past_the_budget_the_schedules_stay_at_their_ends():
    model = own_model(steps=16, learning_rate=lambda left: 0.001 + left)
    play(model, timed(), 40)
    assert (model._n_updates, model.exploration_rate) == (8, 0.05)
    assert model.policy.optimizer.param_groups[0]["lr"] == 0.001


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_restarted_program_resumes_exactly_where_its_simulator_does(tmp_path):
    def start():
        return own_model(callback=SnapshotCallback(tmp_path, steps=24, resume=True))

    obs = play(first := start(), env := timed(), 24)
    play(second := start(), env, obs=obs)
    assert th.equal(weights(second), weights(learnt(timed())))
    with pytest.raises(RuntimeError, match="taken over the snapshots"):
        first.act(OBS)
    (third := start()).act(OBS)  # in a new episode, after the run's end
    assert third.num_timesteps == STEPS and th.equal(weights(third), weights(second))


def test_a_signal_between_calls_writes_a_snapshot_at_once(tmp_path):
    model = own_model(callback=SnapshotCallback(tmp_path, handle_signals=True))
    model.act(play(model, timed(), 18))
    with pytest.raises(TrainingInterrupted):
        signal.raise_signal(signal.SIGTERM)
    with pytest.warns(UserWarning, match="not exact: a signal"):
        resumed = own_model(callback=SnapshotCallback(tmp_path, resume=True, handle_signals=False))
    play(resumed, timed(), 2)
    assert (resumed.num_timesteps, resumed._n_updates) == (20, model._n_updates + 1)


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_restarted_program_has_the_trained_model_before_it_acts(tmp_path):
    play(first := own_model(callback=SnapshotCallback(tmp_path, resume=True)), timed())
    second = own_model(callback=SnapshotCallback(tmp_path, resume=True))
    second.save(tmp_path / "model")
    assert second.num_timesteps == STEPS and np.array_equal(second.q_values(OBS), first.q_values(OBS))
    assert th.equal(weights(NDQN.load(tmp_path / "model")), weights(first))


def test_what_a_restarted_program_adds_or_learns_before_it_acts_is_kept(tmp_path):
    play(first := own_model(callback=SnapshotCallback(tmp_path, resume=True)), timed())
    second = own_model(callback=SnapshotCallback(tmp_path, resume=True)).add_data(counting_log(12)).learn_offline(20)
    trained = weights(second)
    second.act(OBS)
    assert (second.replay_buffer.size(), second._n_updates) == (STEPS + 12, first._n_updates + 20)
    assert th.equal(weights(second), trained)


@pytest.mark.parametrize("trained_by_learn", [False, True])
def test_a_loaded_model_goes_on(tmp_path, trained_by_learn):
    options = {"torso": "compact", "train_freq": 12, "exploration_fraction": 1, "exploration_final_eps": 0}
    if trained_by_learn:
        model = learnt(timed(IMAGE), Diary(12), **options)
    else:
        play(model := own_model(timed(IMAGE), **options), timed(IMAGE), 12)
    model.save(tmp_path / "model")
    play(loaded := NDQN.load(tmp_path / "model", trust=True), timed(IMAGE), 12)
    assert (loaded.num_timesteps, loaded.exploration_rate, loaded._n_updates) == (24, 0.5, model._n_updates + 1)


def test_a_model_that_learn_trained_takes_nested_values_as_the_env_has_them(tmp_path):
    learnt(env := NestedEnv(), Diary(2), policy="auto").save(tmp_path / "model")
    model = NDQN.load(tmp_path / "model")
    assert model.act((3, {"vector": OBS})) in env.action_space
    model.observe((1, {"vector": OBS}), 0, False, False, action={"lamps": [1, 0], "turn": 1})
    taken = model.training_run.actions.decode(model.replay_buffer.actions[0, 0])[0]
    assert (taken["lamps"].tolist(), taken["turn"]) == ([1, 0], 1)


def test_refused_calls_change_nothing():
    model, env = own_model(), timed()
    obs = env.reset(seed=0)[0]
    with pytest.raises(RuntimeError, match="Call act first"):
        model.observe(obs, 0, False, False)
    for _ in range(STEPS):
        for arguments, message in [
            ((obs[:2],), r"obs must have the shape \(3,\)"),
            (((obs, {}),), "obs must be numbers"),
            ((obs * np.nan,), "NaN"),
            (([1e300] * 3,), "float32 cannot hold"),
            ((obs, [0, 0, 0]), "allows no action"),
            ((obs, [1, 1]), "needs 3 flags"),
            ((obs, [0, 1, 2]), "a flag for each action"),
        ]:
            with pytest.raises(ValueError, match=message):
                model.act(*arguments)
        action = model.act(obs.tolist())
        with pytest.raises(RuntimeError, match="twice"):
            model.act(obs)
        with pytest.raises(RuntimeError, match="act and observe"):
            model.learn(10)
        obs, reward, terminated, truncated, _ = env.step(action)
        for arguments, message in [
            ((obs, np.inf, False, False), "reward holds NaN"),
            ((obs, None, False, False), "reward must be numbers"),
            ((obs, 0, 0.5, False), "terminated must be True or False"),
            ((obs, 0, False, {}), "truncated must be True or False"),
        ]:
            with pytest.raises(ValueError, match=message):
                model.observe(*arguments)
        model.observe(obs, reward, terminated, truncated)
        obs = env.reset()[0] if truncated else obs
    assert th.equal(weights(model), weights(learnt(timed())))


def test_an_action_whose_outcome_is_lost_can_be_dropped():
    model = own_model()
    model.act(OBS)
    with pytest.raises(RuntimeError, match="twice"):
        model.act(OBS + 1)
    model.act(OBS + 1)
    model.observe(OBS, 0, False, False)
    assert model.replay_buffer.observations.tolist() == [[[1, 1, 1]]]


def test_no_return_runs_across_an_unreported_reset():
    model = own_model(gamma=1.0)
    with pytest.warns(UserWarning, match="another observation") as caught:
        for obs, reward in [(0, 1), (1, 2), (5, 4), (9, 8)]:
            model.act(OBS + obs)
            model.observe(OBS + obs + 1, reward, False, False)
    assert len(caught) == 1
    assert model.replay_buffer.gather(np.arange(4), np.zeros(4, int)).rewards.ravel().tolist() == [3, 2, 4, 8]


def test_the_action_that_was_really_taken_is_stored():
    model = own_model(env=NoiseEnv(action_space=spaces.Discrete(3, start=5)))
    assert model.act(OBS, [1, 1, 0]) in (5, 6)
    for action, message in [(7, "illegal"), (8, "must lie in")]:
        with pytest.raises(ValueError, match=message):
            model.observe(OBS, 0, True, False, action=action)
    for action in (6, 5, 5, 6):
        model.observe(OBS, 0, True, False, action=action)
        model.act(OBS, [1, 1, 1])
    assert model.replay_buffer.actions.ravel().tolist() == [6, 5, 5, 6]


def test_masks_may_begin_late_and_be_unknown_at_a_time_limit():
    model = own_model(steps=4, n_steps=1, replay_buffer_kwargs={"assume_legal": True})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for mask, truncated in [(None, False), ([0, 1, 0], False), ([0, 0, 1], True), ([1, 0, 0], False)]:
            model.act(OBS, mask)
            goes_on = model.observe(OBS, 0, False, truncated)
    assert not goes_on and ["time limit" in str(each.message) for each in caught] == [True]
    sample = model.training_run.replay.sample_at(np.arange(4))
    assert (~sample.illegal).int().tolist() == [[1, 1, 1], [0, 1, 0], [0, 0, 1], [1, 0, 0]]
    assert (~sample.next_illegal).int().tolist() == [[1, 1, 1], [0, 0, 1], [1, 1, 1], [1, 1, 1]]


def test_with_an_env_the_model_learns_and_does_not_act():
    play(model := own_model(), timed(), 6)
    model.set_env(timed())
    assert model.learn(8, reset_num_timesteps=False).num_timesteps == 14
    with pytest.raises(RuntimeError, match="from_spaces"):
        model.act(OBS)


def test_bad_arguments_of_from_spaces():
    with pytest.raises(TypeError, match="two spaces"):
        NDQN.from_spaces((3,), 2)
    with pytest.raises(ValueError, match="total_timesteps"):
        NDQN.from_spaces(VECTOR, spaces.Discrete(2), 0)
    with pytest.raises(ValueError, match="no bounds"):
        NDQN.from_spaces(VECTOR, spaces.Box(0, np.inf))


def test_a_model_that_needs_its_normaliser_takes_no_raw_observations(tmp_path):
    NDQN("MlpPolicy", VecNormalize(make_vec_env(NoiseEnv)), policy_kwargs=TINY).save(tmp_path / "model")
    model = NDQN.load(tmp_path / "model")
    for call in (lambda: model.act(OBS), lambda: model.add_data({})):
        with pytest.raises(ValueError, match="trained under VecNormalize"):
            call()


def test_act_refuses_to_go_without_the_masks_that_the_model_had(tmp_path):
    NDQN("MlpPolicy", MethodMaskEnv(), policy_kwargs=TINY).save(tmp_path / "model")
    model = NDQN.load(tmp_path / "model")
    for _ in range(2):  # before the loop has had a mask, and after
        with pytest.raises(ValueError, match="trained with action masks, and got none"):
            model.act(OBS)
        assert model.act(OBS, np.arange(9) == 4) == 2
        model.observe(OBS, 0, False, False)


@pytest.mark.filterwarnings("ignore:The action mask at a time limit", "ignore:act got another")
@pytest.mark.parametrize(("truncated", "following"), [(True, OBS), (False, OBS + 1)], ids=["time limit", "jump"])
def test_no_value_is_backed_up_from_a_state_whose_mask_never_came(truncated, following):
    model = own_model(n_steps=1)
    model.act(OBS, [1, 1, 0])
    model.observe(OBS, 0, False, truncated)
    model.act(following, [0, 1, 1])
    assert model.replay_buffer.sample(4).dones.all()


def test_a_warm_start_at_each_restart_cannot_undo_the_run(tmp_path):
    own_model(seed=1).save_weights(tmp_path / "start")
    play(first := own_model(callback=SnapshotCallback(tmp_path, resume=True)), timed())
    second = own_model(callback=(snapshots := SnapshotCallback(tmp_path, resume=True)))
    with pytest.raises(RuntimeError, match=r"load_weights would throw that away.*has_resumed"):
        second.load_weights(tmp_path / "start")
    assert snapshots.has_resumed and th.equal(weights(second), weights(first))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_ends_at_a_signal_and_writes_no_snapshot(tmp_path):
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    play(own_model(callback=SnapshotCallback(tmp_path)), timed(), 2)
    if (child := os.fork()) == 0:
        try:
            signal.raise_signal(signal.SIGTERM)
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGTERM
    assert len(list(tmp_path.glob("*.snapshot"))) == 1
