"""Queued calls go on while their caller holds the GIL, and a rank that waits leaves its core alone."""

import ctypes
import operator
import os
import select
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import psutil
import pytest

from harness import LINKS, Setup, assert_same, hear, reduced, setups, tell, values, wait_until
from hcomm_service.engine.context import FIRST_STALL_REPORT_S

HELD_S_MAX = 3
WAIT_S = 3.5


def hold_the_gil_until_answered(question, answer, array):
    """Writes to one descriptor, and waits for the other. Gives what the array held before the GIL was let go."""
    libc, copy = ctypes.PyDLL(None), np.empty_like(array)
    watched = ctypes.create_string_buffer(struct.pack("ihh", answer, select.POLLIN, 0))
    addresses = [ctypes.c_void_p(each.ctypes.data) for each in (copy, array)]
    steps = [
        partial(libc.write, question, b"?", ctypes.c_size_t(1)),
        partial(libc.poll, watched, ctypes.c_ulong(1), 1000 * HELD_S_MAX),
        partial(libc.memcpy, *addresses, ctypes.c_size_t(array.nbytes)),
    ]
    list(map(operator.call, steps))  # No bytecode runs between the steps, so no other thread can take the GIL.
    return copy


def reduce_behind_a_c_call(comm, fifos, call_count, count, lateness_s):
    """Rank 1 starts its calls only once rank 0 holds the GIL, and answers when they are over."""
    xs = [values(rank, (call_count, count)) for rank in range(comm.size)]
    x, stream = xs[comm.rank].copy(), comm.stream()
    question, answer = (os.open(path, os.O_RDWR) for path in fifos)

    def queue_calls():
        # Once the barrier has ended on one rank, the calls before it have ended on both.
        return [*map(stream.all_reduce, x), stream.barrier()]

    try:
        for work in queue_calls():  # Making links and mapping a peer's memory do need the GIL.
            work.wait()
        x[:] = xs[comm.rank]
        if comm.rank == 0:
            queue_calls()
            seen = hold_the_gil_until_answered(question, answer, x)
        else:
            os.read(question, 1)
            time.sleep(lateness_s)
            queue_calls()[-1].wait()
            seen = x
            os.write(answer, b"!")
        stream.synchronize()
        assert_same(seen, reduced(xs))
    finally:
        os.close(question)
        os.close(answer)


@pytest.fixture
def fifos(tmp_path):
    paths = [tmp_path / "question", tmp_path / "answer"]
    for path in paths:
        os.mkfifo(path)
    return paths


@pytest.mark.parametrize(("call_count", "count"), [(1, 2), (1, 1_000_000), (20, 2), (8, 100_000)])
@setups(Setup(2, "shm"), Setup(2, "tcp"))
def test_queued_calls_finish_while_the_caller_holds_the_gil(cluster, setup, fifos, call_count, count):
    cluster.run(reduce_behind_a_c_call, setup, fifos, call_count, count, 0)


def test_a_queued_call_finishes_without_the_gil_when_its_peer_is_late(cluster, fifos):
    cluster.run(reduce_behind_a_c_call, Setup(2, "shm"), fifos, 1, 2, 1.5 * FIRST_STALL_REPORT_S)


def wait_for_rank_1(comm):
    """Gives rank 0's share of a core from the start of its call to the end, with all of its threads counted."""
    comm.all_reduce(np.ones(10))
    if comm.rank:
        hear()
    else:
        tell()
    start_s, used_s = time.monotonic(), time.process_time()
    assert_same(comm.all_reduce(np.ones(10)), np.full(10, 2.0))
    return (time.process_time() - used_s) / (time.monotonic() - start_s)


def test_a_rank_that_waits_for_seconds_uses_under_2_percent_of_a_core(cluster):
    jobs = {link: cluster.start(wait_for_rank_1, Setup(2, link)) for link in LINKS}
    for job in jobs.values():
        job.hear([0])
    time.sleep(WAIT_S)
    shares = {}
    for link, job in jobs.items():
        job.tell(ranks=[1])
        shares[link] = job.results()[0]
    assert max(shares.values()) < 0.02, shares


def receive_on_another_thread(comm):
    """Gives how often rank 0's progress thread woke in a second, while another thread was blocked in `recv`."""
    if comm.rank:
        for turn in range(2):
            comm.send(values(turn, 10), 0)
            hear()
        return None
    out = np.zeros(10, np.float32)
    comm.recv(out, 1)
    [mailbox] = [psutil.Process(each.native_id) for each in threading.enumerate() if each.name == "hcomm-mailbox"]
    with ThreadPoolExecutor(1) as threads:
        receiving = threads.submit(comm.recv, out, 1)
        time.sleep(0.3)
        earlier_count = mailbox.num_ctx_switches().voluntary
        time.sleep(1)
        wake_count = mailbox.num_ctx_switches().voluntary - earlier_count
        tell()
        assert receiving.result() == 1
    assert_same(out, values(1, 10))
    wait_until(lambda: mailbox.num_ctx_switches().voluntary > earlier_count + wake_count)
    tell()
    return wake_count


@setups(Setup(2, "shm"), Setup(2, "tcp"))
def test_the_progress_thread_sleeps_through_a_long_call_and_wakes_after_it(cluster, setup):
    job = cluster.start(receive_on_another_thread, setup, fresh=True)
    for _ in range(2):
        job.hear([0])
        job.tell(ranks=[1])
    assert job.results()[0] < 10  # It would be 20 if the thread kept backing off.
