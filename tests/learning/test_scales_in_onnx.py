import numpy as np
import onnxruntime
import pytest

from sb3_ndqn.use.onnx_export import _Graph
from tests.helpers import ndqn
from tests.learning.test_outliers import Bandit, trained


def test_the_file_centres_a_time_before_rounding_it_and_has_the_range_of_c51(tmp_path):
    env = Bandit(base=1.7e9 + 37, width=60, dtype=np.float64, offset=50)
    model = trained(env, 120, head="c51", loss="huber")
    model.save(tmp_path / "model")
    ndqn("export", tmp_path / "model.zip", "--onnx", tmp_path / "model.onnx")
    obs = env.observations([0.5, 0.6, 0.7])  # all one number in float32
    (q_values,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["q_values"], {"obs": obs})
    assert q_values == pytest.approx(model.q_values(obs), abs=1e-4)
    assert len(np.unique(q_values[:, 0])) == 3 and q_values.min() > 10


def test_the_export_is_checked_on_inputs_that_autoscale_does_not_cut_off():
    graph = _Graph(trained(Bandit(base=1e6, width=60, dtype=np.float64), 120))
    (obs,) = graph.examples(7)
    assert obs.numpy() == pytest.approx(1e6, abs=300)
    assert len(graph([obs])[0][:, 0].unique()) == 7
