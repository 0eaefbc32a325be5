"""Snapshots during training, and resuming from them."""

import math
import signal
import time
import warnings
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import Annotated
from weakref import WeakValueDictionary

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv
from typing_extensions import TypedDict

from sb3_ndqn.aliases import StateDict
from sb3_ndqn.callbacks.signals import StopRequest
from sb3_ndqn.config.values import (
    Count,
    Range,
    check_each,
)
from sb3_ndqn.envs.state.vec_state import EnvState
from sb3_ndqn.envs.vec_source import came_from_env
from sb3_ndqn.ndqn import NDQN
from sb3_ndqn.persistence.callback_state import CallbackStates
from sb3_ndqn.persistence.curves import Curves
from sb3_ndqn.persistence.hooks import RunHooks
from sb3_ndqn.persistence.platform import describe_platform, platform_change
from sb3_ndqn.persistence.snapshot_folder import SnapshotFolder
from sb3_ndqn.run import state as run_state
from sb3_ndqn.run.own_loop import OwnLoop
from sb3_ndqn.run.settings import RunSettings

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


class SnapshotCallback(RunHooks):
    """Keeps snapshots of a run in `folder`. With `resume`, running the same program again continues that run.

    List it first among the callbacks. If the env raises or returns a NaN, it writes a last snapshot, from which the
    run goes on in new episodes. It also serves `learn_offline`, and `NDQN.from_spaces`, which then returns the
    restored model. Its attribute `has_resumed` says whether it restored one.

    :param seconds: Time between snapshots. It is stretched if they are slow to write.
    :param steps: Also take one every so many env steps
    :param keep: How many of the newest to keep
    :param resume: Whether `learn` starts from the newest snapshot, if there is one
    :param handle_signals: By default SIGTERM, SIGHUP and Ctrl-C write a snapshot, and then do what they would have
        done, such as raise KeyboardInterrupt. If true, all raise TrainingInterrupted. If false, they write nothing.
    """

    model: NDQN
    serves_offline = True

    def __init__(
        self,
        folder: str | Path,
        seconds: float = 60,
        steps: float = math.inf,
        keep: int = 2,
        resume: bool = False,
        handle_signals: bool | None = None,
        verbose: int = 1,
    ) -> None:
        super().__init__(verbose)
        self.folder = SnapshotFolder(folder)
        self._seconds, self._steps, self._keep = check_each(SnapshotRule, seconds=seconds, steps=steps, keep=keep)
        self._resume, self._handle_signals = resume, handle_signals
        self._stop = StopRequest()
        self.has_resumed = self._has_read = self._has_served = False
        self._own_loop: OwnLoop | None = None
        self._found: tuple[Path, StateDict] | None = None
        self._callback_states = CallbackStates([], skip=self)
        self._restore_callbacks: Callable[[], None] | None = None
        self._env: EnvState | None = None  # None offline

    @property
    def has_earlier_run(self) -> bool:
        """Whether the folder holds a snapshot."""
        return bool(self.folder.files())

    def on_run_planned(self, callbacks: list[BaseCallback], env: VecEnv | None) -> None:
        """Note how the callbacks and the env were built, so that a resume can tell their settings from their state."""
        self._callback_states = CallbackStates(callbacks, skip=self)
        self._env = None if env is None else EnvState(env)

    def read(self) -> None:
        """Read the snapshot to resume from, if that has not been done. `learn` does it otherwise."""
        if not self._has_read:
            if self.has_earlier_run and not self._resume:
                raise FileExistsError(f"{self.folder.path} has snapshots. Pass resume=True, or choose another folder.")
            self._found, self._has_read = self.folder.read_newest(), True

    def _init_callback(self) -> None:
        if not isinstance(self.model, NDQN):
            raise TypeError(f"SnapshotCallback works with NDQN, not with {type(self.model).__name__}.")
        if self.parent is not None:
            raise ValueError("Give SnapshotCallback to `learn` itself. Inside an event callback it would never run.")
        if self._has_served:
            raise ValueError("A SnapshotCallback serves one call of `learn`. Give each call its own folder.")
        run = self.model.training_run
        self._own_loop = None if run.progress.call.is_offline else run.own_loop
        self._take_folder()
        self._has_served = True
        self._settings, self._curves = RunSettings(self.model), Curves(self.model)
        self.read()
        if self._found is not None:
            # Here, and not later, because a progress bar reads the step count as training starts.
            (path, content), self._found = self._found, None
            self._restore(path, content)
            self.has_resumed = True
        if self._handle_signals is not False:
            self._listen()
        run.until_learn_ends.push(self._on_exit)

    def _take_folder(self) -> None:
        earlier = _OWN_LOOPS.get(self.folder.path)
        if earlier is not None and earlier is not self.model.training_run.own_loop:
            earlier.close(f"Another model has taken over the snapshots in {self.folder.path}")
        self.model.training_run.until_learn_ends.enter_context(self.folder.locked())
        if self._own_loop is not None:
            _OWN_LOOPS[self.folder.path] = self._own_loop

    def _listen(self) -> None:
        run = self.model.training_run
        if self._own_loop is not None:
            self._stop.on_request = partial(self._own_loop.when_idle, self._stop_between_calls)
        run.until_learn_ends.enter_context(self._stop.listening())
        run.while_waiting.append(self._stop_between_calls)
        run.until_learn_ends.callback(run.while_waiting.remove, self._stop_between_calls)

    def _restore(self, path: Path, content: StateDict) -> None:
        model = self.model
        run_state.require_same_call(model.training_run, content, path)
        self._settings.require_no_undone_edit(content["settings"], path)
        restarted_as = run_state.restore_run(model, content, path, self._env)
        self._settings.load_state_dict(content["settings"])
        self._curves.load_state_dict(content["log"])
        if restarted_as is None:
            obstacle = platform_change(content["platform"], self._platform(content["env"]))
        else:
            obstacle = f"{restarted_as}, so the episodes restart"
        if obstacle is not None:
            warnings.warn(f"This resume is not exact: {obstacle}.", stacklevel=2)
        if self.verbose >= 1:
            print(f"Resuming at step {model.num_timesteps} from {path}")
        callbacks, random = content["callbacks"], run_state.capture_random(model)

        def restore_callbacks_once_started() -> None:
            self._callback_states.restore(self._root, callbacks, obstacle is None, restarted_as is not None)
            self._restore_callbacks = None
            self._capture_env()
            run_state.restore_random(model, random)

        self._restore_callbacks = restore_callbacks_once_started

    def on_run_resumed(self) -> None:
        """Restore the other callbacks. That waits until they have started, which sets their attributes afresh."""
        self._callback_states.note_start()
        if self._restore_callbacks is not None:
            self._restore_callbacks()

    def _on_training_start(self) -> None:
        self._root = self.locals["callback"]
        self._due_at = time.monotonic() + (self._seconds if self.folder.files() else 0)  # the first is taken at once
        self._last_step = self.model.num_timesteps

    def _on_rollout_start(self) -> None:
        # Between rollouts, every step is stored and every update is done.
        self.on_run_resumed()
        if self._stop.signal is not None:
            self._write(self._capture_env())
            self._interrupt()
        if time.monotonic() >= self._due_at or self.model.num_timesteps - self._last_step >= self._steps:
            self._write_on_schedule()

    def _write_on_schedule(self) -> None:
        """A full disk may pass, so a run that has a snapshot goes on. Any other failure would only repeat."""
        started = time.monotonic()
        try:
            self._write(self._capture_env())
        except (OSError, MemoryError) as error:
            if not self.has_earlier_run:
                raise
            warnings.warn(f"No snapshot was written ({error}). Training goes on, and will retry.", stacklevel=2)
        now = time.monotonic()
        self._due_at = now + max(self._seconds, _TRAINING_PER_WRITING * (now - started))
        self._last_step = self.model.num_timesteps

    def _on_training_end(self) -> None:
        self.on_run_resumed()  # the snapshot may have been of the last step
        # An own loop may be started again, as a service is. A signal ends the program before it can save the model.
        if self._own_loop is not None or self._stop.signal is not None:
            self._write_on_schedule()
        self._interrupt()  # a signal during the last rollout must still end the program

    def _stop_between_calls(self) -> None:
        """An own loop, or a learner with actors, may wait long for a step. A signal cannot wait for the rollout."""
        if self._stop.signal is None:
            return
        self.on_run_resumed()
        env = self._capture_env()
        if self._own_loop is not None and self._own_loop.is_between_steps:
            self._write(env, self._own_loop.rollout_so_far)
        else:
            self._write(env and env | {"restart": "a signal stopped the run within a step"})
        self._interrupt()

    def _interrupt(self) -> None:
        number, self._stop.signal = self._stop.signal, None
        if number is None:
            return
        handler = self._stop.earlier_handlers[number]
        if self._handle_signals or handler in (signal.SIG_DFL, None):
            raise TrainingInterrupted(128 + number)
        if callable(handler):
            handler(number, None)

    def _on_exit(self, _: type[BaseException] | None, error: BaseException | None, __: TracebackType | None) -> None:
        if error is None or not came_from_env(error) or self._env is None or self._env.latest is None:
            return
        if self.model.num_timesteps != self.folder.newest_step():
            try:
                self._write_after_failure(error, self._env)
            except Exception as second:  # it must not hide the first
                warnings.warn(f"No snapshot was written after the env failed ({second}).", stacklevel=1)
        if (step := self.folder.newest_step()) is not None:
            error.add_note(f"A resume from {self.folder.path} starts at step {step}.")
        self._interrupt()  # Ctrl-C also reaches the env's workers, whose end is then no fault of theirs

    def _write_after_failure(self, error: BaseException, env: EnvState) -> None:
        if (games := self.model.ep_info_buffer) is not None:
            self.model.ep_info_buffer = deque((game for game in games if math.isfinite(game["r"])), games.maxlen)
        reason = f"the env failed ({type(error).__name__}) at step {self.model.num_timesteps}"
        self._write(env.state_after_failure(reason))

    def _capture_env(self) -> StateDict | None:
        return None if self._env is None else self._env.state_dict()

    def _platform(self, env: StateDict | None) -> dict[str, str]:
        return describe_platform(self.model.device, self.model.backend_in_use, env)

    def _write(self, env: StateDict | None, rollout: tuple[int, int] | None = None) -> None:
        content = run_state.capture_run(self.model, env, rollout) | {
            "settings": self._settings.state_dict(),
            "platform": self._platform(env),
            "log": self._curves.state_dict(),
            "callbacks": self._callback_states.capture(self._root),
        }
        try:
            self.folder.write(self.model.num_timesteps, content, self._keep)
        except TypeError as error:
            raise ValueError(
                f"The run cannot be saved as a snapshot ({error}). A sampler or an optimiser of yours must keep its "
                "state in numbers, text, arrays, lists and plain dicts, or have a state_dict that converts it."
            ) from error
