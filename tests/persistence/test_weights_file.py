import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from sb3_ndqn.persistence import weights_file
from tests.helpers import IMAGE, small_model
from tests.masked_envs import InfoMaskEnv


def test_weights_load_into_both_networks_without_pickle(tmp_path, monkeypatch):
    settings = {"torso": "compact", "center_frames": True}
    trained, fresh = small_model(IMAGE, **settings).learn(20), small_model(IMAGE, seed=1, **settings)
    trained.save_weights(tmp_path / "weights")
    for name in ("pickle.load", "pickle.loads", "torch.load"):
        monkeypatch.setattr(name, None)
    fresh.load_weights(tmp_path / "weights")
    obs = IMAGE.sample()
    assert np.array_equal(fresh.q_values(obs), trained.q_values(obs))
    th.testing.assert_close(fresh.q_net_target.state_dict(), trained.q_net.state_dict())


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"space": spaces.Discrete(3)}, "observation space"),
        ({"dueling": False}, "dueling True"),
        ({"policy_kwargs": {"net_arch": [8, 8]}}, "another network"),
    ],
)
def test_weights_for_another_model_are_refused(other, message, tmp_path):
    small_model().save_weights(tmp_path / "weights")
    with pytest.raises(ValueError, match=message):
        small_model(**other).load_weights(tmp_path / "weights")


def test_a_cut_or_newer_file_is_refused(tmp_path, monkeypatch):
    model, path = small_model(), tmp_path / "weights.safetensors"
    with monkeypatch.context() as patch:
        patch.setattr(weights_file, "VERSION", 99)
        model.save_weights(path)
    with pytest.raises(ValueError, match="version 99"):
        model.load_weights(path)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match="cut short"):
        model.load_weights(path)


@pytest.mark.parametrize(("save", "load"), [("save_weights", "load_weights"), ("save", "set_parameters")])
def test_weights_that_were_trained_with_masks_still_need_them(save, load, tmp_path):
    trained = small_model(env=InfoMaskEnv(), backend="torch").learn(1)
    getattr(trained, save)(tmp_path / "weights")
    model = small_model(env=InfoMaskEnv(), backend="torch")  # whose env has not yet shown its masks
    getattr(model, load)(tmp_path / "weights")
    with pytest.raises(ValueError, match=r"got none. Pass action_masks=info\["):
        model.predict(InfoMaskEnv.observation_space.sample())
