"""NumPy's and torch's objects, built from the numbers and bytes in a file."""

from typing import Any

import numpy as np
import torch as th

PLAIN_KINDS = "biufcSUmM"  # of dtype: those whose bytes hold no pointers and no fields


def plain_dtype(description: Any) -> np.dtype:
    dtype = np.dtype(description)
    if dtype.kind not in PLAIN_KINDS:
        raise ValueError(f"an array of {dtype} is not plain data")
    return dtype


def array_from(content: bytes | bytearray, dtype: Any, shape: Any, order: Any = "C", axes: Any = None) -> np.ndarray:
    """Build a writable array. It shares the memory of a bytearray, as a replay may fill most of the machine's."""
    flat = np.frombuffer(content if isinstance(content, bytearray) else bytearray(content), plain_dtype(dtype))
    return flat.reshape(shape, order=order) if axes is None else flat.reshape(shape).transpose(axes)


def generator_from(state: dict[str, Any]) -> np.random.Generator:
    """Build one of NumPy's default kind, which is PCG64."""
    bits = np.random.PCG64(0)
    bits.state = state  # type: ignore[assignment]
    return np.random.Generator(bits)


def tensor_from(array: np.ndarray, device: str) -> th.Tensor:
    """One that was on a GPU comes back to the CPU on a machine without one."""
    return th.from_numpy(array).to(device if th.cuda.is_available() else "cpu")
