from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import rl_zoo3
from rl_zoo3.exp_manager import ExperimentManager
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.vec_env import VecFrameStack

from sb3_ndqn import NDQN
from sb3_ndqn.config.yaml_text import parse_yaml
from sb3_ndqn.zoo.config_file import SHIPPED
from sb3_ndqn.zoo.entry import clean
from sb3_ndqn.zoo.manager import NDQNManager
from tests.helpers import PONG

TYPED = """\
CartPole-v1:
  policy: MlpPolicy
  n_timesteps: 1e2
  buffer_size: 100_000
  learning_starts: 1.5e1
  learning_rate: 1e-4
  frame_stack: null
  policy_kwargs: {optimizer_kwargs: {eps: 1e-5}}
"""
SHORT_GAMES = ["--env-kwargs", "max_num_frames_per_episode:200"]


@pytest.mark.parametrize(
    "path", sorted({*SHIPPED.glob("*.yml")} - {*SHIPPED.glob("a2c_*")}), ids=lambda path: path.name
)
def test_shipped_entries_pass_the_checks(path):
    for entry in parse_yaml(path.read_bytes(), path).values():
        assert clean(entry)["n_timesteps"] > (0 if entry["policy"] == "auto" else entry["learning_starts"])


@pytest.mark.parametrize("env", ["CartPole-v1", "Acrobot-v1", "MountainCar-v0", "LunarLander-v3", "FrozenLake-v1"])
def test_entries_train_with_checkpoints_and_a_best_model(zoo, env):
    # Each entry's n_envs divides 192.
    run = zoo("-n", 384, "--save-freq", 192, "--eval-freq", 192, "-params", "learning_starts:64", env=env) / f"{env}_1"
    assert NDQN.load(run / env)._n_updates >= 8
    assert NDQN.load(run / "rl_model_192_steps").num_timesteps == 192
    assert np.load(run / "evaluations.npz")["timesteps"].tolist() == [192, 384]
    assert NDQN.load(run / "best_model").num_timesteps in (192, 384)


@pytest.mark.parametrize(("arguments", "evaluated"), [([], [100]), (["--eval-freq", 40], [40, 80, 100])])
def test_the_pong_model_predicts_on_standard_observations(zoo, arguments, evaluated):
    params = ["-params", "learning_starts:50", "n_envs:2"]
    run = zoo("-n", 100, *arguments, *SHORT_GAMES, *params, env=PONG) / f"{PONG}_1"
    model, env = NDQN.load(run / PONG), VecFrameStack(make_atari_env(PONG, 3), 4)
    assert model._n_updates > 0
    assert model.q_values(env.reset()).shape == (3, 6)
    assert np.load(run / "evaluations.npz")["timesteps"].tolist() == evaluated


@pytest.mark.parametrize("rule", ["None", "1000"], ids=["alone", "with a stop rule"])
@pytest.mark.parametrize(("flags", "first"), [([], 64), (["--eval-freq", 96], 96)])
def test_an_entrys_eval_freq_holds_unless_the_flag_is_given(zoo, rule, flags, first):
    run = zoo("-n", 128, *flags, "-params", "eval_freq:64", f"stop_when_solved:{rule}") / "CartPole-v1_1"
    assert np.load(run / "evaluations.npz")["timesteps"][0] == first


def test_a_run_that_is_shorter_than_the_entrys_eval_freq_is_evaluated_at_its_end(zoo):
    run = zoo("-n", 128, "-params", "eval_freq:1000") / "CartPole-v1_1"
    assert np.load(run / "evaluations.npz")["timesteps"].tolist() == [128]


def chosen_entry(params=None, **arguments):
    manager = NDQNManager(Namespace(), "ndqn", "ALE/Pong-v5", "logs", hyperparams=params, **arguments)
    return manager.read_hyperparameters()[1]


@pytest.mark.parametrize("arguments", [{"env_kwargs": {"mode": 1}}, {"params": {"train_freq": 2}}], ids=str)
def test_sticky_pong_keeps_its_entry_whatever_the_command_changes(arguments):
    assert chosen_entry(**arguments)["n_timesteps"] == 2_000_000


@pytest.mark.parametrize(("policy", "has_autos_network"), [("MlpPolicy", True), ("sb3_ndqn.policies.MlpPolicy", False)])
def test_a_named_policy_gets_the_other_settings_of_auto(zoo, policy, has_autos_network):
    env = "FrozenLake-v1"
    logs = zoo("-n", 32, "-params", f"policy:{policy!r}", "batch_size:4", env=env)
    named, auto = NDQN.load(logs / f"{env}_1/{env}"), NDQN("auto", env).learn(32)
    for name in ("gamma", "epsilon", "train_freq", "gradient_steps", "target_update_interval", "learning_starts"):
        assert getattr(named, name) == getattr(auto, name)
    assert (named.batch_size, named.torso) == (4, auto.torso if has_autos_network else None)


