"""The shape of a problem, as far as its spaces and its env show it before training."""

import math
from contextlib import suppress
from typing import NamedTuple, Self

from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_ndqn.envs.adapters.plain_spaces import layout_of
from sb3_ndqn.envs.games.amendments import passes_turns
from sb3_ndqn.envs.masks import mask_source
from sb3_ndqn.envs.vec_envs import members_of
from sb3_ndqn.networks.board import board_key, board_sides
from sb3_ndqn.spaces.masks import METHOD, flags_in, mask_keys
from sb3_ndqn.spaces.observations import by_key
from sb3_ndqn.spaces.tables import tables_in

# A shorter table may fit the actions by chance, as four stacked frames fit four moves. Plain layers learn it anyway.
FEWEST_ITEMS = 8
_SMALLEST_BOARD = 5


class Problem(NamedTuple):
    """What "auto" chooses the network by."""

    observations: spaces.Space
    actions: spaces.Space = spaces.Discrete(2)
    mask_width: int | None = 0  # the flags in a mask: 0 if there is none, and None if that is not known yet
    has_sequence: bool = False
    is_normalized: bool = False  # by a VecNormalize, which leaves no whole numbers, and scales each row in its own way
    plays_both_seats: bool = False

    @classmethod
    def of(cls, observations: spaces.Space, actions: spaces.Space, env: VecEnv | None) -> Self:
        if env is None:
            return cls(observations, actions)
        layout, normalizer = layout_of(env), unwrap_vec_normalize(env)
        has_sequence, is_normalized = bool(layout and layout.has_sequence), bool(normalizer and normalizer.norm_obs)
        return cls(observations, actions, _mask_width(env), has_sequence, is_normalized, passes_turns(env))

    def has_items(self, flat_actions: spaces.Space) -> bool:
        """Tell whether there is a table whose rows are likely to have no order that matters."""
        tables, parts = tables_in(self.observations, flat_actions), by_key(self.observations)
        if self.is_normalized or any(len(part.shape or ()) > 2 for part in parts.values()):
            return False
        is_square = any(parts[key].shape == (tables.rows, tables.rows) for key in tables.picked)  # as a board is
        return self.has_sequence or (tables.rows >= FEWEST_ITEMS and not is_square)

    @property
    def has_board(self) -> bool:
        """Whether it shows planes of flags, such as "my pieces" and "the other's", that have room for patterns."""
        if self.is_normalized or (key := board_key(self.observations)) is None:
            return False
        part = by_key(self.observations)[key]
        has_flags = isinstance(part, spaces.MultiBinary) or (part.low.min() >= 0 and part.high.max() <= 1)
        is_whole = part.dtype.kind in "biu"
        return len(part.shape) == 3 and has_flags and is_whole and min(board_sides(part.shape)) >= _SMALLEST_BOARD


def _mask_width(env: VecEnv) -> int | None:
    if mask_source(env) == "method":
        with suppress(Exception):  # the env has not been reset, and its method may need that
            return flags_in(members_of(env)[0].get_wrapper_attr(METHOD)()).size
        return None
    keys = mask_keys(env.observation_space)
    return math.prod(by_key(env.observation_space)[keys[0]].shape) if keys else 0
