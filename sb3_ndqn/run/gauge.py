"""The Gauge: what a run's own steps show of its problem, for "auto" to set the horizon by."""

from typing import NamedTuple, cast

import numpy as np
import torch as th
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_ndqn.aliases import StateDict
from sb3_ndqn.networks.inputs import InputLayer
from sb3_ndqn.replay.buffer import CompressedReplayBuffer
from sb3_ndqn.run.progress import Progress
from sb3_ndqn.spaces.observations import by_key

_STEPS_READ = 4096
_WIDEST = 64  # inputs. More would seem to be correlated by chance.
_PAIRS_PER_INPUT = 60
_LAGS = 1, 2, 3, 4, 6, 8, 12, 16
_FADED = 0.4  # a correlation
_PRIZE = 5  # standard deviations above the mean reward


class Findings(NamedTuple):
    memory: int | None = None  # the steps after which an observation says little of a later one, if that is known


class Gauge:
    """Looks at the newest steps, from the end of the warm-up on. It draws no random number."""

    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self.findings = Findings()
        self.next_look = 0

    def look(self, progress: Progress, buffer: ReplayBuffer, inputs: InputLayer | None, interval: int) -> Findings:
        self.next_look = progress.steps + interval
        has_ends = len({game["l"] for game in progress.games or ()}) != 1  # other than a limit, as far as is known
        # Where a game can be lost or a rare prize won, looking further pays, however short the memory.
        is_readable = type(buffer) is CompressedReplayBuffer and inputs is not None and inputs.flat_width <= _WIDEST
        memory = None
        if is_readable and not has_ends and _are_steady(buffer.rewards):
            memory = _memory_in(cast(CompressedReplayBuffer, buffer), cast(InputLayer, inputs)) or self.findings.memory
        self.findings = Findings(memory)
        return self.findings

    def state_dict(self) -> StateDict:
        return {"findings": list(self.findings), "next_look": self.next_look}

    def load_state_dict(self, state: StateDict) -> None:
        self.findings = Findings(*state["findings"])
        self.next_look = state["next_look"]


def _are_steady(rewards: np.ndarray) -> bool:
    """Tell whether rewards vary, and none stands far above the rest."""
    return bool(rewards.max() < rewards.mean(dtype=np.float64) + _PRIZE * rewards.std(dtype=np.float64))


@th.no_grad()
def _memory_in(buffer: CompressedReplayBuffer, inputs: InputLayer) -> int | None:
    count = min(buffer.size(), max(_STEPS_READ // buffer.n_envs, 2 * _LAGS[-1]))
    rows = (buffer.pos - count + np.arange(count)) % buffer.buffer_size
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
