"""A user's own classes and functions in a zip."""

import io
import sys
from pathlib import Path

import numpy as np
import pytest
import torch as th
from stable_baselines3 import DQN, HerReplayBuffer
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.torch_layers import FlattenExtractor

from sb3_ndqn import NDQN, Head, MlpPolicy
from tests.extensions import LeastSeenSampler, TwoHotHead, absolute, conservative
from tests.helpers import VECTOR, NoiseEnv, small_model
from tests.saved_files import data_of, pickled, with_data

OBS = np.float32([0.1, 0.2, 0.3])
SCRIPT = """
from stable_baselines3.common.torch_layers import FlattenExtractor

class Doubling(FlattenExtractor):
    def forward(self, observations):
        return 2 * observations
"""


class CountingBuffer(ReplayBuffer):
    def add(self, *arguments):
        self.count = getattr(self, "count", 0) + 1
        super().add(*arguments)


def model_with(**options):
    return small_model(backend="torch", **options)


def test_installed_classes_are_found_by_name_and_train_on(tmp_path):
    layers = {"activation_fn": th.nn.Tanh, "optimizer_class": th.optim.SGD}
    model = model_with(head=TwoHotHead, sampler=LeastSeenSampler, torso=FlattenExtractor, policy_kwargs=layers)
    model.save(path := tmp_path / "model.zip")
    assert ":serialized:" not in str(data_of(path))
    loaded = NDQN.load(path, NoiseEnv())
    assert np.array_equal(loaded.q_values(OBS), model.q_values(OBS))
    assert type(loaded.learn(12).replay_buffer.sampler) is LeastSeenSampler


@pytest.mark.parametrize("algorithm", [NDQN, DQN])
def test_a_scripts_class_is_found_in_the_running_program_and_its_saved_code_is_not_used(algorithm, tmp_path):
    def define(module, factor):
        exec(
            SCRIPT.replace("2", str(factor)).replace("Doubling", f"Of{algorithm.__name__}"),
            names := {"__name__": module},
        )
        return names[f"Of{algorithm.__name__}"]

    saved_class, path = define("__main__", 2), tmp_path / "model.zip"
    small_model(algorithm=algorithm, policy_kwargs={"features_extractor_class": saved_class}).save(path)
    saved_class.__name__ = "Forgotten"
    with pytest.raises(ValueError, match=r"__main__\.Of\w+, which cannot be found.*custom_objects.*trust=True"):
        NDQN.load(path)
    own = define("imported_script", 3)
    assert type(NDQN.load(path).q_net.features_extractor) is own
    assert NDQN.load(path, trust=True).q_net.features_extractor(th.ones(1)) == 2


def test_a_class_of_another_kind_is_refused(tmp_path):
    small_model().save(path := tmp_path / "model.zip")
    with pytest.raises(ValueError, match=r"its head, tests\.extensions\.LeastSeenSampler"):
        NDQN.load(with_data(path, head={"kind": "tests.extensions.LeastSeenSampler"}))


def local_optimizer():
    class Local(th.optim.RMSprop):
        pass

    return lambda *arguments, **keywords: Local(*arguments, **keywords)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("learning_rate", lambda progress: 0.01 * progress),
        ("loss", absolute),
        ("extra_loss", "tests.extensions.conservative"),
        ("policy_kwargs", {"optimizer_class": local_optimizer(), "net_arch": [4]}),
    ],
)
def test_code_for_training_is_withheld_named_and_saved_again(key, value, tmp_path):
    model, path = model_with(**{key: value}).learn(12), tmp_path / "model.zip"
    model.save(path)
    loaded = NDQN.load(path, NoiseEnv())
    assert np.array_equal(loaded.q_values(OBS), model.q_values(OBS))
    for training in (lambda: loaded.learn(12), lambda: loaded.train(1)):
        with pytest.raises(ValueError, match=rf"not train.*custom_objects=\{{'{key}'.*trust=True"):
            training()
    loaded.save(path)
    for again in (NDQN.load(path, NoiseEnv(), trust=True), NDQN.load(path, NoiseEnv(), custom_objects={key: value})):
        th.testing.assert_close(
            again.policy.optimizer.state_dict()["state"], model.policy.optimizer.state_dict()["state"]
        )
        assert again.lr_schedule(0.5) == model.lr_schedule(0.5)
        assert (again.loss, again.extra_loss) == (model.loss, model.extra_loss)
        assert again.learn(12)._n_updates == 2


