"""Compressed storage for pictures, in which a frame that several stacks share is kept once."""

import math
import struct
from itertools import accumulate

import numpy as np
import zstandard

from sb3_ndqn.aliases import StateDict
from sb3_ndqn.replay.table import Table
from sb3_ndqn.spaces.images import channels_last

BLOCK_FRAMES = 128  # a longer block spreads the cost of its raw reference frame, but resembles that frame less
_OFFSETS = struct.Struct(f"<{BLOCK_FRAMES + 1}I")
_OFFSET = struct.Struct("<I")
_FRAMES_WORTH_A_READ = 3  # decoding this many unwanted frames costs less than starting a second read
_FIRST_DECODED = 256
_EARLY_GROWTH = 8  # towards a frame for each row, which a full replay needs in any case
_LATE_GROWTH = 1.25
_WITH_EPISODE_STARTS = 1.02  # frames for each row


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
        self._starts = Table(max_rows, n_envs, {"obs": ((), np.int64), "next_obs": ((), np.int64)})
        self._logs = [FrameLog() for _ in range(n_envs)]
        self._decoded = DecodedFrames(max_rows, n_envs, self._frame_bytes) if keep_decoded else None
        self._newest = [b""] * n_envs

    def add(self, row: int, count: int, obs: np.ndarray, next_obs: np.ndarray) -> list[int]:
        jumps, starts, next_starts = [], [], []
        for cell, (stack, next_stack) in enumerate(zip(self._to_bytes(obs), self._to_bytes(next_obs), strict=True)):
            env = cell % len(self._logs)
            if stack != self._newest[env]:
                jumps.append(cell)
                self._append(env, stack)
            starts.append(self._logs[env].length - self._depth)
            next_starts.append(self._append(env, next_stack))
        self._starts.write(row, count, obs=starts, next_obs=next_starts)
        oldest = self._starts["obs"][(row + count) % self._starts.rows].tolist()
        for log, start in zip(self._logs, oldest, strict=True):
            log.release(before=start)
        if self._decoded is not None:
            self._decoded.oldest = oldest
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
            self._decoded.oldest = self._starts["obs"].min(axis=0).tolist()
            for env, log in enumerate(self._logs):
                for number in range(self._decoded.oldest[env], log.length):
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
                self._decoded.put(env, log.length, frame)
            log.append(frame)
        self._newest[env] = stack
        return log.length - self._depth

    def _to_bytes(self, batch: np.ndarray) -> list[bytes]:
        batch = batch.reshape(-1, *self._shape)
        if self._stacked_last:
            batch = np.moveaxis(batch, -1, 1)
        return [stack.tobytes() for stack in np.ascontiguousarray(batch, self._dtype)]

    def _from_bytes(self, stacks: np.ndarray, planar: bool) -> np.ndarray:
        batch = stacks.view(self._dtype).reshape(-1, self._depth, *self._frame_shape)
        if self._stacked_last:
            return np.ascontiguousarray(np.moveaxis(batch, 1, -1))
        return channels_last(batch) if len(self._shape) == 3 and not planar else batch.reshape(-1, *self._shape)


