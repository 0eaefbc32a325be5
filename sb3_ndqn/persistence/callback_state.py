"""Saving and restoring the counters, results and evaluation envs of a run's callbacks."""

import hashlib
import inspect
import zipfile
from collections import deque
from contextlib import suppress
from functools import cache
from typing import Any

import cloudpickle
import numpy as np
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from stable_baselines3.common.vec_env import VecEnv

from sb3_ndqn.aliases import StateDict
from sb3_ndqn.encoding.references import unpickle
from sb3_ndqn.envs.state.vec_state import EnvState
from sb3_ndqn.log_failures import only_warning
from sb3_ndqn.persistence.atomic import atomic_write
from sb3_ndqn.persistence.hooks import RunHooks

# The first two belong to the call of `learn`, and the rest say where files are: a run's folder may move.
_NOT_STATE = ("locals", "globals", "path", "dir", "folder", "file")
_COUNTERS = ("n_calls", "num_timesteps")  # SB3 keeps them on every callback


class CallbackState:
    """Gives any callback a state: its counters, its envs, and its own `state_dict` or else its plain attributes.

    Of those attributes, one that the run has not changed is a setting, so an edit of the program applies to it.
    """

    def __init__(self, callback: Any) -> None:
        self._callback = callback
        self._has_methods = hasattr(callback, "state_dict") and hasattr(callback, "load_state_dict")
        # In a subclass of another callback, the methods may know only the attributes of one of the two classes.
        self._states_all = self._has_methods and type(callback).__bases__ in ((BaseCallback,), (RunHooks,))
        self._as_built = self._as_started = self._digests()
        self._state_of = cache(EnvState)

    def note_start(self) -> None:
        """Note the attributes once the callback has started, and so has derived its other settings."""
        self._as_started = self._digests()

    def state_dict(self) -> StateDict:
        attributes, digests = vars(self._callback), self._digests()
        return {
            "own": cloudpickle.dumps(self._callback.state_dict()) if self._has_methods else None,
            "values": cloudpickle.dumps({name: attributes[name] for name in digests}),
            "as_built": self._as_built,
            "changed": [name for name in digests if digests[name] != self._as_started.get(name)],
            "envs": {name: env.state_dict() for name, env in self._envs().items()},
        }

    def load_state_dict(self, state: StateDict) -> None:
        values = unpickle(state["values"])
        has_own = self._has_methods and state["own"] is not None
        self._restore({name: values[name] for name in _COUNTERS} if has_own and self._states_all else values, state)
        if has_own:
            self._callback.load_state_dict(unpickle(state["own"]))
        for name, env in self._envs().items():
            if name in state["envs"]:
                env.load_state_dict(state["envs"][name])  # if that fails, an evaluation starts with a reset anyway

    def note_resume(self, is_exact: bool, episodes_restarted: bool) -> None:
        """Fit what the callback keeps outside its state to the restored run."""
        if episodes_restarted and isinstance(self._callback, RunHooks):
            self._callback.on_episodes_restarted()
        if isinstance(self._callback, EvalCallback) and self._callback.log_path is not None:
            _rewind_evaluations(self._callback, is_exact)

    def _restore(self, values: StateDict, state: StateDict) -> None:
        kind = type(self._callback)
        edited = {name for name, digest in state["as_built"].items() if self._as_built.get(name) != digest}
        edited_arguments = {name for name in edited if name.lstrip("_") in inspect.signature(kind).parameters}
        for name, value in values.items():
            if name in edited_arguments and name in state["changed"] and isinstance(value, int | float | str):
                raise _edit_error(self._callback, name.lstrip("_"), value)
            # Any other setting of the callback may be derived from an edited argument.
            if name in state["changed"] or not (name in edited or edited_arguments):
                self._put_back(name, value)

    def _put_back(self, name: str, saved: Any) -> None:
        present: Any = vars(self._callback).get(name)
        if name in self._as_built and type(present) is type(saved) and isinstance(saved, list | deque | dict | set):
            present.clear()  # and refill it, as the program may hold the container too, or have resized it
            (present.update if isinstance(saved, dict | set) else present.extend)(saved)
        elif saved is not None or _is_plain(present):  # what the callback has opened since stays open
            vars(self._callback)[name] = saved

    def _envs(self) -> dict[str, EnvState]:
        return {name: self._state_of(env) for name, env in vars(self._callback).items() if isinstance(env, VecEnv)}

    def _digests(self) -> dict[str, str]:
        """Give a digest of each attribute that the snapshot keeps."""
        digests = {}
        for name, value in vars(self._callback).items():
            is_left_out = self._states_all or (name.endswith(_NOT_STATE) and isinstance(value, str | dict))
            with suppress(Exception):  # a list may hold itself, and pickling a user's dict can raise anything
                if name in _COUNTERS or (not is_left_out and _is_plain(value)):
                    digests[name] = hashlib.sha256(cloudpickle.dumps(value)).hexdigest()
        return digests


def callback_states(callbacks: list[BaseCallback]) -> dict[str, CallbackState]:
    """Give each callback a state, under a name such as "EvalCallback 1", which stays when others are added."""
    states = {}
    for place, callback in enumerate(callbacks, 1):
        kinds = [type(each).__name__ for each in callbacks[:place]]
        states[f"{kinds[-1]} {kinds.count(kinds[-1])}"] = CallbackState(callback)
    return states


def _edit_error(callback: BaseCallback, argument: str, saved: object) -> ValueError:
    return ValueError(
        f"The program gives {type(callback).__name__} another {argument} than at the run's start, and the run "
        f"cannot go on from {saved!r} with that. Put it back, or choose another folder."
    )


def _rewind_evaluations(callback: EvalCallback, is_exact: bool) -> None:
    if callback.evaluations_results and (games := len(callback.evaluations_results[-1])) != callback.n_eval_episodes:
        raise _edit_error(callback, "n_eval_episodes", games)  # the rows of the log must be alike
    if not is_exact:
        # The best model on disk may be from after the snapshot, and this time the run may not equal it.
        with suppress(OSError, ValueError, EOFError, zipfile.BadZipFile), np.load(f"{callback.log_path}.npz") as later:
            callback.best_mean_reward = max([callback.best_mean_reward, *later["results"].mean(axis=1).tolist()])
    write_evaluations(callback)


def write_evaluations(callback: EvalCallback) -> None:
    """Write SB3's evaluations.npz, whole or not at all. A failure is only a warning."""
    if callback.evaluations_timesteps:
        columns: StateDict = {
            "timesteps": callback.evaluations_timesteps,
            "results": callback.evaluations_results,
            "ep_lengths": callback.evaluations_length,
            "successes": callback.evaluations_successes,
        }
        with only_warning(path := f"{callback.log_path}.npz"), atomic_write(path) as file:
            np.savez(file, **{name: column for name, column in columns.items() if column})


def _is_plain(value: object) -> bool:
    if isinstance(value, dict):
        return all(map(_is_plain, value.items()))
    if isinstance(value, list | tuple | set | deque):
        return all(map(_is_plain, value))
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind != "O"
    return value is None or isinstance(value, int | float | str | np.random.Generator)
