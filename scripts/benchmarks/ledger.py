"""The results of benchmarks that take hours. They are committed, so that a benchmark can go on in another checkout."""

import json
import zlib
from collections.abc import Callable, Container
from pathlib import Path
from typing import Any

import yaml
from common import hardware

from sb3_ndqn.zoo.config import SHIPPED

Row = dict[str, Any]


class Ledger:
    """A line of JSON for each run, in results/NAME.jsonl. Delete a line to measure it again."""

    def __init__(self, name: str) -> None:
        self._path = Path(__file__).parent / "results" / f"{name}.jsonl"

    def kept(self, case: Row, measure: Callable[[], Row]) -> Row:
        lines = self._path.read_text().splitlines() if self._path.exists() else []
        for row in map(json.loads, lines):
            if case.items() <= row.items():
                return row
        result = measure()
        row = case | {"cpu": hardware()["cpu"]} | result
        self._path.parent.mkdir(exist_ok=True)
        with self._path.open("a") as file:
            file.write(json.dumps(row) + "\n")
        return row


def fingerprint(preset: str, entry: str = "atari", without: Container[str] = ()) -> str:
    """Of a shipped entry's settings. As part of a case, it keeps the runs of other settings from counting."""
    settings = yaml.safe_load((SHIPPED / f"{preset}.yml").read_text())[entry]
    counted = {key: value for key, value in settings.items() if key not in without}
    return f"{zlib.crc32(repr(counted).encode()):08x}"
