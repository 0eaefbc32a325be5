import json
from copy import deepcopy

import gymnasium as gym
import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch as th
from click.testing import CliRunner
from stable_baselines3.common.callbacks import ConvertCallback

from sb3_ndqn import NDQN, Agent, read_table
from sb3_ndqn.callbacks import SnapshotCallback
from sb3_ndqn.cli import main
from sb3_ndqn.estimation import coverage, fitted_q
from sb3_ndqn.logged.tables import provenance
from sb3_ndqn.run import tryouts
from tests.helpers import ndqn, weights

MAIL, PLAN = "<b>mail</b>", "<i>plan</i>"
COLUMNS = {"observations": ["age", PLAN], "action": "offer", "reward": "profit", "episode": "id", "order": "week"}
FLAGS = ["--observations", f"age,{PLAN}", *(f"--{key}={value}" for key, value in list(COLUMNS.items())[1:])]


@pytest.fixture(autouse=True)
def short_fits(monkeypatch):
    monkeypatch.setattr(fitted_q, "_UPDATES", 160)
    monkeypatch.setattr(coverage, "_UPDATES", 150)


def offers(customers=400, chance=0.3, first_id=0):
    """Mail earns 1 from a gold plan and loses 1 on others. It is sent at random, for two weeks."""
    rng, rows = np.random.default_rng(0), 2 * customers
    is_gold, is_mailed = (rng.random(customers) < 0.5).repeat(2), rng.random(rows) < chance
    is_mailed[0] = True
    columns = {"id": first_id + np.arange(rows) // 2, "week": np.arange(rows) % 2, "age": rng.integers(20, 70, rows)}
    columns |= {PLAN: np.where(is_gold, "gold", "basic"), "offer": np.where(is_mailed, MAIL, "none")}
    return pd.DataFrame(columns | {"profit": 5 + is_mailed * (2 * is_gold - 1)})


def quick_model(frame, **options):
    return NDQN.from_data(
        read_table(frame, **COLUMNS), seed=0, conservative=0, n_steps=1, gamma=0.5, weight_decay=0, **options
    )


def test_from_a_csv_to_a_served_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    offers().to_csv("log.csv")
    output = ndqn("fit", "log.csv", *FLAGS, "-f", "out", "--updates", 300)
    assert "as it can be shown to earn most" in output
    agent = Agent("out")
    assert [agent.act({"Age": 40, PLAN: plan, "other": 1}) for plan in ("gold", "basic")] == [MAIL, "none"]
    with pytest.raises(ValueError, match="never saw 'silver'"):
        agent.act({"age": 40, PLAN: "silver"})

    page = (tmp_path / "out/report.html").read_text("utf-8")
    assert "would probably have earned more" in page
    assert "&lt;b&gt;mail" in page and MAIL not in page and PLAN not in page
    estimate = agent.model.estimate_return(read_table("log.csv", **COLUMNS))
    assert estimate.mean == pytest.approx(11, abs=0.4)
    assert str(estimate) in output and str(estimate) in ndqn("estimate", "out", "log.csv")
    assert "exists already" in ndqn("fit", "log.csv", *FLAGS, "-f", "out", fails=True)

    ndqn("export", "out", "--onnx", "model.onnx")
    session = onnxruntime.InferenceSession("model.onnx")
    names = json.loads(session.get_modelmeta().custom_metadata_map["table"])
    inputs = {"numbers": np.float32([[40]]), "categories": np.int64([[names["categories"][PLAN].index("gold")]])}
    assert names["action_names"][session.run(["action"], inputs)[0][0]] == MAIL

    offers(chance=0, first_id=1000).to_csv("narrow.csv")
    declined = CliRunner().invoke(main, ["estimate", "out", "narrow.csv"])
    assert (declined.exit_code, "never tried" in declined.output) == (3, True)


def test_the_order_of_the_rows_does_not_change_the_model():
    frames = offers(40), offers(40).sample(frac=1, random_state=0)
    assert th.equal(*(weights(quick_model(frame).learn_offline(20)) for frame in frames))


def test_the_logged_behaviour_stays_where_nothing_better_can_be_shown(monkeypatch):
    judged = []
    original = tryouts.choosing
    monkeypatch.setattr(tryouts, "choosing", lambda *given: judged.append(given[:2]) or original(*given))
    data = read_table(offers(chance=0), **COLUMNS)
    model = NDQN.from_data(data, seed=1)
    before = th.get_rng_state()
    model.learn_offline(100)
    assert th.equal(th.get_rng_state(), before)
    assert model.conservative == 10
    assert {Agent(model).act({"age": 40, PLAN: plan}) for plan in ("gold", "basic")} == {"none"}

    pilot, judging = judged[0]
    parts = pilot.training_run.table, judging, model.training_run.provenance.unseen(data)
    assert np.concatenate([part.keys for part in parts]).tolist() == data.keys.tolist()  # each episode has one role


def test_an_estimate_leaves_out_the_episodes_that_a_saved_model_learnt_from(tmp_path):
    model = quick_model(offers())
    learnt = model.replay_buffer.size() // 2
    model.save(tmp_path / "model")
    unseen = NDQN.load(tmp_path / "model").training_run.provenance.unseen
    assert unseen(read_table(offers(), **COLUMNS)).episodes == 400 - learnt
    assert not set(unseen(read_table(offers(900), **COLUMNS)).keys) & set(model.training_run.table.keys)
    assert unseen(read_table(offers(first_id=400), **COLUMNS)).episodes == 400
    with pytest.raises(ValueError, match="learnt from all"):
        quick_model(offers(), held_out=0).estimate_return(read_table(offers(), **COLUMNS))


def test_another_table_is_matched_by_names_and_not_by_places():
    model, frame = quick_model(offers(8), held_out=0), offers(8, first_id=8)
    known = model.replay_buffer.size()
    model.add_data(read_table(frame[frame[PLAN] == "gold"], **COLUMNS | {"observations": [PLAN, "age"]}))
    rows = np.arange(known, model.replay_buffer.size())
    assert model.replay_buffer.gather(rows, 0 * rows, None, False).observations["categories"].unique().tolist() == [1]
    with pytest.raises(ValueError, match="has the action 'call'"):
        model.add_data(read_table(frame.replace(MAIL, "call"), **COLUMNS))


def test_a_model_that_was_made_for_an_env_reads_numbered_actions():
    frame = offers().assign(offer=lambda rows: 5 + (rows.offer == MAIL))
    model = NDQN.from_spaces(gym.spaces.Box(0, 99, (1,)), gym.spaces.Discrete(2, start=5), seed=0)
    data = read_table(frame, **COLUMNS | {"observations": ["age"]})
    assert model.estimate_return(data).mean == pytest.approx(10, abs=0.5)
    with pytest.raises(ValueError, match=r"NDQN\.from_data"):
        model.estimate_return(read_table(frame, **COLUMNS))
    assert model.add_data(data).replay_buffer.actions.sum() == frame.offer.sum()


def test_a_longer_export_of_rows_that_stand_alone_leaks_nothing():
    frame = offers().assign(age=np.arange(800))
    earlier, later = (read_table(rows, ["age", PLAN], "offer", "profit") for rows in (frame[100:], frame))
    run = NDQN.from_data(earlier).training_run
    learnt, unseen = (set(part.load().features[:, 0]) for part in (run.table, run.provenance.unseen(later)))
    assert len(unseen) > 150 and not learnt & unseen


def test_a_model_with_too_many_episodes_to_list_uses_only_the_held_out_share(monkeypatch):
    monkeypatch.setattr(provenance, "_MOST_KEYS_KEPT", 10)
    unseen = quick_model(offers()).training_run.provenance.unseen(read_table(offers(first_id=400), **COLUMNS))
    assert unseen.episodes == pytest.approx(100, abs=30)


def test_a_model_and_its_table_can_be_copied():
    model = quick_model(offers(8))
    assert (
        deepcopy(model).training_run.table.load().rewards.tolist() == model.training_run.table.load().rewards.tolist()
    )


def test_an_offline_run_on_a_table_resumes_with_the_settings_that_won(tmp_path):
    data = read_table(offers(40), **COLUMNS)

    def program(*callbacks):
        return NDQN.from_data(data, seed=0).learn_offline(20, list(callbacks))

    whole = program()
    stop = ConvertCallback(lambda names, _: names["self"].num_timesteps < 12)
    program(SnapshotCallback(tmp_path, steps=4, resume=True, verbose=0), stop)
    resumed = program(SnapshotCallback(tmp_path, steps=4, resume=True, verbose=0))
    assert resumed.conservative == 10 and th.equal(weights(resumed), weights(whole))