def test_assigning_what_was_withheld_lets_the_model_train(tmp_path):
    model_with(learning_rate=lambda _: 0.01, extra_loss=conservative).save(path := tmp_path / "model.zip")
    model = NDQN.load(path, NoiseEnv())
    model.learning_rate, model.extra_loss = 0.5, conservative
    model.learn(12).save(path)
    assert model.policy.optimizer.param_groups[0]["lr"] == NDQN.load(path).learning_rate == 0.5


@pytest.mark.parametrize("key", ["sampler", "replay_buffer_class"])
@pytest.mark.parametrize("trust", [False, True])
def test_a_missing_class_for_training_does_not_stop_a_load(key, trust, tmp_path):
    small_model().save(path := tmp_path / "model.zip")
    missing = {":import:": ["left_behind:Name", None]}
    model = NDQN.load(with_data(path, **{key: missing}), NoiseEnv(), trust=trust)
    with pytest.raises(ValueError, match=rf"its {key}, left_behind\.Name, which cannot be found"):
        model.learn(12)
    model.save(path)
    assert data_of(path)[key] == missing


def test_old_import_paths_apply_to_files_alone(tmp_path):
    model_with(head=Head).save(path := tmp_path / "model.zip")
    old = pickled(b"(dVkind\ncsb3_ndqn.learning.heads\nHead\ns.")
    assert NDQN.load(with_data(path, head=old)).head == {"kind": Head}
    made = pickled(b"csb3_ndqn.learning.heads\nHead\n(tR.")
    assert type(NDQN.load(with_data(path, new=made), trust=True).new) is Head
    assert "sb3_ndqn.learning.heads" not in sys.modules


def test_hers_model_predicts_without_an_env_and_its_replay_opens(tmp_path):
    options = {"replay_buffer_class": HerReplayBuffer, "replay_buffer_kwargs": {"copy_info_dict": True}}
    theirs = DQN("MultiInputPolicy", env := BitFlippingEnv(2), buffer_size=20, learning_starts=8, **options).learn(9)
    theirs.save(path := tmp_path / "model.zip")
    theirs.save_replay_buffer(tmp_path / "replay")
    NDQN.load(path).save(path)
    model = NDQN.load(path, env, backend="torch")
    model.load_replay_buffer(tmp_path / "replay", truncate_last_traj=False)
    assert repr(model.replay_buffer.infos) == repr(theirs.replay_buffer.infos)
    assert model.replay_buffer.goal_selection_strategy is theirs.replay_buffer.goal_selection_strategy
    assert model.learn(12, reset_num_timesteps=False).replay_buffer.full


def test_a_users_buffer_opens_without_trust():
    model, file = model_with(replay_buffer_class=CountingBuffer, n_steps=1).learn(4), io.BytesIO()
    model.save_replay_buffer(file)
    file.seek(0)
    model.learn(3).load_replay_buffer(file)
    assert (type(model.replay_buffer), model.replay_buffer.count) == (CountingBuffer, 4)


def test_save_includes_the_replay_and_the_env_on_request(tmp_path):
    model, path = model_with().learn(5), tmp_path / "model.zip"
    model.folder = Path("runs")
    model.save(path, include=["replay_buffer"], exclude=["folder"])
    loaded = NDQN.load(path)
    assert np.array_equal(loaded.replay_buffer.observations, model.replay_buffer.observations)
    assert not hasattr(loaded, "folder") and ":serialized:" not in str(data_of(path))
    model.save(path, include=["env"])
    assert NDQN.load(path, trust=True).env.observation_space == VECTOR


def test_a_policy_with_a_users_head_opens_without_trust(tmp_path):
    policy = model_with(head=TwoHotHead).policy
    policy.save(path := tmp_path / "policy.pth")
    for trust in (False, True):
        loaded = MlpPolicy.load(path, trust=trust)
        th.testing.assert_close(loaded.state_dict(), policy.state_dict())
        assert type(loaded.q_net.head) is TwoHotHead
