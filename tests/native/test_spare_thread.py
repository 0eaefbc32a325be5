import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch as th

from sb3_ndqn.native import team
from sb3_ndqn.native.spare_thread import SpareThread
from tests.helpers import IMAGE, small_model, weights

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
    assert has_begun.wait(30)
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


def test_an_error_on_the_waiting_thread_reaches_it_and_fails_the_job(spare, learner):
    def kernel(member):
        if member[1] == 1:
            raise IndexError("in the helper")
        while not member[0].any():
            pass

    job = learner.submit(team.run, kernel, LARGE)
    with pytest.raises(IndexError):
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


def test_a_wait_on_any_thread_frees_the_batches_of_past_kernels(spare, learner):
    batch = th.zeros(1)
    kept = weakref.ref(batch)
    job = learner.submit(team.run, lambda *_: None, LARGE, batch)
    job.result()
    del batch
    with ThreadPoolExecutor(1) as other:
        other.submit(spare.work_until, job).result(timeout=30)
    gc.collect()
    assert kept() is None


def test_under_parallel_the_main_thread_helps_and_the_weights_are_the_same(monkeypatch):
    def trained(threads):
        th.set_num_threads(threads)
        return weights(small_model(IMAGE, backend="native", parallel=True).learn(60))

    def take_part(kernel, member, arguments):
        if member[1] and threading.current_thread() is threading.main_thread():
            has_helped.set()
        elif team.BORROWED.get() is not None:
            has_helped.wait(0.5)  # or the learner might end each kernel before help comes
        usual(kernel, member, arguments)

    alone, usual, has_helped = trained(1), team._take_part, threading.Event()
    monkeypatch.setattr(team, "_WORTH_A_THREAD", 0)
    monkeypatch.setattr(team, "_take_part", take_part)
    assert th.equal(trained(2), alone)
    assert has_helped.is_set()
