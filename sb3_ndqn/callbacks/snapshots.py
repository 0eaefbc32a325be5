"""Snapshots during training, and resuming from them."""

import math
import time
import warnings
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import Annotated, cast
from weakref import WeakValueDictionary

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import TrainFreq, TrainFrequencyUnit
from typing_extensions import TypedDict

from sb3_ndqn.callbacks.signals import StopRequest
from sb3_ndqn.common.aliases import Settings, StateDict
from sb3_ndqn.common.values import (
    Count,
    Range,
    check_each,
)
from sb3_ndqn.envs.vec_state import capture_failed_vec_env, capture_vec_env
from sb3_ndqn.learning.metrics import DivergenceError
from sb3_ndqn.loops.own_loop import OwnLoop
from sb3_ndqn.ndqn import NDQN
from sb3_ndqn.persistence.callback_state import capture_callbacks, restore_callbacks
from sb3_ndqn.persistence.curves import Curves
from sb3_ndqn.persistence.platform import describe_platform, platform_change
from sb3_ndqn.persistence.snapshot_folder import SnapshotFolder
from sb3_ndqn.persistence.training_state import capture_random, restore_random
from sb3_ndqn.settings import OPTIONS
from sb3_ndqn.sources.vec_env import came_from_env

_TRAINING_PER_WRITING = 100  # on a timer, snapshots take a hundredth of the time at most
_Interval = Annotated[float, Range(0, above_low=True, may_be_infinite=True)]
# Nothing tells a user's own loop that it was left, as when a notebook's cell is run again. The next takes its folder.
_OWN_LOOPS: WeakValueDictionary[Path, OwnLoop] = WeakValueDictionary()


class SnapshotRule(TypedDict, total=False):
    seconds: _Interval
    steps: _Interval
    keep: Count


class TrainingInterrupted(SystemExit):
    """A signal stopped training, after a snapshot. Uncaught, it ends the program with that signal's usual status."""


