"""YAML 1.2 as people write it, with the habits of Python and of YAML 1.1. What it would misread is refused."""

import ast
import io
import re
from contextlib import suppress
from typing import Any, NoReturn

from ruamel.yaml import YAML, MappingNode, SafeConstructor, ScalarNode, SequenceNode, Tag, VersionedResolver, YAMLError
from ruamel.yaml.composer import Composer
from ruamel.yaml.reader import ReaderError

_HABITS = {
    "tag:yaml.org,2002:null": "None",
    "tag:yaml.org,2002:bool": "yes|Yes|YES|no|No|NO|on|On|ON|off|Off|OFF",
    "!tuple": r"\(.*\)",
}
_TWO_NUMBERS = "has {}, which may be one number or two. Drop the comma, or put a space after it"
# Each pattern is tried where an unquoted value begins.
_SLIPS = {
    r"-?\d{1,3},0\d+": "has {}, which YAML reads as two numbers. Write thousands as 5_000, and fractions as 0.05",
    r"(?<=[,\s]\s)\d{1,3},\d{3}\b|\d{1,3},\d{3}(?=,\s)": _TWO_NUMBERS,  # as in [500, 1,500], but not in [64,128]
    r"[\u2018-\u201f\xa0]": "has {!a}, a curly quote or no-break space. Type a plain one",
}


def parse_yaml(content: bytes | str, source: object) -> Any:
    """Read YAML in which `None` is null, `yes` is true and `(16, 16)` is a tuple.

    Raises a ValueError that names `source` and the line.
    """
    yaml = _dialect()
    try:
        constructor, _ = yaml.get_constructor_parser(content)
        yaml.reader.name = str(source)
        return constructor.get_single_data()
    except ReaderError as error:
        raise ValueError(f"{source} is not UTF-8 text, from position {error.position}. Save it as UTF-8.") from error
    except YAMLError as error:
        hint = " Its no-break spaces may be the cause. Type plain ones." * ("\xa0" in yaml.reader.buffer)
        raise ValueError(f"{source} is not valid YAML: {error}{hint}") from error


def dump_yaml(value: object) -> str:
    """Write text that `parse_yaml` reads as this value, so the word "None" gets quotes."""
    text = io.StringIO()
    try:
        _dialect().dump(value, text)
    except YAMLError as error:
        raise ValueError(f"YAML {error}. Name it as text, by its import path.") from error
    return text.getvalue()


def _dialect() -> YAML:
    yaml = YAML(typ="safe", pure=True)
    yaml.Resolver = _Resolver
    yaml.Composer = _Composer
    yaml.Constructor = _Constructor
    yaml.default_flow_style = False
    yaml.representer.sort_base_mapping_type_on_output = False
    return yaml


class _Resolver(VersionedResolver):
    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        for tag, pattern in _HABITS.items():
            if kind is ScalarNode and implicit[0] and re.fullmatch(pattern, value):
                return Tag(suffix=tag)
        return super().resolve(kind, value, implicit)


class _Constructor(SafeConstructor):
    def construct_tuple(self, node: ScalarNode) -> object:
        with suppress(ValueError, SyntaxError, TypeError):
            if isinstance(value := ast.literal_eval(node.value), tuple):
                return value
        return node.value


_Constructor.add_constructor("!tuple", _Constructor.construct_tuple)


class _Composer(Composer):
    """Refuses slips while the text that shows them is at hand."""

    def compose_scalar_node(self, anchor: Any) -> ScalarNode:
        node = super().compose_scalar_node(anchor)
        if node.style:  # it has quotes
            return node
        text = node.start_mark.buffer
        if text[node.end_mark.pointer] == "," and node.value.count("(") > node.value.count(")"):
            _refuse(node, "has a comma that ends the value. Write a list as [16, 16], and put Python in quotes")
        for pattern, problem in _SLIPS.items():
            if found := re.compile(pattern).match(text, node.start_mark.pointer):
                _refuse(node, problem.format(found[0]))
        return node

    def compose_mapping_node(self, anchor: Any) -> MappingNode:
        """Join repeated `<<` lines as PyYAML does, and refuse other repeated keys, which pass beside a `<<`."""
        node = super().compose_mapping_node(anchor)
        merges = [pair for pair in node.value if pair[0].value == "<<"]
        if len(merges) > 1:
            sources = SequenceNode("tag:yaml.org,2002:seq", [value for _, value in reversed(merges)])  # the last wins
            node.value = [(merges[0][0], sources), *(pair for pair in node.value if pair not in merges)]
        firsts: dict[str, ScalarNode] = {}
        for key, _ in node.value:
            if (first := firsts.setdefault(str(key.value), key)) is not key:
                _refuse(key, f"gives {key.value} again, after line {first.start_mark.line + 1}. Keep one of them")
        return node


def _refuse(node: Any, problem: str) -> NoReturn:
    mark = node.start_mark
    line = mark.buffer.splitlines()[mark.line].strip("\0\ufeff ")
    raise ValueError(f"Line {mark.line + 1} of {mark.name}, `{line[:100]}`, {problem}.")
