"""Finding what an env may mean as an action mask, under a name that training does not read."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import gymnasium as gym
import numpy as np

from sb3_ndqn.spaces.actions import Actions
from sb3_ndqn.spaces.masks import flags_in

ACTION_NAME = re.compile(r"action|move|legal", re.IGNORECASE)
_MASK_NAME = re.compile(r"mask|legal|valid|allowed|avail|feasible|forbid", re.IGNORECASE)
_COMMAND_NAME = re.compile(r"(set|update|reset|clear|apply|toggle|enable|disable|take|do|validate|invalidate)(_|$)")


def suspects_in(env: gym.Env, obs: object, info: object) -> Iterator[tuple[str, object]]:
    """Yield the name and the value of each entry, attribute and harmless method that is named like a mask."""
    yield from named_like_masks("obs", obs)
    yield from named_like_masks("info", info)
    for name in filter(_MASK_NAME.search, _public_names(env)):
        with suppress(Exception):  # it is only a guess that this is a mask, and that it takes no arguments
            value = env.get_wrapper_attr(name)
            if not callable(value):
                yield f"env.{name}", value
            elif not _COMMAND_NAME.match(name) and (ACTION_NAME.search(name) or name.endswith(("mask", "masks"))):
                yield f"env.{name}()", value()


def named_like_masks(place: str, value: object) -> Iterator[tuple[str, object]]:
    """Search nested dicts and tuples. Each entry comes with its place, as the user would write it."""
    entries = value.items() if isinstance(value, Mapping) else enumerate(value) if isinstance(value, tuple) else ()
    for key, entry in entries:
        if _MASK_NAME.search(str(key)):
            yield f"{place}[{key!r}]", entry
        yield from named_like_masks(f"{place}[{key!r}]", entry)


def rules_out_an_action(name: str, value: Any, actions: Actions) -> bool | None:
    """Return None if the value is neither a flag for each action nor a list of actions."""
    # highway-env lists the actions that would have an effect as "available", and the others are harmless.
    may_list_actions = ACTION_NAME.search(name) and not (name.endswith("()") and "avail" in name)
    is_array_of_two = isinstance(value, np.ndarray) and value.size == actions.count == 2  # so [0, 1] means flags
    with suppress(TypeError, ValueError):
        indices = [each - actions.first for each in value if not isinstance(each, bool | np.bool_)]
        is_list = len(set(indices)) == len(value) and set(indices) <= set(range(actions.count))
        if is_list and may_list_actions and not is_array_of_two:
            return len(indices) < actions.count
    with suppress(TypeError, ValueError):
        return None if np.isscalar(value) else not actions.masks(flags_in(value), 1).all()
    return None


def _public_names(env: gym.Env) -> list[str]:
    inner = _public_names(env.env) if isinstance(env, gym.Wrapper) else []
    return sorted({*inner, *(name for name in dir(env) if not name.startswith("_"))})
