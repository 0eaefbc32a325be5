"""Changing a running model's schedules through a file."""

import json
import math
import re
import time
import uuid
import warnings
from contextlib import suppress
from pathlib import Path

from stable_baselines3.common.callbacks import BaseCallback

from sb3_ndqn.aliases import Settings, StateDict
from sb3_ndqn.config.schedules import as_points
from sb3_ndqn.config.values import Fraction, NotNegative, check, reject_unknown
from sb3_ndqn.config.yaml_text import parse_yaml
from sb3_ndqn.log_failures import only_warning
from sb3_ndqn.persistence import migrations

_SETTINGS = {"learning_rate": NotNegative, "epsilon": Fraction}
_CUT_NUMBER = re.compile(rb":\s*(0\.?0*|[1-9][\d.]*)\Z")  # any other cut is invalid, or changes little


class ControlFile(BaseCallback):
    """Sets an NDQN's `learning_rate` and `epsilon` from a YAML file, whenever that changes. The file need not exist.

    Each change is noted in a `.history` file beside it, so a resumed run makes it at the same step.

    :param seconds: Time between looks. A change counts once two looks agree, as a number cut short is still a number.
    """

    def __init__(self, path: str | Path, seconds: float = 1.0, verbose: int = 1) -> None:
        super().__init__(verbose)
        self.path = Path(path)
        self._history = Path(f"{path}.history")
        self._seconds = check(NotNegative, "seconds", seconds)
        self._run_id = ""
        self._to_repeat: dict[int, Settings] = {}  # by step, what the stopped run changed after its snapshot
        self._last_recorded: Settings | None = None  # the file may still say this
        self._next_look = -math.inf
        self._seen: bytes | None = None  # the file's content at the last look
        self._handled: bytes | None = None

    def state_dict(self) -> StateDict:
        """Return the id by which the history knows this run's changes."""
        return {"run_id": self._run_id}

    def load_state_dict(self, state: StateDict) -> None:
        """Go on with that run, and repeat the changes that it made after this step."""
        self._run_id = state["run_id"]
        changes = _read_history(self._history, self._run_id)
        self._to_repeat = {step: settings for step, settings in changes.items() if step > self.num_timesteps}
        self._last_recorded = changes[max(changes)] if changes else None
        self._next_look = -math.inf

    def _on_training_start(self) -> None:
        self.load_state_dict({"run_id": uuid.uuid4().hex})

    def _on_step(self) -> bool:
        while self._to_repeat and (step := min(self._to_repeat)) <= self.num_timesteps:
            self._apply(self._to_repeat.pop(step))
        if time.monotonic() >= self._next_look:
            self._next_look = time.monotonic() + self._seconds
            try:
                self._look()
            except (OSError, ValueError, RecursionError) as error:
                warnings.warn(f"{self.path} changes nothing: {error}", stacklevel=1)
        return True

    def _look(self) -> None:
        before = self._seen
        self._seen = self.path.read_bytes() if self.path.exists() else None
        if self._seen != before or self._seen == self._handled:
            return
        self._handled = self._seen
        if self._seen is None or (settings := _parse(self._seen)) == self._last_recorded:
            return
        self._apply(settings)
        self._to_repeat.clear()
        self._last_recorded = None
        line = json.dumps({"run": self._run_id, "step": self.num_timesteps, "settings": settings})
        with only_warning(self._history), self._history.open("a") as file:
            file.write(f"\n{line}")  # the line before may have been cut short

    def _apply(self, settings: Settings) -> None:
        for name, value in settings.items():
            setattr(self.model, name, value)
        if self.verbose >= 1:
            print(f"Step {self.num_timesteps}: set {' and '.join(settings)} from {self.path}")


def _parse(content: bytes) -> Settings:
    if _CUT_NUMBER.search(content):
        raise ValueError("its last number may be cut short, as 5 is of 5e-4. If it is not, end the line.")
    return _as_schedules(parse_yaml(content, "the control file"))


def _as_schedules(settings: object) -> Settings:
    if not isinstance(settings, dict) or not settings:
        raise ValueError("it needs lines such as `learning_rate: 1e-4` or `epsilon: 0.05`.")
    reject_unknown(settings, _SETTINGS, "the control file")
    return {name: as_points(_SETTINGS[name], name, value) for name, value in settings.items()}


def _read_history(path: Path, run_id: str) -> dict[int, Settings]:
    """Read one run's changes, by their steps. Runs may share a control file."""
    changes: dict[int, Settings] = {}
    for line in path.read_bytes().splitlines() if path.is_file() else ():
        with suppress(ValueError, KeyError, TypeError):  # a kill may have cut the line short
            if (change := json.loads(line))["run"] == run_id:
                settings = _as_schedules(migrations.control_change(change)["settings"])
                # A change that was made after a resume cancels those that the stopped run made at later steps.
                changes = {step: each for step, each in changes.items() if step < change["step"]}
                changes[change["step"]] = settings
    return changes
