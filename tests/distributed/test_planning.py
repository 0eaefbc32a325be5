import optuna
import pytest

from sb3_ndqn.distributed import ray_nodes
from sb3_ndqn.distributed.jobs.space import Space
from sb3_ndqn.distributed.jobs.sweep import score_table, sweep_jobs
from sb3_ndqn.distributed.jobs.task import _changes
from sb3_ndqn.distributed.jobs.variants import Variants, read_named
from sb3_ndqn.distributed.jobs.zoo_arguments import ZooArguments
from tests.helpers import ndqn

SWEEP = ("sweep", "--env", "CartPole-v1", "Acrobot-v1")


def planned(root, *words, named=None, varied=None, algos=("ndqn",)):
    variants = Variants(named or {}, varied or {})
    return sweep_jobs(root, algos, ["CartPole-v1"], range(1, 3), variants, ZooArguments.parse(words), 5)


def test_settings_go_to_the_first_algorithm_alone(tmp_path):
    words = ("-n", "5000", "-params", "double:False", "--eval-freq", "7")
    jobs = planned(tmp_path, *words, varied={"loss": ["mse", "huber"]}, algos=("ndqn", "dqn"))
    assert [(job.folder.relative_to(tmp_path).as_posix(), " ".join(job.arguments)) for job in jobs[:3]] == [
        ("loss=mse/ndqn/CartPole-v1_1", "--eval-freq 7 -params double:False loss:'mse' -n 5000"),
        ("loss=huber/ndqn/CartPole-v1_1", "--eval-freq 7 -params double:False loss:'huber' -n 5000"),
        ("dqn/CartPole-v1_1", "--eval-freq 7 -n 5000"),
    ]
    assert [job.seed for job in jobs] == [1, 1, 1, 2, 2, 2]


def test_named_variants_combine_with_varied_values_and_stay_within_the_folder(tmp_path):
    text = "as it is:\n../deep:\n  learning_rate: 1e-3\n  policy_kwargs: {net_arch: [8, 8]}\n"
    (file := tmp_path / "variants.yml").write_text(text, "utf-8-sig", newline="\r\n")
    jobs = planned(tmp_path, named=read_named(file), varied={"n_steps": [1]})
    assert [(job.root.relative_to(tmp_path).as_posix(), " ".join(job.arguments)) for job in jobs[:2]] == [
        ("as_it_is,n_steps=1", "-params n_steps:1 -n -1"),
        ("deep,n_steps=1", "-params learning_rate:0.001 policy_kwargs:{'net_arch': [8, 8]} n_steps:1 -n -1"),
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "has no variants"),
        ("- {gamma: 0.9}", "has no variants"),
        ("gamma: 0.9", "indented below it"),
        ("a: {gama: 0.9}", "For a,n_steps=1: 'gama'"),
        ("a: {gamma:0.9}", "a space after its colon"),
        ("a: {n_steps: 2}", "and so does --vary"),
        ("a b: {}\na_b: {}", "one folder's name"),
        ("..: {}", "cannot name a folder"),
    ],
)
def test_a_bad_file_of_variants_is_refused(tmp_path, monkeypatch, text, cause):
    monkeypatch.setattr("sb3_ndqn.cli.cluster.Cluster.connected", None)
    (file := tmp_path / "variants.yml").write_text(text)
    assert cause in ndqn(*SWEEP, "-f", tmp_path / "out", "--variants", file, "--vary", "n_steps=1", fails=True)


def test_the_table_of_scores_averages_the_seeds(tmp_path):
    jobs = planned(tmp_path, named={"short": {"gamma": 0.9}}, algos=("ndqn", "dqn"))
    assert score_table(tmp_path, jobs) == "No job has a score."
    for job, score in zip(jobs, [10, 1500, 15, 2000], strict=True):
        job.claim_folder()
        (job.folder / "result.json").write_text(f'{{"mean": {score}}}')
    assert score_table(tmp_path, jobs).split() == ["CartPole-v1", "short/ndqn", "12.5", "dqn", "1,750"]


