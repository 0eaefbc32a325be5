"""Storage for the two observations of each transition: plain for vectors, compressed for pictures."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import get_obs_shape

from sb3_ndqn.aliases import StateDict
from sb3_ndqn.replay.frames import FrameStore
from sb3_ndqn.replay.table import Table
from sb3_ndqn.spaces.images import shrink, shrunk_space
from sb3_ndqn.spaces.observations import Observation, by_key, from_keys, is_row_of_floats

MIN_COMPRESSED_BYTES = 512  # below this, zstd's cost per frame outweighs the saving
MIN_COMPRESSED_BOARD_BYTES = 1024  # of flags. Unpacking a smaller one takes several times as long as learning from it.
MIN_COMPRESSED_TABLE_BYTES = 4096  # a larger one may be a grey picture, and would take over 8 GB for a million steps
MAX_OBSERVATION_BYTES = 2**24  # keeps the offsets in a block within 32 bits
_MAX_DECOMPRESSED_BYTES = 2 * 10**9


class StoredObservations:
    """Holds a store for each key of the observations. Images are shrunk by `downscale` on the way in."""

    def __init__(self, space: spaces.Space, max_rows: int, n_envs: int, downscale: int, keep_decoded: bool) -> None:
        self._spaces = by_key(shrunk_space(space, downscale))
        self._max_rows, self._n_envs = max_rows, n_envs
        self._downscale, self._keep_decoded = downscale, keep_decoded
        self._stores = {key: self._store(part, _is_like_a_picture(part)) for key, part in self._spaces.items()}
        self.flat = self._flat_store()

    def add(self, row: int, count: int, obs: Observation, next_obs: Observation) -> list[int]:
        """Store `count` rows, and list the given cells whose `obs` is not the `next_obs` of their env's last step."""
        if self._downscale > 1:
            obs, next_obs = shrink(np.asarray(obs), self._downscale), shrink(np.asarray(next_obs), self._downscale)
        before, after, jumps = by_key(obs), by_key(next_obs), []
        for key, store in self._stores.items():
            jumps += store.add(row, count, before[key], after[key])
        return jumps

    def read(self, rows: np.ndarray, next_rows: np.ndarray, envs: np.ndarray, planar: bool = False) -> tuple[Any, Any]:
        """Return the `obs` of `rows` and the `next_obs` of `next_rows`. `planar` keeps each channel in one piece."""
        obs, next_obs = {}, {}
        for key, store in self._stores.items():
            obs[key], next_obs[key] = store.read(rows, next_rows, envs, planar)
        return from_keys(obs), from_keys(next_obs)

    def read_all(self, filled_rows: int, is_next: bool) -> Observation:
        """Return a read-only copy of every `obs`, or every `next_obs`, as [row, env, ...]."""
        cells = np.arange(filled_rows * self._n_envs)
        if (size := len(cells) * sum(map(bytes_of, self._spaces.values()))) > _MAX_DECOMPRESSED_BYTES:
            raise MemoryError(f"All observations would take {size / 1e9:.0f} GB. Read some with `gather(rows, envs)`.")
        rows, envs = np.divmod(cells, self._n_envs)
        parts = by_key(self.read(rows, rows, envs)[is_next])
        for key, part in parts.items():
            parts[key] = part.reshape(filled_rows, self._n_envs, *part.shape[1:])
            parts[key].flags.writeable = False
        return from_keys(parts)

    def state_dict(self) -> StateDict:
        compressed = [key for key, store in self._stores.items() if isinstance(store, FrameStore)]
        return {"compressed": compressed, "stores": {key: store.state_dict() for key, store in self._stores.items()}}

    def load_state_dict(self, state: StateDict) -> None:
        for key, part in self._spaces.items():
            self._stores[key] = self._store(part, key in state["compressed"])
            self._stores[key].load_state_dict(state["stores"][key])
        self.flat = self._flat_store()

    def _flat_store(self) -> "ArrayStore | None":
        """Return the only store, if each observation is one row of floats."""
        store = from_keys(self._stores)
        return store if isinstance(store, ArrayStore) and is_row_of_floats(from_keys(self._spaces)) else None

    def _store(self, space: Any, is_compressed: bool) -> "ArrayStore | FrameStore":
        shape: Any = get_obs_shape(space)
        if bytes_of(space) > MAX_OBSERVATION_BYTES:
            raise ValueError(
                f"An observation of shape {shape} takes {bytes_of(space):,} bytes, above the replay's limit of "
                f"{MAX_OBSERVATION_BYTES:,}. Shrink it with an env wrapper."
            )
        if is_compressed:
            return FrameStore(shape, space.dtype, self._max_rows, self._n_envs, self._keep_decoded)
        return ArrayStore(shape, space.dtype, self._max_rows, self._n_envs)


class ArrayStore(Table):
    """Keeps one key's observations as they are."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype, max_rows: int, n_envs: int) -> None:
        super().__init__(max_rows, n_envs, {"obs": (shape, dtype), "next_obs": (shape, dtype)})
        self._shape, self._dtype = shape, dtype

    def add(self, row: int, count: int, obs: np.ndarray, next_obs: np.ndarray) -> list[int]:
        shape = (count * self._n_envs, *self._shape)
        obs, next_obs = obs.reshape(shape).astype(self._dtype, copy=False), next_obs.reshape(shape)
        previous = self.memory["next_obs"][(row - 1) % self.rows] if self.rows else obs[: self._n_envs]
        if count > 1:
            previous = np.concatenate([previous, next_obs[: -self._n_envs]])
        jumps = []
        if obs.tobytes() != previous.tobytes():  # which is quicker than the comparison below
            jumps = np.flatnonzero((obs != previous).reshape(len(obs), -1).any(axis=1)).tolist()
        self.write(row, count, obs=obs, next_obs=next_obs)
        return jumps

    def read(self, rows: np.ndarray, next_rows: np.ndarray, envs: np.ndarray, planar: bool) -> tuple[Any, Any]:
        return self.at("obs", rows, envs), self.at("next_obs", next_rows, envs)


def bytes_of(space: Any) -> int:
    return math.prod(space.shape) * space.dtype.itemsize


def _is_like_a_picture(space: Any) -> bool:
    """A small table of floats does not count, as it hardly shrinks."""
    is_table = len(space.shape) == 2 and space.dtype.kind == "f"
    smallest = MIN_COMPRESSED_TABLE_BYTES if is_table else MIN_COMPRESSED_BYTES
    if space.dtype.kind != "f" and np.max(getattr(space, "high", 1)) == 1:
        smallest = MIN_COMPRESSED_BOARD_BYTES
    return len(space.shape) >= 2 and bytes_of(space) >= smallest
