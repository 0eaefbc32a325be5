import random
import re
from io import StringIO

import duckdb
import numpy as np
import pandas as pd
import pytest

from sb3_ndqn import NDQN, read_table
from sb3_ndqn.logged.tables import sheet

HEADER = "id,day,spend,plan,offer,profit"
ROWS = [
    "a,2026-01-05,1.5,gold,mail,10",
    "a,2026-01-12,2.25,gold,none,20",
    "a,2026-01-19,1234.5,basic,mail,30",
    "b,2026-01-12,4,basic,none,-1",
    "b,2026-01-19,5,basic,mail,-2",
    "c,2026-01-05,6,gold,none,7",
]
CLEAN = "\n".join([HEADER, *ROWS]) + "\n"
COLUMNS = {"observations": ["spend", "plan"], "action": "offer", "reward": "profit", "episode": "id", "order": "day"}


@pytest.fixture
def read(tmp_path):
    def from_text(text, saved_as="utf-8", **arguments):
        (tmp_path / "log.csv").write_bytes(text.encode(saved_as))
        return read_table(tmp_path / "log.csv", **COLUMNS | arguments)

    return from_text


def content(table):
    return table.coding, [column.tolist() for column in table.load()[:3]], table.are_cut.tolist()


def transitions(table):
    """What a model's replay holds of the table, by reward: the spend before and after, the action, and any end."""
    buffer = NDQN.from_data(table, held_out=0, n_steps=1).replay_buffer
    rows = np.arange(buffer.size())
    batch = buffer.gather(rows, 0 * rows, None, False)
    columns = batch.observations["numbers"], batch.next_observations["numbers"], batch.actions, batch.dones
    steps = zip(*(column.ravel().tolist() for column in (batch.rewards, *columns)), strict=True)
    return {reward: (spend, "end" if done else after, action) for reward, spend, after, action, done in steps}


def with_dates(form):
    return pd.read_csv(StringIO(CLEAN), parse_dates=["day"]).to_csv(date_format=form)


def test_rows_become_transitions_and_those_at_the_last_date_are_cut_off(read):
    table = read(CLEAN)
    assert table.coding == (["spend"], {"plan": ["basic", "gold"]}, ["mail", "none"])
    assert transitions(table) == {10: (1.5, 2.25, 0), 20: (2.25, 1234.5, 1), -1: (4, 5, 1), 7: (6, "end", 1)}


@pytest.mark.parametrize(("ended", "expected"), [(True, {30, -2, 7}), (False, set()), ("left", {-2})])
def test_the_user_says_which_episodes_ended(read, ended, expected):
    flagged = CLEAN.replace("\n", ",\n").replace("profit,", "profit,left").replace("-2,", "-2,TRUE")
    steps = transitions(read(flagged, ended=ended))
    assert {reward for reward, step in steps.items() if step[1] == "end"} == expected
    assert steps.keys() == {10, 20, -1} | expected


def test_episodes_that_begin_together_have_all_ended(read):
    assert not read(CLEAN.replace("b,2026-01-12", "b,2026-01-05")).are_cut.any()


def test_without_episodes_each_row_stands_alone(read):
    tables = [read("\n".join([HEADER, *rows]), episode=None, order=None) for rows in (ROWS, ROWS[::-1])]
    assert content(tables[0]) == content(tables[1])
    assert [step[1] for step in transitions(tables[0]).values()] == ["end"] * 6


@pytest.mark.parametrize(
    "text",
    [
        "\n".join([HEADER, *random.Random(0).sample(ROWS, 6)]),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", ";").replace(".", ",").replace("1234", "1.234"),
        CLEAN.replace("1234.5", '"1,234.5"'),
        CLEAN.replace(",", "\t"),
        "Offers in January\n\n" + CLEAN,
        "Offers,,,,,\n,,,,,\n" + CLEAN,
        "sep=,\n" + CLEAN,
        "Source,CRM\nMonth,January\n" + CLEAN,
        CLEAN.replace("\nb", "\n\n,,,,,\n   \nb"),
        CLEAN.replace(HEADER, HEADER.upper()).replace(",", ", "),
        *map(with_dates, ["%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y %H:%M", "%d %b %Y", "%Y/%m/%d", "%Y-%m-%dT%H:%M:%S+01:00"]),
    ],
)
def test_a_table_as_people_save_it_gives_the_clean_result(read, text):
    assert content(read(text)) == content(read(CLEAN))


