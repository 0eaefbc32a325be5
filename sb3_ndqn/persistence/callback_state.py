"""Saving and restoring the counters, results and evaluation envs of a run's callbacks."""

import hashlib
import inspect
import zipfile
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import cloudpickle
import numpy as np
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.common.vec_env import VecEnv

from sb3_ndqn.aliases import StateDict
from sb3_ndqn.encoding.references import unpickle
from sb3_ndqn.envs.state.vec_state import capture_vec_env, restore_vec_env
from sb3_ndqn.log_failures import only_warning
from sb3_ndqn.persistence.atomic import atomic_write

# The first two belong to the call of `learn`, and the rest say where files are: a run's folder may move.
_NOT_STATE = ("locals", "globals", "path", "dir", "folder", "file")


class CallbackStates:
    """Tells a callback's state from its settings, by what its attributes were before the run's first step.

    An attribute that the run has not changed since is a setting, so an edit of the program applies to it.
    """

    def __init__(self, callbacks: list[BaseCallback], skip: BaseCallback) -> None:
        self._callbacks = [callback for callback in callbacks if callback is not skip]
        self._as_built = self._fingerprint_all()
        self._as_started: dict[int, dict[str, str]] = {}
        self._skip = skip

    def note_start(self) -> None:
        """Call it once the callbacks have started, and so have derived their other settings. Later calls do nothing."""
        self._as_started = self._as_started or self._fingerprint_all()

    def _fingerprint_all(self) -> dict[int, dict[str, str]]:
        return {id(callback): _fingerprints(callback) for callback in self._callbacks}

    def capture(self, root: BaseCallback) -> StateDict:
        return {name: self._capture(callback) for name, callback in _named(root).items() if callback is not self._skip}

    def restore(self, root: BaseCallback, states: StateDict, exact: bool, episodes_restarted: bool) -> None:
        for name, callback in _named(root).items():
            if name not in states:
                continue
            self._restore_attributes(callback, states[name])
            for key, env_state in states[name]["envs"].items():
                if isinstance(env := getattr(callback, key, None), VecEnv):
                    restore_vec_env(env, env_state)  # if it cannot be done, an evaluation starts with a reset anyway
            if episodes_restarted and hasattr(callback, "on_episodes_restarted"):
                callback.on_episodes_restarted()
            if isinstance(callback, EvalCallback) and callback.log_path is not None:
                _rewind_evaluations(callback, f"{callback.log_path}.npz", exact)

    def _capture(self, callback: BaseCallback) -> StateDict:
        as_started, now = self._as_started.get(id(callback), {}), _fingerprints(callback)
        return {
            "values": cloudpickle.dumps({key: vars(callback)[key] for key in now}),
            "as_built": self._as_built.get(id(callback), {}),
            "changed": [key for key in now if now[key] != as_started.get(key)],
            "envs": {key: capture_vec_env(env) for key, env in vars(callback).items() if isinstance(env, VecEnv)},
        }

    def _restore_attributes(self, callback: BaseCallback, state: StateDict) -> None:
        as_built = self._as_built.get(id(callback), {})
        edited = {key for key, before in state["as_built"].items() if as_built.get(key) != before}
        arguments = inspect.signature(type(callback)).parameters
        edited_arguments = {key for key in edited if key.lstrip("_") in arguments}
        saved = unpickle(state["values"])
        for key in edited:
            is_moved = key in edited_arguments and key in state["changed"] and isinstance(saved[key], int | float | str)
            if is_moved or (key == "n_eval_episodes" and saved.get("evaluations_results")):  # the log's rows are alike
                raise ValueError(
                    f"The program gives {type(callback).__name__} another {key.lstrip('_')} than at the run's start, "
                    f"and the run cannot go on from {saved[key]!r} with that. Put it back, or choose another folder."
                )
        for key, value in saved.items():
            # Any other setting of the callback may be derived from an edited argument.
            if key in state["changed"] or not (key in edited or edited_arguments):
                _put_back(callback, key, value, is_from_the_program=key in as_built)


