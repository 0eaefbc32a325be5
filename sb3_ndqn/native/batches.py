"""From the replay to the batches that the fused step takes."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from sb3_ndqn.native.network import CompiledNetwork
from sb3_ndqn.native.records import FusedBatch
from sb3_ndqn.native.sum_tree import CompiledSumTree
from sb3_ndqn.native.team import kernels
from sb3_ndqn.networks.scales import INPUT_LIMIT
from sb3_ndqn.replay.buffer import CompressedReplayBuffer
from sb3_ndqn.replay.replay import OwnReplay, Replay
from sb3_ndqn.replay.samplers import PrioritizedSampler
from sb3_ndqn.replay.sequences import SequenceReplay
from sb3_ndqn.transition import Cells, Sample, Sequences

_NO_WEIGHTS, _NO_MASKS, _NO_FLAGS = np.zeros(0, np.float32), np.zeros((0, 0), bool), np.zeros(0, bool)
_NO_UNITS = np.zeros(0, np.float32), np.zeros(0, np.float32)


class Drawn(NamedTuple):
    batch: FusedBatch | None  # None if a user's buffer gave something that the kernels cannot take
    cells: Cells | None
    as_sample: Callable[[], Sample]  # the same transitions, for torch


def compile_sampler(replay: Replay) -> None:
    """Put our own buffer's priorities on the kernels. What is drawn stays the same."""
    if type(buffer := replay.buffer) is CompressedReplayBuffer and type(buffer.sampler) is PrioritizedSampler:
        buffer.sampler.use_tree(CompiledSumTree)


def draw(replay: Replay, count: int, network: CompiledNetwork) -> Drawn:
    if type(replay) is OwnReplay and replay.is_plain and not replay.actions.index_shape:
        return _draw_plain(replay, count, network)
    sample = replay.draw(count, planar=True)
    return Drawn(_from_sample(sample, count, network), sample.cells, lambda: sample)


def draw_sequences(replay: SequenceReplay, count: int, network: CompiledNetwork) -> tuple[Drawn, Sequences]:
    """Draw for a recurrent network. It reads the sequences, so the batch may have no observations of its own."""
    chosen = replay.choose(count, planar=True)
    as_sample, count = partial(replay.sample_of, chosen), len(chosen.cells)
    if replay.has_plain_returns and not replay.actions.index_shape:
        whole, reals = _build_returns(replay, chosen.cells)
        blank, weights = _blank_batch(count, 0), _NO_WEIGHTS if chosen.weights is None else chosen.weights
        batch = _checked(
            blank._replace(actions=whole[3], rewards=reals[0], discounts=reals[1], weights=weights), network
        )
    else:
        batch = _from_sample(as_sample(), count, network)
    return Drawn(batch, replay.place_of(chosen.cells), as_sample), chosen.sequences


class FlatBatches:
    """Draws from a replay of rows of floats with one kernel. Each batch overwrites the one before."""

    def __init__(self) -> None:
        self._batch = _blank_batch(0, 0)

    def draw(self, replay: Replay, count: int, network: CompiledNetwork) -> tuple[FusedBatch, Cells | None] | None:
        """Return None if the replay or the network needs the general `draw`."""
        if type(replay) is not OwnReplay or not network.rows.are_floats or not replay.is_plain:
            return None
        if replay.actions.index_shape or (memory := replay.buffer.flat_memory()) is None:
            return None
        if self._batch.obs.shape != (count, network.rows.width):
            self._batch = _blank_batch(count, network.rows.width)
        batch, cells = self._batch, replay.buffer.choose(count)
        rules = _return_rule(replay), network.actions, *(network.rows.units or _NO_UNITS), float(INPUT_LIMIT)
        if not kernels("flat_replay").fill_batch(*memory, cells, *rules, *batch[:5]):
            return None
        if (weights := replay.buffer.sampler.weights(cells)) is not None:
            if not len(batch.weights):
                batch = self._batch = batch._replace(weights=np.empty(count, np.float32))
            batch.weights[:] = np.ravel(weights)
        elif len(batch.weights):
            batch.weights.fill(1)
        batch.totals.fill(0)
        return batch, replay.place_of(cells)


