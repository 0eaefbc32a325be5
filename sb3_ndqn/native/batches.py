"""From the replay to the batches that the fused step takes."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from sb3_ndqn.native.network import CompiledNetwork
from sb3_ndqn.native.records import FusedBatch
from sb3_ndqn.native.team import kernels
from sb3_ndqn.replay.replay import OwnReplay, Replay
from sb3_ndqn.transition import Cells, Sample

_NO_WEIGHTS, _NO_MASKS, _NO_FLAGS = np.zeros(0, np.float32), np.zeros((0, 0), bool), np.zeros(0, bool)


class Drawn(NamedTuple):
    batch: FusedBatch | None  # None if a user's buffer gave something that the kernels cannot take
    cells: Cells | None
    as_sample: Callable[[], Sample]  # the same transitions, for torch


def draw(replay: Replay, count: int, network: CompiledNetwork) -> Drawn:
    if type(replay) is OwnReplay and replay.is_plain:
        return _draw_plain(replay, count, network)
    sample = replay.draw(count, planar=True)
    return Drawn(from_sample(sample, count, network), sample.cells, lambda: sample)


def _draw_plain(replay: OwnReplay, count: int, network: CompiledNetwork) -> Drawn:
    """Build the returns in a kernel, as NumPy would take longer over these few numbers than the update does."""
    buffer, whole, reals = replay.buffer, np.empty((4, count), np.int64), np.empty((2, count), np.float32)
    cells, (scale, clip) = buffer.choose(count), buffer.shaping
    newest, limit = (buffer.pos - 1) % buffer.buffer_size, math.inf if clip is None else float(clip)
    rule = newest, replay.first_action, int(buffer.n_steps), float(buffer.gamma), float(scale), limit
    kernels("returns").build_returns(cells, *buffer.columns(), rule, whole, reals)
    obs, next_obs = buffer.read(whole[0], whole[1], whole[2], planar=True)
    weights = _NO_WEIGHTS if (given := buffer.sampler.weights(cells)) is None else np.array(given, np.float32).ravel()
    batch = _batch(network, obs, next_obs, whole[3], reals[0], reals[1], weights, _NO_MASKS, _NO_MASKS, _NO_FLAGS)
    return Drawn(batch, replay.place_of(cells), partial(replay.sample_at, cells))


def from_sample(sample: Sample, count: int, network: CompiledNetwork) -> FusedBatch | None:
    actions = np.array(sample.actions.numpy(force=True), np.int64).ravel()
    columns = sample.rewards, sample.discounts, sample.dones
    rewards, discounts, dones = (np.array(column.numpy(force=True), np.float32).ravel() for column in columns)
    weights = _NO_WEIGHTS if sample.weights is None else sample.weights.numpy().ravel()
    masks = (_NO_MASKS if each is None else each.numpy() for each in (sample.next_illegal, sample.illegal))
    demonstrated = _NO_FLAGS if sample.demonstrated is None else sample.demonstrated.numpy()
    if not len(rewards) == len(discounts) == len(dones) == len(actions) == count:
        return None
    obs, next_obs = sample.observations, sample.next_observations
    return _batch(network, obs, next_obs, actions, rewards, discounts * (1 - dones), weights, *masks, demonstrated)


def _batch(
    network: CompiledNetwork, obs: object, next_obs: object, actions: np.ndarray, *rest: np.ndarray
) -> FusedBatch | None:
    """Check the sizes and the actions, as the kernels check no index."""
    rows, next_rows, count = network.rows(obs), network.rows(next_obs), len(actions)
    if rows is None or next_rows is None or not len(rows) == len(next_rows) == count:
        return None
    batch = FusedBatch._make((rows, next_rows, actions, *rest, np.empty(count, np.float32), np.zeros(3)))
    is_legal = not np.count_nonzero(actions.view(np.uint64) >= network.actions)
    return batch if is_legal and len(batch.weights) in (0, count, count * network.heads) else None
