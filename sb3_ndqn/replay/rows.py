"""Many transitions as one value, so that they are checked and stored without a loop in Python."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from sb3_ndqn.spaces.observations import from_keys
from sb3_ndqn.transition import Transition


class Rows(NamedTuple):
    """Consecutive transitions that have passed the checks. Observations are as `by_key` gives them."""

    obs: dict[str, np.ndarray]
    actions: np.ndarray  # counted from 0
    rewards: np.ndarray
    next_obs: dict[str, np.ndarray]
    dones: np.ndarray
    timeouts: np.ndarray
    masks: np.ndarray | None
    next_masks: np.ndarray | None

    @property
    def size(self) -> int:
        return len(self.rewards)


def map_rows(function: Callable[..., np.ndarray], *rows: Rows) -> Rows:
    """Call `function` on each field, with that array of each of `rows`."""

    def apply(*fields: Any) -> Any:
        if isinstance(fields[0], dict):
            return {key: function(*(field[key] for field in fields)) for key in fields[0]}
        return None if fields[0] is None else function(*fields)

    return Rows._make(map(apply, *rows))


def as_transition(rows: Rows) -> Transition:
    """The rows as one step, with an env for each."""
    infos = [{"TimeLimit.truncated": each} for each in rows.timeouts.tolist()]
    obs, next_obs = from_keys(rows.obs), from_keys(rows.next_obs)
    return Transition(obs, rows.actions, rows.rewards, next_obs, rows.dones, infos, rows.masks, rows.next_masks)