@pytest.mark.parametrize(
    ("text", "arguments", "message"),
    [
        (
            CLEAN.replace("2.25", ""),
            {},
            r"Row 2 under the header \(id a, day 2026-01-12\) has an empty cell",
        ),
        (CLEAN.replace("2.25", "n/a"), {}, "Row 2 .* 'n/a' in the column 'spend'. That is not a plain number"),
        (CLEAN.replace("-2", "inf"), {}, "Row 5 .* 'inf' in the column 'profit'"),
        (CLEAN.replace("2.25", "2,25"), {}, "Line 3 of the file.* more cells"),
        (CLEAN + "Total,64\n", {}, "Line 8 of the file.* fewer cells"),
        (CLEAN + ROWS[1], {}, "Row 7 .* So has row 2 of the same episode"),
        (CLEAN.replace("none,7", "None,7"), {}, "Spell it one way"),
        (CLEAN.replace("none", "mail"), {}, "Every row has the action 'mail'"),
        (CLEAN.replace("2026-01-19,5", "soon,5"), {}, "Row 5 .* 'soon' in the column 'day'"),
        (with_dates("%d/%m/%Y").replace("19/", "03/"), {}, "It may be written as .* date_format"),
        (
            CLEAN.replace(".25", "").replace(".5", "").replace("1234", '"1,234"'),
            {},
            "Row 3 .* before decimals, or between thousands",
        ),
        (CLEAN.replace("gold", "doré"), {"saved_as": "latin-1"}, "encoding"),
        (CLEAN, {"reward": "gain"}, "no column 'gain'. Its header is .*'profit'"),
        (CLEAN.replace("plan", "SPEND"), {"observations": ["spend"]}, "2 columns named 'spend'"),
        (CLEAN, {"observations": ["spend", "Profit"]}, "not known before the decision"),
        (CLEAN, {"observations": ["plan"], "propensity": "spend"}, "Row 1 .* A propensity is the chance"),
        (CLEAN.replace("gold", "yes").replace("basic", "no"), {"observations": ["spend"], "ended": "plan"}, "goes on"),
        (CLEAN, {"order": None}, "both episode and order"),
        (HEADER, {}, "0 rows"),
        (CLEAN.replace(".25", "").replace(".5", "").replace("1234", "1.234"), {}, "Row 3 .* between thousands"),
        (re.sub(r",[456],|,1.5,", ",NA,", CLEAN), {}, "Row 1 .* 'NA' in the column 'spend'"),
        (re.sub(",(gold|basic)", r" kr,\1", CLEAN), {}, "Row 1 .* '1.5 kr' in the column 'spend'"),
        (with_dates("%y-%m-%d"), {}, "It may be written as"),
    ],
)
def test_a_faulty_table_is_refused_with_its_place_and_cause(read, text, arguments, message):
    with pytest.raises(ValueError, match=message):
        read(text, **arguments)


def test_what_is_open_can_be_settled_by_an_argument(read):
    days = with_dates("%d/%m/%Y").replace("19/01", "01/02")
    assert read(days, date_format="%d/%m/%Y").load().rewards.tolist() == read(CLEAN).load().rewards.tolist()
    commas = CLEAN.replace(".25", "").replace(".5", "").replace("1234", '"1,234"')
    assert [read(commas, decimal=mark).load().features[:, 0].max() for mark in ".,"] == [1234, 6]
    assert read(CLEAN.replace("gold", "doré"), "latin-1", encoding="latin-1").coding.categories["plan"][1] == "doré"
    assert read(CLEAN, categories=["spend"]).coding.numbers == []


def test_parquet_and_frames_read_as_the_csv_does(read, tmp_path):
    expected, frame = content(read(CLEAN)), pd.read_csv(tmp_path / "log.csv", parse_dates=["day"])
    duckdb.from_df(frame).write_parquet(str(tmp_path / "log.parquet"))
    for source in (tmp_path / "log.parquet", frame, frame.astype({"plan": "category"}).set_index(["id", "day"])):
        assert content(read_table(source, **COLUMNS)) == expected


def test_numbered_actions_come_in_numeric_order(read):
    assert read(CLEAN.replace("mail", "10").replace("none", "2.0")).action_names == [2, 10]


def test_names_stay_text_and_a_files_name_is_no_pattern(read, tmp_path):
    name = "x'); DROP TABLE cells; --"
    read(HEADER + "\n" + "\n".join(ROWS[:2]))
    (tmp_path / "lo[g].csv").write_text(CLEAN.replace("plan", name).replace("gold", name))
    table = read_table(tmp_path / "lo[g].csv", **COLUMNS | {"observations": [name]})
    assert (len(table), table.coding.categories) == (6, {name: ["basic", name]})


def test_the_limits_on_size(read, monkeypatch):
    many = "\n".join([HEADER, *(f"{row},1,0,gold,offer {row},0" for row in range(101))])
    with pytest.raises(ValueError, match="'offer' has over 100 different values"):
        read(many)
    monkeypatch.setattr(sheet, "MAX_ROWS", 5)
    with pytest.raises(ValueError, match=r"has 6 rows .* from 1 to 5"):
        read(CLEAN)


def test_two_apostrophes_are_no_quotes(read):
    text = CLEAN.replace("\n", ",x\n").replace("10,x", "10,'t Hart").replace("-2,x", "-2,Jones'")
    assert content(read(text)) == content(read(CLEAN))


@pytest.mark.parametrize("months", [("11.2025", "12.2025", "01.2026"), ("202511", "202512", "202601")])
def test_months_keep_their_order_across_a_new_year(read, months):
    text = CLEAN.replace("c,2026-01-05", "c,2026-01-12")
    expected = content(read(text))
    for day, month in zip(("05", "12", "19"), months, strict=True):
        text = text.replace(f"2026-01-{day}", month)
    assert content(read(text)) == expected


def test_a_column_of_objects_is_not_rounded():
    rewards = pd.Series([1] * 4999 + [2.6], dtype=object)
    frame = pd.DataFrame({"x": 0, "action": np.arange(5000) % 2, "reward": rewards})
    assert read_table(frame, "x", "action", "reward").load().rewards.max() == 2.6


def test_ids_and_accents_are_the_same_however_they_are_stored(read):
    plain = CLEAN.replace("\na,", "\n1001,").replace("gold", "dor\u00e9")
    other = plain.replace("1001", '"1,001"', 2).replace("\u00e9", "e\u0301", 1)
    assert content(read(other)) == content(read(plain))
