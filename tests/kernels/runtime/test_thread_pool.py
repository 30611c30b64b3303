"""The thread pool runs each task once, and each launch after the one before."""

import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dovetail_kernels.cpu.runtime import atomics
from dovetail_kernels.cpu.runtime.native import Pointer, entry_point
from dovetail_kernels.cpu.runtime.program import Launch, Program
from dovetail_kernels.cpu.runtime.thread_pool import ThreadPool


class CountArgs(NamedTuple):
    finished: Pointer
    seen: Pointer


@entry_point
def count(arguments, task):
    """Each task notes its place in the order of the whole program, counted from 1."""
    a = arguments[0]
    atomics.fetch_and_add(a.seen + task, atomics.fetch_and_add(a.finished, 1) + 1)


class MeetArgs(NamedTuple):
    arrived: Pointer
    met: Pointer
    threads: int


@entry_point
def meet(arguments, task):
    a = arguments[0]
    atomics.fetch_and_add(a.arrived, 1)
    deadline = atomics.microseconds() + 30_000_000
    while atomics.load(a.arrived) < a.threads and atomics.microseconds() < deadline:
        atomics.yield_core()
    a.met[task] = atomics.load(a.arrived)


def run_and_check(pool, shapes):
    finished = torch.zeros(1, dtype=torch.int64)
    seen = [torch.zeros(tasks + 1, dtype=torch.int64) for tasks, _ in shapes]
    launches = [
        Launch(count, tasks, CountArgs(finished, own), grain)
        for (tasks, grain), own in zip(shapes, seen, strict=True)
    ]
    pool.run(Program(launches))
    before = 0
    for own in seen:
        *places, beyond = own.tolist()
        assert (sorted(places), beyond) == ([*range(before + 1, before + len(own))], 0)
        before += len(places)


@pytest.fixture(scope="module", params=[1, 2, 3, 19])
def pool(request):
    return ThreadPool(request.param)


@given(st.lists(st.tuples(st.integers(0, 70), st.integers(1, 9)), max_size=30))
def test_every_task_runs_once_and_after_the_launches_before_it(pool, shapes):
    run_and_check(pool, shapes)


def test_every_thread_wakes_for_a_launch_after_a_long_pause(pool):
    time.sleep(0.1)
    arrived = torch.zeros(1, dtype=torch.int64)
    met = torch.zeros(pool.threads, dtype=torch.int64)
    pool.run(Program([Launch(meet, pool.threads, MeetArgs(arrived, met, pool.threads))]))
    assert met.tolist() == [pool.threads] * pool.threads


def test_the_workers_finish_a_program_that_is_left_to_them():
    pool = ThreadPool(3)
    finished = torch.zeros(1, dtype=torch.int64)
    arguments = CountArgs(finished, torch.zeros(50, dtype=torch.int64))
    before = time.monotonic()
    pool.run(Program([Launch(count, 50, arguments)] * 4), wait=False)
    started = pool.started
    while finished.item() < 200 and time.monotonic() < before + 60:
        time.sleep(0.001)
    assert finished.item() == 200
    pool.wait()
    assert before - 1e-6 <= started.ended_at <= time.monotonic()


def test_a_program_follows_one_that_was_not_waited_for(pool):
    finished = torch.zeros(1, dtype=torch.int64)
    early, late = torch.zeros(2, 10_000, dtype=torch.int64)
    programs = [Program([Launch(count, 10_000, CountArgs(finished, own))]) for own in (early, late)]
    pool.run(programs[0], wait=False)
    pool.run(programs[1])
    assert (early.max(), late.min()) == (10_000, 10_001)


def test_several_threads_can_share_a_pool(pool):
    with ThreadPoolExecutor(4) as callers:
        for each in [callers.submit(run_and_check, pool, [(40, 1)] * 20) for _ in range(40)]:
            each.result()


def test_the_workers_end_with_their_pool():
    before = set(threading.enumerate())
    pool = ThreadPool(3)
    workers = set(threading.enumerate()) - before
    run_and_check(pool, [(9, 1)])
    del pool
    gc.collect()
    for worker in workers:
        worker.join(30)
    assert [worker.is_alive() for worker in workers] == [False, False]


def test_a_worker_has_no_tensor_to_free_while_python_exits():
    """torch would take the GIL back inside a C++ destructor, which then aborts the process."""

    def count_tensors():
        gc.collect()
        return sum(type(each) is torch.Tensor for each in gc.get_objects())

    before = count_tensors()
    pool = ThreadPool(3)
    assert count_tensors() <= before
    run_and_check(pool, [(9, 1)])
