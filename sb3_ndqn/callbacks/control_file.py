"""Changing a running model's schedules through a file."""

import math
import re
import time
import warnings
from pathlib import Path

import yaml
from stable_baselines3.common.callbacks import BaseCallback

from sb3_ndqn.common.schedules import Points, as_points
from sb3_ndqn.common.values import (
    Fraction,
    NotNegative,
    check,
    reject_unknown,
)

_SETTINGS = {"learning_rate": NotNegative, "epsilon": Fraction}
_MAX_BYTES = 2**16
_CUT_NUMBER = re.compile(rb":\s*(0\.?0*|[1-9][\d.]*)\Z")  # any other cut is invalid, or changes little


class ControlFile(BaseCallback):
    """Sets an NDQN's `learning_rate` and `epsilon` from a YAML file, whenever that changes. It need not exist.

    :param seconds: Time between looks. A change counts once two looks agree, as a number cut short is still a number.
    """

    def __init__(self, path: str | Path, seconds: float = 1.0, verbose: int = 1) -> None:
        super().__init__(verbose)
        self.path = Path(path)
        self._seconds = check(NotNegative, "seconds", seconds)
        self._watch = _Watch()  # not plain data, so snapshots leave it out and a resumed run reads the file again

    def _on_step(self) -> bool:
        watch = self._watch
        if time.monotonic() >= watch.next_look:
            watch.next_look = time.monotonic() + self._seconds
            previous, watch.seen = watch.seen, self._read()
            if watch.seen == previous != watch.handled:
                watch.handled = watch.seen
                self._apply(watch.seen)
        return True

    def _read(self) -> bytes | str | None:
        """The content, or why there is none, or None if there is no file."""
        try:
            with self.path.open("rb") as file:
                return file.read(_MAX_BYTES + 1)
        except FileNotFoundError:
            return None
        except OSError as error:
            return str(error)

    def _apply(self, content: bytes | str | None) -> None:
        if content is None:
            return
        try:
            settings = _parse(content)
        except (ValueError, yaml.YAMLError, RecursionError) as error:
            warnings.warn(f"{self.path} changes nothing: {error}", stacklevel=1)
            return
        vars(self.model).update(settings)
        if self.verbose >= 1:
            print(f"Step {self.num_timesteps}: set {' and '.join(settings)} from {self.path}")


class _Watch:
    next_look = -math.inf
    seen: bytes | str | None = None
    handled: bytes | str | None = None


def _parse(content: bytes | str) -> dict[str, Points]:
    if isinstance(content, str):
        raise ValueError(content)
    if len(content) > _MAX_BYTES:
        raise ValueError(f"it is longer than {_MAX_BYTES:,} bytes.")
    if _CUT_NUMBER.search(content):
        raise ValueError("its last number may be cut short, as 5 is of 5e-4. If it is not, end the line.")
    settings = yaml.safe_load(content)
    if not isinstance(settings, dict) or not settings:
        raise ValueError("it needs lines such as `learning_rate: 1e-4` or `epsilon: 0.05`.")
    reject_unknown(settings, _SETTINGS, "the control file")
    return {name: as_points(_SETTINGS[name], name, value) for name, value in settings.items()}
