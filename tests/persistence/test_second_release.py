"""The files that release eb34169 wrote open whole, and its runs resume."""

import csv
import json
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest

from sb3_ndqn import NDQN, resume
from tests.fixtures.eb34169 import cases, facts
from tests.fixtures.eb34169.cases import PROGRAMS, STEPS, ZOO_RUNS, Witness

FOLDER = Path(cases.__file__).parent
CASES = PROGRAMS | ZOO_RUNS


@pytest.fixture
def expected(name):
    return json.loads((FOLDER / f"{name}.json").read_text())


@pytest.fixture
def files(name, tmp_path):
    with tarfile.open(FOLDER / f"{name}.tar.xz") as packed:
        packed.extractall(tmp_path, filter="data")
    return tmp_path


@pytest.fixture(autouse=True)
def script_defines_its_torso(monkeypatch):
    monkeypatch.setattr(sys.modules["__main__"], "ScriptTorso", cases.script["ScriptTorso"], raising=False)


@pytest.fixture
def rollouts(name, monkeypatch):
    """What the model held before the first rollout of a run, and the model itself."""
    seen = {}

    def note(model):
        if not seen:
            seen.update(model=model, facts=all_facts(model, name))

    monkeypatch.setattr(Witness, "on_rollout", note)
    monkeypatch.setattr(Witness, "is_resuming", True)
    return seen


def all_facts(model, name):
    return {
        "q_values": facts.q_values(model, CASES[name].space),
        "training": facts.training(model),
        "replay": facts.replay(model.replay_buffer),
    }


def assert_close(actual, expected, where=""):
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys(), where
        for key in expected:
            assert_close(actual[key], expected[key], f"{where}/{key}")
    elif expected is None:
        assert actual is None, where
    else:
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5, err_msg=where)


def assert_trained_on(rollouts, snapshot, last_step):
    assert_close(rollouts["facts"], snapshot)
    before, after = snapshot["training"], facts.training(rollouts["model"])
    assert after["steps"] == last_step
    assert after["updates"] > before["updates"]
    assert after["online_weights"] != pytest.approx(before["online_weights"], rel=1e-6)


def episodes_until(step, folder):
    with (folder / "episodes.csv").open(newline="") as file:
        return [(row["step"], row["score"]) for row in csv.DictReader(file) if int(row["step"]) <= step]


@pytest.mark.parametrize("name", CASES)
def test_a_model_and_its_replay_open_whole_and_can_be_saved_again(name, files, expected):
    model_path, replay_path = files / "model.zip", files / "replay.pkl"
    if name in ZOO_RUNS:
        model_path, replay_path = files / f"{ZOO_RUNS[name].env_id}.zip", files / "replay_buffer.pkl"
    for _ in range(2):
        model = NDQN.load(model_path, device="cpu")
        model.load_replay_buffer(replay_path, truncate_last_traj=False)
        assert_close(all_facts(model, name), expected["saved"])
        settings = {setting: getattr(model, setting) for setting in expected["settings"]}
        assert json.loads(json.dumps(settings)) == expected["settings"]
        model.save(model_path)
        model.save_replay_buffer(replay_path)


@pytest.mark.parametrize("name", PROGRAMS)
def test_weights_give_their_q_values(name, files, expected):
    model = PROGRAMS[name].model(seed=1)
    model.load_weights(files / "weights.safetensors")
    assert_close(facts.q_values(model, PROGRAMS[name].space), expected["saved"]["q_values"])


@pytest.mark.filterwarnings("ignore:This resume is not exact")
@pytest.mark.parametrize("name", [name for name in PROGRAMS if name != "offline"])
def test_a_program_resumes_at_its_snapshot_and_trains_on(name, files, expected, rollouts):
    step = expected["snapshot"]["training"]["steps"]
    episodes = episodes_until(step, files)
    PROGRAMS[name].run(files, seed=0, actors=0)
    assert_trained_on(rollouts, expected["snapshot"], STEPS)
    assert episodes_until(step, files) == episodes


@pytest.mark.filterwarnings("ignore:This resume is not exact")
@pytest.mark.parametrize("name", ZOO_RUNS)
def test_a_stopped_zoo_run_resumes_at_its_step_and_finishes(name, files, expected, rollouts):
    step = expected["saved"]["training"]["steps"]
    last_step = STEPS + 16 if name == "zoo_trained_further" else STEPS
    episodes = episodes_until(step, files)
    resume(files)
    assert_trained_on(rollouts, expected["saved"], last_step)
    assert episodes_until(step, files) == episodes
    assert NDQN.load(files / f"{ZOO_RUNS[name].env_id}.zip").num_timesteps == last_step
