"""Files as the first release wrote them. They never change."""

import csv
import json
import shutil
from collections import deque
from pathlib import Path

import numpy as np
import pytest
import safetensors
import torch as th
from stable_baselines3.common.save_util import load_from_zip_file

import sb3_ndqn
from sb3_ndqn import NDQN, resume
from sb3_ndqn.encoding.gate import Gate
from sb3_ndqn.persistence import migrations
from sb3_ndqn.persistence.archive import read_archive
from sb3_ndqn.persistence.model_file import ModelFile
from tests.fixtures.cases import CASES, LAST_STEPS
from tests.helpers import IMAGE, NoiseEnv

FIXTURES = sorted((Path(__file__).parents[1] / "fixtures").glob("v*"))
TORSO = {"kind": "compact", "convs": [[2, 6, 6]], "features_dim": 4}
PACKED_CASES = [path for folder in FIXTURES for path in sorted(folder.glob("cases/*.zip"))]
ANY_VERSION = 10**6


@pytest.fixture(params=FIXTURES, ids=lambda folder: folder.name)
def folder(request):
    return request.param


@pytest.fixture(scope="module", params=PACKED_CASES, ids=lambda path: f"{path.parents[1].name}-{path.stem}")
def released(request, tmp_path_factory):
    """A case, the folder of its files, and the values that the release gave."""
    files = tmp_path_factory.mktemp("released")
    shutil.unpack_archive(request.param, files)
    yield CASES[request.param.stem], files, json.loads(request.param.with_suffix(".json").read_text())
    shutil.rmtree(files)


def expected(folder, key):
    return json.loads((folder / "expected.json").read_text())[key]


def image_model():
    return NDQN("CnnPolicy", NoiseEnv(IMAGE), torso=TORSO, downscale=2, center_frames=True, seed=1)


def test_the_model_and_the_weights_give_their_q_values(folder):
    obs, fresh = np.full(IMAGE.shape, 200, np.uint8), image_model()
    fresh.load_weights(folder / "weights.safetensors")
    for model in (NDQN.load(folder / "model.zip"), fresh):
        np.testing.assert_allclose(model.q_values(obs), expected(folder, "q_values"), atol=1e-5)


def test_the_replay_opens_whole(folder):
    model = image_model()
    model.load_replay_buffer(folder / "replay.pkl")
    buffer = model.replay_buffer
    assert buffer.observations.sum(axis=(1, 2, 3, 4)).tolist() == expected(folder, "frame_sums")
    assert buffer.rewards.ravel().tolist() == expected(folder, "rewards")


@pytest.mark.filterwarnings("error:This resume is not exact.*restart")
def test_the_interrupted_run_finishes(folder, tmp_path, capsys):
    run = shutil.copytree(folder / "run", tmp_path / "run")
    resume(run)
    assert "Resuming at step 40" in capsys.readouterr().out
    model = NDQN.load(run / "CartPole-v1")
    assert model.num_timesteps == model._total_timesteps > 40


def assert_holds(new, old, ignored=(), where=""):
    """All of `old` is in `new`, whose dicts may have further keys."""
    if isinstance(old, dict):
        for key in old.keys() - set(ignored):
            assert key in new, f"{where}/{key} is lost"
            assert_holds(new[key], old[key], ignored, f"{where}/{key}")
    elif isinstance(old, list | tuple | deque):
        assert len(new) == len(old), where
        for index, pair in enumerate(zip(new, old, strict=True)):
            assert_holds(*pair, ignored, f"{where}/{index}")
    elif isinstance(old, np.ndarray | th.Tensor):
        np.testing.assert_array_equal(np.asarray(new), np.asarray(old), where, strict=True)
    else:
        assert new == old, where


def assert_q_values(model, case, values):
    np.testing.assert_allclose(model.q_values(case.observations()), values, atol=1e-4)


def archive_content(path, kind):
    with path.open("rb") as file:
        return read_archive(file, path, kind, ANY_VERSION)


def weights_content(path):
    with safetensors.safe_open(path, "np") as file:
        names = file.keys()
        return json.loads(file.metadata()["sb3_ndqn"])["layout"], {name: file.get_tensor(name) for name in names}


