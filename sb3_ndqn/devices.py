"""Copies between NumPy and a GPU that do not make the CPU wait for it."""

import numpy as np
import torch as th
from torch import Tensor


def upload(array: np.ndarray, device: th.device) -> Tensor:
    tensor = th.from_numpy(array)
    if device.type == "cuda":
        # From pinned memory the copy is queued, and the next batch is decoded while the GPU works on this one.
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor if device.type == "cpu" else tensor.to(device)


class Download:
    """A tensor on its way from a CUDA device."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy = tensor.detach().to("cpu", non_blocking=True)
        self._done = th.cuda.current_stream(tensor.device).record_event()

    def result(self) -> np.ndarray:
        """Waits for the copy, but not for work that was queued after it."""
        self._done.synchronize()
        return self._copy.numpy()


def download(tensor: Tensor) -> np.ndarray | Download:
    return Download(tensor) if tensor.is_cuda else tensor.numpy(force=True)


def arrived(values: np.ndarray | Download) -> np.ndarray:
    return values.result() if isinstance(values, Download) else values
