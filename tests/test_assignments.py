"""An option that is set on a built model is checked, and then applies or is refused."""

import io

import numpy as np
import pytest
import torch as th
import yaml
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import ConvertCallback
from stable_baselines3.common.env_util import make_vec_env

from sb3_ndqn import NDQN
from sb3_ndqn.config import options as settings
from tests.helpers import NoiseEnv, small_model, weights

APPLIED = {
    "learning_rate": 0.01,
    "learning_starts": 18,
    "batch_size": 3,
    "tau": 0.5,
    "gamma": 0.5,
    "train_freq": 2,
    "gradient_steps": 2,
    "n_steps": 1,
    "target_update_interval": 3,
    "exploration_fraction": 0.1,
    "exploration_initial_eps": 0,
    "exploration_final_eps": 0.9,
    "max_grad_norm": 1e-9,
    "weight_decay": 10,
    "double": False,
    "loss": "mse",
    "extra_loss": lambda batch, q_values: q_values.square().mean(1),
    "huber_delta": 0.01,
    "munchausen": True,
    "epsilon": 0.05,
    "reward_scale": 0.1,
    "reward_clip": 0.1,
    "conservative": 1,
}
REFUSED = {"bins": 3, "branches": True} | {
    "dueling": False,
    "noisy": True,
    "head": "qr",
    "ensemble": 2,
    "torso": "mlp",
    "downscale": 2,
    "center_frames": True,
    "cell_codes": True,
    "autoscale": True,
    "recurrent": True,
    "policy_kwargs": {"net_arch": [4]},
    "buffer_size": 50,
    "prioritized": True,
    "sampler": "sb3_ndqn.Sampler",
    "replay_buffer_class": ReplayBuffer,
    "replay_buffer_kwargs": {"keep_decoded": True},
    "optimize_memory_usage": True,
    "bonus": "counts",
    "exploration": "lll",
    "exploration_repeat": 5,
    "backend": "torch",
    "precision": "fp32",
    "parallel": True,
    "compile": True,
    "average_weights": 10,
}
NEED_ANOTHER_RUN = {"augment", "imitation", "wait_for_rewards", "actors"}
BASE = {"learning_rate": 0.03, "exploration_fraction": 0.9}


def test_every_option_is_covered():
    assert APPLIED.keys() | REFUSED.keys() | NEED_ANOTHER_RUN >= settings.OPTIONS.keys()


@pytest.mark.parametrize("name", APPLIED)
def test_an_assignment_trains_as_the_argument_does(name):
    model = small_model(**BASE)
    setattr(model, name, APPLIED[name])
    trained = weights(model.learn(48))
    assert th.equal(trained, weights(small_model(**BASE | {name: APPLIED[name]}).learn(48)))
    assert not th.equal(trained, weights(small_model(**BASE).learn(48)))


def test_what_the_built_model_cannot_follow_is_refused_and_its_zip_still_opens(tmp_path):
    model = small_model()
    for name, value in REFUSED.items():
        setattr(model, name, before := getattr(model, name))
        with pytest.raises(ValueError, match=f"^{name} .*cannot be changed"):
            setattr(model, name, value)
        assert getattr(model, name) == before
    model.save(tmp_path / "model")
    assert th.equal(weights(NDQN.load(tmp_path / "model")), weights(model))


@pytest.mark.parametrize(
    ("options", "name", "value", "message"),
    [
        ({}, "batch_size", 0, "batch_size must be a whole number, at least 1"),
        ({}, "gamma", 1.5, "gamma must be a number, at least 0 and at most 1"),
        ({}, "seed", "x", "seed must be a whole number"),
        ({}, "augment", True, "augment shifts images"),
        ({}, "extra_loss", lambda batch: 0, "extra_loss is called as"),
        ({"head": "c51"}, "loss", "mse", "has a loss of its own"),
        ({"epsilon": 0.1}, "exploration_final_eps", 0.5, "epsilon replaces it"),
        ({"replay_buffer_class": ReplayBuffer, "n_steps": 1}, "reward_scale", 2, "cannot be changed"),
        ({"env": make_vec_env(NoiseEnv, 2)}, "train_freq", (1, "episode"), "needs one env"),
    ],
)
def test_a_bad_value_is_refused_at_once(options, name, value, message):
    model = small_model(**options)
    before = getattr(model, name)
    with pytest.raises(ValueError, match=message):
        setattr(model, name, value)
    assert getattr(model, name) == before


