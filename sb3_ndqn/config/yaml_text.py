"""YAML as people write it, with Python's habits. What plain YAML would misread in silence is refused."""

import ast
import re
from itertools import pairwise
from typing import Any

import yaml

_TUPLE = "!tuple"
_LONGEST_QUOTE = 100


def parse_yaml(content: bytes | str, source: object) -> Any:
    """`None` is null, and `(16, 16)` a tuple. Raises a ValueError that names `source` and the line."""
    try:
        loader = _Loader(content, str(source))
        return loader.get_single_data()
    except yaml.reader.ReaderError as error:
        raise ValueError(f"{source} is not UTF-8 text, from position {error.position}. Save it as UTF-8.") from error
    except yaml.YAMLError as error:
        raise ValueError(f"{source} is not valid YAML: {error}") from error


def dump_yaml(value: object) -> str:
    """Text that `parse_yaml` reads as this value, so the word "None" gets quotes."""
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, default_flow_style=False)


def anchored_keys(content: bytes) -> set[str]:
    """The keys at the margin that are written as `key: &name`, for other lines to refer to."""
    tokens = list(yaml.scan(content))
    return {
        key.value
        for key, anchor in zip(tokens, tokens[2:], strict=False)
        if isinstance(key, yaml.ScalarToken) and key.start_mark.column == 0 and isinstance(anchor, yaml.AnchorToken)
    }


class _Loader(yaml.SafeLoader):
    def __init__(self, content: bytes | str, source: str) -> None:
        super().__init__(content)
        self.name = source

    def compose_sequence_node(self, anchor: Any) -> yaml.SequenceNode:
        node = super().compose_sequence_node(anchor)
        if node.flow_style:
            _refuse_split_values(node.value)
            _refuse_thousands(node.value)
        return node

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)  # before `<<` is merged, whose keys may be given again
        if node.flow_style:
            _refuse_split_values([part for pair in node.value for part in pair])
        _refuse_repeated_keys([key for key, _ in node.value])
        return node


class _Dumper(yaml.SafeDumper):
    pass


def _tuple_or_text(_: object, node: Any) -> object:
    try:
        value = ast.literal_eval(node.value)
    except (ValueError, SyntaxError, TypeError):
        return node.value
    return value if isinstance(value, tuple) else node.value


for _kind in (_Loader, _Dumper):
    _kind.add_implicit_resolver("tag:yaml.org,2002:null", re.compile(r"None\Z"), ["N"])
    _kind.add_implicit_resolver(_TUPLE, re.compile(r"\(.*\)\Z"), ["("])
_Loader.add_constructor(_TUPLE, _tuple_or_text)


def _refuse_repeated_keys(keys: list[yaml.Node]) -> None:
    lines: dict[tuple[str, str], int] = {}
    for key in keys:
        if isinstance(key, yaml.ScalarNode) and key.value != "<<":
            if (name := (key.tag, key.value)) in lines:
                raise ValueError(f"{_place(key)} gives {key.value} again, after line {lines[name]}. Keep one of them.")
            lines[name] = key.start_mark.line + 1


def _refuse_split_values(parts: list[yaml.Node]) -> None:
    """Between brackets or braces, every comma ends a value."""
    words = [part for part in parts if _unquoted(part)]
    for word in words:
        if word.value.count("(") > word.value.count(")"):
            raise ValueError(
                f"{_place(word)} has a comma between round brackets, where YAML ends the value. "
                "Write a list as [16, 16], and put Python in quotes."
            )
    for left, right in pairwise(words):
        if _is_one_number(left, right, r"0\d+"):
            raise ValueError(
                f"{_place(left)} has {left.value},{right.value}, which YAML reads as two numbers. "
                "Write thousands as 5000 or 5_000, and fractions as 0.05."
            )


def _refuse_thousands(items: list[yaml.Node]) -> None:
    """`[64,128]` is two numbers. In `[500, 1,500]` the spaces suggest otherwise, but cannot prove it."""
    joined = [pair for pair in pairwise(items) if _is_one_number(*pair, r"\d{3}")]
    if joined and not all(_touch(*pair) for pair in pairwise(items)):
        left, right = joined[0]
        raise ValueError(
            f"{_place(left)} has {left.value},{right.value}, which may be one number or two. "
            f"Write {left.value}{right.value}, or put a space after the comma."
        )


def _is_one_number(left: yaml.Node, right: yaml.Node, digits_after_comma: str) -> bool:
    are_digits = re.fullmatch(r"-?\d{1,3}", _unquoted(left)) and re.fullmatch(digits_after_comma, _unquoted(right))
    return bool(are_digits) and _touch(left, right)


def _touch(left: yaml.Node, right: yaml.Node) -> bool:
    """Whether there is a comma between them and no space."""
    return right.start_mark.index == left.end_mark.index + 1


def _unquoted(node: yaml.Node) -> str:
    return node.value if isinstance(node, yaml.ScalarNode) and node.style is None else ""


def _place(node: yaml.Node) -> str:
    mark = node.start_mark
    line = str(mark.buffer).splitlines()[mark.line].strip("\0\ufeff ")
    return f"Line {mark.line + 1} of {mark.name}, `{line[:_LONGEST_QUOTE]}`,"
