"""The signature check, timeouts, aborts and dead ranks: every rank gets an error, and none a wrong result."""

import os
import signal
import threading

import numpy as np
import pytest

import hcomm
from harness import Setup, assert_same, each_hosting, each_path, hear, raises, setups, tell, values, wait_until

# What ranks 0 and 2 call, what rank 1 calls, and words that the error must show.
MISMATCHES = {
    "op": (lambda c: c.all_reduce(np.ones(3)), lambda c: c.all_gather(np.ones(3)), "all_reduce", "all_gather"),
    "dtype": (lambda c: c.all_reduce(np.ones(3, "f4")), lambda c: c.all_reduce(np.ones(3, "i4")), "float32", "int32"),
    "count": (lambda c: c.all_reduce(np.ones(37)), lambda c: c.all_reduce(np.ones(300_001)), 37, 300_001),
    "empty": (lambda c: c.all_reduce(np.ones(37)), lambda c: c.all_reduce(np.ones(0)), 37),
    "reduction": (lambda c: c.all_reduce(np.ones(3)), lambda c: c.all_reduce(np.ones(3), op="max"), "sum", "max"),
    "root": (lambda c: c.broadcast(np.ones(3)), lambda c: c.broadcast(np.ones(3), root=1), "root=0", "root=1"),
    "label": (lambda c: c.barrier(label="load"), lambda c: c.barrier(label="save"), "load", "save"),
    "counts": (
        lambda c: c.all_gather_v(np.ones(2), counts=[2, 2, 2]),
        lambda c: c.all_gather_v(np.ones(2), counts=[2, 2, 5]),
        "all_gather_v",
    ),
}


def call_something_else(comm, kinds):
    for kind in kinds:
        usual, odd, *words = MISMATCHES[kind]
        with comm.split(0) as sub:
            sub.all_reduce(1)
            with raises(hcomm.MismatchError, *words):
                (odd if comm.rank == 1 else usual)(sub)
                assert kind == "root"  # Only there may a rank not depend on the offender.
                sub.barrier()
            with raises(hcomm.MismatchError, *words):
                sub.all_reduce(1)
            comm.barrier()


@each_path
def test_ranks_that_make_different_calls_all_get_a_lasting_error(cluster, setup):
    cluster.run(call_something_else, setup, list(MISMATCHES))


def be_refused_alone(comm):
    if comm.rank == 1:
        with raises(hcomm.InvalidArgumentError):
            comm.all_reduce(np.ones(3), out=np.ones(4))
    with raises(hcomm.MismatchError):
        comm.all_reduce(np.ones(3))


@each_hosting
def test_a_call_refused_on_one_rank_is_not_matched_with_its_next(cluster, setup):
    cluster.run(be_refused_alone, setup)


def wait_for_a_late_rank(comm):
    comm.barrier()
    x = values(comm.rank, 100)
    if comm.rank == 1:
        hear()
        # The others may raise before their news gets here, and until then their parts would complete this call.
        wait_until(lambda: comm.status == "broken")
    with raises(hcomm.CommTimeoutError, "rank 1", ranks=[1]):
        comm.all_reduce(x, out=np.empty_like(x), timeout=0.5)
    assert_same(x, values(comm.rank, 100))
    with raises(hcomm.CommTimeoutError, ranks=[1]):
        comm.barrier()
    tell()
    hear()


@setups(Setup(3), Setup(3, "tcp", "unix"), Setup(5, "mixed", "mixed"))
def test_a_timeout_names_the_late_rank_and_breaks_the_communicator(cluster, setup):
    job = cluster.start(wait_for_a_late_rank, setup)
    job.hear([rank for rank in range(setup.size) if rank != 1])
    job.tell(ranks=[1])
    job.hear([1])
    job.tell()
    job.results()


def reduce_until_stopped(comm):
    comm.barrier()
    tell(os.getpid())
    while True:
        for count in (10, 300_000):
            assert (comm.all_reduce(np.full(count, comm.rank + 1)) == comm.size * (comm.size + 1) // 2).all()


def assert_lost(errors, rank, *words):
    for error in errors:
        with raises(hcomm.PeerLostError, f"rank {rank}", *words, ranks=[rank]):
            raise error


@pytest.mark.parametrize(
    "setup, victim",
    [
        (Setup(2, "shm"), 1),
        (Setup(3, "tcp"), 0),
        (Setup(3, "grpc"), 2),
        (Setup(3, "shm", "unix"), 0),
        (Setup(3, "tcp", "remote"), 1),
        (Setup(8, "mixed", "mixed"), 4),
    ],
    ids=str,
)
def test_every_rank_is_told_which_one_was_killed(cluster, setup, victim):
    job = cluster.start(reduce_until_stopped, setup)
    job.hear()
    job.workers[victim].signal(signal.SIGKILL)
    assert_lost(job.outcomes([rank for rank in range(setup.size) if rank != victim]), victim)


@setups(Setup(3, "shm", "unix"), Setup(3, "grpc", "remote"))
def test_a_killed_daemon_is_lost_to_its_client_and_to_its_peers(cluster, setup):
    job = cluster.start(reduce_until_stopped, setup)
    job.hear()
    job.daemons[0].signal(signal.SIGKILL)
    own, *others = job.outcomes()
    assert type(own) is hcomm.DaemonLostError, own
    assert_lost(others, 0)


def test_a_frozen_rank_is_lost_after_the_liveness_timeout(cluster):
    job = cluster.start(reduce_until_stopped, Setup(3, "mixed"), config={"liveness_timeout": 1.5})
    job.hear()
    job.workers[2].signal(signal.SIGSTOP)
    assert_lost(job.outcomes([0, 1]), 2)


def give_up(comm, how):
    comm.barrier()
    if comm.rank != 1:
        works = [comm.stream().all_reduce(1), comm.stream().recv(np.zeros(1), 1)]
        tell()
        with pytest.raises(hcomm.PeerLostError):
            comm.stream().synchronize()
        return [work.exception() for work in works]
    hear()
    if how == "raise":
        raise KeyError("out of data")
    if how == "leave":
        return comm.destroy()
    pending = comm.stream("side").barrier()
    threading.Timer(0.05, comm.abort, ["out of data"]).start()
    for call in (lambda: comm.recv(np.zeros(1), 0), pending.wait, comm.barrier):
        with raises(hcomm.ClosedError):
            call()
    return None


@pytest.mark.parametrize("how", ["abort", "raise", "leave"])
@each_path
def test_a_rank_that_gives_up_is_named_with_its_reason(cluster, setup, how):
    job = cluster.start(give_up, setup, how)
    job.hear([0, 2])
    job.tell(ranks=[1])
    first, own, last = job.outcomes()
    assert type(own) is KeyError if how == "raise" else own is None, own
    assert_lost(first + last, 1, *["out of data"] * (how != "leave"))
