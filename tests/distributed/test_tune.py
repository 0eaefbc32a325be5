"""The search's own logic, with a stand-in for Ray."""

import json
import math
import pkgutil
from contextlib import nullcontext
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
import yaml
from click.testing import CliRunner

from sb3_ndqn.cli import cluster
from sb3_ndqn.distributed.jobs import launcher
from sb3_ndqn.distributed.jobs.cluster import Cluster
from sb3_ndqn.distributed.jobs.jobs import Job
from sb3_ndqn.distributed.jobs.runner import Ending, Runner
from sb3_ndqn.distributed.jobs.space import Space
from sb3_ndqn.distributed.jobs.tune import Search, Setup
from sb3_ndqn.distributed.jobs.zoo_arguments import ZooArguments
from tests.helpers import PONG, ndqn


class FakeRunner(Runner):
    """Each attempt at a job is `work(job)`, which returns an exit code."""

    def __init__(self, work):
        super().__init__(Cluster())
        self.work = work

    def _attempt(self, job, should_stop):
        (job.folder / "output.log").write_text("its last words")
        return self.work(job)


def without_ray(monkeypatch, work):
    monkeypatch.setattr(Cluster, "connected", lambda *_: nullcontext(1))
    monkeypatch.setattr(cluster, "Runner", lambda _: FakeRunner(work))


def finishing(job, **result):
    (job.folder / "result.json").write_text(json.dumps({"mean": job.seed, "seconds": job.seed} | result))
    return 0


def search(root, *words, space="gamma: [0.8, 0.9]", seeds=1, target=None):
    (root / "space.yml").write_text(space)
    setup = Setup("CartPole-v1", ZooArguments.parse(words), Space(root / "space.yml"), seeds, 1, target, 5, 5)
    return Search(root, setup, prunes=True)


def test_a_trial_averages_seeds_of_its_own(tmp_path):
    own = search(tmp_path, seeds=2)
    own.run(FakeRunner(finishing), 2, 1)
    assert [trial.value for trial in own.study.trials] == [1.5, 3.5]


def test_time_to_a_target_is_infinite_unless_solved(tmp_path):
    own = search(tmp_path, target=100)
    own.run(FakeRunner(lambda job: finishing(job, solved=job.seed == 2)), 2, 1)
    assert [trial.value for trial in own.study.trials] == [math.inf, 2]


@pytest.mark.parametrize(
    ("evaluation", "score", "state"),
    [(1, 99, "COMPLETE"), (2, 99, "PRUNED"), (4, 99, "PRUNED"), (5, 99, "COMPLETE"), (2, 100, "COMPLETE")],
)
def test_pruning_spares_the_first_third_the_end_and_a_reached_target(tmp_path, evaluation, score, state):
    class Evaluating(FakeRunner):
        def run(self, jobs, should_stop):
            (job,) = jobs
            job.claim_folder()
            step = own.base["n_timesteps"] // 5 * evaluation
            np.savez(job.folder / "evaluations", timesteps=[step], results=[[500 if job.seed < 6 else score]])
            return [Ending("stopped")] if should_stop() else super().run(jobs)

    own = search(tmp_path, target=100)
    own.run(Evaluating(lambda job: finishing(job, solved=True)), 6, 1)
    assert own.study.trials[-1].state.name == state


@pytest.mark.parametrize(
    ("target", "winners_value", "warns"),
    [([], 3, False), ([], 2, True), (["--target", "9"], 1, False), (["--target", "9"], 3, True)],
)
def test_a_winner_that_does_not_beat_the_base_is_called_out(tmp_path, monkeypatch, target, winners_value, warns):
    def work(job):
        value = 2 if "base" in job.folder.parts else winners_value
        return finishing(job, mean=value, seconds=value, solved=True)

    without_ray(monkeypatch, work)
    result = CliRunner().invoke(cluster.tune, ["--env", "CartPole-v1", "--n-trials", "1", "-f", str(tmp_path), *target])
    assert result.exit_code == 0, result.output
    assert ("did not beat the base" in result.output) == warns


@pytest.mark.parametrize(
    ("slots", "seeds", "address", "workers", "trials"),
    [(1, 3, None, 1, 1), (2, 1, None, None, 2), (2, 3, None, 2, 2), (8, 4, "head", None, 3), (8, 4, "head", 8, 2)],
)
def test_a_trials_last_seed_leaves_no_slot_idle(slots, seeds, address, workers, trials):
    assert Cluster(address, workers=workers).trials_at_once(slots, seeds) == trials


