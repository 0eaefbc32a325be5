import threading
from contextlib import suppress
from pathlib import Path

import optuna
import pytest
import torch as th
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.trial import TrialState
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from sb3_ndqn import NDQN
from sb3_ndqn.config import options as settings
from sb3_ndqn.zoo import search_space
from tests.helpers import PONG, weights

SEARCH = ["-optimize", "--no-optim-plots"]
SQLITE = ["--storage", "sqlite:///study.db", "--study-name", "study"]


def trials(storage="sqlite:///study.db"):
    storage = JournalStorage(JournalFileBackend(storage)) if storage.endswith(".log") else storage
    return optuna.load_study(study_name="study", storage=storage).trials


def draws(entry, pinned=None):
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
    for trial in (study.ask() for _ in range(40)):
        drawn = search_space.sample(trial, 0, 1, {"entry": entry | (pinned or {}), "pinned": pinned or {}})
        assert search_space.convert(trial.params) == drawn
        yield drawn


@pytest.mark.parametrize("policy", ["MlpPolicy", "CnnPolicy"])
def test_draws_are_valid_cover_our_options_and_convert_back(policy):
    entry, heads, switched_on = {"policy": policy, "loss": "mse"}, set(), set()
    for drawn in draws(entry):
        checked = settings.checked(entry | drawn)
        assert checked.keys() == drawn.keys()
        assert ("huber_delta" in drawn) == (drawn["loss"] == "huber" and checked["head"]["kind"] != "c51")
        heads.add(checked["head"]["kind"])
        switched_on |= {name for name, value in drawn.items() if value}
    assert heads == {"scalar", "c51", "qr", "iqn"}
    assert switched_on >= {"n_steps", "double", "dueling", "tau", "prioritized", "noisy", "munchausen"}
    assert ("augment" in switched_on) == (policy == "CnnPolicy")


@pytest.mark.parametrize(
    ("entry", "pinned", "left_out"),
    [
        ({}, {"loss": "mse"}, {"head", "loss", "huber_delta"}),
        ({}, {"head": {"kind": "c51"}, "noisy": True}, {"head", "noisy", "loss", "huber_delta"}),
        ({"policy": "own.Policy"}, {}, {"head", "noisy"}),
        ({"replay_buffer_class": "HerReplayBuffer"}, {}, {"prioritized"}),
    ],
)
def test_what_is_pinned_or_would_be_refused_is_not_drawn(entry, pinned, left_out):
    assert not any(left_out & drawn.keys() for drawn in draws(entry, pinned))


@pytest.mark.parametrize("storage", ["sqlite:///study.db", "study.log"])
def test_a_search_and_then_training_its_first_trial(zoo, storage):
    Path("own.yml").write_text(
        "default: {policy: MlpPolicy, n_timesteps: 100, policy_kwargs: dict(activation_fn=nn.ELU)}"
    )
    study = ["-conf", "own.yml", "--storage", storage, "--study-name", "study", "-params", "batch_size:8"]
    logs = zoo(*SEARCH, "--n-trials", 2, *study)
    first, second = trials(storage)
    assert first.state == second.state == TrialState.COMPLETE
    assert "batch_size_pow" not in first.params
    assert not list(logs.glob("CartPole-v1_*"))

    model = NDQN.load(zoo("--trial-id", 0, *study) / "CartPole-v1_1/CartPole-v1")
    assert (model.n_steps, model.gamma) == (first.params["n_steps"], 1 - first.params["one_minus_gamma"])
    assert (model.batch_size, model.policy.activation_fn.__name__) == (8, "ELU")
    assert model._n_updates == first.user_attrs["updates"] > 0
    with pytest.raises(ValueError, match="no trial 7"):
        zoo("--trial-id", 7, *study)


