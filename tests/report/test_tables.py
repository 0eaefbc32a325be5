import csv
import io
import re

import pytest
from click.testing import CliRunner

from sb3_ndqn.cli import main
from sb3_ndqn.report.runs import read_run

FILES = {
    "0.monitor.csv": '#{"t_start": 100.5, "env_id": "Pole-v1"}\nr,l,t\n1.5,10,30.0\n-2.0,20,90.0\n',
    "1.monitor.csv": '#{"t_start": 130.5, "env_id": "Pole-v1"}\nr,l,t\n4.25,5,30.0\n',
    "episodes.csv": "step,mean_max_q,loss,act_seconds,action_FIRE\n10,,,0.25,7\n15,0.5,1e-05,0.5,3\n35,1.5,0.25,1,9\n",
}


def cells(text):
    return list(csv.reader(io.StringIO(text)))


def as_text(rows, **dialect):
    csv.writer(file := io.StringIO(), **dialect).writerows(rows)
    return file.getvalue()


def with_decimal_commas(text):
    return as_text([[re.sub(r"^(-?\d+)\.", r"\1,", cell) for cell in row] for row in cells(text)], delimiter=";")


SAVINGS = {
    "spreadsheet": lambda text: "\ufeff" + as_text([*row, ""] for row in cells(text)) + ",,\r\n\r\n",
    "semicolons": lambda text: as_text(cells(text), delimiter=";"),
    "decimal commas": with_decimal_commas,
    "empty cells beyond the header": lambda text: re.sub(r"(?m)(?<=\d)$", ",,", text),
    "tabs": lambda text: as_text(cells(text), delimiter="\t"),
    "upper case": lambda text: re.sub(r"(?m)^(r|step),.*", lambda header: header[0].upper(), text),
    "title": lambda text: f"My run, seed 1\n\n{text}",
    "no last newline": str.rstrip,
    "spaces": lambda text: text.replace(",", ", "),
}


def write_run(folder, save=str, **changed):
    for name, text in (FILES | changed).items():
        (folder / name).write_bytes(text if isinstance(text, bytes) else save(text).encode())
    return folder


@pytest.mark.parametrize("saving", SAVINGS)
def test_files_that_were_saved_again_give_the_same_run(saving, tmp_path):
    run = read_run(write_run(tmp_path, SAVINGS[saving]), "run")
    assert (run.env, run.games.to_numpy().tolist()) == ("Pole-v1", [[10, 0.5, 1.5], [15, 1, 4.25], [35, 1.5, -2]])
    assert run.details.fillna(-1).to_dict("list") == {
        "step": [10, 15, 35],
        "mean_max_q": [-1, 0.5, 1.5],
        "loss": [-1, 1e-5, 0.25],
        "act_seconds": [0.25, 0.5, 1],
        "action_FIRE": [7, 3, 9],
    }


@pytest.mark.parametrize(
    ("name", "content", "message", "fails"),
    [
        ("0.monitor.csv", "#{}\nr;l;t\n1;1,200;3\n2;5;4\n", "left out 1 of 2 rows.*line 3: '1;1,200;3'", False),
        ("0.monitor.csv", "#{}\nr;l;t\n0.25;5;3,5\n2;1.200;4\n", "left out 1 of 2 rows.*line 4", False),
        ("0.monitor.csv", '#{}\nr,l,t\n1,2,3\n"4,5,6\n7,8,9\n', "left out 1 of 2 rows.*line 4", False),
        ("0.monitor.csv", "#{}\nr,l,t\n1,5,10,3\ninf,5,4\n", "left out 2 of 2 rows", False),
        ("0.monitor.csv", FILES["0.monitor.csv"].encode("utf-16"), "CSV in UTF-8", True),
        ("episodes.csv", "Schritt,loss\n1,2\n", "header with step", False),
        ("episodes.csv", "step,mean_max_q,Verlust\n1,2,3\n", "no column loss", False),
    ],
    ids=[
        "thousands comma",
        "thousands point",
        "stray quote",
        "a cell too many, and infinity",
        "utf-16",
        "no step",
        "no loss",
    ],
)
def test_what_cannot_be_read_is_named(name, content, message, fails, tmp_path, monkeypatch):
    monkeypatch.setattr("sb3_ndqn.report.page.render", repr)  # charts are slow
    write_run(tmp_path, **{name: content})
    result = CliRunner().invoke(main, ["report", str(tmp_path), "--out", str(tmp_path / "page.html")])
    assert re.search(f"{name}.*{message}", result.stderr) and result.exit_code == fails


@pytest.mark.parametrize("end", ["", "7", "7,2", "7,2,"])
def test_a_row_that_is_being_written_is_no_cause_for_a_warning(end, tmp_path):
    run = read_run(write_run(tmp_path, **{"1.monitor.csv": FILES["1.monitor.csv"] + end, "episodes.csv": "st"}), "run")
    assert (len(run.games), run.notes) == (3, [])
