"""Keeping each finished run, so that a benchmark can go on after a stop, also in another checkout."""

import json
import zlib
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import Any

from benchmarks.settings import ROOT
from benchmarks.tables import Row, cpu_name

RESULTS = Path(__file__).with_name("results")


def kept(measure: Callable[..., Row], uses_package: bool = True, /, **case: Any) -> Row:
    """Return the case with the result of `measure(**case)`, which is called only if the ledger lacks that run.

    A ledger has a line of JSON for each run, and the name of the module of `measure`. A line counts only while the
    package, its presets and any YAML file among the case's `zoo_words` are unchanged. With `uses_package`
    false, as for a rival's run, it outlasts changes to the package.
    """
    path = RESULTS / f"{measure.__module__.rpartition('.')[2]}.jsonl"
    own_settings = [Path(word) for word in case.get("zoo_words", ()) if word.endswith(".yml")]
    key = {"measure": measure.__name__, "code": _checksum(own_settings, _package_checksum() * uses_package)}
    key |= json.loads(json.dumps(case))  # as it will be read back, with lists for tuples

    lines = path.read_text().splitlines() if path.exists() else []
    for row in map(json.loads, lines):
        if key.items() <= row.items():
            return row
    row = key | {"cpu": cpu_name()} | measure(**case)
    RESULTS.mkdir(exist_ok=True)
    with path.open("a") as file:
        file.write(json.dumps(row) + "\n")
    return row


@cache
def _package_checksum() -> int:
    return _checksum(sorted([*ROOT.glob("sb3_ndqn/**/*.py"), *ROOT.glob("hyperparams/*.yml")]))


def _checksum(paths: Iterable[Path], start: int = 0) -> int:
    return zlib.crc32(b"".join(path.read_bytes() for path in paths), start)