class SnapshotCallback(BaseCallback):
    """Keeps snapshots of a run in `folder`. With `resume`, running the same program again continues that run.

    List it first among the callbacks. If the env raises or returns a NaN, it writes a last snapshot, from which the
    run goes on in new episodes. Given to `NDQN.from_spaces`, it resumes at the first `act`.

    :param seconds: Time between snapshots. It is stretched if they are slow to write.
    :param steps: Also take one every so many env steps
    :param keep: How many of the newest to keep
    :param resume: Whether `learn` starts from the newest snapshot, if there is one
    :param handle_signals: Whether SIGTERM, SIGHUP and Ctrl-C write a snapshot and raise TrainingInterrupted
    """

    model: NDQN

    def __init__(
        self,
        folder: str | Path,
        seconds: float = 60,
        steps: float = math.inf,
        keep: int = 2,
        resume: bool = False,
        handle_signals: bool = False,
        verbose: int = 1,
    ) -> None:
        super().__init__(verbose)
        self.folder = SnapshotFolder(folder)
        self._seconds, self._steps, self._keep = check_each(SnapshotRule, seconds=seconds, steps=steps, keep=keep)
        self._resume, self._handle_signals = resume, handle_signals
        self._stop = StopRequest()
        self._has_read = self._serves_own_loop = False
        self._found: tuple[Path, StateDict] | None = None
        self._settings_at_start: Settings | None = None
        self._restore_callbacks: Callable[[], None] | None = None
        self._sound_env: tuple[StateDict, float] | None = None  # its newest state from between rollouts, and when

    def read(self) -> None:
        """Read the snapshot to resume from, if that has not been done. `learn` does it otherwise."""
        if not self._has_read:
            if self.folder.files() and not self._resume:
                raise FileExistsError(f"{self.folder.path} has snapshots. Pass resume=True, or choose another folder.")
            self._found, self._has_read = self.folder.read_newest(), True

    def _init_callback(self) -> None:
        if not isinstance(self.model, NDQN):
            raise TypeError(f"SnapshotCallback works with NDQN, not with {type(self.model).__name__}.")
        if self.parent is not None:
            raise ValueError("Give SnapshotCallback to `learn` itself. Inside an event callback it would never run.")
        if self._settings_at_start is not None:
            raise ValueError("A SnapshotCallback serves one call of `learn`. Give each call its own folder.")
        if (earlier := _OWN_LOOPS.pop(self.folder.path, None)) is not None:
            earlier.close(f"Another model has taken over the snapshots in {self.folder.path}")
        self.model.parts.until_learn_ends.enter_context(self.folder.locked())
        if (loop := self.model._own_loop) is not None and loop.is_busy:
            self._serves_own_loop = True
            _OWN_LOOPS[self.folder.path] = loop
            self._stop.on_request = partial(loop.when_idle, self._stop_between_calls)
        self._settings_at_start = self._settings()
        self._curves = Curves(self.model)
        self.read()
        if self._found is not None:
            # Here, and not later, because a progress bar reads the step count as training starts.
            (path, content), self._found = self._found, None
            self._restore(path, content)
        if self._handle_signals:
            self.model.parts.until_learn_ends.enter_context(self._stop.listening())
            self.model.parts.while_waiting.append(self._stop_between_calls)
            self.model.parts.until_learn_ends.callback(self.model.parts.while_waiting.remove, self._stop_between_calls)
        self.model.parts.until_learn_ends.push(self._on_exit)

    def _restore(self, path: Path, content: StateDict) -> None:
        obstacle = self.model._restore_training(content["training"], path)
        obstacle = obstacle or platform_change(self.model.device, content)
        has_reset_env = self.model._last_obs is not content["training"]["counters"]["_last_obs"]
        vars(self.model).update(content["changed_settings"])
        self._curves.load_state_dict(content["log"])
        if obstacle is not None:
            warnings.warn(f"This resume is not exact: {obstacle}.", stacklevel=2)
        if self.verbose >= 1:
            print(f"Resuming at step {self.model.num_timesteps} from {path}")
        callbacks, random = content["callbacks"], capture_random(self.model)
        train_freq = cast(TrainFreq, self.model.train_freq)
        if was_in_rollout := "restart" in content["training"]["env"]:  # the run must still end on its budget
            self.model.train_freq = self._rest_of_rollout(train_freq)  # type: ignore[assignment]

        def restore_callbacks_once_started() -> None:
            self._restore_callbacks = None
            if was_in_rollout:  # `learn` has passed the shorter one on by now
                self.model.train_freq = train_freq  # type: ignore[assignment]
            restore_callbacks(self._root, callbacks, exact=obstacle is None, episodes_restarted=has_reset_env)
            self._capture_env()
            restore_random(self.model, random)

        self._restore_callbacks = restore_callbacks_once_started

    def _rest_of_rollout(self, whole: TrainFreq) -> TrainFreq:
        steps = (self.model.num_timesteps - self.model._num_timesteps_at_start) // self.model.n_envs
        done = steps % whole.frequency if whole.unit is TrainFrequencyUnit.STEP else 0
        return whole._replace(frequency=whole.frequency - done)

    def _on_training_start(self) -> None:
        self._root = self.locals["callback"]
        self._due_at = time.monotonic() + (self._seconds if self.folder.files() else 0)  # the first is taken at once
        self._last_step = self.model.num_timesteps

    def _on_rollout_start(self) -> None:
        # Between rollouts, every step is stored and every update is done.
        if self._restore_callbacks is not None:
            self._restore_callbacks()
        if self._stop.signal is not None:
            self._write(self._capture_env())
            self._interrupt()
        if time.monotonic() >= self._due_at or self.model.num_timesteps - self._last_step >= self._steps:
            self._write_or_warn()

    def _write_or_warn(self) -> None:
        started = time.monotonic()
        try:
            self._write(self._capture_env())
        except DivergenceError:
            raise
        except Exception as error:  # a full disk, or something of the user's that does not pickle
            warnings.warn(f"No snapshot was written ({error}). Training goes on, and will retry.", stacklevel=2)
        now = time.monotonic()
        self._due_at = now + max(self._seconds, _TRAINING_PER_WRITING * (now - started))
        self._last_step = self.model.num_timesteps

    def _on_step(self) -> bool:
        return True

    def _on_training_end(self) -> None:
        if self._restore_callbacks is not None:  # the snapshot was of the last step
            self._restore_callbacks()
        if self._serves_own_loop:  # which may go on, or be started again, as a service is
            self._write_or_warn()
        self._interrupt()  # a signal during the last rollout must still end the program

    def _stop_between_calls(self) -> None:
        """An own loop, or a learner with actors, may wait long for a step. A signal cannot wait for the rollout."""
        if self._stop.signal is not None:
            self._write(self._capture_env() | {"restart": "a signal stopped the loop between two updates"})
            self._interrupt()

    def _interrupt(self) -> None:
        number, self._stop.signal = self._stop.signal, None
        if number is not None:
            raise TrainingInterrupted(128 + number)

    def _on_exit(self, _: type[BaseException] | None, error: BaseException | None, __: TracebackType | None) -> None:
        if error is None or not came_from_env(error) or self._sound_env is None:
            return
        if self.model.num_timesteps != self.folder.newest_step():
            try:
                self._write_after_failure(error, *self._sound_env)
            except Exception as second:  # it must not hide the first
                warnings.warn(f"No snapshot was written after the env failed ({second}).", stacklevel=1)
        if (step := self.folder.newest_step()) is not None:
            error.add_note(f"A resume from {self.folder.path} starts at step {step}.")

    def _write_after_failure(self, error: BaseException, sound_env: StateDict, taken_at: float) -> None:
        if (games := self.model.ep_info_buffer) is not None:
            self.model.ep_info_buffer = deque((game for game in games if math.isfinite(game["r"])), games.maxlen)
        reason = f"the env failed ({type(error).__name__}) at step {self.model.num_timesteps}"
        self._write(capture_failed_vec_env(self.training_env, sound_env, time.monotonic() - taken_at, reason))

    def _capture_env(self) -> StateDict:
        self._sound_env = capture_vec_env(self.training_env), time.monotonic()
        return self._sound_env[0]

    def _settings(self) -> Settings:
        settings = {name: getattr(self.model, name) for name in OPTIONS if name != "actors"}  # a resume may have others
        return {name: own for name, own in settings.items() if isinstance(own, int | float | str) or type(own) is tuple}

    def _write(self, env: StateDict) -> None:
        training = self.model._capture_training() | {"env": env}
        content = {
            "training": training,
            "platform": describe_platform(self.model.device, training),
            "changed_settings": dict(self._settings().items() - (self._settings_at_start or {}).items()),
            "log": self._curves.state_dict(),
            "callbacks": capture_callbacks(self._root, skip=self),
        }
        self.folder.write(self.model.num_timesteps, content, self._keep)
