"""Batches made of runs of consecutive steps, for a recurrent network: "Recurrent Experience Replay" (R2D2, 2019)."""

from typing import Any, NamedTuple, cast

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ndqn.config.options import Config
from sb3_ndqn.replay.buffer import CompressedReplayBuffer
from sb3_ndqn.replay.replay import OwnReplay
from sb3_ndqn.spaces.actions import Actions
from sb3_ndqn.spaces.observations import by_key
from sb3_ndqn.transition import Cells, Sample, Sequences

_SHARE_OF_LARGEST = 0.9  # of a sequence's errors, in its priority. The rest is their mean.


class Runs(NamedTuple):
    """Stretches of the ring, cut into runs where an episode ends. A run's observations end with where it led."""

    first: np.ndarray  # [runs], the step of the stretches, laid end to end, with which each begins
    steps: np.ndarray  # [N], the step that each observation belongs to
    is_next: np.ndarray  # [N], whether it is that step's next observation
    places: np.ndarray  # [N], in a table of [longest, runs]
    now: np.ndarray  # [B], the observation of each step that is learnt from
    after: np.ndarray  # [B], the one n steps later, or the last of its run
    longest: int


class Chosen(NamedTuple):
    """A batch of sequences, before its returns are built."""

    cells: np.ndarray  # [B], of the steps that are learnt from
    weights: np.ndarray | None  # [B]
    sequences: Sequences  # with arrays in place of tensors


def cut_into_runs(ends: np.ndarray, learnt: slice, n_steps: int) -> Runs:
    """Cut at `ends` [stretches, steps]. Steps before `learnt` only warm up the state, and later ones give targets."""
    ends, is_learnt = ends.copy(), np.zeros(ends.shape, bool)
    ends[:, -1], is_learnt[:, learnt] = True, True
    last = np.flatnonzero(ends)
    first = np.concatenate([[0], last[:-1] + 1])
    is_needed = np.logical_or.reduceat(is_learnt.ravel(), first)
    first, lengths = first[is_needed], (last - first + 1)[is_needed]
    runs = np.repeat(np.arange(len(first)), lengths + 1)
    times = np.arange(len(runs)) - (np.cumsum(lengths + 1) - lengths - 1)[runs]
    is_next = times == lengths[runs]
    steps = first[runs] + times - is_next
    now = np.flatnonzero(is_learnt.ravel()[steps] & ~is_next)
    after = now + np.minimum(n_steps, (lengths[runs] - times)[now])
    return Runs(first, steps, is_next, times * len(first) + runs, now, after, int(lengths.max()) + 1)


class SequenceReplay(OwnReplay):
    """Draws a batch of `count` steps as `count / length` sequences, rounded up. One runs on into the next episode."""

    draws_alike = is_plain = False

    def __init__(self, buffer: ReplayBuffer, config: Config, actions: Actions, normalizer: VecNormalize | None) -> None:
        _require_steps(buffer)
        super().__init__(buffer, config, actions, normalizer)
        self._length, self._burn_in = config.recurrent["length"], config.recurrent["burn_in"]  # type: ignore[index]

    @property
    def has_plain_returns(self) -> bool:
        """Whether the stored steps are all that a sample's rewards and discounts need, and it has no masks."""
        return not self.normalizer and self.buffer.notes.keys() == {"states"}

    def draw(self, count: int, planar: bool = False) -> Sample:
        return self.sample_of(self.choose(count, planar))

    def choose(self, count: int, planar: bool) -> Chosen:
        buffer, learnt = self.buffer, slice(self._burn_in, self._burn_in + self._length)
        _require_steps(buffer)
        starts = buffer.choose(-(-count // self._length))
        start_rows, envs = np.divmod(starts[:, None], buffer.n_envs)
        rows = (start_rows + np.arange(-self._burn_in, self._length + buffer.n_steps - 1)) % buffer.size()
        cells = rows * buffer.n_envs + envs
        runs = cut_into_runs(buffer.table["ends"][rows, envs] | (rows == buffer.newest_row), learnt, buffer.n_steps)
        if (weights := buffer.sampler.weights(starts)) is not None:
            weights = np.asarray(weights, np.float32).repeat(self._length)
        return Chosen(cells[:, learnt].ravel(), weights, self._sequences(cells.ravel(), runs, planar))

    def sample_of(self, chosen: Chosen) -> Sample:
        sample, to_device = self.sample_at(chosen.cells), self.buffer.to_device
        if chosen.weights is not None:
            sample = sample._replace(weights=to_device(chosen.weights[:, None]))
        observations, longest, *arrays = cast(Any, chosen.sequences)
        return sample._replace(sequences=Sequences(to_device(observations), longest, *map(to_device, arrays)))

    def reprioritise(self, cells: Cells, errors: np.ndarray) -> None:
        """Each step takes the priority of the sequence that it was last in, and may begin the next."""
        by_sequence = errors.reshape(-1, self._length)
        mix = _SHARE_OF_LARGEST * by_sequence.max(axis=1) + (1 - _SHARE_OF_LARGEST) * by_sequence.mean(axis=1)
        super().reprioritise(cells, mix.repeat(self._length))

    def _sequences(self, cells: np.ndarray, runs: Runs, planar: bool) -> Sequences:
        buffer = self.buffer
        rows, envs = np.divmod(cells[runs.steps], buffer.n_envs)
        obs, next_obs = buffer.read(rows, rows, envs, planar, self.normalizer)
        for key, part in by_key(obs).items():
            part[runs.is_next] = by_key(next_obs)[key][runs.is_next]
        states = buffer.table.at("states", *np.divmod(cells[runs.first], buffer.n_envs)).astype(np.float32)
        return Sequences._make((obs, runs.longest, states, runs.places, runs.now, runs.after))


def _require_steps(buffer: ReplayBuffer) -> None:
    if not isinstance(buffer, CompressedReplayBuffer) or buffer.demonstrations is not None or buffer.is_resampled:
        raise ValueError(
            "recurrent draws sequences from NDQN's own replay, and so works neither with demonstrations nor with a "
            "buffer that has its own sample. Drop one of them."
        )
