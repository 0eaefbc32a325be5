"""Only a resume runs code from a run's folder."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest

from sb3_ndqn import NDQN, resume
from sb3_ndqn.distributed.jobs.sweep import sweep_jobs
from sb3_ndqn.distributed.jobs.variants import Variants
from sb3_ndqn.distributed.jobs.zoo_arguments import ZooArguments
from tests.helpers import enjoy, ndqn

ENV = "CartPole-v1"
SHORT = ["-n", 8, "--eval-freq", -1, "-params", "n_envs:1", "learning_starts:4", "policy_kwargs:dict(net_arch=[4])"]
MARKING_YAML = "!!python/object/apply:os.mkdir [marker]"


class Marking:
    """Unpickling this makes the folder `marker`."""

    def __reduce__(self):
        return Path.mkdir, (Path("marker"),)


def spoil_settings(run):
    for name in ("config.yml", "args.yml"):
        (run / ENV / name).write_text(MARKING_YAML)


def statistics_of(run):
    return pickle.loads((run / ENV / "vecnormalize.pkl").read_bytes())


@pytest.mark.parametrize("command", ["resume", "sweep", "tune"])
def test_the_help_of_a_command_that_resumes_says_whose_the_folder_must_be(command):
    assert "the folder must be your own" in " ".join(ndqn(command, "--help").split())


def test_a_report_and_a_finished_sweep_run_no_code(zoo):
    run = zoo(*SHORT, "normalize:True") / f"{ENV}_1"
    (job,) = sweep_jobs(Path("unused"), ["ndqn"], [ENV], range(1, 2), Variants({}, {}), ZooArguments.parse(()), 20)
    job.claim_folder()
    (job.folder / "job.json").rename(run / "job.json")
    (run / "result.json").write_text(json.dumps({"mean": 9, "seconds": 1}))
    spoil_settings(run)
    for path in (run / f"{ENV}.zip", run / ENV / "vecnormalize.pkl", *run.glob("snapshots/*")):
        path.write_bytes(pickle.dumps(Marking()))
    assert "done already" in ndqn("sweep", "--env", ENV, "--seeds", 1, "-f", "logs")
    (run / "result.json").unlink()
    np.savez(run / "evaluations.npz", timesteps=np.array([Marking()]), results=np.array([Marking()]))
    assert "1 run" in ndqn("report", run)
    assert not Path("marker").exists()


@pytest.mark.parametrize("name", [f"{ENV}/vecnormalize.pkl", "replay_buffer.pkl"])
def test_training_further_refuses_a_pickle_with_code(zoo, name):
    run = zoo(*SHORT, "normalize:True") / f"{ENV}_1"
    (run / name).write_bytes(pickle.dumps(Marking()))
    with pytest.raises(ValueError, match=Path(name).name):
        zoo("-i", run / f"{ENV}.zip", *SHORT, "normalize:True")
    assert not Path("marker").exists()


def test_training_further_takes_the_normalisation_as_data(zoo):
    first = zoo(*SHORT, "normalize:{'clip_obs': 3, 'norm_reward': True}") / f"{ENV}_1"
    saved = statistics_of(first)
    vars(saved).update(extra=Marking(), class_attributes={}, returns=None)  # pickling drops the last two
    (first / ENV / "vecnormalize.pkl").write_bytes(pickle.dumps(saved))
    spoil_settings(first)
    later = statistics_of(zoo("-i", first / f"{ENV}.zip", *SHORT, "normalize:True") / f"{ENV}_2")
    assert (later.clip_obs, later.obs_rms.count, later.ret_rms.count) == pytest.approx((3, 18, 16), abs=0.001)
    assert not Path("marker").exists()


def test_a_new_run_takes_no_normalisation_from_the_working_folder(zoo):
    Path(ENV).mkdir()
    Path(ENV, "vecnormalize.pkl").write_bytes(pickle.dumps(Marking()))
    zoo(*SHORT)
    assert not Path("marker").exists()


@pytest.mark.parametrize("rate", ["lambda left: 0.004 * left", "'lin_0.004'"])
def test_a_run_with_a_schedule_is_watched_trained_further_and_resumed(zoo, rate):
    entry = f"dict(policy='MlpPolicy', n_timesteps=8, learning_rate={rate}, snapshots=dict(steps=4))"
    Path("own.py").write_text(f"hyperparams = dict(default={entry})")
    first = zoo("-conf", "own.py", *SHORT) / f"{ENV}_1"
    assert "Episode Reward" in enjoy("--algo", "ndqn", "--env", ENV, "-f", "logs", "-n", 200)
    second = zoo("-conf", "own.py", "-i", first / f"{ENV}.zip", *SHORT) / f"{ENV}_2"
    for run, steps in ((first, 8), (second, 16)):
        (run / "snapshots/finished").unlink()
        (run / f"{ENV}.zip").unlink()
        resume(run)
        model = NDQN.load(run / ENV, trust=True)
        assert (model.num_timesteps, model.lr_schedule(0.5)) == (steps, 0.002)


def test_code_in_a_model_trains_further_only_if_it_is_trusted(zoo):
    model = zoo(*SHORT, "learning_rate:(lambda left: 0.004)") / f"{ENV}_1/{ENV}.zip"
    enjoy("--algo", "ndqn", "--env", ENV, "-f", "logs", "-n", 2)
    Path("own.yml").write_text("default: {policy: MlpPolicy, n_timesteps: 8}")
    with pytest.raises(ValueError, match="learning_rate"):
        zoo("-conf", "own.yml", "-i", model, *SHORT)
    logs = zoo("-conf", "own.yml", "-i", model, *SHORT, "trust:True")
    assert NDQN.load(max(logs.glob(f"*/{ENV}.zip")), trust=True).lr_schedule(0.5) == 0.004
