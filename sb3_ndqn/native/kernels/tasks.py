"""Sharing one kernel's work among threads.

Every thread runs the same code, which is a series of loops like `while claim(member, count): work(task(member))`. Each
task is done once, by whichever thread comes first, and no thread leaves a loop before all its tasks are done. Tasks
write to different places, so results do not depend on the number of threads or on their timing.

Numbers are slow to pass between cores. So the task of a loop of one goes to the calling thread, and a pair of threads
take a loop's tasks from its two ends, and each mostly meets the numbers that it had before.
"""

import sys

import numpy as np
from numba import types

from sb3_ndqn.native.kernels.compiling import inlined, kernel
from sb3_ndqn.native.kernels.simd import fetch_and_add, read_shared
from sb3_ndqn.native.records import DONE, ISSUED, Member

# A thread's own counters. The tasks of all loops that have several are numbered, and a ticket is such a number.
# `_TAKEN` counts the thread's tasks in the present loop, and `_DUE` everyone's in all earlier loops.
_TICKET, _HAS_TICKET, _LOOP_START, _TASK, _TAKEN, _TAKEN_ALONE, _DUE = range(7)
_SPINS_PER_YIELD = 8192
_yield_core = types.ExternalFunction("SwitchToThread" if sys.platform == "win32" else "sched_yield", types.int32())


@kernel
def claim(member: Member, count: int) -> bool:
    """Take one of the present loop's `count` tasks, or wait for the loop to end and return False."""
    shared, own, rank = member[0][0], member[0][_row_of(member)], member[1]
    if rank < 0:
        own[_TASK], own[_TAKEN_ALONE] = own[_TAKEN_ALONE], (own[_TAKEN_ALONE] + 1) * (own[_TAKEN_ALONE] < count)
        return own[_TASK] < count
    taken = own[_TAKEN]
    if taken:
        fetch_and_add(shared, DONE, 1)
    if count == 1:
        has_task, own[_TASK] = rank == 0 and not taken, 0
    else:
        if taken or not own[_HAS_TICKET]:
            own[_TICKET], own[_HAS_TICKET] = fetch_and_add(shared, ISSUED, 1), True
        has_task, own[_TASK] = own[_TICKET] < own[_LOOP_START] + count, own[_TICKET] - own[_LOOP_START]
        if is_pair(member):
            own[_TASK] = count - 1 - taken if rank else taken
    own[_TAKEN] = taken + 1 if has_task else 0
    if not has_task:
        own[_LOOP_START] += 0 if count == 1 else count
        own[_DUE] += count
        _wait(shared, own[_DUE])
    return has_task


@inlined
def is_pair(member: Member) -> bool:
    return len(member[0]) == 1 + 2


@inlined
def alone(member: Member) -> Member:
    """Return the thread as a team of its own, for the loops within one of its tasks."""
    return member[0], -1 - member[1]


@kernel
def _row_of(member: Member) -> int:
    return 1 + member[1] if member[1] >= 0 else -member[1]


@kernel
def task(member: Member) -> int:
    """Return the task that was just claimed, counted from 0 in its loop."""
    return member[0][_row_of(member), _TASK]


@kernel
def few_tasks(member: Member) -> int:
    """Return how many tasks keep the team busy. Only work whose results do not depend on its split may use this."""
    threads = len(member[0]) - 1 if member[1] >= 0 else 1
    return 1 if threads == 1 else 2 * threads


@kernel
def _wait(shared: np.ndarray, tasks: int) -> None:
    spins = 0
    while read_shared(shared, DONE) < tasks:
        spins += 1
        if spins % _SPINS_PER_YIELD == 0:  # the thread that we wait for may need this core
            _yield_core()
