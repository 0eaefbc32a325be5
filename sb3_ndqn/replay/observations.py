"""Storage for the two observations of each transition: plain for vectors, compressed for images."""

import math
from typing import Any, Protocol

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import get_obs_shape

from sb3_ndqn.aliases import StateDict
from sb3_ndqn.replay.decoded_frames import DecodedFrames
from sb3_ndqn.replay.frame_log import FrameLog
from sb3_ndqn.replay.table import Table
from sb3_ndqn.spaces.images import channels_last

MIN_COMPRESSED_BYTES = 512  # below this, zstd's cost per frame outweighs the saving
MIN_COMPRESSED_TABLE_BYTES = 4096  # a larger one may be a grey picture, and would take over 8 GB for a million steps
MAX_OBSERVATION_BYTES = 2**24  # keeps the offsets in a block within 32 bits
_FRAMES_WORTH_A_READ = 3  # decoding this many unwanted frames costs less than starting a second read


class ObservationStore(Protocol):
    def write(self, row: int, obs: np.ndarray, next_obs: np.ndarray) -> list[int]:
        """Store a row. Returns the envs whose `obs` is not the `next_obs` of the row written before."""

    def write_rows(self, rows: slice, obs: np.ndarray, next_obs: np.ndarray) -> np.ndarray:
        """Store consecutive rows, given as [row, env, ...]. Returns a flag for each `obs` that `write` would name."""

    def read(
        self, rows: np.ndarray, next_rows: np.ndarray, envs: np.ndarray, planar: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """The `obs` of `rows`, and the `next_obs` of `next_rows`. Unless `planar`, images may be channels-last."""

    def state_dict(self) -> StateDict: ...

    def load_state_dict(self, state: StateDict) -> None: ...


def is_worth_compressing(space: Any) -> bool:
    """Whether its observations are like pictures. A small table of floats is not: it hardly shrinks."""
    is_table = len(space.shape) == 2 and space.dtype.kind == "f"
    smallest = MIN_COMPRESSED_TABLE_BYTES if is_table else MIN_COMPRESSED_BYTES
    return len(space.shape) >= 2 and math.prod(space.shape) * space.dtype.itemsize >= smallest


def make_store(
    space: spaces.Space, is_compressed: bool, max_rows: int, n_envs: int, keep_decoded: bool
) -> ObservationStore:
    shape = get_obs_shape(space)
    assert isinstance(shape, tuple)
    dtype = np.dtype(space.dtype)
    size = math.prod(shape) * dtype.itemsize
    if size > MAX_OBSERVATION_BYTES:
        raise ValueError(
            f"An observation of shape {shape} takes {size:,} bytes, above the replay's limit of "
            f"{MAX_OBSERVATION_BYTES:,}. Shrink it with an env wrapper."
        )
    if is_compressed:
        return FrameStore(shape, dtype, max_rows, n_envs, keep_decoded)
    return ArrayStore(shape, dtype, max_rows, n_envs)


class ArrayStore:
    def __init__(self, shape: tuple[int, ...], dtype: np.dtype, max_rows: int, n_envs: int) -> None:
        self._row_shape, self._dtype = (n_envs, *shape), dtype
        self._table = Table(max_rows, n_envs, obs=(shape, dtype), next_obs=(shape, dtype))

    def write(self, row: int, obs: np.ndarray, next_obs: np.ndarray) -> list[int]:
        table, shape = self._table, self._row_shape
        obs = obs.reshape(shape).astype(self._dtype, copy=False)
        jumps = []
        if table.rows and obs.tobytes() != (previous := table["next_obs"][row - 1]).tobytes():
            jumps = np.flatnonzero((obs != previous).reshape(len(obs), -1).any(axis=1)).tolist()
        table.write(row, obs=obs, next_obs=next_obs.reshape(shape))
        return jumps

    def write_rows(self, rows: slice, obs: np.ndarray, next_obs: np.ndarray) -> np.ndarray:
        table = self._table
        obs, next_obs = (side.reshape(-1, *self._row_shape) for side in (obs, next_obs))
        newest = table["next_obs"][rows.start - 1] if table.rows else obs[0]
        differs = obs != np.concatenate([newest[None], next_obs[:-1]])
        table.write_rows(rows, obs=obs, next_obs=next_obs)
        return differs.reshape(*obs.shape[:2], -1).any(axis=2)

    def read(
        self, rows: np.ndarray, next_rows: np.ndarray, envs: np.ndarray, planar: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        return self._table.at("obs", rows, envs), self._table.at("next_obs", next_rows, envs)

    def state_dict(self) -> StateDict:
        return self._table.state_dict()

    def load_state_dict(self, state: StateDict) -> None:
        self._table.load_state_dict(state)


class FrameStore:
    """Keeps an observation as a run of consecutive frames in its env's log.

    Runs overlap where the bytes show that the stack slid, so nothing is assumed about how an env stacks.
    """

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype, max_rows: int, n_envs: int, keep_decoded: bool) -> None:
        self._shape, self._dtype = shape, dtype
        stack_shape = shape if len(shape) > 2 else (1, *shape)
        self._stacked_last = len(stack_shape) == 3 and stack_shape[2] < stack_shape[0]
        self._depth = stack_shape[-1] if self._stacked_last else stack_shape[0]
        self._frame_shape = stack_shape[:-1] if self._stacked_last else stack_shape[1:]
        self._frame_bytes = math.prod(self._frame_shape) * dtype.itemsize
        self._starts = Table(max_rows, n_envs, obs=((), np.int64), next_obs=((), np.int64))
        self._logs = [FrameLog() for _ in range(n_envs)]
        self._decoded = DecodedFrames(n_envs, self._frame_bytes) if keep_decoded else None
        self._newest = [b""] * n_envs

    def write(self, row: int, obs: np.ndarray, next_obs: np.ndarray) -> list[int]:
        jumps, starts, next_starts = [], [], []
        for env, (stack, next_stack) in enumerate(zip(self._to_bytes(obs), self._to_bytes(next_obs), strict=True)):
            if stack != self._newest[env]:
                jumps.append(env)
                self._append(env, stack)
            starts.append(len(self._logs[env]) - self._depth)
            next_starts.append(self._append(env, next_stack))
        self._starts.write(row, obs=starts, next_obs=next_starts)
        oldest = self._starts["obs"][(row + 1) % self._starts.rows].tolist()
        for log, start in zip(self._logs, oldest, strict=True):
            log.release(before=start)
        if self._decoded is not None:
            self._decoded.release(oldest)
        return jumps

    def write_rows(self, rows: slice, obs: np.ndarray, next_obs: np.ndarray) -> np.ndarray:
        obs, next_obs = (side.reshape(-1, len(self._logs), *self._shape) for side in (obs, next_obs))
        jumps = np.zeros(obs.shape[:2], bool)
        for step in range(len(obs)):
            jumps[step, self.write(rows.start + step, obs[step], next_obs[step])] = True
        return jumps

    def read(
        self, rows: np.ndarray, next_rows: np.ndarray, envs: np.ndarray, planar: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        starts, next_starts = self._starts.at("obs", rows, envs), self._starts.at("next_obs", next_rows, envs)
        if self._decoded is None:
            first, last = self._decode(envs, starts, next_starts)
        else:
            first, last = (self._decoded.read(envs, each, self._depth) for each in (starts, next_starts))
        return self._from_bytes(first, planar), self._from_bytes(last, planar)

    def state_dict(self) -> StateDict:
        logs = [log.state_dict() for log in self._logs]
        return {"starts": self._starts.state_dict(), "logs": logs, "newest": self._newest}

    def load_state_dict(self, state: StateDict) -> None:
        self._starts.load_state_dict(state["starts"])
        for log, log_state in zip(self._logs, state["logs"], strict=True):
            log.load_state_dict(log_state)
        self._newest = list(state["newest"])
        if self._decoded is not None and self._starts.rows:
            self._decoded.release(oldest := self._starts["obs"].min(axis=0).tolist())
            for env, log in enumerate(self._logs):
                for number in range(oldest[env], len(log)):
                    self._decoded.put(env, number, log.read(number, 1))

    def _decode(self, envs: np.ndarray, starts: np.ndarray, next_starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        depth, size = self._depth, self._depth * self._frame_bytes
        stacks, next_stacks = [], []
        for env, start, next_start in zip(envs.tolist(), starts.tolist(), next_starts.tolist(), strict=True):
            log, apart = self._logs[env], next_start - start
            if apart <= depth + _FRAMES_WORTH_A_READ:
                first = last = log.read(start, apart + depth)
            else:
                first, last = log.read(start, depth), log.read(next_start, depth)
            stacks.append(memoryview(first)[:size])
            next_stacks.append(memoryview(last)[-size:])
        return np.frombuffer(bytearray().join(stacks), np.uint8), np.frombuffer(bytearray().join(next_stacks), np.uint8)

    def _append(self, env: int, stack: bytes) -> int:
        """Log the frames that `stack` does not share with the newest stack, and return where its run starts."""
        log, newest, size = self._logs[env], memoryview(self._newest[env]), self._frame_bytes
        shared = len(newest)
        while shared and not stack.startswith(newest[-shared:]):
            shared -= size
        for begin in range(shared, len(stack), size):
            frame = stack[begin : begin + size]
            if self._decoded is not None:
                self._decoded.put(env, len(log), frame)
            log.append(frame)
        self._newest[env] = stack
        return len(log) - self._depth

    def _to_bytes(self, batch: np.ndarray) -> list[bytes]:
        batch = batch.reshape(len(self._logs), *self._shape)
        if self._stacked_last:
            batch = np.moveaxis(batch, -1, 1)
        return [stack.tobytes() for stack in np.ascontiguousarray(batch, self._dtype)]

    def _from_bytes(self, stacks: np.ndarray, planar: bool) -> np.ndarray:
        batch = stacks.view(self._dtype).reshape(-1, self._depth, *self._frame_shape)
        if self._stacked_last:
            return np.ascontiguousarray(np.moveaxis(batch, 1, -1))
        return channels_last(batch) if len(self._shape) == 3 and not planar else batch.reshape(-1, *self._shape)
