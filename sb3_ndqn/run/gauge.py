"""The Gauge: what a run's own steps show of its problem, for "auto" to set the horizon and ε by."""

from typing import NamedTuple, Self

import numpy as np
import torch as th
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_ndqn.aliases import StateDict
from sb3_ndqn.networks.inputs import InputLayer
from sb3_ndqn.replay.buffer import CompressedReplayBuffer
from sb3_ndqn.spaces.observations import by_key

_STEPS_READ = 4096
_WIDEST = 64  # inputs. More would seem to be correlated by chance.
_PAIRS_PER_INPUT = 60
_LAGS = 1, 2, 3, 4, 6, 8, 12, 16
_FADED = 0.4  # a correlation
_PRIZE = 5  # standard deviations above the mean reward
_FEWEST_GAMES = 4
_LOOKS_TO_LAST_LONGER = 3  # than random play, which may lose every game at the same step
_LONG_GAME = 33  # steps, of which an ε of 0.03 makes one random


class Findings(NamedTuple):
    memory: int | None = None  # the steps after which an observation says little of a later one, if that is known
    time_limit: int | None = None  # the steps after which every game is cut off
    is_fragile: bool | None = None  # whether long games with a reward at most steps can be lost, once that is known


class Games(NamedTuple):
    """The games that a replay holds whole, with an entry for each."""

    envs: np.ndarray
    lengths: np.ndarray
    are_truncated: np.ndarray

    @classmethod
    def of(cls, buffer: CompressedReplayBuffer) -> Self:
        rows = _newest_rows(buffer, buffer.size())
        envs, steps = np.nonzero(buffer.table["ends"][rows].T)
        is_first = np.diff(envs, prepend=-1) != 0
        lengths = np.where(is_first, steps + 1, np.diff(steps, prepend=0))
        has_lost_start = is_first & buffer.full
        is_whole = (buffer.dones[rows[steps], envs] > 0) & ~has_lost_start
        return cls(envs[is_whole], lengths[is_whole], buffer.timeouts[rows[steps], envs][is_whole] > 0)

    @property
    def common_length(self) -> int | None:
        return int(self.lengths[0]) if len(np.unique(self.lengths)) == 1 else None


class Gauge:
    """Looks at the replay, from the end of the warm-up on. It draws no random number."""

    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self.findings = Findings()
        self.next_look = 0

    def look(self, step: int, buffer: ReplayBuffer, inputs: InputLayer | None, interval: int) -> Findings:
        self.next_look = step + interval
        if type(buffer) is not CompressedReplayBuffer:
            return self.findings
        games = Games.of(buffer)
        found = Findings(is_fragile=self._is_fragile(games, buffer, step > _LOOKS_TO_LAST_LONGER * interval))
        # Where a game can be lost or a rare prize won, looking further pays, however short the memory.
        if games.common_length and _are_steady(buffer.rewards):
            if inputs is not None and inputs.flat_width <= _WIDEST:
                found = found._replace(memory=_memory_in(buffer, inputs) or self.findings.memory)
            if games.are_truncated.all() and not found.is_fragile:
                found = found._replace(time_limit=games.common_length)
        self.findings = found
        return found

    def state_dict(self) -> StateDict:
        return {"findings": list(self.findings), "next_look": self.next_look}

    def load_state_dict(self, state: StateDict) -> None:
        self.findings = Findings(*state["findings"])
        self.next_look = state["next_look"]

    def _is_fragile(self, games: Games, buffer: CompressedReplayBuffer, has_had_time: bool) -> bool | None:
        """The first games decide, as better play hides the danger."""
        if has_had_time and games.common_length and not games.are_truncated.any():
            return False  # these games end by the calendar
        if self.findings.is_fragile is not None:
            return self.findings.is_fragile
        if len(games.lengths) < _FEWEST_GAMES or len(np.unique(games.envs)) < buffer.n_envs:
            return None  # only the shortest have ended yet
        pay_often = np.count_nonzero(buffer.rewards) > buffer.rewards.size / 2
        return bool(pay_often and games.lengths.mean() >= _LONG_GAME and games.are_truncated.mean() < 1 / 2)


def _newest_rows(buffer: CompressedReplayBuffer, count: int) -> np.ndarray:
    return (buffer.pos - count + np.arange(count)) % buffer.buffer_size


def _are_steady(rewards: np.ndarray) -> bool:
    """Tell whether rewards vary, and none stands far above the rest."""
    return bool(rewards.max() < rewards.mean(dtype=np.float64) + _PRIZE * rewards.std(dtype=np.float64))


@th.no_grad()
def _memory_in(buffer: CompressedReplayBuffer, inputs: InputLayer) -> int | None:
    count = min(buffer.size(), max(_STEPS_READ // buffer.n_envs, 2 * _LAGS[-1]))
    rows = _newest_rows(buffer, count)
    cell_rows, envs = rows.repeat(buffer.n_envs), np.tile(np.arange(buffer.n_envs), count)
    obs, _ = buffer.read(cell_rows, cell_rows, envs, planar=False)
    parts = by_key(inputs(buffer.to_device(obs))).values()
    numbers = th.cat([part.reshape(len(envs), -1) for part in parts], dim=1).numpy(force=True)
    return memory_of(numbers.reshape(count, buffer.n_envs, -1).astype(np.float64), buffer.table["ends"][rows])


def memory_of(observations: np.ndarray, ends: np.ndarray) -> int | None:
    """Return the first lag at which no mix of an observation's numbers predicts any mix of a later one's.

    An action can matter only for as long as the state remembers it.

    :param observations: [steps, envs, numbers], in the order of time
    :param ends: [steps, envs], whether an episode ended with that step
    """
    episodes = ends.cumsum(axis=0) - ends
    observations = _ranks(observations)  # or one game that ran away would outweigh all others
    for lag in _LAGS:
        are_joined = episodes[lag:] == episodes[:-lag]
        if are_joined.sum() < _PAIRS_PER_INPUT * observations.shape[2]:
            break
        earlier, later = (_directions(each[are_joined]) for each in (observations[:-lag], observations[lag:]))
        if not (earlier.size and later.size):
            break
        if np.linalg.norm(earlier.T @ later, 2) < _FADED:  # their largest canonical correlation
            return lag
    return None


def _ranks(observations: np.ndarray) -> np.ndarray:
    """Replace each number by the count of smaller ones in its column."""
    columns = observations.reshape(-1, observations.shape[2]).T
    return np.stack([np.sort(column).searchsorted(column) for column in columns], axis=1).reshape(observations.shape)


def _directions(rows: np.ndarray) -> np.ndarray:
    """Return an orthonormal basis of the ways in which the columns vary."""
    varying = rows[:, np.ptp(rows, axis=0) > 0]
    if not varying.size:
        return varying
    basis, sizes, _ = np.linalg.svd((varying - varying.mean(axis=0)) / varying.std(axis=0), full_matrices=False)
    return basis[:, sizes > 1e-4 * sizes[0]]
