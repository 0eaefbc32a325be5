"""Saving and restoring the counters, results and evaluation envs of a run's callbacks."""

import pickle
import zipfile
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import suppress

import cloudpickle
import numpy as np
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from stable_baselines3.common.vec_env import VecEnv

from sb3_ndqn.common.aliases import StateDict
from sb3_ndqn.common.log_failures import only_warning
from sb3_ndqn.envs.vec_state import capture_vec_env, restore_vec_env
from sb3_ndqn.persistence.atomic import atomic_write

# The first two belong to the call of `learn`, and the rest say where files are: a run's folder may move.
_NOT_STATE = ("locals", "globals", "path", "dir", "folder", "file")


def capture_callbacks(root: BaseCallback, skip: BaseCallback) -> StateDict:
    return {
        name: {
            "values": cloudpickle.dumps({key: value for key, value in vars(callback).items() if _is_state(key, value)}),
            "envs": {key: capture_vec_env(env) for key, env in vars(callback).items() if isinstance(env, VecEnv)},
        }
        for name, callback in _named(root).items()
        if callback is not skip
    }


def restore_callbacks(root: BaseCallback, states: StateDict, exact: bool, episodes_restarted: bool) -> None:
    for name, callback in _named(root).items():
        if name not in states:
            continue
        vars(callback).update(pickle.loads(states[name]["values"]))
        for key, env_state in states[name]["envs"].items():
            if isinstance(env := getattr(callback, key, None), VecEnv):
                restore_vec_env(env, env_state)  # if it cannot be done, an evaluation starts with a reset anyway
        if episodes_restarted and hasattr(callback, "on_episodes_restarted"):
            callback.on_episodes_restarted()
        if isinstance(callback, EvalCallback) and callback.log_path is not None:
            _rewind_evaluations(callback, f"{callback.log_path}.npz", exact)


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


def _is_state(name: str, value: object) -> bool:
    return not (name.endswith(_NOT_STATE) and isinstance(value, str | dict)) and _is_plain(value)


def _is_plain(value: object) -> bool:
    if isinstance(value, dict):
        return all(map(_is_plain, value.items()))
    if isinstance(value, list | tuple | set | deque):
        return all(map(_is_plain, value))
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind != "O"
    return isinstance(value, int | float | str | np.random.Generator)
