"""Runs in each process that a test starts, as starting and ending them takes most of the suite's time."""

import atexit
import gc
import multiprocessing
import os

if "WARM_PYTHON_ADDRESS" in os.environ:
    import warm_python

    warm_python.hand_over()

gc.set_threshold(200_000)
atexit.register(gc.freeze)  # or the exit would search all of torch for cycles
multiprocessing.set_forkserver_preload(["rl_zoo3.exp_manager"])  # once, and not in each env worker
