"""The files that `-conf` names, as people write them."""

import pickle
import traceback
from pathlib import Path

import pytest
import rl_zoo3
import torch as th
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_ndqn import NDQN
from sb3_ndqn.distributed.jobs.zoo_arguments import ZooArguments
from tests.helpers import enjoy

ENTRY = "default:\n  policy: MlpPolicy\n  n_timesteps: 12\n  learning_starts: 4\n"
QRDQN = Path(rl_zoo3.__file__).parent / "hyperparams/qrdqn.yml"
MODEL = "CartPole-v1_1/CartPole-v1"


@pytest.fixture
def read(tmp_path, monkeypatch):
    """The entry that a run would train with."""
    monkeypatch.chdir(tmp_path)

    def read(text, *arguments, name="own.yml"):
        Path(name).write_text(text)
        return ZooArguments.parse(("-conf", name, *arguments)).entry("ndqn", "CartPole-v1")

    return read


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ("gamma: 0.5", "gamma is outside every entry"),
        ("policy_kwargs: {net_arch: [8]}", "policy_kwargs is outside every entry"),
        ("  gamma: 0.5\n  gamma: 0.9", "Line 6 of own.yml.* gives gamma again, after line 5"),
        ("  gamma: 0.5\n  gamma: 0.5", "gives gamma again"),
        (ENTRY, "gives default again"),
        ("  policy_kwargs: {net_arch: [500, 1,500]}", "1,500, which may be one number or two"),
        ("  prioritized: {alpha: 0.5, alpha: 1}", "gives alpha again"),
        ("  epsilon: {0: 1, 50,000: 0.1}", "50,000, which YAML reads as two numbers"),
        ("  policy_kwargs: {net_arch: (16, 16)}", r"net_arch.*Write a list as \[16, 16\]"),
        ("  policy_kwargs:\n    net_arch: 16, x", "net_arch of policy_kwargs must be a list.* Got '16, x'"),
        ("  policy_kwargs: {net_arch: 64}", "net_arch of policy_kwargs must be a list"),
        ("  policy_kwargs: {net_arch: {pi: [8]}}", "net_arch of policy_kwargs must be a list"),
        ("  policy_kwargs: {netarch: [8]}", "Did you mean 'net_arch'"),
        ("  policy_kwargs:\n    net_arch: [8]\n    gamma: 0.5", "gamma belongs beside policy_kwargs"),
        ("  policy_kwargs: {activation_fn: relu}", "activation_fn of policy_kwargs must be a class, as in nn.ReLU"),
        ("  policy_kwargs: {activation_fn: nn.Relu}", "activation_fn .* AttributeError.* Got 'nn.Relu'"),
        ("  policy_kwargs: {optimizer_kwargs: 0.1}", "optimizer_kwargs of policy_kwargs must be a mapping"),
        ("  policy_kwargs: dict(net_arch=[8]", "policy_kwargs must .* SyntaxError"),
        ("  policy_kwargs: [8]", "policy_kwargs must be a mapping"),
        ("  normalize: {norm_obs: 'False'}", "norm_obs of normalize must be true or false"),
        ("  normalize: {norm_rewards: false}", "Did you mean 'norm_reward'"),
        ("  normalize: 3", "normalize must be true, false"),
        ("  env_kwargs: sutton_barto_reward:true", "env_kwargs must be a mapping"),
        ("  env_wrapper: TimeLimit", "env_wrapper names 'TimeLimit'"),
        (
            "  env_wrapper:\n  - gymnasium.wrappers.TimeLimit:\n    max_episode_steps: 3",
            "env_wrapper.* indented",
        ),
        ("  optimize_memory_usage: 'False'", "optimize_memory_usage must be true or false"),
    ],
)
def test_a_slip_is_named(read, lines, cause):
    with pytest.raises(ValueError, match=cause):
        read(ENTRY + lines)


@pytest.mark.parametrize(("policy", "cause"), [("", "lack policy"), ("mlp", "policy must be one of MlpPolicy")])
def test_a_bad_policy_is_named(read, policy, cause):
    with pytest.raises(ValueError, match=cause):
        read(ENTRY.replace("MlpPolicy", policy))


@pytest.mark.parametrize("key", ["cartpole-v1", "CartPole_v1", "CartPole", "CartPol-v1"])
def test_a_near_miss_of_the_envs_id_is_refused(read, key):
    with pytest.raises(ValueError, match=f"no entry for CartPole-v1, but it has one for '{key}'"):
        read(ENTRY + ENTRY.replace("default", key))


def test_an_entry_for_another_version_of_the_env_only_warns(read):
    with pytest.warns(UserWarning, match="'CartPole-v7'.* not used"):
        assert read(ENTRY + "CartPole-v7: {}")["n_timesteps"] == 12


@pytest.mark.filterwarnings("error::UserWarning")
def test_anchors_merges_and_other_envs_entries_are_no_slips(read):
    text = f"gamma: &gamma 0.5\n{ENTRY.replace('default:', 'CartPole-v0: &base')}Maze-v0: {{}}\n"
    entry = read(text + "default: {<<: *base, n_timesteps: 30, gamma: *gamma, policy_kwargs: {net_arch: [64,128]}}")
    assert (entry["n_timesteps"], entry["gamma"], entry["policy_kwargs"]) == (30, 0.5, {"net_arch": [64, 128]})


