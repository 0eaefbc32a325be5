"""Keeping out of the replay the steps that a vector env spends on resets."""

from functools import partial
from typing import Any

import numpy as np

from sb3_ndqn.aliases import Info
from sb3_ndqn.envs.adapters.gym_vector import PHASE, RESETTING, RUNNING, TERMINATED, TRUNCATED
from sb3_ndqn.infos import TIMEOUT, Digest, LazyInfos, digest_of, eventful
from sb3_ndqn.transition import Infos, Transition, map_fields

_MAX_LEAD = 1000  # steps. An env that is further ahead of the slowest has its next episode left out.
_SPARE_ROWS = 16


class Realigner:
    """Holds each env's steps until all the others have one too, as the replay takes a step of every env at once.

    The steps wait in a table with a column for each env. Each of its fields is [rows * envs, ...].
    """

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        """Drop the steps that wait, as the envs have been reset."""
        self._table: Any = None

    def to_store(self, transition: Transition) -> Transition | None:
        """Take a step of every env, and return the oldest of each, unless one has none yet."""
        if not digest_of(transition.infos) and PHASE not in transition.infos[0]:
            return transition
        step, resetting = _with_ends(transition)
        n_envs = len(step.dones)
        if self._table is None:
            self._start(step)
        if (self._first_row + (longest := self._waiting.max())) * n_envs >= len(self._table.dones):
            self._move_table(longest, n_envs)
        cells = (self._first_row + self._waiting) * n_envs + np.arange(n_envs)
        self._table = map_fields(partial(_written, cells), step, self._table)
        self._is_too_far_ahead[resetting] = self._waiting[resetting] > _MAX_LEAD
        is_kept = ~self._is_too_far_ahead  # any other step is overwritten by its env's next
        is_kept[resetting] = False
        self._waiting += is_kept
        return self._pop_row(n_envs) if self._waiting.all() else None

    def _start(self, step: Transition) -> None:
        self._table = step.take(slice(0))
        self._first_row = 0
        self._waiting = np.zeros(len(step.dones), int)  # how many steps each env has in the table
        self._is_too_far_ahead = np.zeros(len(step.dones), bool)

    def _move_table(self, rows: int, n_envs: int) -> None:
        """Move the rows that wait to the top of new arrays, so that those handed out are never overwritten."""

        def moved(field: np.ndarray) -> np.ndarray:
            roomy = np.empty(((rows + rows // 2 + _SPARE_ROWS) * n_envs, *field.shape[1:]), field.dtype)
            roomy[: rows * n_envs] = field[self._first_row * n_envs :]
            return roomy

        self._table = map_fields(moved, self._table)
        self._first_row = 0

    def _pop_row(self, n_envs: int) -> Transition:
        row = self._table.take(slice(self._first_row * n_envs, (self._first_row + 1) * n_envs))
        self._first_row += 1
        self._waiting -= 1
        origins, digest = row.infos["origin"], Digest(row.infos["timeout"])
        return row._replace(infos=LazyInfos(n_envs, lambda: list(map(_info_at, origins, range(n_envs))), None, digest))


def _with_ends(transition: Transition) -> tuple[Transition, np.ndarray]:
    """Mark the ends that the env will report a step late, and list the envs for which this step is only a reset.

    The infos become two columns: whether each env met a time limit, and the infos of the whole step.
    """
    dones, timeouts = transition.dones.astype(bool), np.zeros(len(transition.dones), bool)
    if (digest := digest_of(transition.infos)) and digest.reported and digest.waiting:
        dones[digest.waiting.envs] = True
        timeouts[digest.waiting.envs] = digest.waiting.timeouts
        resetting = digest.reported.envs
    else:
        resetting = _read_phases(transition.infos, dones, timeouts)
    origins = np.empty(len(dones), object)
    origins.fill(transition.infos)
    columns: Any = {"timeout": timeouts, "origin": origins}
    return transition._replace(dones=dones, infos=columns), resetting


def _read_phases(infos: Infos, dones: np.ndarray, timeouts: np.ndarray) -> np.ndarray:
    """Set the flags of the envs that have ended, and return those that are being reset."""
    resetting = []
    for env, info in eventful(infos):
        if (phase := info[PHASE]) == RESETTING:
            resetting.append(env)
        elif phase == TERMINATED:
            dones[env] = True
        elif phase == TRUNCATED:
            dones[env] = timeouts[env] = True
        elif info.get(TIMEOUT):
            timeouts[env] = True
    return np.array(resetting, int)


def _written(cells: np.ndarray, values: np.ndarray, field: np.ndarray) -> np.ndarray:
    if field.dtype != values.dtype:  # a wrapper may give whole numbers first, and fractions later
        field = field.astype(np.promote_types(field.dtype, values.dtype), copy=False)
    field[cells] = values
    return field


def _info_at(infos: Infos, env: int) -> Info:
    info = infos[env]
    return info if info[PHASE] == RUNNING else info | {TIMEOUT: info[PHASE] == TRUNCATED}
