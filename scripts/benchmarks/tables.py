"""Printing what a benchmark has measured."""

import statistics
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

import torch as th
from pytablewriter import MarkdownTableWriter

Row = dict[str, Any]


def cpu_name() -> str:
    return th.cpu.get_capabilities()["cpu_name"]


def spread(values: Sequence[float], digits: int = 1) -> str:
    """Format the median of the values, with their range in brackets."""
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def print_table(rows: list[Row], *columns: str) -> None:
    """Print these columns of the rows, or else all, as Markdown, and below them the machine and the versions."""
    headers = list(columns or dict.fromkeys(key for row in rows for key in row))
    rows = [{key: round(value, 3) if isinstance(value, float) else value for key, value in row.items()} for row in rows]
    print(MarkdownTableWriter(headers=headers, value_matrix=rows, margin=1).dumps())
    versions = ", ".join(f"{package} {version(package)}" for package in ("torch", "stable-baselines3", "ale-py"))
    print(f"Here: {cpu_name()}, torch threads {th.get_num_threads()}, {versions}\n")