@pytest.mark.parametrize("step", [0, 5])
@pytest.mark.parametrize(
    ("name", "value", "epsilon"),
    [
        ("exploration_final_eps", 0.5, 0.5),
        ("exploration_final_eps", 0.05, 0.05),
        ("epsilon", 0.25, 0.25),
        ("exploration_schedule", lambda left: 0.75, 0.75),
    ],
)
def test_under_auto_an_assigned_epsilon_stands(name, value, epsilon, step):
    def assign(*_):
        if model.num_timesteps == step:
            setattr(model, name, value)
        return True

    model = NDQN("auto", NoiseEnv())
    assign()
    assert model.learn(32, ConvertCallback(assign)).exploration_rate == pytest.approx(epsilon)


@pytest.mark.parametrize(("name", "value"), [("learning_rate", 0.25), ("lr_schedule", lambda left: 0.25)])
@pytest.mark.parametrize("policy", ["auto", "MlpPolicy"])
def test_an_assigned_learning_rate_reaches_the_optimiser(policy, name, value):
    model = NDQN(policy, NoiseEnv(), learning_starts=0, train_freq=4, batch_size=2)
    setattr(model, name, value)
    assert model.learn(4).policy.optimizer.param_groups[0]["lr"] == 0.25


def test_a_compiled_policy_saves_loads_predicts_and_trains(tmp_path):
    model = small_model()
    model.policy = th.compile(model.policy)
    model.learn(16).save(tmp_path / "model")
    assert th.equal(weights(NDQN.load(tmp_path / "model")), weights(small_model().learn(16)))
    assert model.predict(model.observation_space.sample())[0] in model.action_space


def test_a_model_with_a_compiled_layer_saves_files_that_open(tmp_path):
    model, fresh, obs = small_model(), small_model(seed=1), np.float32([0.1, 0.2, 0.3])
    values = model.q_values(obs)
    model.q_net.q_net = th.compile(model.q_net.q_net)
    model.save(tmp_path / "model")
    model.save_weights(tmp_path / "weights")
    fresh.load_weights(tmp_path / "weights")
    for each in (fresh, NDQN.load(tmp_path / "model")):
        assert np.array_equal(each.q_values(obs), values)


def test_a_replaced_policy_is_not_passed_over_in_training():
    model, other = small_model(), small_model(seed=1).policy
    model.policy = other
    with pytest.raises(ValueError, match="set_parameters"):
        model.learn(16)


def test_assigning_the_default_frees_a_model_of_code_that_it_was_loaded_without(tmp_path):
    small_model(extra_loss=APPLIED["extra_loss"], learning_rate=lambda left: 0.1).save(tmp_path / "model")
    model = NDQN.load(tmp_path / "model", NoiseEnv())
    model.extra_loss, model.lr_schedule = None, lambda left: 0.25
    assert model.learn(16).policy.optimizer.param_groups[0]["lr"] == 0.25


def test_weights_files_are_those_of_a_replaced_policy(tmp_path):
    model, other, third = (small_model(seed=seed) for seed in range(3))
    model.policy, first = other.policy, weights(other).clone()
    model.save_weights(tmp_path / "replaced")
    third.save_weights(tmp_path / "third")
    model.load_weights(tmp_path / "third")
    assert th.equal(weights(model), weights(third))
    third.load_weights(tmp_path / "replaced")
    assert th.equal(weights(third), first)


def test_models_that_share_a_buffer_each_learn_from_their_own_returns():
    alone, model = (small_model(gamma=0.9, n_steps=3).learn(16) for _ in range(2))
    small_model(gamma=0.1, n_steps=1).replay_buffer = model.replay_buffer
    for each in (alone, model):
        each.train(2, 4)
    assert th.equal(weights(model), weights(alone))


