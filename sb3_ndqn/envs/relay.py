"""An env that hands on what the user's own loop reports, so that it takes the same way as a real env's steps."""

from copy import deepcopy
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_ndqn.aliases import Info, StateDict
from sb3_ndqn.spaces.fitting import NUMERIC, Field, bounds_of, fields_of, parts_of
from sb3_ndqn.spaces.masks import METHOD
from sb3_ndqn.spaces.observations import all_finite


class Seen(NamedTuple):
    """An observation that has been checked and copied."""

    value: Any
    content: bytes  # equal for equal observations


class Relay(gym.Env):
    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        self.observation_space, self.action_space = observation_space, action_space
        self.seen: Seen | None = None
        self.mask: np.ndarray | None = None
        self.outcome = 0.0, False, False  # the reward, terminated and truncated
        self.is_in_episode = False

    @property
    def has_masks(self) -> bool:
        return METHOD in vars(self)

    def offer_masks(self) -> None:
        """An env has masks if it has the method, so it gets that only once the user gives one."""
        setattr(self, METHOD, self._mask)

    def stands_at(self, seen: Seen) -> bool:
        return self.seen is not None and self.seen.content == seen.content

    def read(self, observation: object, name: str) -> Seen:
        """Raises a ValueError that calls it `name`."""
        arrays: list[np.ndarray] = []
        value = _copy(self.observation_space, observation, name, arrays)
        return Seen(value, b"".join([array.tobytes() for array in arrays]))

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Any, Info]:
        """After an episode's end, its last observation stands in for the next one's first, which is not known yet."""
        if self.seen is None:
            raise RuntimeError("A model made by from_spaces has no env to play. Give it one with set_env.")
        return self.seen.value, {}

    def step(self, action: object) -> tuple[Any, float, bool, bool, Info]:
        assert self.seen is not None
        self.is_in_episode = not any(self.outcome[1:])
        return self.seen.value, *self.outcome, {}

    def state_dict(self) -> StateDict:
        return {"seen": self.seen and tuple(self.seen), "is_in_episode": self.is_in_episode}

    def load_state_dict(self, state: StateDict) -> None:
        self.seen, self.is_in_episode = state["seen"] and Seen(*state["seen"]), state["is_in_episode"]

    def _mask(self) -> np.ndarray | None:
        return self.mask


def checked_value(space: spaces.Space, value: object, name: str) -> Any:
    """A copy of a value of any space."""
    return _copy(space, value, name, [])


def checked_copy(field: Field) -> np.ndarray:
    """In the space's own type. As in `learn`, the bounds of a Box are not enforced."""
    name, space, values = field
    if not all_finite(values):
        raise ValueError(f"{name} holds NaN or infinity, which would turn every weight into NaN.")
    if values.dtype == space.dtype:
        copy = values.copy()
    else:
        with np.errstate(all="ignore"):
            copy = values.astype(space.dtype)
        if not (all_finite(copy) if copy.dtype.kind == "f" else (copy == values).all()):
            raise ValueError(f"{name} runs from {values.min():g} to {values.max():g}, which {space.dtype} cannot hold.")
    if not isinstance(space, spaces.Box):
        low, high = bounds_of(space)
        if ((copy < low) | (copy > high)).any():
            raise ValueError(f"{name} must lie in {space}. Got {values}.")
    return copy


def _copy(space: spaces.Space, value: Any, name: str, arrays: list[np.ndarray]) -> Any:
    if isinstance(space, NUMERIC):
        shape: tuple[int, ...] = space.shape or ()
        if len(shape) == 3 and is_image_space(space) and shape != np.shape(value) == (*shape[1:], shape[0]):
            value = np.moveaxis(value, 2, 0)  # a loaded model knows only the channels-first space
        arrays.append(checked_copy(next(fields_of(space, value, name))))
        return arrays[-1][()]
    if isinstance(space, spaces.Dict):
        return {key: _copy(part, each, f"{name}[{key!r}]", arrays) for key, part, each in parts_of(space, value, name)}
    if isinstance(space, spaces.Tuple):
        return tuple(_copy(part, each, f"{name}[{key}]", arrays) for key, part, each in parts_of(space, value, name))
    return deepcopy(value)


def relay_in(env: VecEnv | None) -> Relay | None:
    """None for a real env, or none at all."""
    base = None if env is None else env.unwrapped
    member = base.envs[0].unwrapped if isinstance(base, DummyVecEnv) else None
    return member if isinstance(member, Relay) else None
