"""From the replay to the batches that the kernels take."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch as th
from stable_baselines3.common.type_aliases import PyTorchObs

from sb3_ndqn.learning.augment import draw_offsets
from sb3_ndqn.native.inputs import flat_rows
from sb3_ndqn.native.network import kernels
from sb3_ndqn.native.plan import Plan
from sb3_ndqn.native.records import Batch
from sb3_ndqn.replay.replay import OwnReplay, Replay
from sb3_ndqn.spaces.images import channels_last
from sb3_ndqn.spaces.observations import Observation
from sb3_ndqn.transition import Cells, Sample

_NO_WEIGHTS, _NO_MASKS, _NO_FLAGS = np.zeros(0, np.float32), np.zeros((0, 0), bool), np.zeros(0, bool)


class Drawn(NamedTuple):
    batch: Batch | None  # None if a user's buffer gave something that the kernels cannot take
    cells: Cells | None
    for_torch: Callable[[], Sample]  # the same transitions


def draw(replay: Replay, count: int, plan: Plan) -> Drawn:
    if type(replay) is OwnReplay and replay.is_plain:
        return _draw_plain(replay, count, plan)
    sample = replay.draw(count, planar=True)
    return Drawn(_from_sample(sample, count, plan), sample.cells, partial(_interleaved, sample))


def with_shifts(batch: Batch, plan: Plan, limit: int, rng: np.random.Generator) -> Batch:
    """What `augment` does in torch, given a generator in the same state."""
    shifted = []
    for rows in (batch.obs, batch.next_obs):
        images, offsets = rows.reshape(-1, *plan.inputs.image_shape), draw_offsets(len(rows), limit, rng)
        shifted.append(np.empty_like(rows))
        kernels("pixels").shift(images, offsets, shifted[-1].reshape(images.shape))
    return batch._replace(obs=shifted[0], next_obs=shifted[1])


def _draw_plain(replay: OwnReplay, count: int, plan: Plan) -> Drawn:
    """NumPy and torch would take several times as long over these few numbers as the update does."""
    buffer, whole, reals = replay.buffer, np.empty((4, count), np.int64), np.empty((2, count), np.float32)
    cells, (scale, clip) = buffer.choose(count), buffer.shaping
    newest, limit = (buffer.pos - 1) % buffer.buffer_size, math.inf if clip is None else float(clip)
    rule = newest, replay.first_action, int(buffer.n_steps), float(buffer.gamma), float(scale), limit
    kernels("returns").build_returns(cells, *buffer.columns(), rule, whole, reals)
    obs, next_obs = buffer.read(whole[0], whole[1], whole[2], planar=True)
    weights = _NO_WEIGHTS if (given := buffer.sampler.weights(cells)) is None else np.array(given, np.float32).ravel()
    batch = _batch(plan, obs, next_obs, whole[3], reals[0], reals[1], weights, _NO_MASKS, _NO_MASKS, _NO_FLAGS)
    return Drawn(batch, replay.place_of(cells), partial(replay.sample_at, cells))


def _from_sample(sample: Sample, count: int, plan: Plan) -> Batch | None:
    actions = np.array(sample.actions.numpy(force=True), np.int64).ravel()
    rewards, discounts, dones = (
        np.array(tensor.numpy(force=True), np.float32).ravel()
        for tensor in (sample.rewards, sample.discounts, sample.dones)
    )
    weights = _NO_WEIGHTS if sample.weights is None else sample.weights.numpy().ravel()
    masks = (_NO_MASKS if each is None else each.numpy() for each in (sample.next_illegal, sample.illegal))
    demonstrated = _NO_FLAGS if sample.demonstrated is None else sample.demonstrated.numpy()
    if not len(rewards) == len(discounts) == len(dones) == len(actions) == count:
        return None
    obs, next_obs = _arrays(sample.observations), _arrays(sample.next_observations)
    return _batch(plan, obs, next_obs, actions, rewards, discounts * (1 - dones), weights, *masks, demonstrated)


def _batch(plan: Plan, obs: Observation, next_obs: Observation, actions: np.ndarray, *rest: np.ndarray) -> Batch | None:
    """The kernels check no index, so sizes and actions are checked here."""
    rows, next_rows, count = flat_rows(plan, obs), flat_rows(plan, next_obs), len(actions)
    if rows is None or next_rows is None or not len(rows) == len(next_rows) == count:
        return None
    batch = Batch._make((rows, next_rows, actions, *rest, np.empty(count, np.float32), np.zeros(3)))
    is_legal = not np.count_nonzero(actions.view(np.uint64) >= plan.actions)
    return batch if is_legal and len(batch.weights) in (0, count) else None


def _arrays(obs: PyTorchObs) -> Observation:
    if isinstance(obs, dict):
        return {key: part.numpy(force=True) for key, part in obs.items()}
    return obs.numpy(force=True)


def _interleaved(sample: Sample) -> Sample:
    """With images in the layout that the replay gives torch."""
    obs, next_obs = (
        th.from_numpy(channels_last(each.numpy())) if isinstance(each, th.Tensor) and each.ndim == 4 else each
        for each in (sample.observations, sample.next_observations)
    )
    return sample._replace(observations=obs, next_observations=next_obs)
