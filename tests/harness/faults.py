"""Work for ranks to be doing when a fault strikes, and checks of the errors that follow."""

import ctypes
import itertools
import random
import socket
import time

import numpy as np

import hcomm
from harness.arrays import assert_same, reduced, values
from harness.ranks import raises, tell

SMALL, LARGE = 10, 1_500_000  # Elements of float32.
# Far above the pauses of a busy machine, or a live rank would be taken for lost.
LIVENESS_S = 1.5


def work_until_stopped(comm, call="all_reduce", count=SMALL, shared=False):
    """Tells the test once its links are up. Data changes with each call, so a stale result is a wrong one."""
    x, out = ((comm.empty if shared else np.empty)(count, np.float32) for _ in range(2))
    ahead, behind = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    inputs = [[values(10 * turn + rank, count) for rank in range(comm.size)] for turn in range(3)]
    expected = [reduced(xs) if call == "all_reduce" else xs[behind] for xs in inputs]
    for step in itertools.count():
        x[:] = inputs[step % 3][comm.rank]
        try:
            if call == "all_reduce":
                comm.all_reduce(x, out=out)
            else:
                comm.batch_send_recv([hcomm.Send(x, ahead), hcomm.Recv(out, behind)])
        except hcomm.HcommError:
            assert_same(x, inputs[step % 3][comm.rank])
            x[:] = np.nan  # It is ours again, so no peer may still return a result that was read from it.
            raise
        assert_same(out, expected[step % 3])
        if step == 0:
            tell()


def await_random_moment(job, *seed):
    job.hear()
    time.sleep(random.Random(repr(seed)).uniform(0, 0.1))


def hold_gil(duration_s):
    ctypes.PyDLL(None).usleep(int(duration_s * 1e6))


def others(job, *ranks):
    return [rank for rank in range(len(job.workers)) if rank not in ranks]


def full_name(job, rank):
    return f"rank {rank} (host {socket.gethostname()}, pid {job.workers[rank].pid})"


def assert_all(errors, error_type, *words, ranks):
    assert errors
    for error in errors:
        assert isinstance(error, BaseException), f"{error!r} was returned"
        with raises(error_type, *words, ranks=ranks):
            raise error


def assert_others_lose(job, victim, *words):
    errors = job.outcomes(others(job, victim))
    assert_all(errors, hcomm.PeerLostError, full_name(job, victim), *words, ranks=[victim])
