"""Snapshots during training, and resuming from them."""

import math
import time
import warnings
from collections import deque
from functools import partial
from pathlib import Path
from typing import Annotated
from weakref import WeakValueDictionary

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv
from typing_extensions import TypedDict

from sb3_ndqn.aliases import StateDict
from sb3_ndqn.callbacks.signals import StopRequest
from sb3_ndqn.config.values import Count, Range, check_each
from sb3_ndqn.envs.state.vec_state import EnvState
from sb3_ndqn.envs.vec_source import came_from_env
from sb3_ndqn.ndqn import NDQN
from sb3_ndqn.persistence.callback_state import callback_states
from sb3_ndqn.persistence.hooks import RunHooks
from sb3_ndqn.persistence.snapshot_folder import SnapshotFolder
from sb3_ndqn.run.own_loop import OwnLoop
from sb3_ndqn.run.state import RunState

_TRAINING_PER_WRITING = 100  # on a timer, snapshots take a hundredth of the time at most
_Interval = Annotated[float, Range(0, above_low=True, may_be_infinite=True)]
# Nothing tells a user's own loop that it was left, as when a notebook's cell is run again. The next takes its folder.
_OWN_LOOPS: WeakValueDictionary[Path, OwnLoop] = WeakValueDictionary()


class SnapshotRule(TypedDict, total=False):
    seconds: _Interval
    steps: _Interval
    keep: Count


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
        self._resume = resume
        self._handle_signals = handle_signals
        self._stop = StopRequest()
        self.has_resumed = self._has_read = self._has_served = False
        self._found: tuple[Path, StateDict] | None = None

    @property
    def has_earlier_run(self) -> bool:
        """Whether the folder holds a snapshot."""
        return bool(self.folder.files())

    def on_run_planned(self, callbacks: list[BaseCallback], env: VecEnv | None) -> None:
        """Note how the callbacks and the env were built, so that a resume can tell their settings from their state."""
        self._callbacks = callback_states([callback for callback in callbacks if callback is not self])
        self._env = None if env is None else EnvState(env)

    def read(self) -> None:
        """Read the snapshot to resume from, if that has not been done. `learn` does it otherwise."""
        if not self._has_read:
            if self.has_earlier_run and not self._resume:
                raise FileExistsError(f"{self.folder.path} has snapshots. Pass resume=True, or choose another folder.")
            self._found, self._has_read = self.folder.read_newest(), True

    def on_run_resumed(self) -> None:
        """Restore the other callbacks, which have started by now."""
        self._state.start()

    def _init_callback(self) -> None:
        if self._has_served:
            raise ValueError("A SnapshotCallback serves one call of `learn`. Give each call its own folder.")
        run = self.model.training_run
        self._own_loop = None if run.progress.call.is_offline else run.own_loop
        self._take_folder()
        self._has_served = True
        self._state = RunState(self.model, self._env, self._callbacks)
        self.read()
        if self._found is not None:  # here, and not later, because a progress bar reads the steps as training starts
            (path, content), self._found = self._found, None
            self._state.load_state_dict(content, path)
            self.has_resumed = True
            if self.verbose >= 1:
                print(f"Resuming at step {self.model.num_timesteps} from {path}")
        if self._own_loop is not None:
            self._stop.on_request = partial(self._own_loop.when_idle, self._stop_between_calls)
        if self._handle_signals is not False:
            self._stop.listen_during(run, self._stop_between_calls)
        run.until_learn_ends.push(self._on_exit)

    def _take_folder(self) -> None:
        earlier = _OWN_LOOPS.get(self.folder.path)
        if earlier is not None and earlier is not self.model.training_run.own_loop:
            earlier.close(f"Another model has taken over the snapshots in {self.folder.path}")
        self.model.training_run.until_learn_ends.enter_context(self.folder.locked())
        if self._own_loop is not None:
            _OWN_LOOPS[self.folder.path] = self._own_loop

    def _on_training_start(self) -> None:
        self._due_at = time.monotonic() + (self._seconds if self.has_earlier_run else 0)  # the first is taken at once
        self._last_step = self.model.num_timesteps

    def _on_rollout_start(self) -> None:
        # Between rollouts, every step is stored and every update is done.
        self._state.start()
        if self._stop.signal is not None:
            self._write(self._env_state())
            self._obey_signal()
        if time.monotonic() >= self._due_at or self.model.num_timesteps - self._last_step >= self._steps:
            self._write_on_schedule()

    def _on_training_end(self) -> None:
        self._state.start()  # the snapshot may have been of the last step
        # An own loop may be started again, as a service is. A signal ends the program before it can save the model.
        if self._own_loop is not None or self._stop.signal is not None:
            self._write_on_schedule()
        self._obey_signal()

    def _stop_between_calls(self) -> None:
        """Act on a signal within a rollout, as an own loop or a learner with actors may wait long for a step."""
        if self._stop.signal is None:
            return
        self._state.start()
        env = self._env_state()
        if self._own_loop is not None and self._own_loop.is_between_steps:
            self._write(env, self._own_loop.rollout_so_far)
        else:
            self._write(env and env | {"restart": "a signal stopped the run within a step"})
        self._obey_signal()

    def _on_exit(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        """Write a last snapshot if the env has ended the run."""
        if error is None or not came_from_env(error) or self._env is None or self._env.latest is None:
            return
        if self.model.num_timesteps != self.folder.newest_step():
            progress = self.model.training_run.progress
            reason = f"the env failed ({type(error).__name__}) at step {progress.steps}"
            try:
                finite = [game for game in progress.games if math.isfinite(game["r"])]
                progress.games = deque(finite, progress.games.maxlen)
                self._write(self._env.state_after_failure(reason))
            except Exception as second:  # it must not hide the first
                warnings.warn(f"No snapshot was written after the env failed ({second}).", stacklevel=1)
        if (step := self.folder.newest_step()) is not None:
            error.add_note(f"A resume from {self.folder.path} starts at step {step}.")
        self._obey_signal()  # Ctrl-C also reaches the env's workers, whose end is then no fault of theirs

    def _obey_signal(self) -> None:
        self._stop.obey(asks_earlier_handler=not self._handle_signals)

    def _env_state(self) -> StateDict | None:
        return None if self._env is None else self._env.state_dict()

    def _write_on_schedule(self) -> None:
        """Write a snapshot and plan the next. A full disk may pass, so it does not end a run that has a snapshot."""
        started = time.monotonic()
        try:
            self._write(self._env_state())
        except (OSError, MemoryError) as error:
            if not self.has_earlier_run:
                raise
            warnings.warn(f"No snapshot was written ({error}). Training goes on, and will retry.", stacklevel=2)
        now = time.monotonic()
        self._due_at = now + max(self._seconds, _TRAINING_PER_WRITING * (now - started))
        self._last_step = self.model.num_timesteps

    def _write(self, env: StateDict | None, rollout: tuple[int, int] | None = None) -> None:
        content = self._state.state_dict(env, rollout)
        try:
            self.folder.write(self.model.num_timesteps, content, self._keep)
        except TypeError as error:
            raise ValueError(
                f"The run cannot be saved as a snapshot ({error}). A sampler or an optimiser of yours must keep its "
                "state in numbers, text, arrays, lists and plain dicts, or have a state_dict that converts it."
            ) from error
