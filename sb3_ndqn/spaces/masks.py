"""Action masks: their forms, the places that hold them, and what a model knows of them.

A mask that the env offers is obeyed, or the call is refused. `flag_rows` reads a mask in any form, and `Actions.masks`
turns its flags into the legal actions. Masks that a vector env offers beside its observations are fetched in
envs/masks.py.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from sb3_ndqn.aliases import StateDict
from sb3_ndqn.spaces.actions import Actions
from sb3_ndqn.spaces.observations import FEW, Observation, by_key

METHOD, KEY = "action_masks", "action_mask"
NAMES = (KEY, METHOD)  # under which an info or an observation may hold a mask
FINAL_KEY = "final_action_mask"  # in the info of a step that ends at a time limit
Flags = NDArray[np.bool_]  # [rows, width], with a flag for each action or for each choice of each part
_MAX_REMEMBERED = 10**6  # flags: states times actions


class ArrayWithMasks(np.ndarray):
    action_masks: Flags | None = None


class DictWithMasks(dict):
    action_masks: Flags | None = None


class TupleWithMasks(tuple):
    action_masks: Flags | None = None


def with_masks(obs: Any, flags: Flags | None) -> Any:
    """Return the same observations as a value that brings these masks along, as to `predict`."""
    if flags is None:
        return obs
    if isinstance(obs, dict | tuple):
        carrier: Any = DictWithMasks(obs) if isinstance(obs, dict) else TupleWithMasks(obs)
    else:
        carrier = obs.view(ArrayWithMasks)
    carrier.action_masks = flags
    return carrier


def masks_of(obs: object) -> Flags | None:
    """Return the masks that observations from `with_masks` bring along."""
    return getattr(obs, METHOD, None)


def flags_in(mask: Any) -> NDArray[np.bool_]:
    """Read a mask as a new row of flags. It may be a list or tuple with a mask for each part of the action."""
    try:
        numbers = np.asarray(mask)
    except ValueError:  # its parts differ in length
        return np.concatenate([flags_in(part) for part in mask])
    if numbers.dtype.kind == "O" and numbers.ndim and numbers.size:
        return np.concatenate([flags_in(part) for part in numbers])
    # Numbers other than 0 and 1 are refused, as a list of legal actions, or terms for logits, could pass for flags.
    if numbers.dtype.kind in "biuf":
        flags = numbers.astype(bool)
        if flags.tobytes() == numbers.tobytes() or (flags == numbers).all():  # the first is quicker, for bool and int8
            return flags.ravel()
    raise ValueError(f"A mask must be a flag for each action, true or 1 where it is legal. Got {mask!r:.100}.")


def flag_rows(masks: Any, rows: int) -> Flags:
    """Read the masks of that many observations, in any form that an env or a user may give."""
    if rows > FEW:
        with suppress(ValueError):  # one array needs no look at the length of each mask
            masks = np.asarray(masks)
    flags = flags_in(masks)
    has_rows = rows > 1 and flags.size > 1 and not np.isscalar(masks[0])
    if has_rows and len(masks) != rows:
        raise ValueError(f"There are {rows} observations, but {len(masks)} action masks. Give one for each.")
    if has_rows and getattr(masks, "ndim", 1) == 1 and len({_flag_count(mask) for mask in masks}) > 1:
        raise ValueError("The action masks of the envs differ in length. Each needs a flag for every action.")
    if flags.size % rows:
        raise ValueError(f"There are {rows} observations, but the action masks have {flags.size} flags in all.")
    return flags.reshape(rows, -1)


def _flag_count(mask: Any) -> int:
    return mask.size if isinstance(mask, np.ndarray) and mask.dtype != object else flags_in(mask).size


def mask_in(entries: Mapping[Any, Any]) -> Any:
    """Return the mask in an info or an observation, or None. Without one at the top, nested dicts are searched."""
    for name in NAMES:
        if name in entries:
            return entries[name]
    found = {}
    for key, entry in entries.items():
        if isinstance(entry, dict) and key != "terminal_observation" and (mask := mask_in(entry)) is not None:
            found[key] = mask
    return found[_only_key(list(found))] if found else None


def with_changed_masks(entries: Any, change: Callable[[Any], Any]) -> Any:
    """Return an info or an observation in which each mask, at any depth, has passed through `change`."""
    if not isinstance(entries, dict):
        return entries
    return {
        key: change(entry) if key in NAMES and entry is not None else with_changed_masks(entry, change)
        for key, entry in entries.items()
    }


def mask_keys(space: spaces.Space) -> list[str]:
    """List the keys of the model's observations that hold masks. A nested key reads as in "player/action_mask"."""
    keys = [key for key in by_key(space) if isinstance(key, str)]
    outermost = [name for name in NAMES if name in keys]
    return outermost[:1] or [key for key in keys if any(step.rstrip("_") in NAMES for step in key.split("/"))]


