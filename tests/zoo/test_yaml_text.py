"""The YAML of entries, control files, search spaces and flags."""

import pytest

from sb3_ndqn.config.yaml_text import dump_yaml, parse_yaml


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("[1e5, 1.5E-3, 1_000, !!float 2e3, 010]", [100_000.0, 0.0015, 1000, 2000.0, 10]),
        ("[True, yes, On, false, no, OFF, n]", [True, True, True, False, False, False, "n"]),
        ("[None, null, 'None', 'no', '1e5']", [None, None, "None", "no", "1e5"]),
        ("(16, 'step')", (16, "step")),
        ("(nn.ReLU)", "(nn.ReLU)"),
        ("{shape: !tuple '(84, 84)'}", {"shape": (84, 84)}),
        ("[[64,128], [1, 2]]", [[64, 128], [1, 2]]),
        ("dict(net_arch=[64,128], eps=1)", "dict(net_arch=[64,128], eps=1)"),
        ("'\u201cquoted\u201d'", "\u201cquoted\u201d"),
        ("[&base {a: 1, b: 2}, {<<: *base, b: 3}]", [{"a": 1, "b": 2}, {"a": 1, "b": 3}]),
        ("[&x {a: 1, b: 1}, &y {b: 2}, {<<: *x, <<: *y}]", [{"a": 1, "b": 1}, {"b": 2}, {"a": 1, "b": 2}]),
    ],
)
def test_values_are_read_as_they_are_meant(text, value):
    assert repr(parse_yaml(text, "own.yml")) == repr(value)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a: &base {b: 1}\nc:\n  <<: *base\n  d: 1\n  d: 2", "Line 5 of own.yml, `d: 2`, gives d again, after line 4"),
        ("{1000: 1, 1e3: 2}", "duplicate key"),
        ("mode: \u201chard\u201d", "curly quote"),
        ("a:\n  b: 1\n\xa0\xa0c: 2", "Line 3 .* no-break space"),
        ("a:\n  b:\xa01\n  c: 2", "no-break spaces"),
        ("rates: [1,500, 64]", "1,500, which may be one number or two"),
        ("rates: [500,\n  1,500]", "1,500, which may be one number or two"),
        ("a:\n\tb: 1", r"'\\t'"),
        ("rates: [0,05, 1]", "0,05, which YAML reads as two numbers"),
        ("!!python/object/apply:os.getcwd []", "python/object/apply"),
    ],
)
def test_a_slip_is_named(text, cause):
    with pytest.raises(ValueError, match=cause):
        parse_yaml(text.encode(), "own.yml")


def test_written_text_reads_back_in_its_order():
    value = {"words": ["None", "off", "1e5", "(1, 2)"], "a": {9: 1e-05, 0: None}}
    assert repr(parse_yaml(dump_yaml(value), "own.yml")) == repr(value)