class FrameLog:
    """An append-only sequence of frames of one size, compressed in blocks. Releasing old ones renumbers none."""

    def __init__(self) -> None:
        self._blocks: list[bytes] = []
        self._released_blocks = 0
        self._unpacked: list[bytes] = []
        self.length = 0  # with the released frames

    def append(self, frame: bytes) -> None:
        self.length += 1
        self._unpacked.append(frame)
        if len(self._unpacked) == BLOCK_FRAMES:
            self._blocks.append(_pack(self._unpacked))
            self._unpacked = []

    def read(self, start: int, count: int) -> bytes:
        """Return consecutive frames, joined."""
        number, first = divmod(start, BLOCK_FRAMES)
        stop = min(first + count, BLOCK_FRAMES)
        if number == self._released_blocks + len(self._blocks):
            return b"".join(self._unpacked[first:stop])
        frames, found = _unpack(self._blocks[number - self._released_blocks], first, stop), stop - first
        return frames if found == count else b"".join([frames, self.read(start + found, count - found)])

    def release(self, before: int) -> None:
        """Free the blocks that hold only frames numbered below `before`."""
        count = before // BLOCK_FRAMES - self._released_blocks
        if count > 0:
            del self._blocks[:count]
            self._released_blocks += count

    def state_dict(self) -> StateDict:
        return {"blocks": self._blocks, "released_blocks": self._released_blocks, "unpacked": self._unpacked}

    def load_state_dict(self, state: StateDict) -> None:
        self._blocks = list(state["blocks"])
        self._released_blocks = state["released_blocks"]
        self._unpacked = list(state["unpacked"])
        self.length = (self._released_blocks + len(self._blocks)) * BLOCK_FRAMES + len(self._unpacked)


def _dictionary(reference: bytes) -> zstandard.ZstdCompressionDict:
    return zstandard.ZstdCompressionDict(reference, dict_type=zstandard.DICT_TYPE_RAWCONTENT)


def _pack(frames: list[bytes]) -> bytes:
    """Make a block: offsets, a raw reference frame, then each frame compressed alone against the reference."""
    # The middle frame is the nearest in time to the rest. The blank frames that pad a new stack resemble nothing.
    blank = bytes(len(frames[0]))
    reference = next((frame for frame in frames[BLOCK_FRAMES // 2 :] if frame != blank), blank)
    compressor = zstandard.ZstdCompressor(level=1, dict_data=_dictionary(reference))
    compressed = [compressor.compress(frame) for frame in frames]
    offsets = accumulate(map(len, compressed), initial=_OFFSETS.size + len(reference))
    return b"".join([_OFFSETS.pack(*offsets), reference, *compressed])


def _unpack(block: bytes, start: int, stop: int) -> bytes:
    reference_end, begin, end = (_OFFSET.unpack_from(block, index * _OFFSET.size)[0] for index in (0, start, stop))
    decompressor = zstandard.ZstdDecompressor(dict_data=_dictionary(block[_OFFSETS.size : reference_end]))
    return decompressor.decompressobj(read_across_frames=True).decompress(block[begin:end])


class DecodedFrames:
    """Raw copies of the frames that are still needed, in a ring for each env, so that one call reads a batch."""

    def __init__(self, max_rows: int, n_envs: int, frame_bytes: int) -> None:
        # Envs come second, so that the part that is in use lies together, and the rest takes no memory.
        self._ring = np.zeros((_FIRST_DECODED, n_envs, frame_bytes), np.uint8)
        self._usual_length = int(max_rows * _WITH_EPISODE_STARTS) + _FIRST_DECODED
        self.oldest = [0] * n_envs  # the frames before these may be overwritten

    def put(self, env: int, number: int, frame: bytes) -> None:
        if number - self.oldest[env] >= len(self._ring):
            self._grow()
        self._ring[number % len(self._ring), env].data[:] = frame

    def read(self, envs: np.ndarray, starts: np.ndarray, count: int) -> np.ndarray:
        """Return `count` frames from each start, as [len(envs), count, frame_bytes]."""
        length, n_envs, size = self._ring.shape
        slots = (starts[:, None] + np.arange(count)) % length * n_envs + envs[:, None]
        return self._ring.reshape(-1, size).take(slots, axis=0)

    def _grow(self) -> None:
        old = self._ring
        early = min(len(old) * _EARLY_GROWTH, self._usual_length)
        length = early if early > len(old) else int(len(old) * _LATE_GROWTH)
        self._ring = np.zeros((length, *old.shape[1:]), np.uint8)
        for env, oldest in enumerate(self.oldest):
            numbers = np.arange(oldest, oldest + len(old))
            self._ring[numbers % length, env] = old[numbers % len(old), env]
