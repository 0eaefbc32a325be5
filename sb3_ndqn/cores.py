"""The CPU's cores: how many to keep busy, and where the threads and processes that help the main thread run."""

import os
from contextlib import suppress

import torch as th

_CAN_CHOOSE_CORES = hasattr(os, "sched_getaffinity")


def usable_cores() -> int:
    """Count the cores that this process should keep busy. Sweeps, Ray and `--num-threads` say so through torch."""
    allowed = len(os.sched_getaffinity(0)) if _CAN_CHOOSE_CORES else os.cpu_count() or 1
    return min(th.get_num_threads(), allowed)


def leave_a_core_free(process: int = 0) -> None:
    """Keep a process, or by default the calling thread, off the first core that it may use, if it has others.

    When all cores are busy, Linux tends to wake a helper on the core of the main thread, which then has to wait.
    """
    if _CAN_CHOOSE_CORES:
        with suppress(OSError):  # a sandbox may forbid it, and only speed is lost
            allowed = sorted(os.sched_getaffinity(process))
            os.sched_setaffinity(process, allowed[1:] or allowed)
