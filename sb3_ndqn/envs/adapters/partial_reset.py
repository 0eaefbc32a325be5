"""Resetting some members of one of Gymnasium's vector envs, as a plain `reset()` would.

Gymnasium takes the mask out of the options and hands the members what is left, an empty dict. An env that asks
`options is not None` before it reads them would fail on that, or start otherwise.
"""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import SyncVectorEnv, VectorEnv


def reset_some(env: VectorEnv, chosen: np.ndarray) -> tuple[Any, Any]:
    """Reset the members that are true in `chosen`. Returns what the vector env's `reset` does."""
    options, base = _NoneIfEmpty(reset_mask=chosen.copy()), env.unwrapped
    if not isinstance(base, SyncVectorEnv):
        return env.reset(options=options)
    members = base.envs
    base.envs = [_WithoutEmptyOptions(member) for member in members]
    try:
        return env.reset(options=options)
    finally:
        base.envs = members


class _WithoutEmptyOptions(gym.Wrapper):
    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        return self.env.reset(seed=seed, options=options or None)


class _NoneIfEmpty(dict):
    """Options that reach a worker process as None, if they are empty."""

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return (dict, (dict(self),)) if self else (type(None), ())
