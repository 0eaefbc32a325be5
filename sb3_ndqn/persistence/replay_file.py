"""Replay files: ours, and the pickles that SB3 writes."""

import io
import pickle
from types import SimpleNamespace
from typing import IO, Any

import numpy as np
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.vec_env import VecEnv

from sb3_ndqn.aliases import StateDict
from sb3_ndqn.encoding.gate import Gate, RefusedError
from sb3_ndqn.encoding.pickles import read_large_pickle
from sb3_ndqn.encoding.references import Reference, unpickle
from sb3_ndqn.persistence import migrations
from sb3_ndqn.persistence.archive import peek, read_archive, reporting_damage, require_match, write_archive
from sb3_ndqn.persistence.atomic import PathOrFile, atomic_write, open_to_read
from sb3_ndqn.persistence.migrations import VERSION
from sb3_ndqn.replay.buffer import CompressedReplayBuffer
from sb3_ndqn.replay.making import probe_sampler
from sb3_ndqn.replay.samplers import Sampler
from sb3_ndqn.spaces.observations import by_key, describe, from_keys

_SB3_BUFFERS = (ReplayBuffer, DictReplayBuffer, NStepReplayBuffer)


def write_replay(file: IO[bytes], buffer: CompressedReplayBuffer) -> None:
    """Write our buffer into an open file."""
    write_archive(file, "replay", VERSION, replay_content(buffer))


def check_sampler(spare: Any) -> None:
    """Try out a user's sampler, and refuse one whose state would fail at the first snapshot."""
    probe_sampler(spare)
    try:
        write_archive(file := io.BytesIO(), "replay", VERSION, {"state": spare.state_dict()})
        read_archive(file, "It", "replay", VERSION)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"The state of sampler cannot be saved ({error}). Keep it in numbers, text, arrays, lists and plain dicts, "
            "or give the class a state_dict and a load_state_dict that convert it."
        ) from error


def file_of_pickled(buffer: object, gate: Gate) -> io.BytesIO | None:
    """Write the replay file of a buffer that a zip of version 1 holds as a pickle. For any other value, return None."""
    if not (isinstance(buffer, Reference) and buffer.form == "object" and "_stores" in buffer.content):
        return None

    def state_of_sampler(saved: Reference) -> object:
        sampler: Sampler = object.__new__(gate.find(saved.path, (Sampler,)))
        vars(sampler).update(gate.admit(saved.content))
        return sampler.state_dict()

    try:
        sizes = gate.admit({key: buffer.content[key] for key in ("observation_space", "action_space", "n_envs")})
        state = migrations.pickled_replay(buffer, state_of_sampler)
    except RefusedError as error:
        raise gate.explained(error, "part of its replay", "Pass custom_objects={'replay_buffer': None}.") from error
    layout = _layout(SimpleNamespace(**sizes)) | {"downscale": buffer.content["downscale"]}
    write_archive(file := io.BytesIO(), "replay", 1, {"layout": layout, "state": state})
    file.seek(0)
    return file


def save_replay(path: PathOrFile, buffer: ReplayBuffer | None) -> None:
    """Write our own buffer as an archive, and any other as the pickle that SB3 would."""
    with atomic_write(path, ".pkl") as file:
        if isinstance(buffer, CompressedReplayBuffer):
            write_replay(file, buffer)
        else:
            pickle.dump(buffer, file, pickle.HIGHEST_PROTOCOL)


def read_replay(path: PathOrFile, buffer: CompressedReplayBuffer, trust: bool) -> None:
    """Replace what `buffer` holds. As in SB3, the buffer takes the file's capacity, so no transition is dropped."""
    with open_to_read(path, ".pkl") as file:
        if peek(file, 1) == pickle.PROTO:
            _import_sb3_replay(_unpickled_buffer(file, Gate(path, trust)), path, buffer)
        else:
            restore_replay(read_archive(file, path, "replay", VERSION), path, buffer)
    if buffer.has_masks and not buffer.masks.apply:
        buffer.masks.expect("info")  # a model that learns from these steps must not act without masks


def read_foreign_replay(path: PathOrFile, env: VecEnv | None, ends_episodes: bool, trust: bool) -> ReplayBuffer:
    """Read the pickle of a user's `replay_buffer_class`, and make it ready as SB3 does."""
    with open_to_read(path, ".pkl") as file:
        if peek(file, 1) != pickle.PROTO:
            raise ValueError(f"{path} is no replay of a replay_buffer_class. Load it into a model that has none.")
        buffer = _unpickled_buffer(file, Gate(path, trust))
    if isinstance(buffer, HerReplayBuffer):
        assert env is not None, "You must pass an environment at load time when using `HerReplayBuffer`"
        buffer.set_env(env)
        if ends_episodes:
            buffer.truncate_last_trajectory()
    return buffer


def _unpickled_buffer(file: IO[bytes], gate: Gate) -> ReplayBuffer:
    try:
        with reporting_damage(gate.name):
            buffer = unpickle(file) if gate.trust else gate.admit(read_large_pickle(file))
    except RefusedError as error:
        raise gate.explained(error, "part of its replay", "No custom_objects can stand in for that.") from error
    if not isinstance(buffer, ReplayBuffer):
        raise ValueError(f"{gate.name} holds a {type(buffer).__name__}, and no replay buffer. Check the path.")
    if not hasattr(buffer, "handle_timeout_termination"):  # early versions of SB3 had no timeouts
        buffer.handle_timeout_termination, buffer.timeouts = False, np.zeros_like(buffer.dones)
    return buffer


def replay_content(buffer: CompressedReplayBuffer) -> StateDict:
    """Return what a replay file or a snapshot keeps of our buffer."""
    return {"layout": _layout(buffer) | {"downscale": buffer.downscale}, "state": buffer.state_dict()}


def restore_replay(content: StateDict, name: object, buffer: CompressedReplayBuffer) -> None:
    """Undo `replay_content`, or refuse a replay of other spaces."""
    require_match(name, content["layout"], _layout(buffer) | {"downscale": buffer.downscale})
    buffer.load_state_dict(migrations.replay(content)["state"])


def _layout(buffer: Any) -> StateDict:
    return {
        "observation space": describe(buffer.observation_space),
        "action space": describe(buffer.action_space),
        "n_envs": buffer.n_envs,
    }


def _import_sb3_replay(source: Any, name: object, buffer: CompressedReplayBuffer) -> None:
    if type(source) not in _SB3_BUFFERS:
        raise ValueError(f"{name} holds a {type(source).__name__}. Pass that class as replay_buffer_class.")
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
