"""shrink, with real deaths, freezes and partitions. test_agreement.py has the races that these cannot aim at."""

import contextlib
import math
import os
import signal
import time

import numpy as np
import pytest

import hcomm
from harness import Checker, Setup, each_hosting, each_path, hear, raises, setups, tell, wait_until
from harness.faults import LARGE, LIVENESS_S, SMALL, assert_all, await_random_moment, others, work_until_stopped
from harness.relay import Relay, Touching, start_behind
from hcomm._one_sided.mapping import entering
from hcomm._one_sided.windows import window_state


def survive(comm, count=SMALL):
    name, kept = comm.name, comm.empty(3)
    kept[:] = comm.rank
    with raises(hcomm.PeerLostError):
        work_until_stopped(comm, count=count)
    finished = comm.describe()["streams"]["default"]["finished"]
    smaller = comm.shrink()
    assert (smaller.name, smaller.status, comm.status) == (name, "ready", "closed")
    assert hcomm.get_comm_handle_by_group(name) is smaller
    assert smaller.previous_ranks[smaller.rank] == comm.rank == kept[0]
    assert smaller.previous_completed[smaller.rank] == {"default": finished}
    assert smaller.rank_table.size == smaller.size
    with raises(hcomm.ClosedError, "successor"):
        comm.barrier()
    Checker(smaller).check(1000)
    return smaller.previous_ranks, smaller.previous_completed


@setups(Setup(3, "shm"), Setup(4, "tcp", "unix"), Setup(3, "grpc", "remote"), Setup(5, "mixed", "mixed"))
@pytest.mark.parametrize("victim", [0, 2])
def test_survivors_go_on_in_their_old_order(cluster, setup, victim):
    job = cluster.start(survive, setup, LARGE)
    await_random_moment(job, setup, victim)
    job.workers[victim].signal(signal.SIGKILL)
    first, *rest = job.results(others(job, victim))
    assert first[0] == others(job, victim) and all(view == first for view in rest)


def survive_all(comm, size):
    with raises(hcomm.PeerLostError):
        work_until_stopped(comm)
    original = comm.rank
    while True:
        comm = comm.shrink()
        with contextlib.suppress(hcomm.PeerLostError):
            while comm.size > size:
                comm.barrier()
            return comm.all_gather(original).tolist()


@pytest.mark.parametrize("delay_s", [0, 0.04, 0.06, 0.1])
def test_more_die_during_the_shrink(cluster, delay_s):
    job = cluster.start(survive_all, Setup(5), 3)
    job.hear()
    job.workers[0].signal(signal.SIGKILL)
    time.sleep(delay_s)
    job.workers[1].signal(signal.SIGKILL)  # It hosts the rendezvous.
    assert job.results([2, 3, 4]) == [[2, 3, 4]] * 3


def outlast_a_freeze(comm):
    with raises(hcomm.PeerLostError):
        work_until_stopped(comm)
    comm = comm.shrink()
    tell(comm.previous_ranks)
    hear()
    Checker(comm).check(1000)


@pytest.mark.parametrize("victim, link", [(0, "shm"), (3, "tcp")])
def test_a_frozen_rank_wakes_to_find_itself_excluded(cluster, victim, link):
    job = cluster.start(outlast_a_freeze, Setup(4, link), config={"liveness_timeout": LIVENESS_S})
    job.hear()
    job.workers[victim].signal(signal.SIGSTOP)
    survivors = others(job, victim)
    assert job.hear(survivors) == [survivors] * 3
    job.workers[victim].signal(signal.SIGCONT)
    assert_all(job.outcomes([victim]), hcomm.PeerLostError, "is excluded", "hcomm.join", ranks=[victim])
    job.tell(ranks=survivors)
    job.results(survivors)


def test_after_a_partition_only_the_majority_goes_on(cluster):
    with contextlib.closing(Relay()) as relay:
        job = start_behind(relay, cluster, survive, Setup(3, "tcp"), liveness_timeout=LIVENESS_S)
        job.hear()
        relay.stall(Touching(job.workers[0].pid))
        assert [ranks for ranks, _ in job.results([1, 2])] == [[1, 2]] * 2
        assert type(job.outcomes([0])[0]) is hcomm.PeerLostError


def need_a_majority(comm):
    with raises(hcomm.PeerLostError):
        work_until_stopped(comm)
    with raises(hcomm.PeerLostError, "1 of 2", "no majority", "exclude", ranks=[0]):
        comm.shrink()
    with raises(hcomm.InvalidArgumentError, "excludes itself"):
        comm.shrink(exclude=[1])
    for bad in (5, [2], ["0"]):
        with raises(hcomm.InvalidArgumentError, "exclude"):
            comm.shrink(exclude=bad)
    comm = comm.shrink(exclude=[0])
    return comm.previous_ranks, comm.all_reduce(5)


@setups(Setup(2), Setup(2, hosting="unix"))
def test_half_is_no_majority_unless_the_rest_is_excluded(cluster, setup):
    job = cluster.start(need_a_majority, setup)
    job.hear()
    job.workers[0].signal(signal.SIGKILL)
    assert job.results([1]) == [([1], 5)]


