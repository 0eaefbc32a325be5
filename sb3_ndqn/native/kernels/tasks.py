"""Sharing one kernel's work among threads.

Every thread runs the same code, which is a series of loops like `while claim(member, count): work(task(member))`. Each
task is done once, by whichever thread comes first, and no thread leaves a loop before all its tasks are done. Tasks
write to different places, so results do not depend on the number of threads or on their timing.
"""

import sys

import numpy as np
from numba import types

from sb3_ndqn.native.kernels.compiling import kernel
from sb3_ndqn.native.kernels.simd import fetch_and_add, read_shared
from sb3_ndqn.native.records import DONE, ISSUED, Member

# A thread's own counters. Tasks are numbered through all the loops, and a ticket is such a number.
_TICKET, _HAS_TICKET, _IS_WORKING, _LOOP_START = range(4)
_SPINS_PER_YIELD = 1024
_yield_core = types.ExternalFunction("SwitchToThread" if sys.platform == "win32" else "sched_yield", types.int32())


@kernel
def claim(member: Member, count: int) -> bool:
    """Take one of the present loop's `count` tasks, or wait for the loop to end and return False."""
    shared, own = member[0][0], member[0][1 + member[1]]
    if own[_IS_WORKING]:
        fetch_and_add(shared, DONE, 1)
    if own[_IS_WORKING] or not own[_HAS_TICKET]:
        own[_TICKET], own[_HAS_TICKET] = fetch_and_add(shared, ISSUED, 1), True
    end = own[_LOOP_START] + count
    own[_IS_WORKING] = own[_TICKET] < end
    if not own[_IS_WORKING]:
        _wait(shared, end)
        own[_LOOP_START] = end
    return own[_IS_WORKING] != 0


@kernel
def task(member: Member) -> int:
    """Return the task that was just claimed, counted from 0 in its loop."""
    own = member[0][1 + member[1]]
    return own[_TICKET] - own[_LOOP_START]


@kernel
def _wait(shared: np.ndarray, tasks: int) -> None:
    spins = 0
    while read_shared(shared, DONE) < tasks:
        spins += 1
        if spins % _SPINS_PER_YIELD == 0:  # the thread that we wait for may need this core
            _yield_core()
