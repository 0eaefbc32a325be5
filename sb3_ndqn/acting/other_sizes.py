"""Playing tables with other numbers of rows than a model was trained on."""

from copy import copy
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_ndqn.acting.predictor import Predictor
from sb3_ndqn.networks.items import ItemsTorso
from sb3_ndqn.networks.torch_private import q_net_of
from sb3_ndqn.spaces.actions import Actions, BranchedActions
from sb3_ndqn.spaces.masks import Masks
from sb3_ndqn.spaces.observations import Observation, by_key
from sb3_ndqn.spaces.tables import Tables, with_lengths


def predictor_for(obs: Observation, usual: Predictor) -> Predictor:
    """Return the `usual` predictor, or one with the same weights for the lengths of these observations' tables."""
    policy = usual.weights.policy
    torso = getattr(q_net_of(policy), "features_extractor", None)
    if not isinstance(torso, ItemsTorso) or not (
        lengths := _other_lengths(obs, policy.observation_space, torso.tables)
    ):
        return usual
    actions = _actions_for(lengths, usual.actions, torso.tables, policy.observation_space)
    resized: Any = copy(policy)  # which shares the networks
    resized.observation_space = with_lengths(policy.observation_space, lengths)
    masks = Masks(actions, resized.observation_space)
    masks.expect(usual.masks.source)
    return Predictor(resized, actions, masks, may_use_kernels=False)


def _other_lengths(obs: Observation, space: spaces.Space, tables: Tables) -> dict[str, int]:
    """Return the length of each part of a table that has another than its space."""
    given, parts = by_key(obs), by_key(space)
    lengths = {}
    for key in given.keys() & {*tables.picked, *tables.pooled}:
        shape, wanted = np.shape(given[key]), parts[key].shape
        if len(shape) >= len(wanted) and shape[-len(wanted)] != wanted[0]:
            lengths[key] = shape[-len(wanted)]
    if 0 in lengths.values():
        raise ValueError("A table needs at least one row. For no items, pass a row of zeros.")
    return lengths


def _actions_for(lengths: dict[str, int], usual: Actions, tables: Tables, space: spaces.Space) -> Actions:
    if lengths.keys().isdisjoint(tables.picked):
        return usual
    rows = lengths.get(tables.picked[0], tables.rows)
    outputs = rows * tables.choices + tables.extra_actions
    for key in tables.picked:
        trained = by_key(space)[key].shape[0]
        if lengths.get(key, trained) != (wanted := rows if trained == tables.rows else outputs):
            raise ValueError(f"The table has {rows} rows, so {key!r} must have the length {wanted}.")
    if tables.choices == 1 and isinstance(usual.space, spaces.Discrete):
        return Actions(spaces.Discrete(outputs, start=usual.first))
    parts = usual.parts
    if not isinstance(usual.space, spaces.MultiDiscrete) or usual.space.shape != (tables.rows,) or parts.lows.any():
        raise ValueError(
            f"The model acts in {usual.space}, and cannot tell what its actions would be for {rows} rows. "
            "Load it with an env of that size."
        )
    return BranchedActions(spaces.MultiDiscrete([tables.choices] * rows))
