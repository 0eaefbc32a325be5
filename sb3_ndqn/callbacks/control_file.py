"""Changing a running model's schedules through a file."""

import math
import re
import time
import uuid
import warnings
from pathlib import Path

from stable_baselines3.common.callbacks import BaseCallback

from sb3_ndqn.callbacks.control_history import Change, read_changes, record_change
from sb3_ndqn.config.schedules import Points, as_points
from sb3_ndqn.config.values import (
    Fraction,
    NotNegative,
    check,
    reject_unknown,
)
from sb3_ndqn.config.yaml_text import parse_yaml

_SETTINGS = {"learning_rate": NotNegative, "epsilon": Fraction}
_MAX_BYTES = 2**16
_CUT_NUMBER = re.compile(rb":\s*(0\.?0*|[1-9][\d.]*)\Z")  # any other cut is invalid, or changes little


class ControlFile(BaseCallback):
    """Sets an NDQN's `learning_rate` and `epsilon` from a YAML file, whenever that changes. It need not exist.

    Each change is noted in a `.history` file beside it, so a resumed run makes it at the same step.

    :param seconds: Time between looks. A change counts once two looks agree, as a number cut short is still a number.
    """

    def __init__(self, path: str | Path, seconds: float = 1.0, verbose: int = 1) -> None:
        super().__init__(verbose)
        self.path = Path(path)
        self._seconds = check(NotNegative, "seconds", seconds)
        self._watch = _Watch()  # not plain data, so snapshots leave it out
        self._run_id = ""

    def _on_training_start(self) -> None:
        self._run_id = uuid.uuid4().hex  # a snapshot brings back that of the stopped run, before the first step
        self._watch.to_repeat, self._watch.next_call = None, -math.inf

    def _on_step(self) -> bool:
        if time.monotonic() >= self._watch.next_call:
            watch = self._watch
            self._repeat_history()
            if time.monotonic() >= watch.next_look:
                self._look()
            watch.next_call = -math.inf if watch.to_repeat else watch.next_look
        return True

    def _repeat_history(self) -> None:
        watch = self._watch
        if watch.to_repeat is None:
            changes = read_changes(self.path, self._run_id)
            watch.to_repeat = [change for change in changes if change.step >= self.num_timesteps]
            if changes:
                watch.handled = changes[-1].content
        while watch.to_repeat and watch.to_repeat[0].step <= self.num_timesteps:
            self._apply(watch.to_repeat.pop(0).content)

    def _look(self) -> None:
        watch = self._watch
        watch.next_look = time.monotonic() + self._seconds
        previous, watch.seen = watch.seen, self._read()
        if watch.seen == previous != watch.handled:
            watch.handled = watch.seen
            if watch.seen is not None and self._apply(watch.seen) and isinstance(watch.seen, bytes):
                watch.to_repeat = []
                record_change(self.path, self._run_id, Change(self.num_timesteps, watch.seen))

    def _read(self) -> bytes | str | None:
        """The content, or why there is none, or None if there is no file."""
        try:
            with self.path.open("rb") as file:
                return file.read(_MAX_BYTES + 1)
        except FileNotFoundError:
            return None
        except OSError as error:
            return str(error)

    def _apply(self, content: bytes | str) -> bool:
        try:
            settings = _parse(content)
        except (ValueError, RecursionError) as error:
            warnings.warn(f"{self.path} changes nothing: {error}", stacklevel=1)
            return False
        for name, value in settings.items():
            setattr(self.model, name, value)
        if self.verbose >= 1:
            print(f"Step {self.num_timesteps}: set {' and '.join(settings)} from {self.path}")
        return True


class _Watch:
    next_look = -math.inf
    next_call = -math.inf  # when a step next has anything to do
    to_repeat: list[Change] | None = None  # what the stopped run changed after its snapshot, once that is read
    seen: bytes | str | None = None
    handled: bytes | str | None = None


def _parse(content: bytes | str) -> dict[str, Points]:
    if isinstance(content, str):
        raise ValueError(content)
    if len(content) > _MAX_BYTES:
        raise ValueError(f"it is longer than {_MAX_BYTES:,} bytes.")
    if _CUT_NUMBER.search(content):
        raise ValueError("its last number may be cut short, as 5 is of 5e-4. If it is not, end the line.")
    settings = parse_yaml(content, "the control file")
    if not isinstance(settings, dict) or not settings:
        raise ValueError("it needs lines such as `learning_rate: 1e-4` or `epsilon: 0.05`.")
    reject_unknown(settings, _SETTINGS, "the control file")
    return {name: as_points(_SETTINGS[name], name, value) for name, value in settings.items()}
