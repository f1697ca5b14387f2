"""Ctrl-C at each point of a call at which Python can raise it: nobody hangs, and the others name that rank."""

import contextlib
import gc
import itertools
import sys

import numpy as np
import pytest

import hcomm
from harness import Setup, assert_same, raises, setups, values


@contextlib.contextmanager
def interrupt_at(point):
    """Python runs signal handlers as a function starts, and as one that is written in C returns."""
    points = itertools.count()

    def profile(frame, event, _):
        if event in ("call", "c_return") and frame.f_globals["__name__"].startswith("hcomm") and next(points) == point:
            raise KeyboardInterrupt

    gc.disable()  # A finalizer would swallow the interrupt, and CPython may crash if that is as it calls `profile`.
    sys.setprofile(profile)
    try:
        yield
    finally:
        sys.setprofile(None)
        gc.enable()


def exchange(comm, call):
    x, out, peer = values(comm.rank, 10), np.zeros(10, np.float32), 1 - comm.rank
    if call == "all_reduce":
        return comm.all_reduce(x, out=out) - x
    comm.batch_send_recv([hcomm.Send(x, peer), hcomm.Recv(out, peer)])
    return out


def interrupt_at_each_point(comm, call, points):
    for point in points:
        with comm.split(0) as sub:
            exchange(sub, call)
            sub.barrier()
            if comm.rank == 0:
                with pytest.raises(KeyboardInterrupt), sub, interrupt_at(point):
                    while True:
                        assert_same(exchange(sub, call), values(1, 10))
            else:
                with raises(hcomm.PeerLostError, "KeyboardInterrupt", ranks=[0]):
                    while True:
                        assert_same(exchange(sub, call), values(0, 10))


@pytest.mark.parametrize("call, point_count", [("all_reduce", 40), ("send_recv", 80)])
@setups(Setup(2, "shm"), Setup(2, "shm", "unix"))
def test_ctrl_c_at_any_point_of_a_call_leaves_nobody_waiting(cluster, setup, call, point_count):
    cluster.run(interrupt_at_each_point, setup, call, range(point_count))
