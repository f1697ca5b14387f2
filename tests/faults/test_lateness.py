"""A rank that is alive but late is waited for, named in the log, and blamed only at the timeout."""

import logging.handlers
import queue
import time

import numpy as np
import psutil
import pytest

import hcomm
from harness import Checker, Setup, assert_same, hear, reduced, setups, tell, values, wait_until
from harness.faults import LARGE, LIVENESS_S, SMALL, assert_all, full_name, hold_gil, others


def come_late(comm, pause, late_s, linked):
    if linked:
        Checker(comm).check(SMALL)
    if comm.rank == 1:
        pause(late_s)
    Checker(comm).check(SMALL)


@setups(Setup(3, "grpc"), Setup(4, "mixed", "mixed"), Setup(3, "tcp", "unix"), Setup(3, "shm", "remote"))
def test_a_rank_that_holds_its_gil_is_not_lost(cluster, setup):
    cluster.run(come_late, setup, hold_gil, 2 * LIVENESS_S, True, config={"liveness_timeout": LIVENESS_S})


@setups(Setup(3, "shm"), Setup(3, "tcp"), Setup(3, "grpc"))
def test_a_rank_may_hold_its_gil_while_others_make_their_first_links_to_it(cluster, setup):
    cluster.run(come_late, setup, hold_gil, 4, False, config={"liveness_timeout": LIVENESS_S})


def wait_and_log(comm):
    comm.barrier()
    if comm.rank == 1:
        hear()
    records = queue.SimpleQueue()
    logging.getLogger("hcomm").addHandler(handler := logging.handlers.QueueHandler(records))
    try:
        work = comm.stream().all_reduce(values(comm.rank, LARGE))
        if comm.rank != 1 and not hear():
            tell(records.get().getMessage())
        assert_same(work.wait(), reduced([values(rank, LARGE) for rank in range(comm.size)]))
    finally:
        logging.getLogger("hcomm").removeHandler(handler)


@setups(Setup(5, "mixed", "mixed"))
def test_every_log_names_the_late_rank_while_the_others_sleep(cluster, setup):
    job = cluster.start(wait_and_log, setup, config={"liveness_timeout": LIVENESS_S})
    for rank in others(job, 1):
        job.tell(rank in job.daemons, [rank])
    for rank in others(job, 1):
        if daemon := job.daemons.get(rank):
            line = wait_until(lambda: [line for line in daemon.new_stderr.splitlines() if "waited" in line])[0]
        else:
            (line,) = job.hear([rank])
        assert f"for {full_name(job, 1)} in all_reduce(" in line
    waiting = [psutil.Process(process.pid) for process in (*job.workers, *job.daemons.values())]
    before_s = [sum(process.cpu_times()[:2]) for process in waiting]
    time.sleep(1)
    used_s = [sum(process.cpu_times()[:2]) - start_s for process, start_s in zip(waiting, before_s, strict=True)]
    assert max(used_s) < 0.15, "a process spins"
    job.tell(ranks=[1])
    job.results()


def never_come(comm, absent, holds_gil, count):
    comm.barrier()
    if comm.rank in absent:
        if holds_gil:
            hold_gil(2 * LIVENESS_S + 1)
        return hear()
    return comm.all_reduce(np.ones(count), timeout=2 * LIVENESS_S - 0.5)


@pytest.mark.parametrize(
    "setup, absent, holds_gil, count",
    [
        (Setup(5, "shm"), [0, 3], False, LARGE),
        (Setup(4, "tcp"), [2], True, LARGE),
        (Setup(3, "grpc"), [0], True, SMALL),
        (Setup(5, "mixed", "mixed"), [1, 2], True, SMALL),
    ],
    ids=str,
)
def test_a_timeout_names_only_the_ranks_that_never_arrived(cluster, setup, absent, holds_gil, count):
    job = cluster.start(never_come, setup, absent, holds_gil, count, config={"liveness_timeout": LIVENESS_S})
    errors = job.outcomes(others(job, *absent))
    assert_all(errors, hcomm.CommTimeoutError, "did not arrive", "all_reduce(", "call 1 ", ranks=absent)
    job.tell(ranks=absent)
    job.results(absent)
