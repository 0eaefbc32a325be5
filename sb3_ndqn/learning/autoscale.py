"""Keeping the networks' units in step with what the replay holds."""

from typing import NamedTuple, cast

import numpy as np
import torch as th
from gymnasium.spaces import flatdim
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_ndqn.config.options import Config
from sb3_ndqn.learning.targets import only_legal, pick
from sb3_ndqn.networks.inputs import InputLayer
from sb3_ndqn.networks.q_network import QNetwork
from sb3_ndqn.networks.scales import ValueScale
from sb3_ndqn.networks.torch_private import player_of, q_net_of
from sb3_ndqn.networks.value_range import ValueRange
from sb3_ndqn.replay.buffer import CompressedReplayBuffer
from sb3_ndqn.replay.replay import Replay
from sb3_ndqn.spaces.observations import by_key
from sb3_ndqn.transition import Sample

UPDATES_PER_FIT = 200
_FIRST_ROWS, _ROWS, _BACKGROUND_ROWS = 2048, 512, 1024
_NUMBERS_PER_DRAW, _FEWEST_ROWS_PER_DRAW = 2**23, 64
_LONE_FACTOR = 10_000  # times every other reward in the replay
_STALE_FACTOR = 4  # times the largest sum of rewards that the replay can still give


class _Steps(NamedTuple):
    """The columns of a sample that the values' units are fitted to."""

    rewards: np.ndarray
    discounts: np.ndarray  # 0 after a terminal state
    following: np.ndarray  # the next state's value, or under C51 the chance of each atom


class _StoredRewards(NamedTuple):
    """The extremes of all rewards in the replay, which a sample cannot tell."""

    low: float
    high: float
    largest_sum: float  # a bound on the size of a sample's rewards, which are sums over `n_steps`
    usual_sum: float  # the same, without the one largest reward


def has_scales(policy: DQNPolicy) -> bool:
    network = q_net_of(policy)
    return isinstance(network, QNetwork) and bool(network.value_scale or network.inputs.scales)


def fit_background(policy: DQNPolicy, replay: Replay) -> None:
    """Give each input layer that centres its images, and has no background yet, the mean of a sample of the replay."""
    layers = [layer for layer in policy.modules() if isinstance(layer, InputLayer)]
    unfitted = {layer: layer.centering for layer in layers if layer.centering and not layer.centering.fitted}
    if unfitted:
        images = replay.draw(_BACKGROUND_ROWS).observations
        for layer, centering in unfitted.items():
            centering.fit(layer.pixels(cast(th.Tensor, images)))


@th.no_grad()
def fit_scales(policy: DQNPolicy, replay: Replay, config: Config) -> None:
    """Fit the units to a sample of the replay. No update may be running."""
    online, target = cast(QNetwork, policy.q_net), cast(QNetwork, policy.q_net_target)
    followers = {target, cast(QNetwork, player_of(policy))} - {online}
    scale = online.value_scale
    rows = _FIRST_ROWS if scale is not None and not scale.is_fitted else _ROWS
    rows_per_draw = min(max(_NUMBERS_PER_DRAW // flatdim(policy.observation_space), _FEWEST_ROWS_PER_DRAW), rows)
    sample = replay.draw(rows_per_draw)
    if scale is not None:
        pieces = [_steps(sample, target)]
        pieces += [_steps(replay.draw(rows_per_draw), target) for _ in range(rows // rows_per_draw - 1)]
        steps = _Steps._make(map(np.concatenate, zip(*pieces, strict=True)))
        stored = None if config.bonus or replay.normalizer else _stored_rewards(replay.buffer)
        if stored is not None:
            _forget_rewards_that_left(scale, stored)
            steps = _without_lone_reward(steps, scale, stored)
        before, was_fitted = scale.units, scale.is_fitted
        # CQL lifts the best action by a share of the deviation, so a deviation that followed it would grow for ever.
        _fit_values(scale, steps, stored, holds_deviation=bool(config.conservative))
        for network in (online, *followers) if was_fitted and scale.units != before else ():
            network.convert_outputs(before, scale.units)
        for network in followers:
            network.value_scale.load_state_dict(scale.state_dict())  # type: ignore[union-attr]
    if online.inputs.scales:
        online.inputs.fit({key: part.numpy(force=True) for key, part in by_key(sample.observations).items()})
        for network in followers:
            for own, fitted in zip(network.inputs.scales, online.inputs.scales, strict=True):
                own.load_state_dict(fitted.state_dict())


def _steps(sample: Sample, target: QNetwork) -> _Steps:
    if (sequences := sample.sequences) is None:
        outputs = target.outputs(target.inputs(sample.next_observations))
    else:
        features = target.remembering(target.inputs(sequences.observations), sequences)
        outputs = target.from_features(features[sequences.after])
    q_values = only_legal(target.mean_of_heads(target.q_values_of(outputs)), sample.next_illegal)
    values = target.branches.best_values(q_values)
    if isinstance(target.value_scale, ValueRange):
        values = pick(target.mean_of_heads(target.head.for_backup(outputs)), q_values.argmax(dim=1, keepdim=True))
    columns = sample.rewards.flatten(), (sample.discounts * (1 - sample.dones)).flatten(), values
    return _Steps._make(column.numpy(force=True).astype(np.float64) for column in columns)


def _stored_rewards(buffer: ReplayBuffer) -> _StoredRewards | None:
    """Return None for a user's buffer, which may give other rewards than it stores."""
    if type(buffer) is not CompressedReplayBuffer:
        return None
    rewards = buffer.rewards[: buffer.size()].ravel()
    if (shown := buffer.demonstrations) is not None:
        rewards = np.concatenate([rewards, shown.rewards[: shown.size()].ravel()])
    sizes = np.abs(rewards)
    place = sizes.argmax()
    largest, sizes[place] = sizes[place], 0
    extremes = np.array([rewards.min(), rewards.max(), largest, sizes.max()], np.float64)
    low, high, largest, second = buffer.shaping(extremes)
    return _StoredRewards(low, high, buffer.n_steps * largest, buffer.n_steps * second)


def _forget_rewards_that_left(scale: ValueScale, stored: _StoredRewards) -> None:
    """Start afresh once the rewards that set the units have left the replay.

    The outputs are then read in the new units. To keep the Q-values would take weights too large ever to unlearn.
    """
    if scale.reward_deviation > _STALE_FACTOR * stored.largest_sum > 0:
        scale.forget()


def _without_lone_reward(steps: _Steps, scale: ValueScale, stored: _StoredRewards) -> _Steps:
    """Leave out a huge reward until it has recurred. Until then, `max_grad_norm` bounds its pull."""
    is_lone = stored.largest_sum > _LONE_FACTOR * stored.usual_sum > 0
    if not is_lone or scale.reward_deviation > stored.usual_sum:
        return steps
    is_usual = abs(steps.rewards) <= 2 * stored.usual_sum
    return _Steps._make(column[is_usual] for column in steps)


def _fit_values(scale: ValueScale, steps: _Steps, stored: _StoredRewards | None, holds_deviation: bool) -> None:
    rewards, discounts, following = steps
    if not len(rewards) or not np.isfinite(following).all():  # a divergence is reported where the loss is read
        return
    extremes = (0.0, 0.0) if stored is None else (stored.low, stored.high)
    if isinstance(scale, ValueRange) and scale.is_fitted:
        scale.widen(rewards, discounts, following)
    elif isinstance(scale, ValueRange):
        scale.begin(rewards)
    elif scale.is_fitted:
        scale.follow(rewards, rewards + discounts * following, extremes, holds_deviation)
    else:
        scale.start(rewards, discounts, extremes)
