"""Runs in each process that a test starts, as starting and ending them takes most of the suite's time."""

import atexit
import gc
import multiprocessing
import os
import sys

if "WARM_PYTHON_ADDRESS" in os.environ:
    import warm_python

    warm_python.hand_over()


@atexit.register
def prepare_to_exit():
    if "triton" in sys.modules:  # it would report frozen objects as leaks, after a process's real error
        gc.unfreeze()
    else:
        gc.freeze()  # or the exit would search all of torch for cycles


gc.set_threshold(200_000)
multiprocessing.set_forkserver_preload(["rl_zoo3.exp_manager"])  # once, and not in each env worker
