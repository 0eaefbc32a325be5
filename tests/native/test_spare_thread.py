import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch as th

from sb3_ndqn.native import team
from sb3_ndqn.native.spare_thread import SpareThread

LARGE = 10**9


@pytest.fixture
def spare():
    return SpareThread()


@pytest.fixture
def learner(spare):
    th.set_num_threads(1)
    with ThreadPoolExecutor(1, initializer=spare.borrow) as pool:
        yield pool


def test_a_waiting_thread_joins_a_kernel_that_is_under_way(spare, learner):
    threads, has_begun, both = {}, threading.Event(), threading.Barrier(2, timeout=30)

    def kernel(member):
        threads[member[1]] = threading.current_thread()
        has_begun.set()
        both.wait()

    job = learner.submit(team.run, kernel, LARGE)
    has_begun.wait()
    spare.work_until(job)
    job.result()
    assert threads[1] is threading.current_thread() is not threads[0]


def test_a_kernel_that_ended_before_the_wait_is_not_joined(spare, learner):
    ranks = []
    job = learner.submit(team.run, lambda member: ranks.append(member[1]), LARGE)
    job.result()
    spare.work_until(job)
    assert ranks == [0]


def test_a_failed_kernel_does_not_wait_for_a_thread_that_never_comes(learner):
    with pytest.raises(ZeroDivisionError):
        learner.submit(team.run, lambda member: 1 / member[1], LARGE).result(timeout=30)


def test_an_error_on_the_waiting_thread_fails_the_job(spare, learner):
    def kernel(member):
        if member[1] == 1:
            raise IndexError("in the helper")
        while not member[0].any():
            pass

    job = learner.submit(team.run, kernel, LARGE)
    spare.work_until(job)
    assert isinstance(job.exception(), IndexError)


def test_ctrl_c_reaches_the_waiting_thread_and_spares_the_job(spare, learner):
    has_left = threading.Event()

    def kernel(member):
        if member[1] == 1:
            has_left.set()
            raise KeyboardInterrupt
        has_left.wait(30)

    job = learner.submit(team.run, kernel, LARGE)
    with pytest.raises(KeyboardInterrupt):
        spare.work_until(job)
    assert job.exception(timeout=30) is None