def _blank_batch(count: int, width: int) -> FusedBatch:
    obs, next_obs = np.empty((2, count, width), np.float32)
    rewards, discounts, priorities = np.empty((3, count), np.float32)
    extras = _NO_WEIGHTS, _NO_MASKS, _NO_MASKS, _NO_FLAGS
    return FusedBatch(obs, next_obs, np.empty(count, np.int64), rewards, discounts, *extras, priorities, np.zeros(3))


def _return_rule(replay: OwnReplay) -> tuple[int, int, int, float, float, float]:
    buffer, (scale, clip) = replay.buffer, replay.buffer.shaping
    limit = math.inf if clip is None else float(clip)
    return buffer.newest_row, replay.actions.first, int(buffer.n_steps), float(buffer.gamma), float(scale), limit


def _build_returns(replay: OwnReplay, cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Use a kernel, as NumPy would take longer over these few numbers than the update does."""
    whole, reals = np.empty((4, len(cells)), np.int64), np.empty((2, len(cells)), np.float32)
    kernels("returns").build_returns(cells, *replay.buffer.columns(), _return_rule(replay), whole, reals)
    return whole, reals


def _draw_plain(replay: OwnReplay, count: int, network: CompiledNetwork) -> Drawn:
    buffer = replay.buffer
    cells = buffer.choose(count)
    whole, reals = _build_returns(replay, cells)
    obs, next_obs = buffer.read(whole[0], whole[1], whole[2], planar=True)
    weights = _NO_WEIGHTS if (given := buffer.sampler.weights(cells)) is None else np.array(given, np.float32).ravel()
    batch = _batch(network, obs, next_obs, whole[3], reals[0], reals[1], weights, _NO_MASKS, _NO_MASKS, _NO_FLAGS)
    return Drawn(batch, replay.place_of(cells), partial(replay.sample_at, cells))


def _from_sample(sample: Sample, count: int, network: CompiledNetwork) -> FusedBatch | None:
    choices, sizes = np.array(sample.actions.numpy(force=True), np.int64), network.network.branches.sizes
    actions = choices.ravel() if sizes is None else np.zeros(len(choices), np.int64)
    columns = sample.rewards, sample.discounts, sample.dones
    rewards, discounts, dones = (np.array(column.numpy(force=True), np.float32).ravel() for column in columns)
    weights = _NO_WEIGHTS if sample.weights is None else sample.weights.numpy().ravel()
    masks = (_NO_MASKS if each is None else each.numpy() for each in (sample.next_illegal, sample.illegal))
    demonstrated = _NO_FLAGS if sample.demonstrated is None else sample.demonstrated.numpy()
    if not len(rewards) == len(discounts) == len(dones) == len(actions) == count:
        return None
    obs, next_obs = sample.observations, sample.next_observations
    batch = _batch(network, obs, next_obs, actions, rewards, discounts * (1 - dones), weights, *masks, demonstrated)
    return batch if batch is None or sizes is None else _with_branches(batch, choices, sizes)


def _with_branches(batch: FusedBatch, choices: np.ndarray, sizes: list[int]) -> FusedBatch | None:
    """Check the choices, as the kernels check no index. Demonstrations need a penalty that they lack for branches."""
    fits = choices.shape[1:] == (len(sizes),) and ((choices >= 0) & (choices < sizes)).all()
    return (
        batch._replace(choices=choices, bounds=np.cumsum([0, *sizes])) if fits and not len(batch.demonstrated) else None
    )


def _batch(
    network: CompiledNetwork, obs: object, next_obs: object, actions: np.ndarray, *rest: np.ndarray
) -> FusedBatch | None:
    rows, next_rows, count = network.rows(obs), network.rows(next_obs), len(actions)
    if rows is None or next_rows is None or not len(rows) == len(next_rows) == count:
        return None
    batch = FusedBatch(*(rows, next_rows, actions, *rest, np.empty(count, np.float32), np.zeros(3)))
    return _checked(batch, network)


def _checked(batch: FusedBatch, network: CompiledNetwork) -> FusedBatch | None:
    """Check the actions and the weights, as the kernels check no index."""
    count, is_legal = len(batch.actions), not np.count_nonzero(batch.actions.view(np.uint64) >= network.actions)
    return batch if is_legal and len(batch.weights) in (0, count, count * network.heads) else None