def games(path):
    with path.open(newline="") as file:
        rows = list(csv.DictReader(file))
    inexact = ("seconds", "loss", "mean_max_q")
    return [{column: value for column, value in row.items() if not column.endswith(inexact)} for row in rows]


def test_every_case_has_its_files():
    assert {path.stem for path in PACKED_CASES} == CASES.keys()


def test_a_model_opens_whole(released, tmp_path):
    case, files, values = released
    model = NDQN.load(files / "model.zip", device="cpu")
    assert_q_values(model, case, values["q_values"])
    assert model.num_timesteps == case.steps
    attributes = {name: getattr(model, name) for name in values["attributes"]}
    assert_holds(json.loads(json.dumps(attributes)), values["attributes"])

    model.save(tmp_path / "again.zip")
    data, old_weights, _ = load_from_zip_file(files / "model.zip", device="cpu")  # as SB3 unpickles it
    with (tmp_path / "again.zip").open("rb") as file:
        saved = (gate := Gate("again", trust=True)).admit(ModelFile(file, gate, "cpu").attributes())
    new = saved, load_from_zip_file(tmp_path / "again.zip", load_data=False, device="cpu")[1]
    old = migrations.model(data), old_weights
    of_running_episodes, rebuilt = ("followed", "waiting"), ("lr_schedule", "exploration_schedule", "_ndqn_format")
    assert_holds(new, old, ignored=(*of_running_episodes, *rebuilt, "given"))


def test_a_model_trains_on_from_its_replay(released):
    case, files, values = released
    model = case.trained_on(files)
    assert model.num_timesteps == case.steps + LAST_STEPS
    assert not np.allclose(model.q_values(case.observations()), values["q_values"])


def test_weights_open_whole(released, tmp_path):
    case, files, values = released
    model = case.model(seed=1)
    model.load_weights(files / "weights.safetensors")
    assert_q_values(model, case, values["q_values"])
    model.save_weights(tmp_path / "again.safetensors")
    assert_holds(weights_content(tmp_path / "again.safetensors"), weights_content(files / "weights.safetensors"))


def test_a_policy_saved_alone_gives_its_q_values(released):
    case, files, values = released
    policy = getattr(sb3_ndqn, case.policy).load(files / "policy.pth", device="cpu")
    policy.set_training_mode(False)
    q_values = policy.q_net(policy.obs_to_tensor(case.observations())[0])
    np.testing.assert_allclose(q_values.detach(), values["q_values"], atol=1e-4)


def test_a_replay_keeps_its_priorities_masks_and_bonuses(released, tmp_path):
    case, files, _ = released
    model = case.model(seed=1)
    model.load_replay_buffer(files / "replay.pkl", truncate_last_traj=False)
    model.save_replay_buffer(tmp_path / "again.pkl")
    assert_holds(archive_content(tmp_path / "again.pkl", "replay"), archive_content(files / "replay.pkl", "replay"))


@pytest.mark.filterwarnings("error:This resume is not exact.*restart", "error:No snapshot was written")
def test_a_snapshot_opens_whole_and_resumes(released, tmp_path):
    case, files, _ = released
    run, step = shutil.copytree(files, tmp_path / "run"), case.steps - LAST_STEPS
    # With another seed, only the snapshot can lead to the release's state. The next is taken before any step.
    model = case.learn(case.model(seed=1), run, resume=True, seconds=1e-9, keep=100)
    assert model.num_timesteps == case.steps
    played = [game for game in games(files / "episodes.csv") if int(game["step"]) <= step]
    assert_holds(games(run / "episodes.csv")[: len(played)], played)
    assert [game["r"] for game in model.ep_info_buffer][: len(played)] == [float(game["score"]) for game in played]

    paths = sorted(run.glob(f"snapshots/*-step-{step}.snapshot"))
    old, new = (migrations.snapshot(archive_content(path, "snapshot")) for path in paths)
    assert_holds(new["parameters"], archive_content(paths[0], "snapshot")["training"]["parameters"])
    pickles = ("episodes", "attributes", "own", "callbacks", "settings")
    not_in_the_release = ("platform", "health", "metrics", "head_start", "as_built")
    assert_holds(new, old, ignored=("elapsed_ns", "log", *pickles, *not_in_the_release))
    shutil.rmtree(run)
