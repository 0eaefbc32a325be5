import pytest
import torch as th

from sb3_ndqn import NDQN
from tests.helpers import IMAGE, VECTOR, small_model, weights

TORSOS = pytest.mark.parametrize(
    ("space", "kind", "defaults", "other"),
    [
        (IMAGE, "compact", {"features_dim": 256, "init": "kaiming", "norm": "none"}, {"features_dim": 512}),
        (IMAGE, "compact", {"convs": [[16, 6, 3], [32, 3, 2]]}, {"init": "default"}),
        (VECTOR, "mlp", {"layers": [128, 128]}, {"layers": [128]}),
    ],
)


@TORSOS
def test_a_model_loads_with_its_torsos_defaults_written_out(space, kind, defaults, other, tmp_path):
    model = small_model(space, torso=kind)
    model.save(tmp_path / "model")
    loaded = NDQN.load(tmp_path / "model", torso={"kind": kind, **defaults})
    assert th.equal(weights(loaded), weights(model))
    with pytest.raises(ValueError, match="cannot be loaded with torso"):
        NDQN.load(tmp_path / "model", torso={"kind": kind, **other})


@TORSOS
def test_so_does_a_weights_file(space, kind, defaults, other, tmp_path):
    model = small_model(space, torso=kind)
    model.save_weights(tmp_path / "weights")
    same = small_model(space, torso={"kind": kind, **defaults}, seed=7)
    same.load_weights(tmp_path / "weights")
    assert th.equal(weights(same), weights(model))
    with pytest.raises(ValueError, match="torso"):
        small_model(space, torso={"kind": kind, **other}).load_weights(tmp_path / "weights")
