"""Runs in each process that a test starts, to shorten the time that importing torch and exiting take."""

import atexit
import gc
import multiprocessing
import sys


@atexit.register
def prepare_to_exit():
    if "triton" in sys.modules:  # it would report frozen objects as leaks, after a process's real error
        gc.unfreeze()
    else:
        gc.freeze()  # or the exit would search all of torch for cycles


gc.set_threshold(200_000)
multiprocessing.set_forkserver_preload(["rl_zoo3.exp_manager"])  # once, and not in each env worker