@pytest.mark.parametrize(
    ("arguments", "is_native"),
    [
        ({}, True),
        ({"env_kwargs": {"mode": 1}}, True),
        ({"env_kwargs": {"obs_type": "rgb"}}, False),
        ({"eval_env_kwargs": {"render_mode": "rgb_array"}}, False),
        ({"env_kwargs": {"frameskip": 2}}, False),
        ({"vec_env_type": "subproc"}, True),
        ({"params": {"monitor_kwargs": {"info_keywords": ["lives"]}}}, False),
        ({"params": {"env_wrapper": ["stable_baselines3.common.atari_wrappers.WarpFrame"]}}, False),
    ],
    ids=str,
)
def test_auto_takes_native_atari_only_where_it_can_do_all_that_is_asked(arguments, is_native):
    assert chosen_entry(config="fast", **arguments)["native_atari"] is is_native


def test_native_atari_is_not_taken_where_only_the_env_skips_frames():
    params = {"env_wrapper": [{"stable_baselines3.common.atari_wrappers.AtariWrapper": {"frame_skip": 1}}]}
    assert chosen_entry(params, config="fast")["native_atari"] is False
    with pytest.raises(ValueError, match="would skip frames by itself"):
        chosen_entry(params)


@pytest.mark.parametrize("flag", ["env_kwargs", "eval_env_kwargs"])
def test_native_atari_refuses_a_frame_skip_that_it_would_ignore(flag):
    with pytest.raises(ValueError, match="would skip frames by itself"):
        chosen_entry({"native_atari": True}, config="fast", **{flag: {"frameskip": 2}})


def test_fast_is_the_entry_for_other_games():
    fast, usual = (parse_yaml((SHIPPED / name).read_bytes(), name) for name in ("fast.yml", "ndqn.yml"))
    assert fast == {"atari": usual["atari"]}


def test_fast_keeps_a_torso_that_takes_small_frames():
    assert chosen_entry({"downscale": 6}, config="fast")["torso"] == {"kind": "compact", "features_dim": 512}


@pytest.mark.parametrize("native", [False, True])
def test_an_action_lasts_four_frames_in_v5_games(zoo, native):
    params = ["-conf", "long", "-params", "learning_starts:10", f"native_atari:{native}", "torso:'compact'"]
    zoo("-n", 60, "--eval-freq", -1, *SHORT_GAMES, *params, env="ALE/Boxing-v5")
    model = NDQN.load("logs/ndqn/ALE-Boxing-v5_1/ALE-Boxing-v5")
    assert model._episode_num == 1  # at 16 frames an action, 60 steps would be five games of 200 frames


def test_the_zoos_own_dqn_file(zoo):
    run = zoo("-n", 1100, "-conf", Path(rl_zoo3.__file__).parent / "hyperparams/dqn.yml") / "CartPole-v1_1"
    model = NDQN.load(run / "CartPole-v1")
    assert (model.gradient_steps, model.policy.net_arch, model._n_updates) == (128, [256, 256], 256)


@pytest.mark.parametrize(
    "data",
    [TYPED.replace("\n", "\r\n").encode("utf-8-sig"), TYPED.replace("1e-4", "'0.0001'").encode("utf-16")],
    ids=["windows", "quoted"],
)
def test_yaml_as_people_type_and_save_it(zoo, data):
    Path("own.yml").write_bytes(data)
    run = zoo("-conf", "own.yml") / "CartPole-v1_1"
    model = NDQN.load(run / "CartPole-v1")
    group = model.policy.optimizer.param_groups[0]
    assert (model.num_timesteps, model.buffer_size, model.learning_starts) == (100, 100_000, 15)
    assert (group["lr"], group["eps"]) == (0.0001, 0.00001)
    assert "frame_stack" not in (run / "CartPole-v1/config.yml").read_text()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (f"# r\xe9glages\n{TYPED}".encode("latin-1"), "not UTF-8"),
        (b"", "no usable entry"),
        (b"CartPole-v1:", "no usable entry"),
        (b"CartPole-v1: {policy: MlpPolicy}", "lack n_timesteps"),
        (TYPED.replace("buffer_size", "bufer_size").encode(), "Did you mean 'buffer_size'"),
        (TYPED.replace("1e-4", "lin_fast").encode(), "learning_rate must"),
        (TYPED.encode() + b"  seed: 3", "use --seed"),
        (TYPED.encode() + b"  native_atari: true", "AtariWrapper"),
        (TYPED.encode() + b"  stop_when_solved: {games: 3}", "score of stop_when_solved"),
        (TYPED.encode() + b"  downscale: 2", "needs uint8 images"),
    ],
)
def test_a_bad_file_names_the_cause_and_leaves_no_run_folder(zoo, data, message):
    Path("own.yml").write_bytes(data)
    with pytest.raises(ValueError, match=message):
        zoo("-conf", "own.yml")
    assert not list(Path().glob("logs/ndqn/*"))


def test_the_entrys_env_kwargs_reach_evaluation(zoo):
    run = zoo("-n", 1104, "--eval-freq", 1104, "-params", "env_kwargs:{'max_episode_steps':3}") / "CartPole-v1_1"
    assert np.load(run / "evaluations.npz")["ep_lengths"].tolist() == [[3]]


def test_a_run_too_short_to_train_warns(zoo):
    with pytest.warns(UserWarning, match="will not train"):
        zoo("-n", 16)


def test_runs_started_together_get_a_folder_each(tmp_path):
    managers = [ExperimentManager(None, "ndqn", "CartPole-v1", str(tmp_path)) for _ in range(2)]
    for manager in managers:
        manager.create_log_folder()
    assert [Path(manager.save_path).name for manager in managers] == ["CartPole-v1_1", "CartPole-v1_2"]
