"""When each change of a control file was applied, so that a resumed run can do the same."""

import json
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from sb3_ndqn.log_failures import only_warning


class Change(NamedTuple):
    step: int
    content: bytes


def record_change(control_file: Path, run: str, change: Change) -> None:
    line = json.dumps({"run": run, "step": change.step, "content": change.content.decode("latin-1")})
    with only_warning(path := _history_of(control_file)), path.open("a") as file:
        file.write(f"\n{line}")  # the line before may have been cut short


def read_changes(control_file: Path, run: str) -> list[Change]:
    """In order of their steps. Runs may share a control file."""
    lines: list[bytes] = []
    with suppress(OSError):
        lines = _history_of(control_file).read_bytes().splitlines()
    changes: list[Change] = []
    for line in lines:
        with suppress(ValueError, KeyError, TypeError):
            if (entry := json.loads(line))["run"] == run:
                change = Change(int(entry["step"]), entry["content"].encode("latin-1"))
                # One made after a resume cancels those that the stopped run made at later steps.
                changes = [*(earlier for earlier in changes if earlier.step < change.step), change]
    return changes


def _history_of(control_file: Path) -> Path:
    return control_file.with_name(f"{control_file.name}.history")
