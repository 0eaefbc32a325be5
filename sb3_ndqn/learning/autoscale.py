"""Keeping the networks' units in step with what the replay holds."""

from typing import cast

import numpy as np
import torch as th
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_ndqn.common.spaces import by_key
from sb3_ndqn.common.torch_private import player_of
from sb3_ndqn.common.transition import Sample
from sb3_ndqn.learning.targets import only_legal
from sb3_ndqn.networks.q_network import QNetwork
from sb3_ndqn.networks.scales import ValueScale
from sb3_ndqn.replay.replay import Replay

UPDATES_PER_FIT = 200
_FIRST_ROWS, _ROWS = 2048, 512


def is_fit_due(updates: int) -> bool:
    """Fits come before update 0, and then at even intervals."""
    return updates % UPDATES_PER_FIT == 0


def updates_to_next_fit(updates: int) -> int:
    return UPDATES_PER_FIT - updates % UPDATES_PER_FIT


@th.no_grad()
def fit_scales(policy: DQNPolicy, replay: Replay, holds_deviation: bool = False) -> None:
    """No update may be running.

    CQL's penalty lifts the best action by a share of the deviation, which spreads the targets. If the deviation
    followed them, each would raise the other without end.
    """
    online, target = cast(QNetwork, policy.q_net), cast(QNetwork, policy.q_net_target)
    followers = {target, cast(QNetwork, player_of(policy))} - {online}
    scale = online.value_scale
    sample = replay.draw(_FIRST_ROWS if scale is not None and not scale.is_fitted else _ROWS)
    if scale is not None:
        before, was_fitted = scale.units, scale.is_fitted
        _fit_values(scale, sample, target, holds_deviation)
        for network in (online, *followers) if was_fitted else ():
            network.convert_outputs(before, scale.units)
        for network in followers:
            network.value_scale.load_state_dict(scale.state_dict())  # type: ignore[union-attr]
    if online.inputs.scale is not None:
        batch = by_key(sample.observations)
        online.inputs.scale.fit({key: batch[key].numpy(force=True) for key in online.inputs.scale.places})
        for network in followers:
            network.inputs.scale.load_state_dict(online.inputs.scale.state_dict())  # type: ignore[union-attr]


def _fit_values(scale: ValueScale, sample: Sample, target: QNetwork, holds_deviation: bool) -> None:
    rewards, discounts = _flat(sample.rewards), _flat(sample.discounts * (1 - sample.dones))
    if not scale.is_fitted:
        scale.start(rewards, discounts)
        return
    following = _flat(only_legal(target.next_values(sample), sample.next_illegal).amax(dim=1))
    if np.isfinite(following).all():  # a divergence is reported where the loss is read
        scale.follow(rewards, rewards + discounts * following, holds_deviation)


def _flat(column: th.Tensor) -> np.ndarray:
    return column.numpy(force=True).astype(np.float64).ravel()
