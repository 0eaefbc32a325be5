"""An append-only sequence of equal-sized frames, compressed in blocks."""

import struct
from itertools import accumulate

import zstandard

from sb3_ndqn.aliases import StateDict

# A longer block spreads the cost of its raw reference frame, but that frame resembles the others less.
BLOCK_FRAMES = 128
_OFFSETS = struct.Struct(f"<{BLOCK_FRAMES + 1}I")
_OFFSET = struct.Struct("<I")


def _dictionary(reference: bytes) -> zstandard.ZstdCompressionDict:
    return zstandard.ZstdCompressionDict(reference, dict_type=zstandard.DICT_TYPE_RAWCONTENT)


def _pack(frames: list[bytes]) -> bytes:
    """A block: offsets, a raw reference frame, then each frame compressed alone against the reference."""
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


class FrameLog:
    """Frames are numbered from 0 for good: releasing old ones does not renumber the rest."""

    def __init__(self) -> None:
        self._blocks: list[bytes] = []
        self._released_blocks = 0
        self._unpacked: list[bytes] = []

    def __len__(self) -> int:
        return (self._released_blocks + len(self._blocks)) * BLOCK_FRAMES + len(self._unpacked)

    def append(self, frame: bytes) -> None:
        self._unpacked.append(frame)
        if len(self._unpacked) == BLOCK_FRAMES:
            self._blocks.append(_pack(self._unpacked))
            self._unpacked = []

    def read(self, start: int, count: int) -> bytes:
        """Consecutive frames, joined."""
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
