"""Signals that arrive while the engine runs a call on the main thread."""

import signal
import sys
from contextlib import contextmanager

import numpy as np
import pytest

import hcomm
from harness import Setup, assert_same, hear, raises, reduced, setups, tell, values
from hcomm_proto.ipc.regions import RegionExporter, RegionImporter

COUNT = 50_000


@contextmanager
def alarms(handler, period_s):
    before = signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, period_s, period_s)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


def call_in_a_handler(comm, is_queued, is_repeated, peer_is_refused_too):
    """Rank 1 holds back until rank 0's handler has run, so rank 0 is then in the middle of its call."""
    xs = [values(rank, COUNT) for rank in range(comm.size)]
    untouched, errors = xs[0].copy(), []
    for _ in range(is_repeated):
        comm.all_reduce(xs[comm.rank].copy())

    def handler(*_):
        if errors or not comm._queue.is_in_use_here:
            return
        errors.append(None)
        try:
            (comm.stream() if is_queued else comm).all_reduce(untouched)
        except hcomm.HcommError as error:
            errors[0] = error
        tell(comm.stream("other").all_reduce(1).wait())

    if comm.rank == 0:
        with alarms(handler, 0.02):
            assert_same(comm.all_reduce(xs[0].copy()), reduced(xs))
        with raises(hcomm.NotSupportedError, "signal handler", "'default'"):
            raise errors[0]
        assert_same(untouched, xs[0])
    else:
        assert comm.stream("other").all_reduce(1).wait() == 2
        hear()
        assert_same(comm.all_reduce(xs[1].copy()), reduced(xs))
        if peer_is_refused_too:
            with raises(hcomm.InvalidArgumentError):
                comm.all_reduce("not an array")
    if peer_is_refused_too:
        assert_same(comm.all_reduce(xs[comm.rank].copy()), reduced(xs))
    else:
        with raises(hcomm.MismatchError, "signal handler"):
            comm.all_reduce(xs[comm.rank].copy())


@pytest.mark.parametrize("peer_is_refused_too", [True, False], ids=["in step", "out of step"])
@pytest.mark.parametrize("is_repeated", [False, True], ids=["first", "repeated"])
@pytest.mark.parametrize("is_queued", [False, True], ids=["blocking", "queued"])
@setups(Setup(2, "shm"), Setup(2, "tcp", "unix"))
def test_a_collective_in_a_handler_is_refused_and_keeps_its_place(
    cluster, setup, is_queued, is_repeated, peer_is_refused_too
):
    job = cluster.start(call_in_a_handler, setup, is_queued, is_repeated, peer_is_refused_too)
    assert job.hear([0]) == [2]
    job.tell(ranks=[1])
    job.results()


def read_lent_memory_amid_signals(comm):
    x = comm.empty(5000, np.float32)
    comm.broadcast(x)
    # A handler in C, which does nothing here, since one in Python could not keep up.
    with alarms(slice, 50e-6 if comm.rank else 0):
        for turn in range(3000):
            x[:] = -1 if comm.rank else turn
            assert comm.broadcast(x)[-1] == turn


def test_signals_are_not_taken_for_a_peer_that_hung_up(cluster):
    cluster.run(read_lent_memory_amid_signals, Setup(2, "shm"))


def press_ctrl_c_in(comm, method):
    """The arrays are too large for the buffers of the ring, so each rank passes its outbox to the other."""

    def press(frame, event, _):
        if event == "call" and frame.f_code is method.__code__:
            signal.raise_signal(signal.SIGINT)

    comm.barrier()
    if comm.rank:
        with raises(hcomm.PeerLostError, "KeyboardInterrupt", ranks=[0]):
            for _ in range(2):
                comm.all_gather(values(1, 10 * COUNT))
        return
    sys.setprofile(press)
    try:
        with raises(KeyboardInterrupt):
            comm.all_gather(values(0, 10 * COUNT))
    finally:
        sys.setprofile(None)


@pytest.mark.parametrize("method", [RegionExporter.export, RegionImporter.receive_one], ids=["export", "import"])
def test_ctrl_c_is_not_lost_while_a_region_is_passed(cluster, method):
    cluster.run(press_ctrl_c_in, Setup(2, "shm"), method)