def test_a_schedule_that_wraps_one_by_steps_can_be_saved(tmp_path):
    model = small_model(learning_rate={0: 0.5, 16: 0.25}, tensorboard_log=str(tmp_path)).learn(16)
    rates = model.lr_schedule
    model.lr_schedule = lambda left: rates(left) / 2
    model.save(tmp_path / "model")
    assert NDQN.load(tmp_path / "model", trust=True).lr_schedule(1.0) == 0.125


def test_a_model_that_is_set_up_again_still_lacks_the_code_that_it_was_loaded_without(tmp_path):
    small_model(extra_loss=APPLIED["extra_loss"]).save(tmp_path / "model")
    model = NDQN.load(tmp_path / "model", NoiseEnv())
    model._setup_model()
    with pytest.raises(ValueError, match="extra_loss"):
        model.learn(16)


def test_edits_in_place_apply_as_assignments_do(tmp_path):
    model = small_model(munchausen=True, prioritized=False, torso={"kind": "mlp", "layers": [4]})
    settings = model.munchausen
    settings["tau"] = 0.5
    model.gamma = 0.9  # which must neither undo the edit, nor detach the dict
    model.save(tmp_path / "model")
    settings["alpha"] = 0.1
    expected = small_model(munchausen={"tau": 0.5, "alpha": 0.1}, gamma=0.9, torso=model.torso)
    assert th.equal(weights(model.learn(24)), weights(expected.learn(24)))
    assert NDQN.load(tmp_path / "model").munchausen == {"tau": 0.5, "alpha": 0.9, "clip": -1}


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda model: model.munchausen.update(tau=-1), "tau"),
        (lambda model: model.torso["layers"].append(4), "torso shapes the network"),
    ],
)
def test_a_bad_edit_in_place_is_refused_once_and_undone(edit, message):
    model = small_model(munchausen=True, torso={"kind": "mlp", "layers": [4]})
    edit(model)
    with pytest.raises(ValueError, match=message):
        model.learn(8)
    assert (model.learn(8).munchausen["tau"], model.torso["layers"]) == (0.03, [4])


def test_one_setting_of_a_group_can_be_assigned_and_is_saved_as_plain_data(tmp_path):
    torso = {"kind": "mlp", "layers": [4]}
    model = small_model(munchausen=True, torso=torso)
    model.munchausen |= {"tau": 0.5}
    model.torso |= {"layers": [4]}
    expected = weights(small_model(munchausen={"tau": 0.5}, torso=torso).learn(24))
    assert th.equal(weights(model.learn(24)), expected)
    model.save(tmp_path / "model")
    loaded = NDQN.load(tmp_path / "model")
    assert (loaded.munchausen["tau"], loaded.torso) == (0.5, torso)


def test_the_settings_of_an_option_are_written_as_plain_data():
    model, file = small_model(torso=(torso := {"kind": "mlp", "layers": [4]})), io.BytesIO()
    assert yaml.safe_dump(model.torso) == yaml.dump(model.torso) == "kind: mlp\nlayers:\n- 4\n"
    th.save(model.torso, file)
    file.seek(0)
    assert th.load(file, weights_only=True) == torso


class HalvesItsSchedule(NDQN):
    def _setup_lr_schedule(self):
        self.lr_schedule = lambda left, rate=self.learning_rate: rate / 2


class HalvesItsRate(NDQN):
    def _setup_lr_schedule(self):
        self.learning_rate /= 2
        super()._setup_lr_schedule()


@pytest.mark.parametrize("algorithm", [HalvesItsSchedule, HalvesItsRate])
def test_an_assigned_learning_rate_goes_through_a_subclass_as_the_argument_does(algorithm):
    model = small_model(algorithm=algorithm, learning_rate=0.5)
    assert model.learn(16).policy.optimizer.param_groups[0]["lr"] == 0.25
    model.learning_rate = 0.25
    assert model.learn(16).policy.optimizer.param_groups[0]["lr"] == 0.125