def drop_a_healthy_rank(comm):
    comm.all_reduce(np.ones(LARGE))
    if comm.rank == 0:
        with raises(hcomm.PeerLostError):
            comm.barrier()
        tell()
        hear()
        with raises(hcomm.PeerLostError, "is excluded"):
            comm.shrink()
        assert comm.status == "closed"
        return
    comm = comm.shrink(exclude=[0])
    tell()
    hear()
    Checker(comm).check(SMALL)
    tell()
    hear()


@each_path
def test_a_healthy_rank_can_be_excluded(cluster, setup):
    job = cluster.start(drop_a_healthy_rank, setup)
    job.hear()
    job.tell()
    job.results([0])
    job.hear([1, 2])
    job.tell(ranks=[1, 2])
    job.results([1, 2])


def shrink_with_one_late(comm, timeout):
    comm.barrier()
    if comm.rank == 0:
        time.sleep(1.5)
    with contextlib.suppress(hcomm.PeerLostError):
        return comm.shrink(timeout=timeout).previous_ranks
    return None


@pytest.mark.parametrize("timeout, expected", [(None, [[0, 1, 2]] * 3), (0.5, [None, [1, 2], [1, 2]])])
def test_a_live_rank_is_waited_for_until_the_timeout(cluster, timeout, expected):
    assert cluster.run(shrink_with_one_late, Setup(3), timeout) == expected


def shrink_a_family(comm):
    sub = comm.create_sub_comm([3, 2, 1], name="sub") if comm.rank else None
    comm.barrier()
    tell()
    hear()
    if comm.rank == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    with raises(hcomm.PeerLostError):
        comm.barrier()
    comm = comm.shrink()
    if sub:
        with sub.shrink() as sub:
            assert (sub.name, sub.is_world, sub.all_gather(comm.rank).tolist()) == ("sub", False, [2, 1])
    with comm.split(0) as again:
        Checker(again).check(SMALL)


def test_a_sub_communicator_shrinks_by_itself(cluster):
    job = cluster.start(shrink_a_family, Setup(4))
    job.hear()
    job.tell()
    job.results([0, 1, 3])


async def survive_on_a_loop(comm):
    await comm.barrier()
    comm.suspend()
    await comm.clean()
    await comm.resume()
    assert await comm.grow() is comm
    await comm.barrier()
    if comm.rank == 0:
        return await comm.destroy()
    with raises(hcomm.PeerLostError):
        await comm.barrier()
    smaller = await comm.shrink()
    return smaller.previous_ranks, await smaller.all_reduce(smaller.rank), smaller.status


def test_asyncio_has_it_all(cluster):
    assert cluster.run(survive_on_a_loop, Setup(3)) == [None, *[([1, 2], 1, "ready")] * 2]


def give_up_waiting(comm):
    comm.barrier()
    tell()
    if comm.rank == 2:
        hear()
    return comm.shrink().previous_ranks


@setups(Setup(3), Setup(3, hosting="unix"))
def test_ctrl_c_ends_a_shrink_and_the_others_go_on(cluster, setup):
    job = cluster.start(give_up_waiting, setup)
    job.hear()
    time.sleep(0.3)
    job.workers[0].signal(signal.SIGINT)
    assert type(job.outcomes([0])[0]) is KeyboardInterrupt
    job.tell(ranks=[2])
    assert job.results([1, 2]) == [[1, 2]] * 2


def leave_out_a_stuck_rank(comm):
    comm.barrier()
    if comm.rank == 2:
        return hear()
    stuck = comm.stream("side").all_reduce(np.ones(SMALL), timeout=math.inf)
    smaller = comm.shrink(exclude=[2])
    assert isinstance(wait_until(stuck.exception), hcomm.SuspendedError | hcomm.PeerLostError)
    return smaller.all_reduce(comm.rank + 1)


@each_hosting
def test_a_queued_call_that_cannot_finish_does_not_hold_up_a_shrink(cluster, setup):
    job = cluster.start(leave_out_a_stuck_rank, setup)
    assert job.results([0, 1]) == [3, 3]
    job.tell(ranks=[2])
    job.results([2])


def shrink_in_a_hurry(comm):
    comm.barrier()
    tell()
    hear()
    return comm.shrink(timeout=2).previous_ranks


def test_a_frozen_host_that_nobody_has_missed_yet_does_not_fail_a_short_shrink(cluster):
    job = cluster.start(shrink_in_a_hurry, Setup(3), config={"liveness_timeout": 30})
    job.hear()
    job.workers[0].signal(signal.SIGSTOP)
    job.tell(ranks=[1, 2])
    assert job.results([1, 2]) == [[1, 2]] * 2


def stop_inside_a_put(comm):
    windows = comm.one_sided.exchange(comm.one_sided.register(comm.empty(100)))
    if comm.rank == 1:
        with entering(window_state(windows[0]).place.gate):
            comm.barrier()
            return hear()
    comm.barrier()
    with pytest.warns(RuntimeWarning, match="800 bytes.*copy"):
        return comm.shrink(exclude=[1]).size


def test_the_owner_is_warned_if_an_excluded_rank_may_still_write_its_array(cluster):
    job = cluster.start(stop_inside_a_put, Setup(2))
    assert job.results([0]) == [1]
    job.tell(ranks=[1])
    job.results([1])