def test_a_drawn_option_keeps_the_entrys_other_settings(zoo, monkeypatch):
    own = "munchausen: {alpha: 0.5}, prioritized: {beta: 0.7}, head: {kind: c51, atoms: 5}"
    Path("own.yml").write_text(f"default: {{policy: MlpPolicy, n_timesteps: 2, {own}}}")
    drawn = {"munchausen": True, "munchausen_tau": 0.1, "prioritized": True, "prioritized_alpha": 0.3}
    drawn |= {"head": "c51", "c51_limit": 7.0, "train_freq": 1, "subsample_steps": 1, "net_arch": "small"}
    optuna.create_study(storage="sqlite:///study.db", study_name="study", direction="maximize").enqueue_trial(drawn)
    models, learn = [], NDQN.learn
    monkeypatch.setattr(NDQN, "learn", lambda model, *args, **kwargs: models.append(learn(model, *args, **kwargs)))
    zoo(*SEARCH, *SQLITE, "--n-trials", 1, "-conf", "own.yml")
    zoo("--trial-id", 0, *SQLITE, "-conf", "own.yml")
    assert len(models) == 2
    for model in models:
        assert (model.munchausen["tau"], model.munchausen["alpha"]) == (0.1, 0.5)
        assert (model.prioritized["alpha"], model.prioritized["beta"]) == (0.3, 0.7)
        assert (model.head["v_max"], model.head["atoms"]) == (7, 5)


def test_a_short_atari_trial_trains(zoo):
    short = ["--env-kwargs", "max_num_frames_per_episode:100", "-conf", "long", "-params", "batch_size:4"]
    zoo(*SEARCH, *SQLITE, "--n-trials", 1, "-n", 40, *short, env="BreakoutNoFrameskip-v4")
    assert trials()[0].user_attrs["updates"] == 9


def test_a_search_draws_over_the_pong_entrys_schedule(zoo):
    short = ["--env-kwargs", "max_num_frames_per_episode:100", "-params", "batch_size:4", "n_envs:2", "head:'scalar'"]
    zoo(*SEARCH, *SQLITE, "--n-trials", 1, "-n", 20, *short, env=PONG)
    (trial,) = trials()
    assert (trial.user_attrs["updates"], "learning_rate" in trial.params) == (9, True)


def test_trials_on_threads_follow_their_recorded_seeds(zoo, monkeypatch):
    seed_globals, both_have_seeded, models = OffPolicyAlgorithm.set_random_seed, threading.Barrier(2, timeout=0.5), []

    def seed_and_give_way(model, seed):
        models.append(model)
        seed_globals(model, seed)
        with suppress(threading.BrokenBarrierError):
            both_have_seeded.wait()

    monkeypatch.setattr(OffPolicyAlgorithm, "set_random_seed", seed_and_give_way)
    study = [*SQLITE, "-n", 64, "-params", "batch_size:8", "n_envs:2", "train_freq:1", "gradient_steps:1"]
    with pytest.warns(UserWarning, match="the search is not repeatable"):
        zoo(*SEARCH, "--n-trials", 2, "--n-jobs", 2, "--pruner", "none", *study)
    trained = {model.seed: weights(model) for model in models}
    for trial in trials():
        logs = zoo("--trial-id", trial.number, "--seed", trial.user_attrs["seed"], *study)
        alone = NDQN.load(logs / f"CartPole-v1_{trial.number + 1}/CartPole-v1")
        assert alone._n_updates > 0 and th.equal(weights(alone), trained[alone.seed])


def test_weak_trials_are_pruned_early(zoo):
    zoo(*SEARCH, *SQLITE, "--n-trials", 6, "-n", 240, "--n-evaluations", 3, "--n-startup-trials", 1)
    assert min(trial.user_attrs["steps"] for trial in trials() if trial.state == TrialState.PRUNED) < 240


def test_an_error_is_a_failure_and_not_pruning(zoo):
    with pytest.raises(ValueError, match="needs uint8 images"):
        zoo(*SEARCH, *SQLITE, "--n-trials", 3, "-n", 80, "-params", "downscale:2")
    assert [trial.state for trial in trials()] == [TrialState.FAIL]


@pytest.mark.parametrize(("policy", "expected"), [("auto", [False, True]), ("MlpPolicy", [True, True])])
def test_a_search_tries_autos_own_settings_first(policy, expected):
    study = optuna.create_study()
    assert [bool(search_space.sample(study.ask(), 0, 1, {"entry": {"policy": policy}})) for _ in range(2)] == expected
