"""Files that release eb34169 wrote in unusual ways open too."""

import json
import sys
import tarfile
from pathlib import Path

import pytest

from sb3_ndqn import NDQN, MlpPolicy
from sb3_ndqn.callbacks import SnapshotCallback
from tests.fixtures.eb34169 import write_odd_files
from tests.fixtures.eb34169.write_odd_files import ASSIGNED, OBS, REPLAYS, c51
from tests.helpers import NoiseEnv


@pytest.fixture
def expected(tmp_path, monkeypatch):
    with tarfile.open(Path(write_odd_files.__file__).with_name("odd_files.tar.xz")) as packed:
        packed.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("expected.json").read_text())


def test_a_program_that_names_c51_without_a_range_takes_its_old_files(expected):
    (fresh := c51()).load_weights("c51")
    for model in (fresh, NDQN.load("c51.zip", head="c51")):
        assert model.q_values(OBS) == pytest.approx(expected["q_values"], abs=1e-5)
    resumed = c51().learn(24, snapshots := SnapshotCallback("c51", resume=True))
    assert snapshots.has_resumed and resumed._n_updates == 4


@pytest.mark.filterwarnings("error:This zip is from SB3", "ignore:The settings in")
@pytest.mark.parametrize("name", ASSIGNED)
def test_a_zip_that_was_saved_after_an_assignment_goes_by_its_weights(name, expected):
    assert NDQN.load(f"assigned_{name}").q_values(OBS) == pytest.approx(expected["q_values"], abs=1e-5)


@pytest.mark.filterwarnings("ignore:The settings in")
def test_such_a_zip_also_loads_with_its_true_torso_given(expected):
    model = NDQN.load("assigned_torso", torso=None)
    assert model.q_values(OBS) == pytest.approx(expected["q_values"], abs=1e-5)


@pytest.mark.parametrize("trust", [False, True])
@pytest.mark.parametrize("name", REPLAYS)
def test_a_replay_that_was_included_in_the_zip_opens_and_trains(name, trust, expected):
    model = NDQN.load(f"included_{name}", NoiseEnv(REPLAYS[name][0]), trust=trust)
    assert model.replay_buffer.observations.sum(dtype=float) == expected[name]
    assert model.learn(4, reset_num_timesteps=False).replay_buffer.size() == 140


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="The lambda is bytecode of Python 3.11.")
@pytest.mark.usefixtures("expected")
def test_a_wrappers_lambda_outlasts_an_untrusted_load_and_a_save():
    NDQN.load("lambda_wrapper").save("again")
    with pytest.raises(ValueError, match="trust=True"):
        NDQN.load("again").make_env()
    env = NDQN.load("again", trust=True).make_env()
    env.reset()
    assert env.step([0])[1].tolist() == [0.5]


@pytest.mark.usefixtures("expected")
def test_a_sound_file_of_another_kind_is_named_as_what_it_is():
    model = c51()
    for load, name, advice in [
        (model.set_parameters, "c51.safetensors", "load_weights"),
        (model.load_replay_buffer, "c51.safetensors", "load_weights"),
        (model.load_weights, "c51.zip", "NDQN.load"),
        (MlpPolicy.load, "c51.zip", "NDQN.load"),
    ]:
        with pytest.raises(ValueError, match=advice):
            load(name)