@pytest.mark.parametrize(("code", "state"), [(143, "COMPLETE"), (129, "COMPLETE"), (-9, "COMPLETE"), (1, "FAIL")])
def test_a_signal_is_retried_and_an_error_is_not(tmp_path, code, state):
    own, codes = search(tmp_path), [code]
    own.run(FakeRunner(lambda job: codes.pop() if codes else finishing(job)), 1, 1)
    assert own.study.trials[0].state.name == state


def test_a_machines_fault_uses_up_no_trial(tmp_path):
    def broken(job):
        raise OSError("no disk")

    with pytest.raises(OSError, match="no disk"):
        search(tmp_path).run(FakeRunner(broken), 2, 1)
    own = search(tmp_path)
    own.run(FakeRunner(finishing), 2, 1)
    assert [trial.value for trial in own.study.trials] == [1, 2]


@pytest.mark.parametrize("choice", ["null", "'dict(net_arch=[8])'"])
def test_the_written_entry_is_what_ran(tmp_path, choice):
    space, jobs = f"policy_kwargs: [{choice}]\nn_timesteps: [7000]", []
    own = search(tmp_path, "-n", "5000", "--env-kwargs", "sutton_barto_reward:True", space=space)
    own.run(FakeRunner(lambda job: jobs.append(job) or finishing(job)), 1, 1)
    entry = yaml.safe_load(own.winner().user_attrs["entry"])["CartPole-v1"]
    assert (entry["n_timesteps"], entry["env_kwargs"]) == (7000, {"sutton_barto_reward": True})
    assert "5000" not in jobs[0].arguments


def test_a_setup_may_change_only_until_a_trial_has_worked(tmp_path):
    search(tmp_path, "-n", "4000").run(FakeRunner(lambda job: 1), 1, 1)
    search(tmp_path, "-n", "5000").run(FakeRunner(finishing), 2, 1)
    with pytest.raises(ValueError, match="differs in"):
        search(tmp_path, "-n", "6000")


@pytest.mark.parametrize(
    ("space", "cause"),
    [
        ("loss: [MSE, huber]", "loss='MSE': loss must be 'huber', 'mse'"),
        ("gamma: [0.9]\nn_steps: {min: 1, max: 10}", "n_steps takes low and high"),
        ("learning_starts: [1,000, 5,000]", "1,000, which YAML reads as two numbers"),
        ("learning_starts: {low: 1,000, high: 5000}", "1,000, which YAML reads as two numbers"),
        ("gamma: [0.9]\ngamma: [0.8]", "gives gamma again, after line 1"),
        ("gamma: [0.9]\nbatch_size: 0", "batch_size must be"),
        ("gamma: [0.9]\nprioritized: {alpha: {low: 0, high: 1}}", "alpha of prioritized must be"),
        ("n_envs: {low: 0, high: 4}", "n_envs=0"),
        ("n_timesteps: [many]", "n_timesteps must be"),
        ("policy_kwargs: [[64, 64], [256]]", "policy_kwargs must be a mapping"),
        ("policy_kwargs: {net_arch: [[64, 64], [256]]}\ngamma: [0.9]", "net_arch of policy_kwargs must be a"),
        ("head: [scalar, c51]", "head='c51': loss='mse' does not apply"),  # the loss is that of CartPole's entry
        ("n_steps: [1, 2]", "-params pins all that the space searches"),
    ],
)
def test_a_bad_space_is_refused_before_ray_starts(tmp_path, monkeypatch, space, cause):
    monkeypatch.setattr(Cluster, "connected", None)
    (tmp_path / "space.yml").write_text(space)
    command = ["tune", "--env", "CartPole-v1", "--n-trials", 1, "--space", tmp_path / "space.yml", "-f", tmp_path]
    assert cause in ndqn(*command, "--", "-params", "n_steps:2", fails=True)
    assert not (tmp_path / "study.db").exists()


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_short_search_cuts_the_warm_up_and_does_not_say_that_it_will_not_train(tmp_path):
    assert search(tmp_path, "-n", "500").base["learning_starts"] == 50


def test_none_is_a_choice_in_a_space(tmp_path):
    own = search(tmp_path, space="bonus: [None, counts]")
    own.study.enqueue_trial({"bonus": None})
    own.run(FakeRunner(finishing), 1, 1)
    assert yaml.safe_load(own.winner().user_attrs["entry"])["CartPole-v1"]["bonus"] is None


