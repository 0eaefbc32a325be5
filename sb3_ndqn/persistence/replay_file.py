"""Replay files: ours, and the pickles that SB3 writes."""

import pickle
from typing import IO, Any

import numpy as np
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer

from sb3_ndqn.common.aliases import StateDict
from sb3_ndqn.common.spaces import by_key, describe, from_keys
from sb3_ndqn.persistence import migrations
from sb3_ndqn.persistence.archive import read_archive, reporting_damage, require_match, write_archive
from sb3_ndqn.replay.buffer import CompressedReplayBuffer

VERSION = migrations.VERSION
_SB3_BUFFERS = (ReplayBuffer, DictReplayBuffer, NStepReplayBuffer)


def write_replay(file: IO[bytes], buffer: CompressedReplayBuffer) -> None:
    write_archive(file, "replay", VERSION, replay_content(buffer))


def read_replay(file: IO[bytes], name: object, buffer: CompressedReplayBuffer) -> None:
    """Replace what `buffer` holds. As in SB3, it takes the capacity of the file, so no transition is dropped."""
    if _is_pickle(file):
        _import_sb3_replay(file, name, buffer)
    else:
        restore_replay(read_archive(file, name, "replay", VERSION), name, buffer)


def _is_pickle(file: IO[bytes]) -> bool:
    start = file.tell()
    first = file.read(1)
    file.seek(start)
    return first == pickle.PROTO


def replay_content(buffer: CompressedReplayBuffer) -> StateDict:
    return {"layout": _layout(buffer) | {"downscale": buffer.downscale}, "state": buffer.state_dict()}


def restore_replay(content: StateDict, name: object, buffer: CompressedReplayBuffer) -> None:
    require_match(name, content["layout"], _layout(buffer) | {"downscale": buffer.downscale})
    buffer.load_state_dict(migrations.replay(content)["state"])


def _layout(buffer: ReplayBuffer) -> StateDict:
    return {
        "observation space": describe(buffer.observation_space),
        "action space": describe(buffer.action_space),
        "n_envs": buffer.n_envs,
    }


def _import_sb3_replay(file: IO[bytes], name: object, buffer: CompressedReplayBuffer) -> None:
    with reporting_damage(name):
        source: Any = pickle.load(file)
    if type(source) not in _SB3_BUFFERS:
        raise ValueError(
            f"{name} holds a {type(source).__name__}. If that is a replay buffer, pass it as replay_buffer_class."
        )
    require_match(name, _layout(source), _layout(buffer))

    def at(column: Any, row: int) -> Any:
        return from_keys({key: part[row] for key, part in by_key(column).items()})

    rows = (np.arange(source.size()) + source.pos * source.full) % source.buffer_size  # oldest first
    if source.optimize_memory_usage and source.full:
        rows = rows[1:]  # the newest next observation lies where the oldest observation was
    buffer.buffer_size = source.buffer_size
    buffer.reset()
    for row in rows:
        if source.optimize_memory_usage:
            next_obs = at(source.observations, (row + 1) % source.buffer_size)
        else:
            next_obs = at(source.next_observations, row)
        infos = [{"TimeLimit.truncated": bool(timeout)} for timeout in source.timeouts[row]]
        obs = at(source.observations, row)
        try:
            buffer.add(obs, next_obs, source.actions[row], source.rewards[row], source.dones[row], infos)
        except ValueError as error:
            raise ValueError(f"{name} has a bad transition in row {row}. {error}") from error