@pytest.mark.parametrize(
    ("name", "own", "given", "expected"),
    [
        ("munchausen", {"tau": 0.5, "alpha": 0.8}, {"tau": 0.1}, {"tau": 0.1, "alpha": 0.8}),
        ("prioritized", {"beta": 0.7}, True, {"beta": 0.7}),
        ("prioritized", {"beta": 0.7}, False, False),
        ("head", {"kind": "iqn", "cosines": 5}, "iqn", {"kind": "iqn", "cosines": 5}),
        ("head", {"kind": "iqn", "cosines": 5}, "qr", "qr"),
        ("head", "qr", {"quantiles": 5}, {"kind": "qr", "quantiles": 5}),
        ("ensemble", {"heads": 3, "prior_scale": 2}, 5, {"heads": 5, "prior_scale": 2}),
        ("ensemble", {"heads": 3, "prior_scale": 2}, 1, 1),
        ("actors", {"count": 2, "timeout": 300}, 4, {"count": 4, "timeout": 300}),
        ("actors", {"count": 2, "timeout": 300}, 0, 0),
        ("actors", 2, 4, 4),
        ("epsilon", {0: 1, 9: 0.5}, {0: 0.1}, {0: 0.1}),
    ],
    ids=str,
)
def test_params_keep_the_settings_of_an_option_that_they_do_not_name(read, name, own, given, expected):
    assert read(f"{ENTRY}  {name}: {own}", "-params", f"{name}:{given!r}")[name] == expected


def test_none_means_what_it_does_in_params(read):
    keys = ["stop_when_solved", "stop_at_mean", "bonus", "torso", "reward_clip", "frame_stack", "episode_log"]
    typed = read(ENTRY + "".join(f"  {key}: None\n" for key in keys))
    assert typed == read(ENTRY, "-params", *(f"{key}:None" for key in keys)) and typed["stop_when_solved"] is None
    assert read(ENTRY + "  env_kwargs: {mode: 'None'}")["env_kwargs"] == {"mode": "None"}


def test_python_habits_in_yaml_train_and_are_watched(zoo):
    habits = """\
  normalize: "False"
  train_freq: (2, "step")
  stats_window_size: 1e1
  replay_buffer_class: stable_baselines3.common.buffers.ReplayBuffer
  n_steps: 1
  policy_kwargs:
    net_arch: (16, 16)
    activation_fn: nn.Tanh
    optimizer_class: torch.optim.AdamW
    optimizer_kwargs:
      betas: (0.5, 0.75)
"""
    Path("conf.YML").write_text(ENTRY + habits)
    model = NDQN.load(zoo("-conf", "conf.YML") / MODEL)
    policy = model.policy
    assert (policy.net_arch, policy.activation_fn, type(policy.optimizer)) == ([16, 16], th.nn.Tanh, th.optim.AdamW)
    assert (model._n_updates, model.replay_buffer_class) == (4, ReplayBuffer)
    assert tuple(policy.optimizer.param_groups[0]["betas"]) == (0.5, 0.75)
    assert not list(Path().rglob("vecnormalize.pkl"))
    assert "Episode Reward" in enjoy("--algo", "ndqn", "--env", "CartPole-v1", "-f", "logs", "-n", 200)


def test_a_quoted_gamma_reaches_the_normalizer_as_a_number(zoo):
    Path("own.yml").write_text(ENTRY + "  normalize: true\n  gamma: '0.5'")
    statistics = zoo("-conf", "own.yml") / MODEL / "vecnormalize.pkl"
    assert pickle.loads(statistics.read_bytes()).gamma == 0.5


def test_the_zoos_qrdqn_file_trains_a_quantile_head(zoo):
    params = ["learning_starts:4", "train_freq:4", "gradient_steps:1"]
    model = NDQN.load(zoo("-n", 12, "-conf", QRDQN, "-params", *params) / MODEL)
    assert (model.head, model.policy.net_arch, model._n_updates) == ({"kind": "qr", "quantiles": 10}, [256, 256], 2)


def test_an_entry_of_that_file_without_quantiles_names_the_head():
    with pytest.raises(ValueError, match="head:'qr'"):
        ZooArguments.parse(("-conf", str(QRDQN))).entry("ndqn", "FrozenLake-v1")


@pytest.mark.parametrize(
    ("typo", "kind"), [("nn.Relu", AttributeError), ("{}['lr']", KeyError), ("dict(1, 2)", TypeError)]
)
def test_a_typo_in_a_python_file_is_shown_with_its_line(read, typo, kind):
    with pytest.raises(kind) as caught:
        read(f"from torch import nn\nhyperparams = {typo}", name="own.py")
    assert traceback.extract_tb(caught.tb)[-1][:2] == ("own.py", 2)


def test_a_python_file_may_give_the_policy_as_a_class(zoo):
    entry = "dict(policy=MlpPolicy, n_timesteps=12, learning_starts=4)"
    Path("own.py").write_text(f"from sb3_ndqn.policies import MlpPolicy\nhyperparams = {{'default': {entry}}}")
    assert NDQN.load(zoo("-conf", "own.py") / MODEL)._n_updates == 2


def test_a_source_without_entries_is_named(read):
    with pytest.raises(ValueError, match="defines no `hyperparams`"):
        read("hyperparameters = {}", name="own.py")
    with pytest.raises(ValueError, match=r"-conf rainbw is no file.* rainbow"):
        ZooArguments.parse(("-conf", "rainbw")).entry("ndqn", "CartPole-v1")


def test_params_that_the_entrys_epsilon_replaces_are_refused(read):
    with pytest.raises(ValueError, match="epsilon replaces exploration_final_eps"):
        read(ENTRY + "  epsilon: {0: 1, 9: 0.1}", "-params", "exploration_final_eps:0.5")
