"""Where a model finds its action masks: the env's `action_masks()` method, or a key of its infos or observations."""

import warnings
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from sb3_ndqn.common.actions import Actions
from sb3_ndqn.common.aliases import StateDict
from sb3_ndqn.common.spaces import Observation, by_key

METHOD, KEY = "action_masks", "action_mask"
FINAL_KEY = "final_action_mask"  # in the info of a step that ends at a time limit
_MAX_REMEMBERED = 10**6  # flags: states times actions


class ArrayWithMasks(np.ndarray):
    action_masks: object = None


class DictWithMasks(dict):
    action_masks: object = None


class TupleWithMasks(tuple):
    action_masks: object = None


def with_masks(obs: Any, masks: object) -> Any:
    """The same observations, which bring their masks to `predict`."""
    if isinstance(obs, dict | tuple):
        carrier: Any = DictWithMasks(obs) if isinstance(obs, dict) else TupleWithMasks(obs)
    else:
        carrier = obs.view(ArrayWithMasks)
    carrier.action_masks = masks
    return carrier


def flat_mask(mask: Any) -> np.ndarray:
    """A new row of flags, also from the tuple with a mask for each part that Gymnasium's `sample` takes."""
    if isinstance(mask, tuple | list) and mask and not np.isscalar(mask[0]):
        return np.concatenate([flat_mask(part) for part in mask])
    return np.array(mask, bool).ravel()


def flags_in(mask: Any) -> np.ndarray:
    """A user's mask as a new row of flags. A list of the legal actions is refused, as it could pass for one."""
    numbers = np.hstack([np.ravel(part) for part in mask]) if isinstance(mask, tuple) and mask else np.array(mask)
    if numbers.dtype.kind not in "biuf" or not ((numbers == 0) | (numbers == 1)).all():
        raise ValueError(f"A mask must be a flag for each action, true or 1 where it is legal. Got {mask!r:.100}.")
    return numbers.astype(bool).ravel()


def has_mask_key(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Dict) and KEY in space.spaces and space[KEY].shape is not None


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
        self.has_method = False  # whether masks come beside the observations: from the method, or from infos
        self.in_info = False
        self.width = 0  # of the key's flags in one frame, or 0 for all of them
        self.by_state: np.ndarray | None = None  # [states, A]. A row is all false until its state has been seen.
        self._actions = actions
        states = int(space.n) if isinstance(space, spaces.Discrete) else 0
        self._states = states if states * actions.count <= _MAX_REMEMBERED else 0

    @property
    def apply(self) -> bool:
        return self.has_method or self.has_key

    def in_observations(self, obs: Observation, rows: int) -> np.ndarray:
        flags = np.asarray(by_key(obs)[KEY]).reshape(rows, -1)
        return self._actions.masks(flags[:, -self.width :], rows)  # a frame stack stacks the masks too

    def remember(self, obs: Observation, masks: np.ndarray) -> None:
        """Keep the mask of each Discrete state, for loops that drop infos, as `evaluate_policy` on a bare env does."""
        if self.by_state is None:
            self.by_state = np.zeros((self._states, self._actions.count), bool)
        if len(self.by_state):
            states = np.ravel(obs).astype(int)  # type: ignore[arg-type]
            known = self.by_state[states]
            self.by_state[states] = masks
            if ((known != masks) & known.any(axis=1, keepdims=True)).any() or (self.by_state[states] != masks).any():
                self.by_state = self.by_state[:0]  # the state does not settle the mask

    def state_dict(self) -> StateDict:
        return {"by_state": self.by_state}

    def load_state_dict(self, state: StateDict) -> None:
        self.by_state = None if state["by_state"] is None else np.array(state["by_state"])

    def concern(self, obs: Observation, given: ArrayLike | None) -> bool:
        """Whether `to_obey` has anything to say."""
        return self.apply or given is not None or getattr(obs, METHOD, None) is not None

    def to_obey(self, obs: Observation, given: ArrayLike | None, rows: int) -> np.ndarray | None:
        """For a user's observations: the masks that were `given`, or else those that came with them."""
        given = getattr(obs, METHOD, None) if given is None else given
        if given is not None:
            return require_legal_action(
                self._actions.masks(flat_mask(given) if isinstance(given, tuple) else given, rows)
            )
        if self.has_key:
            return require_legal_action(self.in_observations(obs, rows))
        known = None
        if self.in_info and self.by_state is not None and len(self.by_state):
            known = self.by_state[np.ravel(obs).astype(int)]  # type: ignore[arg-type]
            if known.any(axis=1).all():
                return known
            known |= ~known.any(axis=1, keepdims=True)
        if self.has_method:
            source = f"info[{KEY!r}]" if self.in_info else f"env.{METHOD}()"
            warnings.warn(
                "This model was trained with action masks, and without them it may choose an illegal action. "
                f"Pass action_masks={source} to predict, or play on model.make_env() or model.get_env().",
                stacklevel=4,
            )
        return known
