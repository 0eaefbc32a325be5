"""Nested plain values, arrays and bytes in a zip, streamed and without pickle. See docs/formats.md."""

import json
import os
import pickle
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import IO, Any

import numpy as np
import torch as th
from safetensors import SafetensorError

from sb3_ndqn.aliases import StateDict

_MANIFEST, _BLOBS = "manifest.json", "blobs.bin"
_CHUNK_BYTES = 2**22
# zipfile takes a corrupt header for a feature that it lacks, or for a missing member.
_SIGNS_OF_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    NotImplementedError,
    KeyError,
    EOFError,
    json.JSONDecodeError,
    pickle.UnpicklingError,
    SafetensorError,
)


class DamagedFileError(ValueError):
    """The file is cut short, corrupt, or not what its name says."""


@contextmanager
def reporting_damage(name: object, also: tuple[type[Exception], ...] = ()) -> Iterator[None]:
    """Turn the errors of reading a damaged file into one that names the file."""
    try:
        yield
    except _SIGNS_OF_DAMAGE + also as error:
        raise DamagedFileError(f"{name} is cut short or damaged ({error}). Use an earlier copy.") from error


@contextmanager
def open_zip(file: IO[bytes], name: object) -> Iterator[zipfile.ZipFile]:
    """Open a zip to read, and name the cause if it is damaged or is a weights file."""
    start = peek(file, 10)
    if start[4:] == b'\0\0\0\0{"':  # safetensors begins with the length of its JSON, in eight bytes
        raise ValueError(f"{name} holds weights alone. Build a model like theirs, and call its load_weights.")
    with reporting_damage(name), zipfile.ZipFile(file) as archive:
        # A zip is read from its end. Cut short, it passes for the last zip stored in it, such as one of torch's.
        if start.startswith(b"PK\x03\x04") and all(member.header_offset for member in archive.infolist()):
            raise zipfile.BadZipFile("its list of members is missing")
        yield archive


def peek(file: IO[bytes], size: int) -> bytes:
    """Read the next bytes of a file, by which its format shows, without moving on."""
    start = file.read(size)
    file.seek(-len(start), os.SEEK_CUR)
    return start


def check_version(name: object, found: int, supported: int) -> None:
    if found > supported:
        raise ValueError(
            f"{name} has format version {found}, and this sb3-ndqn reads up to version {supported}. Upgrade sb3-ndqn."
        )


def require_match(name: object, saved: StateDict, wanted: StateDict) -> None:
    """Refuse a file that was recorded with other settings than the `wanted` ones."""
    for key, value in wanted.items():
        if saved[key] != value:
            raise ValueError(
                f"{name} was recorded with {key} {saved[key]}, but this model has {value}. "
                f"Load it into a model with the same {key}."
            )


def write_archive(file: IO[bytes], kind: str, version: int, content: StateDict) -> None:
    """Write the content. For bytes too many to hold in memory, it may have a `partial` that writes them to a file."""
    with zipfile.ZipFile(file, "w") as archive:
        with archive.open(_BLOBS, "w", force_zip64=True) as blobs:
            tree = _encode(content, blobs)
        archive.writestr(_MANIFEST, json.dumps({"kind": kind, "version": version, "content": tree}))


def read_archive(file: IO[bytes], name: object, kind: str, version: int) -> StateDict:
    """Read an archive of this `kind`, in `version` or an older one, and verify its checksums."""
    with open_zip(file, name) as archive:
        manifest = json.loads(archive.read(_MANIFEST)) if _MANIFEST in archive.namelist() else {}
        if manifest.get("kind") != kind:
            raise DamagedFileError(f"{name} is not an sb3-ndqn {kind} file. Check the path.")
        check_version(name, manifest["version"], version)
        with archive.open(_BLOBS) as blobs:
            return _decode(manifest["content"], blobs)


def _encode(value: object, blobs: IO[bytes]) -> object:
    """Turn any value but a plain one or a list into a dict whose one key names its type."""
    if isinstance(value, dict):
        return {"dict": [[key, _encode(item, blobs)] for key, item in value.items()]}
    if isinstance(value, list):
        return [_encode(item, blobs) for item in value]
    if isinstance(value, tuple):
        return {"tuple": _encode(list(value), blobs)}
    if isinstance(value, bytes):
        blobs.write(value)
        return {"bytes": len(value)}
    if isinstance(value, partial):
        sizes: list[int] = []
        value(SimpleNamespace(write=lambda data: sizes.append(blobs.write(data))))
        return {"bytes": sum(sizes)}
    if isinstance(value, th.Tensor):
        return {"tensor": _encode(value.numpy(force=True), blobs)}
    if isinstance(value, np.ndarray):
        blobs.write(value.ravel().view(np.uint8).data)
        return {"array": [value.dtype.str, value.shape]}
    return value.item() if isinstance(value, np.generic) else value


def _decode(node: Any, blobs: IO[bytes]) -> Any:
    match node:
        case list():
            return [_decode(item, blobs) for item in node]
        case {"dict": pairs}:
            return {key: _decode(item, blobs) for key, item in pairs}
        case {"tuple": items}:
            return tuple(_decode(items, blobs))
        case {"bytes": size}:
            return _read(blobs, size)
        case {"tensor": array}:
            return th.from_numpy(_decode(array, blobs))
        case {"array": [dtype, shape]}:
            if np.dtype(dtype).hasobject:  # its bytes would be taken for pointers
                raise zipfile.BadZipFile("it has an array of objects")
            array = np.empty(shape, dtype)
            flat = array.reshape(-1).view(np.uint8)
            for start in range(0, len(flat), _CHUNK_BYTES):
                chunk = flat[start : start + _CHUNK_BYTES]
                chunk[:] = np.frombuffer(_read(blobs, len(chunk)), np.uint8)
            return array
    return node


def _read(blobs: IO[bytes], size: int) -> bytes:
    data = blobs.read(size)
    if len(data) < size:
        raise EOFError("its data ends early")
    return data