def test_a_space_may_hold_bad_combinations_and_their_failures_are_explained(tmp_path, monkeypatch):
    own = search(tmp_path, space="head: [scalar, c51]\nloss: [mse, huber]")
    for head in ("c51", "scalar"):
        own.study.enqueue_trial({"head": head, "loss": "mse"})
    without_ray(monkeypatch, finishing)
    output = ndqn("tune", "--env", "CartPole-v1", "--n-trials", 2, "--space", tmp_path / "space.yml", "-f", tmp_path)
    assert "Trial 0 failed: loss='mse' does not apply" in output and "Trial 1 won" in output


def test_a_search_keeps_the_pong_entrys_schedule_and_goes_on(tmp_path, monkeypatch):
    without_ray(monkeypatch, finishing)
    (tmp_path / "space.yml").write_text("gamma: [0.9]")
    for trials in (1, 2):
        ndqn("tune", "--env", PONG, "--n-trials", trials, "--space", tmp_path / "space.yml", "-f", tmp_path)
    best, shipped = (ZooArguments.parse(conf).entry("ndqn", PONG) for conf in [("-conf", f"{tmp_path}/best.yml"), ()])
    assert (best["gamma"], best["learning_rate"]) == (0.9, shipped["learning_rate"])


def test_a_flag_that_the_zoo_refuses_uses_up_no_trial_and_can_be_mended(tmp_path):
    with pytest.raises(OSError, match="Trial 0 could not run"):
        search(tmp_path, "--eval-frq", "5").run(FakeRunner(lambda job: 2), 1, 1)
    own = search(tmp_path, "--eval-freq", "5")
    own.run(FakeRunner(finishing), 1, 1)
    assert [trial.state.name for trial in own.study.trials] == ["COMPLETE"]


def test_a_job_that_keeps_being_killed_fails_at_the_fifth_time(tmp_path):
    attempts = []
    runner = FakeRunner(lambda job: attempts.append(job) or -9)
    (status,) = runner.run([Job(tmp_path, "ndqn", "CartPole-v1", 1, ())])
    assert (status.state, status.note, len(attempts)) == ("failed", "ended by signal 9", 5)


def test_a_late_node_that_lacks_a_package_uses_up_no_trial(tmp_path):
    def without_the_package(job):
        (job.folder / "output.log").write_text("Traceback\nModuleNotFoundError: No module named 'own_envs'\n")
        return 1

    own = search(tmp_path)
    with pytest.raises(OSError, match="No module named 'own_envs'"):
        own.run(FakeRunner(without_the_package), 1, 1)
    assert own.study.trials[0].state.name == "RUNNING"


@pytest.mark.parametrize(
    ("env", "arguments", "missing"),
    [
        ("CartPole-v1", [], None),
        ("CartPole-v1", ["--gym-packages", "own_envs"], "own_envs"),
        ("CartPole-v1", ["-params", "env_wrapper:'own_wrappers.Own'"], "own_wrappers"),
        ("Lazy-v0", [], "simulator"),
    ],
)
def test_a_node_names_the_module_that_it_lacks(tmp_path, monkeypatch, env, arguments, missing):
    monkeypatch.setitem(gym.registry, "Lazy-v0", gym.envs.registration.EnvSpec("Lazy-v0", "simulator:Env"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)  # so that the path is restored
    with nullcontext() if missing is None else pytest.raises(Exception, match=f"No module named '{missing}'"):
        launcher.import_all([Job(tmp_path, "ndqn", env, 1, tuple(arguments))], str(tmp_path))


def test_a_baseline_is_scored_on_an_env_with_a_dot_in_its_id(tmp_path, monkeypatch):
    monkeypatch.setitem(gym.registry, "Pole0.5-v0", replace(gym.spec("CartPole-v1"), id="Pole0.5-v0"))
    for name in ("sys.argv", "rl_zoo3.exp_manager.get_latest_run_id", "sb3_ndqn.zoo.manager.NDQNManager.claims_folder"):
        monkeypatch.setattr(name, pkgutil.resolve_name(name))  # the launcher has a process to itself, and sets these
    (folder := tmp_path / "dqn/Pole0.5-v0_1").mkdir(parents=True)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    words = ("-n", "8", "--eval-freq", "-1", "--env-kwargs", "max_episode_steps:3")
    launcher.run(Job(tmp_path, "dqn", "Pole0.5-v0", 1, words, episodes=1), tmp_path)
    result = json.loads((folder / "result.json").read_text())
    assert (result["steps"], result["scores"]) == (8, [3])
