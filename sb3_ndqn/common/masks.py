"""Where a model finds its action masks: in the env's `action_masks()` method, or under a key of its observations."""

import warnings

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from sb3_ndqn.common.actions import Actions
from sb3_ndqn.common.spaces import Observation, by_key

METHOD, KEY = "action_masks", "action_mask"


def has_mask_key(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Dict) and KEY in space.spaces


def require_legal_action(masks: np.ndarray) -> np.ndarray:
    if not (has_one := masks.any(axis=1)).all():
        raise ValueError(
            f"The action mask of env {has_one.argmin()} allows no action, yet its episode has not ended. "
            "End the episode there, or add an action that does nothing."
        )
    return masks


class Masks:
    def __init__(self, actions: Actions, space: spaces.Space) -> None:
        self.has_key = has_mask_key(space)
        self.has_method = False
        self.width = 0  # of the key's flags in one frame, or 0 for all of them
        self._actions = actions

    @property
    def apply(self) -> bool:
        return self.has_method or self.has_key

    def in_observations(self, obs: Observation, rows: int) -> np.ndarray:
        flags = np.asarray(by_key(obs)[KEY]).reshape(rows, -1)
        return self._actions.masks(flags[:, -self.width :], rows)  # a frame stack stacks the masks too

    def to_obey(self, obs: Observation, given: ArrayLike | None, rows: int) -> np.ndarray | None:
        """For a user's observations: the masks that were `given`, or else those that came with them."""
        given = getattr(obs, METHOD, None) if given is None else given
        if given is not None:
            return require_legal_action(self._actions.masks(given, rows))
        if self.has_key:
            return require_legal_action(self.in_observations(obs, rows))
        if self.has_method:
            warnings.warn(
                "This model was trained with action masks, and without them it may choose an illegal action. "
                "Pass action_masks to predict, or play on model.make_env().",
                stacklevel=4,
            )
        return None