def test_a_folder_with_other_work_in_it_is_refused(tmp_path):
    job, other = planned(tmp_path)
    job.claim_folder()
    (job.folder / "launch").touch()
    planned(tmp_path, "-n", "5000")[0].claim_folder()  # nothing has trained yet
    assert not (job.folder / "launch").exists()
    job.claim_folder()
    (job.folder / "CartPole-v1").mkdir()
    (job.folder / "CartPole-v1" / "config.yml").touch()
    planned(tmp_path)
    with pytest.raises(FileExistsError, match="v1_1 holds a run with other settings"):
        planned(tmp_path, "-n", "5000")
    other.folder.mkdir()
    with pytest.raises(FileExistsError, match="v1_2"):
        planned(tmp_path)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["Nope-v0"], "no env Nope-v0"),
        (["--algo", "ndqn", "dnq"], "no algorithm 'dnq'"),
        (["--vary", "n_step=1,2"], "Did you mean 'n_steps'"),
        (["--vary", "gamma=0.9,2"], "gamma must be"),
        (["--vary", "gamma=0.9,9e-1"], "are the same"),
        (["--vary", "gamma"], "KEY=A,B"),
        (["--vary", "learning_starts=1,000,5,000"], "1,000, which YAML reads as two numbers"),
        (["--vary", "callback=nowhere.Own"], "callback names 'nowhere.Own'"),
        (["--vary", "n_timesteps=10,20", "--", "-n", 30], "-n would replace"),
        (["--seeds", 10**9], "up to 2,000 jobs"),
        (["--", "--seed", 3], "--first-seed"),
        (["--", "--see", 3], "no argument --see"),
        (["--vary", "n_steps=1,5", "gamma=0.9"], "--vary for each key"),
        (["--", "--device", "cuda"], "--gpus"),
        (["--", "-params", "loss:mse"], "inner quotes"),
        (["--", "-conf", "none.yml"], "none.yml"),
    ],
)
def test_a_bad_sweep_is_refused_before_ray_starts(tmp_path, monkeypatch, arguments, cause):
    monkeypatch.setattr("sb3_ndqn.cli.cluster.Cluster.connected", None)
    assert cause in ndqn("sweep", "-f", tmp_path / "out", *SWEEP[1:], *arguments, fails=True)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("command", [SWEEP, ("tune", "--env", "CartPole-v1", "--n-trials", 1)])
def test_without_ray_the_commands_say_how_to_install_it(tmp_path, monkeypatch, command):
    monkeypatch.setattr(ray_nodes, "find_spec", lambda name: None)
    assert "pip install 'sb3-ndqn[ray]'" in ndqn(*command, "-f", tmp_path, fails=True)


def test_files_are_sent_once_and_in_a_safe_order(tmp_path):
    (tmp_path / "snapshots").mkdir()
    for name in ("result.json", "trained", "snapshots/2.snapshot", "z.zip", ".hidden.partial"):
        (tmp_path / name).write_text("x")
    sent = {"snapshots/1.snapshot": (1, 1)}
    assert [message for message in _changes(tmp_path, sent) if message[0] != "chunk"] == [
        *(("file", name) for name in ("z.zip", "snapshots/2.snapshot", "trained", "result.json")),
        ("gone", "snapshots/1.snapshot"),
    ]
    assert list(_changes(tmp_path, sent)) == []


def space(tmp_path, text):
    (tmp_path / "space.yml").write_text(text, "utf-8-sig", newline="\r\n")
    return Space(tmp_path / "space.yml")


def test_a_space_as_people_type_it(tmp_path):
    text = "learning_rate: {low: 1e-4, high: 1e-2, log: true}\nbuffer_size: {low: 1e4, high: 30_000, step: 1e4}\n"
    text += "tau: {low: 1, high: 1}\npolicy_kwargs: [{net_arch: [8]}, null]\ngamma: 0.9\nn_steps: [1, 2]"
    own, study = space(tmp_path, text), optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
    draws = [own.sample(study.ask(), {"n_steps": 7}) for _ in range(30)]
    seen = {key: {repr(draw[key]) for draw in draws} for key in draws[0]}
    assert len(seen.pop("learning_rate")) == 30
    assert seen == {
        "buffer_size": {"10000", "20000", "30000"},
        "tau": {"1.0"},
        "policy_kwargs": {"{'net_arch': [8]}", "None"},
        "gamma": {"0.9"},
        "n_steps": {"7"},
    }


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "needs lines"),
        ("gamma: [", "not valid YAML"),
        ("gama: [0.9]", "Did you mean 'gamma'"),
        ("gamma: {low: 0.9, hihg: 1}", "Did you mean 'high'"),
        ("gamma: {low: 0.9}", "high of the range of gamma"),
        ("gamma: {low: 0.9, high: 2}", "gamma must be"),
        ("gamma: {low: 0.9, high: 0.5}", "range of gamma is wrong"),
        ("gamma: {low: 0, high: 1, log: true}", "range of gamma is wrong"),
        ("n_steps: {low: 1, high: 9, step: 0.5}", "whole numbers"),
        ("gamma: {low: 0.5, high: 0.9, step: 0}", "step of the range of gamma"),
        ("gamma: []", "empty"),
        ("gamma: 0.9", "nothing to search"),
    ],
)
def test_a_bad_space_names_the_cause(tmp_path, text, cause):
    with pytest.raises(ValueError, match=cause):
        space(tmp_path, text)