def _only_key(keys: list[str]) -> str:
    if len(keys) > 1:
        raise ValueError(
            f"The env has action masks under each of {keys}, and NDQN cannot tell which to obey. Give the mask as one "
            f"array, under the outermost key {KEY!r} or from a method {METHOD}()."
        )
    return keys[0]


class Masks:
    """What a model knows of its env's masks: whether there are any, and where they come from."""

    def __init__(self, actions: Actions, space: spaces.Space) -> None:
        self._keys = mask_keys(space)
        self.has_key = bool(self._keys)
        self.source: str | None = None  # "method" or "info", if masks come beside the observations
        self.is_settled = False  # whether an env that is being trained on has shown the source
        self.width = 0  # of the key's flags in one frame, or 0 for all of them
        self.by_state: np.ndarray | None = None  # [states, A]. A row is all false until its state has been seen.
        self._actions = actions
        states = int(space.n) if isinstance(space, spaces.Discrete) else 0
        self._states = states if states * actions.count <= _MAX_REMEMBERED else 0

    @property
    def apply(self) -> bool:
        """Whether the env has masks, in any place."""
        return self.source is not None or self.has_key

    @property
    def key(self) -> str:
        """The key under which the observations hold their mask, if `has_key`."""
        return _only_key(self._keys)

    def expect(self, source: str | None) -> None:
        """Note that the model's new weights or data had masks from that `source`, if any."""
        self.source = self.source or source

    def legal(self, masks: Any, rows: int) -> np.ndarray:
        """Return the legal actions, [rows, A], under masks in any form that an env or a user may give."""
        return self._actions.masks(flag_rows(masks, rows), rows)

    def in_observations(self, obs: Observation, rows: int) -> np.ndarray:
        """Return the legal actions under the masks that the observations hold."""
        flags = np.asarray(by_key(obs)[self.key]).reshape(rows, -1)
        return self.legal(flags[:, -self.width :], rows)  # a frame stack stacks the masks too

    def remember(self, obs: Any, legal: np.ndarray) -> None:
        """Keep the mask of each Discrete state, for loops that drop infos, as `evaluate_policy` on a bare env does."""
        if self.by_state is None:
            self.by_state = np.zeros((self._states, self._actions.count), bool)
        if len(self.by_state):
            states = np.ravel(obs).astype(int)
            known = self.by_state[states]
            self.by_state[states] = legal
            if ((known != legal) & known.any(axis=1, keepdims=True)).any() or (self.by_state[states] != legal).any():
                self.by_state = self.by_state[:0]  # the state does not settle the mask

    def concern(self, obs: Observation, given: object) -> bool:
        """Tell whether `to_obey` would return masks or raise."""
        return self.apply or given is not None or masks_of(obs) is not None

    def to_obey(self, obs: Any, given: object, rows: int) -> np.ndarray | None:
        """Return the legal actions for a user's observations, by the masks that were `given` or came with them."""
        given = masks_of(obs) if given is None else given
        if given is not None:
            return self._actions.require_legal(self.legal(given, rows))
        if self.has_key:
            return self._actions.require_legal(self.in_observations(obs, rows))
        if self.source is None:
            return None
        if self.source == "info" and self.by_state is not None and len(self.by_state):
            known = self.by_state[np.ravel(obs).astype(int)]
            if self._actions.any_legal(known).all():
                return known
        raise self.none_given()

    def none_given(self) -> ValueError:
        """Return the error for a model that needs masks beside its observations, and got none."""
        source = f"info[{KEY!r}]" if self.source == "info" else f"env.{METHOD}()"
        return ValueError(
            f"This model was trained with action masks, and got none. Pass action_masks={source}, or all true to "
            "allow every action. For a loop that passes none, such as evaluate_policy, use the env "
            "sb3_ndqn.envs.pass_masks(env)."
        )

    def state_dict(self) -> StateDict:
        return {"source": self.source, "by_state": self.by_state, "width": self.width}

    def load_state_dict(self, state: StateDict) -> None:
        """Restore the remembered masks, and also where masks come from unless a live env has shown that."""
        if not self.is_settled:
            vars(self).update(state)
        self.by_state = None if state["by_state"] is None else np.array(state["by_state"])
