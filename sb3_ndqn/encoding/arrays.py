"""NumPy's objects, built from the numbers and bytes in a file."""

from typing import Any

import numpy as np


def plain_dtype(description: Any) -> np.dtype:
    """Build a dtype whose bytes hold no pointers and no fields."""
    dtype = np.dtype(description)
    if dtype.kind not in "biufcSUmM":
        raise ValueError(f"an array of {dtype} is not plain data")
    return dtype


def array_from(content: bytes | bytearray, dtype: Any, shape: Any, order: Any = "C", axes: Any = None) -> np.ndarray:
    """Build a writable array. A bytearray is not copied, as a replay may fill most of the machine's memory."""
    flat = np.frombuffer(content if isinstance(content, bytearray) else bytearray(content), plain_dtype(dtype))
    return flat.reshape(shape, order=order) if axes is None else flat.reshape(shape).transpose(axes)


def generator_from(state: Any) -> np.random.Generator:
    """Build a generator of NumPy's default kind, which is PCG64."""
    bits = np.random.PCG64(0)
    bits.state = state
    return np.random.Generator(bits)
