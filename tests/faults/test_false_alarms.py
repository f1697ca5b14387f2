"""Events that look like a death, and are none: pauses, and ranks that leave together."""

import os
import signal
import time

import numpy as np
import pytest

import hcomm
from harness import Checker, Setup, hear, raises, setups, tell, wait_until
from harness.faults import LIVENESS_S, SMALL, assert_all, hold_gil
from hcomm._communicator import state_of

CONFIG = {"liveness_timeout": LIVENESS_S}


def pause(workers, skew_s=0.1):
    """Stops them one after another, so that each has a ping unanswered, and wakes them in the other order."""
    for worker in workers:
        worker.signal(signal.SIGSTOP)
        time.sleep(0.5)
    time.sleep(LIVENESS_S)
    for worker in workers[::-1]:
        worker.signal(signal.SIGCONT)
        time.sleep(skew_s)


def check_before_and_after(comm):
    Checker(comm).check(SMALL)
    tell()
    hear()
    time.sleep(LIVENESS_S)  # Time for a false alarm to be raised.
    Checker(comm).check(SMALL)


@setups(Setup(2, "shm"), Setup(2, "grpc"))
def test_a_job_that_is_paused_as_a_whole_goes_on(cluster, setup):
    job = cluster.start(check_before_and_after, setup, config=CONFIG)
    job.hear()
    pause(job.workers)
    job.tell()
    job.results()


def wait_to_lose_rank_1(comm):
    tell()
    if comm.rank == 1:
        hear()
    comm.barrier()


def test_a_rank_that_does_not_wake_with_the_rest_is_still_lost(cluster):
    job = cluster.start(wait_to_lose_rank_1, Setup(2), config=CONFIG)
    job.hear()
    job.workers[1].signal(signal.SIGSTOP)
    pause(job.workers[:1])
    assert_all(job.outcomes([0]), hcomm.PeerLostError, "silent", ranks=[1])


def join_when_told(root_info, rank):
    if rank == 2:
        hear()
    tell()
    config = hcomm.Config(liveness_timeout=LIVENESS_S)
    with hcomm.comm_init_root_info(3, root_info, rank, config) as comm:
        return comm.all_reduce(rank + 1)


def test_a_pause_while_ranks_are_joining_harms_nothing(cluster):
    host = cluster.start_each(hcomm.get_root_info, [()])
    (root_info,) = host.results()
    job = cluster.start_each(join_when_told, [(root_info, rank) for rank in range(3)])
    job.hear([0, 1])
    time.sleep(0.3)
    pause([*host.workers, *job.workers[:2]])
    job.tell(ranks=[2])
    job.hear([2])
    assert job.results() == [6] * 3


def shrink_when_told(comm):
    tell()
    if comm.rank == 2:
        hear()
    comm = comm.shrink()
    return comm.size, comm.all_reduce(comm.rank + 1)


def test_a_pause_during_a_shrink_leaves_nobody_out(cluster):
    job = cluster.start(shrink_when_told, Setup(3), config=CONFIG)
    job.hear()
    pause(job.workers[::-1])
    job.tell(ranks=[2])
    assert job.results() == [(3, 6)] * 3


def outstay_the_others(comm, holds_gil):
    comm.barrier()
    if comm.rank:
        return None
    if holds_gil:
        hold_gil(1)
    view = state_of(comm).session._member.liveness.view
    wait_until(lambda: all(map(view.is_gone, range(1, comm.size))) or view.losses)
    assert not view.losses
    with raises(hcomm.PeerLostError, "left before"):
        comm.barrier()
    with comm.shrink() as alone:
        return alone.size


@pytest.mark.parametrize("holds_gil", [False, True])
@pytest.mark.parametrize("size", [2, 8])
def test_the_last_rank_hears_that_all_the_others_left_and_can_go_on_alone(cluster, size, holds_gil):
    assert cluster.run(outstay_the_others, Setup(size), holds_gil)[0] == 1


def shrink_while_the_others_leave(comm):
    comm.barrier()
    if comm.rank == 4:
        os.kill(os.getpid(), signal.SIGKILL)
    if comm.rank >= 2:
        return time.sleep(0.1 * comm.rank)
    return comm.shrink().all_reduce(np.arange(3) + comm.rank).tolist()


def test_ranks_that_leave_during_a_shrink_do_not_count_against_its_majority(cluster):
    job = cluster.start(shrink_while_the_others_leave, Setup(5))
    assert job.outcomes()[:4] == [[1, 3, 5], [1, 3, 5], None, None]
