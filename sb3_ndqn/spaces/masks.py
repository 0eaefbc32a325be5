"""Reading action masks. A mask that the env offers is obeyed, or the call is refused.

Masks travel as the env gave them, and `Masks.legal` alone turns them into the legal actions.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_ndqn.aliases import StateDict
from sb3_ndqn.spaces.actions import Actions
from sb3_ndqn.spaces.observations import Observation, by_key

METHOD, KEY = "action_masks", "action_mask"
NAMES = (KEY, METHOD)  # under which an info or an observation may hold a mask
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


def flags_in(mask: Any) -> np.ndarray:
    """One mask as a new row of flags. It may be a list or tuple with a mask for each part of the action."""
    return _flags(mask).ravel()


def _flags(masks: Any) -> np.ndarray:
    """Other numbers are refused, as a list of the legal actions, or terms to add to logits, could pass for flags."""
    try:
        numbers = np.asarray(masks)
    except ValueError:  # its parts differ in length
        return np.concatenate([flags_in(part) for part in masks])
    if numbers.dtype.kind == "O" and numbers.ndim and numbers.size:
        return np.concatenate([flags_in(part) for part in numbers])
    if numbers.dtype.kind in "biuf":
        flags = numbers.astype(bool)
        if flags.tobytes() == numbers.tobytes() or (flags == numbers).all():  # the first is quicker, for bool and int8
            return flags
    raise ValueError(f"A mask must be a flag for each action, true or 1 where it is legal. Got {masks!r:.100}.")


def _flag_rows(masks: Any, rows: int) -> np.ndarray:
    flags = _flags(masks)
    if rows > 1 and flags.ndim and not np.isscalar(masks[0]):
        if len(masks) != rows:
            raise ValueError(f"There are {rows} observations, but {len(masks)} action masks. Give one for each.")
        if flags.ndim == 1 and len({flags_in(mask).size for mask in masks}) > 1:
            raise ValueError("The action masks of the envs differ in length. Each needs a flag for every action.")
    return flags


def mask_in(entries: Mapping[Any, Any]) -> Any:
    """The mask in an info or an observation, or None. Without one at the top, it is looked for in nested dicts."""
    for name in NAMES:
        if name in entries:
            return entries[name]
    found = {}
    for key, entry in entries.items():
        if isinstance(entry, dict) and key != "terminal_observation" and (mask := mask_in(entry)) is not None:
            found[key] = mask
    if len(found) > 1:
        raise _several_masks(list(found))
    return next(iter(found.values()), None)


def mask_keys(space: spaces.Space) -> list[str]:
    """The keys of the model's observations that hold masks. A nested key reads as in "player/action_mask"."""
    keys = [key for key in space.spaces if isinstance(key, str)] if isinstance(space, spaces.Dict) else []
    for name in NAMES:
        if name in keys:
            return [name]
    return [key for key in keys if any(step.rstrip("_") in NAMES for step in key.split("/"))]


def _several_masks(keys: list[str]) -> ValueError:
    return ValueError(
        f"The env has action masks under each of {keys}, and NDQN cannot tell which to obey. Give the mask as one "
        f"array, under the outermost key {KEY!r} or from a method {METHOD}()."
    )


def require_legal_action(masks: np.ndarray) -> np.ndarray:
    has_one: Any = masks.any(axis=1)
    if False in has_one.tolist():
        raise ValueError(
            f"The action mask of env {has_one.argmin()} allows no action, yet its episode has not ended. "
            "End the episode there, or add an action that does nothing."
        )
    return masks


class Masks:
    """What a model knows of its env's masks: whether there are any, and where they come from."""

    def __init__(self, actions: Actions, space: spaces.Space) -> None:
        self._keys = mask_keys(space)
        self.has_key = bool(self._keys)
        self.has_method = False  # whether masks come beside the observations: from the method, or from infos
        self.in_info = False
        self.is_settled = False  # whether an env that is being trained on has shown those two
        self.width = 0  # of the key's flags in one frame, or 0 for all of them
        self.by_state: np.ndarray | None = None  # [states, A]. A row is all false until its state has been seen.
        self._actions = actions
        states = int(space.n) if isinstance(space, spaces.Discrete) else 0
        self._states = states if states * actions.count <= _MAX_REMEMBERED else 0

    @property
    def apply(self) -> bool:
        return self.has_method or self.has_key

    @property
    def key(self) -> str:
        """Where the observations hold their mask, if `has_key`."""
        if len(self._keys) > 1:
            raise _several_masks(self._keys)
        return self._keys[0]

    def legal(self, masks: Any, rows: int) -> np.ndarray:
        """The legal actions, [rows, A], under masks in any form that an env or a user may give."""
        return self._actions.masks(_flag_rows(masks, rows), rows)

    def flags_in_observations(self, obs: Observation, rows: int) -> np.ndarray:
        flags = np.asarray(by_key(obs)[self.key]).reshape(rows, -1)
        return flags[:, -self.width :]  # a frame stack stacks the masks too

    def in_observations(self, obs: Observation, rows: int) -> np.ndarray:
        return self.legal(self.flags_in_observations(obs, rows), rows)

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

    @property
    def source(self) -> str | None:
        """Where masks come from if they come beside the observations: "method" or "info"."""
        return ("info" if self.in_info else "method") if self.has_method else None

    def expect(self, source: str | None) -> None:
        """Take note that the model's new weights were trained with masks from that `source`, if any."""
        if source is not None and not self.has_method:
            self.has_method, self.in_info = True, source == "info"

    def state_dict(self) -> StateDict:
        return {"has_method": self.has_method, "in_info": self.in_info, "by_state": self.by_state, "width": self.width}

    def load_state_dict(self, state: StateDict) -> None:
        """Restore the remembered masks, and also where masks come from unless a live env has shown that."""
        if not self.is_settled:
            vars(self).update(state)
        self.by_state = None if state["by_state"] is None else np.array(state["by_state"])

    def concern(self, obs: Observation, given: object) -> bool:
        """Whether `to_obey` has anything to say."""
        return self.apply or given is not None or getattr(obs, METHOD, None) is not None

    def to_obey(self, obs: Observation, given: object, rows: int) -> np.ndarray | None:
        """The legal actions for a user's observations, by the masks that were `given` or else came with them."""
        given = getattr(obs, METHOD, None) if given is None else given
        if given is not None:
            return require_legal_action(self.legal(given, rows))
        if self.has_key:
            return require_legal_action(self.in_observations(obs, rows))
        if not self.has_method:
            return None
        if self.in_info and self.by_state is not None and len(self.by_state):
            known = self.by_state[np.ravel(obs).astype(int)]  # type: ignore[arg-type]
            if known.any(axis=1).all():
                return known
        raise self.none_given()

    def none_given(self) -> ValueError:
        """The error for a model that needs masks beside its observations, and got none."""
        source = f"info[{KEY!r}]" if self.in_info else f"env.{METHOD}()"
        return ValueError(
            f"This model was trained with action masks, and got none. Pass action_masks={source}, or all true to "
            "allow every action. For a loop that passes none, such as evaluate_policy, use the env "
            "sb3_ndqn.envs.pass_masks(env)."
        )