def _put_back(callback: BaseCallback, name: str, saved: Any, is_from_the_program: bool) -> None:
    """A container that the callback was built with is refilled, as the program may hold it too, or have resized it."""
    present: Any = vars(callback).get(name)
    if is_from_the_program and type(present) is type(saved) and isinstance(saved, list | deque | dict | set):
        present.clear()
        (present.update if isinstance(saved, dict | set) else present.extend)(saved)
    elif saved is not None or _is_plain(present):  # what the callback has opened since stays open
        vars(callback)[name] = saved


def announce_callbacks(given: MaybeCallback) -> None:
    """Show all the callbacks of a run to those that ask, before any is initialised."""
    callbacks = callbacks_in(given)
    for callback in callbacks:
        if hasattr(callback, "on_callbacks_known"):
            callback.on_callbacks_known(callbacks)


def announce_env(given: MaybeCallback, env: VecEnv) -> None:
    """Show the training env to the callbacks that ask, before `learn` resets it."""
    for callback in callbacks_in(given):
        if hasattr(callback, "on_env_known"):
            callback.on_env_known(env)


def callbacks_in(given: MaybeCallback) -> list[BaseCallback]:
    """List the callbacks in what `learn` is given, the nested ones too."""
    roots = given if isinstance(given, list) else [given]
    return [each for root in roots if isinstance(root, BaseCallback) for each in walk_callbacks(root)]


def _rewind_evaluations(callback: EvalCallback, path: str, exact: bool) -> None:
    if not exact:
        # The best model on disk may be from after the snapshot, and this time the run may not equal it.
        with suppress(OSError, ValueError, EOFError, zipfile.BadZipFile), np.load(path) as later:
            callback.best_mean_reward = max([callback.best_mean_reward, *later["results"].mean(axis=1).tolist()])
    write_evaluations(callback)


def write_evaluations(callback: EvalCallback) -> None:
    if callback.evaluations_timesteps:
        columns: StateDict = {
            "timesteps": callback.evaluations_timesteps,
            "results": callback.evaluations_results,
            "ep_lengths": callback.evaluations_length,
            "successes": callback.evaluations_successes,
        }
        with only_warning(path := f"{callback.log_path}.npz"), atomic_write(path) as file:
            np.savez(file, **{name: column for name, column in columns.items() if column})


def _named(root: BaseCallback) -> dict[str, BaseCallback]:
    """Names such as "EvalCallback 1", which stay the same when a progress bar is added."""
    counts: Counter[str] = Counter()
    named = {}
    for callback in walk_callbacks(root):
        kind = type(callback).__name__
        counts[kind] += 1
        named[f"{kind} {counts[kind]}"] = callback
    return named


def walk_callbacks(callback: BaseCallback) -> Iterator[BaseCallback]:
    yield callback
    nested = [getattr(callback, name, None) for name in ("callback", "callback_on_new_best")]
    for child in [*getattr(callback, "callbacks", ()), *nested]:
        if isinstance(child, BaseCallback):
            yield from walk_callbacks(child)


def _fingerprints(callback: BaseCallback) -> dict[str, str]:
    """Give a digest of each attribute that a snapshot can keep."""
    digests = {}
    for name, value in vars(callback).items():
        with suppress(Exception):  # a list may hold itself, and pickling a user's dict can raise anything
            if not (name.endswith(_NOT_STATE) and isinstance(value, str | dict)) and _is_plain(value):
                digests[name] = hashlib.sha256(cloudpickle.dumps(value)).hexdigest()
    return digests


def _is_plain(value: object) -> bool:
    if isinstance(value, dict):
        return all(map(_is_plain, value.items()))
    if isinstance(value, list | tuple | set | deque):
        return all(map(_is_plain, value))
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind != "O"
    return value is None or isinstance(value, int | float | str | np.random.Generator)
