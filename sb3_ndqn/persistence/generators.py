"""The random generators that a whole process shares."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch as th


@contextmanager
def global_generators_kept() -> Iterator[None]:
    """Undo a block's draws from the generators of Python, NumPy and torch, and all that `set_random_seed` does."""
    cudnn, gpus = th.backends.cudnn, range(th.cuda.device_count() if th.cuda.is_initialized() else 0)
    python, numpy = random.getstate(), np.random.get_state(legacy=False)
    flags = cudnn.deterministic, cudnn.benchmark
    try:
        with th.random.fork_rng(devices=gpus):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        cudnn.deterministic, cudnn.benchmark = flags
