"""Batches made of runs of consecutive steps, for a recurrent network: "Recurrent Experience Replay" (R2D2, 2019)."""

from typing import NamedTuple

import numpy as np

from sb3_ndqn.config.kinds import Recurrent
from sb3_ndqn.devices import upload
from sb3_ndqn.replay.replay import OwnReplay, Replay, Returns
from sb3_ndqn.spaces.observations import by_key, from_keys
from sb3_ndqn.transition import Cells, Sample, Sequences

STATE_NOTE = "states"
_SHARE_OF_LARGEST = 0.9  # of a sequence's errors, in its priority. The rest is their mean.


class Layout(NamedTuple):
    """Stretches of the ring, cut into runs where an episode ends. A run's observations end with where it led."""

    first: np.ndarray  # [runs], the step of the stretches, laid end to end, with which each begins
    steps: np.ndarray  # [N], the step that each observation belongs to
    is_next: np.ndarray  # [N], whether it is that step's next observation
    places: np.ndarray  # [N], in a table of [longest, runs]
    now: np.ndarray  # [B], the observation of each step that is learnt from
    after: np.ndarray  # [B], the one n steps later, or the last of its run
    longest: int


def lay_out(ends: np.ndarray, learnt: slice, n_steps: int) -> Layout:
    """`ends` is [stretches, steps]. The steps before `learnt` only warm up the state, and those after give targets."""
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
    return Layout(first, steps, is_next, times * len(first) + runs, now, after, int(lengths.max()) + 1)


class SequenceReplay:
    """A batch of `count` steps is `count / length` sequences, rounded up. One runs on into the next episode."""

    draws_alike = False

    def __init__(self, steps: OwnReplay, settings: Recurrent) -> None:
        self.buffer, self._steps = steps.buffer, steps
        self.add, self.end_episodes, self.keep_masks = steps.add, steps.end_episodes, steps.keep_masks
        self._length, self._burn_in = settings["length"], settings["burn_in"]

    def follow(self, returns: Returns, progress: float) -> None:
        self._steps.follow(returns, progress)

    def draw(self, count: int, planar: bool = False) -> Sample:
        buffer, learnt = self.buffer, slice(self._burn_in, self._burn_in + self._length)
        starts = buffer.choose(-(-count // self._length))
        start_rows, envs = np.divmod(starts[:, None], buffer.n_envs)
        rows = (start_rows + np.arange(-self._burn_in, self._length + buffer.n_steps - 1)) % buffer.size()
        cells = rows * buffer.n_envs + envs
        layout = lay_out(buffer.stops(rows, envs), learnt, buffer.n_steps)
        sample = self._steps.sample_at(cells[:, learnt].ravel())
        if (weights := buffer.sampler.weights(starts)) is not None:
            column = np.asarray(weights, np.float32).repeat(self._length)[:, None]
            sample = sample._replace(weights=upload(column, buffer.device))
        return sample._replace(sequences=self._sequences(cells.ravel(), layout))

    def reprioritise(self, cells: Cells, errors: np.ndarray) -> None:
        """Each step takes the priority of the sequence that it was last in, and may begin the next."""
        by_sequence = errors.reshape(-1, self._length)
        mix = _SHARE_OF_LARGEST * by_sequence.max(axis=1) + (1 - _SHARE_OF_LARGEST) * by_sequence.mean(axis=1)
        self._steps.reprioritise(cells, mix.repeat(self._length))

    def _sequences(self, cells: np.ndarray, layout: Layout) -> Sequences:
        buffer = self.buffer
        rows, envs = np.divmod(cells[layout.steps], buffer.n_envs)
        obs, next_obs = map(by_key, self._steps.observations_at(rows, envs))
        for key, part in obs.items():
            part[layout.is_next] = next_obs[key][layout.is_next]
        states = buffer.note(STATE_NOTE, cells[layout.first]).astype(np.float32)
        arrays = (upload(each, buffer.device) for each in (states, layout.places, layout.now, layout.after))
        observations = from_keys({key: upload(part, buffer.device) for key, part in obs.items()})
        return Sequences(observations, layout.longest, *arrays)


def in_sequences(steps: Replay, settings: Recurrent) -> SequenceReplay:
    if type(steps) is not OwnReplay:
        raise ValueError(
            "recurrent draws sequences from NDQN's own replay, and so works neither with demonstrations nor with a "
            "buffer that has its own sample. Drop one of them."
        )
    return SequenceReplay(steps, settings)
