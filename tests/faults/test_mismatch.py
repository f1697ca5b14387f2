"""Ranks that make different calls: each error shows the call's number, and what each group of ranks called."""

import time

import numpy as np
import pytest

import hcomm
from harness import Setup, assert_same, raises, setups, values
from harness.faults import LARGE, SMALL

ODD_RANK = 2
every_way = setups(*(Setup(4, link) for link in ("shm", "tcp", "grpc")), Setup(4, "mixed", "mixed"))


def skip_a_call(comm):
    if comm.rank != ODD_RANK:
        comm.all_reduce(np.ones(SMALL))
    comm.all_gather(np.ones(SMALL))


def claim_the_root(comm, count):
    x = comm.broadcast(values(comm.rank, count), root=ODD_RANK if comm.rank == ODD_RANK else 0)
    assert_same(x, values(ODD_RANK if comm.rank == ODD_RANK else 0, count))


def leave_the_root_to_another(comm, call):
    getattr(comm, call)(np.ones(SMALL), root=0 if comm.rank == ODD_RANK else ODD_RANK)


def pick_another_algorithm(comm):
    small, large = np.ones(SMALL), np.ones(LARGE)
    assert comm.explain("all_reduce", small.nbytes).algorithm != comm.explain("all_reduce", large.nbytes).algorithm
    comm.all_reduce(small if comm.rank == ODD_RANK else large)


def differ_before_the_others_come(comm):
    time.sleep(0.1 * (comm.rank not in (0, ODD_RANK)))
    comm.broadcast(np.ones(SMALL, "i4" if comm.rank == ODD_RANK else "f4"))


# The call, and what the usual ranks' line and the odd rank's line show.
MISMATCHES = {
    "skipped": (skip_a_call, "all_reduce", "all_gather"),
    "two_roots": (lambda comm: claim_the_root(comm, SMALL), "root=0", "root=2"),
    "two_large_roots": (lambda comm: claim_the_root(comm, LARGE), "root=0", "root=2"),
    "no_root_to_send": (lambda comm: leave_the_root_to_another(comm, "broadcast"), "root=2", "root=0"),
    "no_root_to_receive": (lambda comm: leave_the_root_to_another(comm, "reduce"), "root=2", "root=0"),
    "latecomers": (differ_before_the_others_come, "float32", "int32"),
    "algorithm": (pick_another_algorithm, str(LARGE), str(SMALL)),
}


def differ(comm, kind):
    comm.barrier()
    comm.barrier()
    with raises(hcomm.MismatchError, "call 2 of stream 'default'") as caught:
        MISMATCHES[kind][0](comm)
        comm.barrier()  # A rank that does not depend on the offender hears of it here.
    return caught[0]


@pytest.mark.parametrize("kind", MISMATCHES)
@every_way
def test_the_error_shows_what_each_group_called(cluster, setup, kind):
    _, usual, odd = MISMATCHES[kind]
    for error in cluster.run(differ, setup, kind):
        groups = dict(line.strip().split(": ", 1) for line in str(error).splitlines() if line.startswith("  "))
        assert groups.keys() == {"ranks 0, 1, 3", "rank 2"}, error
        assert usual in groups["ranks 0, 1, 3"] and odd in groups["rank 2"], error
        assert error.ranks == (ODD_RANK,)


def skip_the_last_call(comm):
    comm.barrier()
    if comm.rank != ODD_RANK:
        with raises(hcomm.PeerLostError, "left before call 1 ", "all_reduce(", ranks=[ODD_RANK]):
            comm.all_reduce(np.ones(LARGE))


@every_way
def test_a_rank_that_skips_the_last_call_and_leaves_is_named(cluster, setup):
    cluster.run(skip_the_last_call, setup)


def expect_other_counts(comm):
    counts = [3] * comm.size
    counts[0] += comm.rank == ODD_RANK
    with raises(hcomm.MismatchError, "all_to_all_v", "call 0 of stream", ranks=[0, ODD_RANK]):
        for part in comm.all_to_all_v([values(comm.rank, 3)] * comm.size, recv_counts=counts):
            assert len(part) == 3
        comm.barrier()


@every_way
def test_wrong_recv_counts_name_the_sender_and_the_receiver(cluster, setup):
    cluster.run(expect_other_counts, setup)


def receive_something_else(comm, count):
    with raises(hcomm.MismatchError, "send", "recv", "float32", "int32", ranks=[1, ODD_RANK]):
        if comm.rank == 1:
            comm.send(values(1, count), ODD_RANK)
        elif comm.rank == ODD_RANK:
            comm.recv(np.zeros(count, np.int32), 1)
        comm.barrier()


@pytest.mark.parametrize("count", [SMALL, LARGE])
@every_way
def test_a_send_and_its_receive_that_differ_are_both_shown_to_all(cluster, setup, count):
    cluster.run(receive_something_else, setup, count)
