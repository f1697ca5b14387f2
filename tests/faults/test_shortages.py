"""A rank that has run out of descriptors, threads or memory says so, and no other rank is blamed."""

import contextlib
import os
import resource
import socket
import threading

import numpy as np
import psutil
import pytest

import hcomm
from harness import Setup, assert_same, hear, raises, reduced, tell, values, wait_until
from harness.faults import LARGE, LIVENESS_S, assert_all, full_name
from hcomm._communicator import state_of
from hcomm_service.links import descriptors
from hcomm_service.membership import shortages

# A lasting shortage is reported after this long.
IMPATIENT = {"liveness_timeout": LIVENESS_S}
DESCRIPTORS_MAX = 256


@contextlib.contextmanager
def limited(limit, value):
    before = resource.getrlimit(limit)
    resource.setrlimit(limit, (value, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(limit, before)


@contextlib.contextmanager
def no_descriptors(free=0):
    with limited(resource.RLIMIT_NOFILE, DESCRIPTORS_MAX), contextlib.ExitStack() as files:
        with contextlib.ExitStack() as freed, contextlib.suppress(OSError):
            for _ in range(free):
                freed.callback(os.close, os.eventfd(0))
            while True:
                files.callback(os.close, os.eventfd(0))
        yield files


def no_memory(free_bytes=256 << 20):
    return limited(resource.RLIMIT_AS, psutil.Process().memory_info().vms + free_bytes)


@contextlib.contextmanager
def no_threads():
    """`ulimit -u` does not bind root, so this leaves no room for a stack."""
    before = threading.stack_size(1 << 30)
    try:
        with no_memory():
            yield
    finally:
        threading.stack_size(before)


def settle(comm):
    """Makes the default stream's links, and waits until every rank has."""
    comm.barrier()
    tell()
    hear()


def start_settled(cluster, function, setup, *args, **keywords):
    job = cluster.start(function, setup, *args, **keywords)
    job.hear()
    job.tell()
    return job


def need_a_link(comm, need, shortage):
    """Rank 1 is short, and stays so until every rank has its error."""
    stream, x = comm.stream("side"), np.ones(LARGE if need == "region" else 1, np.float32)
    if shortage is no_descriptors:
        comm.send(x[:0], comm.rank)  # With the mailbox running, only the link is missing.
    comm.all_to_all(np.ones(comm.size))  # So that a large call needs no new link.
    settle(comm)
    with shortage() if comm.rank == 1 else contextlib.nullcontext():
        tell()
        hear()
        try:
            if need == "region":
                comm.all_reduce(x)
            elif need == "dial":
                stream.barrier().wait()
            elif comm.rank == 0:
                comm.send(np.ones(LARGE), 1)
        except hcomm.HcommError as error:
            tell(error)
        else:
            wait_until(lambda: comm.status == "broken")
            with pytest.raises(hcomm.HcommError) as caught:
                comm.barrier()
            tell(caught.value)
        hear()
    comm.resume()
    return comm.all_reduce(1)


@pytest.mark.parametrize(
    ("link", "need", "shortage", "limit"),
    [
        ("auto", "dial", no_descriptors, f"`ulimit -n` from {DESCRIPTORS_MAX}"),
        ("grpc", "dial", no_descriptors, "`ulimit -n`"),
        ("tcp", "accept", no_descriptors, "`ulimit -n`"),
        ("grpc", "accept", no_descriptors, "`ulimit -n`"),
        ("grpc", "region", no_descriptors, "`ulimit -n`"),
        ("shm", "region", no_descriptors, "`ulimit -n`"),
        ("auto", "accept", no_threads, "pids.max"),
    ],
)
def test_a_lasting_shortage_is_reported_to_every_rank(cluster, link, need, shortage, limit):
    job = start_settled(cluster, need_a_link, Setup(3, link), need, shortage, config=IMPATIENT)
    job.hear()
    job.tell()
    errors = job.hear()
    job.tell()
    assert_all(errors, hcomm.ResourceError, f"{full_name(job, 1)} has run out of", limit, ranks=[1])
    assert job.results() == [3] * 3


@contextlib.contextmanager
def until_noticed(free):
    """A shortage of descriptors that ends when hcomm has met it. Yields a list that says whether it did."""
    noticed = []
    with no_descriptors(free) as files, pytest.MonkeyPatch.context() as patch:

        def pauses_s(_):
            noticed.append(True)
            files.close()
            while True:
                yield 0.01

        patch.setattr(shortages, "retry_pauses_s", pauses_s)
        patch.setattr(descriptors, "retry_pauses_s", pauses_s)
        yield noticed


def outlast_shortages(comm):
    """With more descriptors free each time, a later step of dialling or accepting meets the shortage."""
    inputs, noticed_count = [values(rank, LARGE // 10) for rank in range(2)], 0
    settle(comm)
    for free in range(5):
        for late in range(2):
            stream = comm.stream(f"{free} free, rank {late} late")
            with until_noticed(free) if comm.rank == 1 else contextlib.nullcontext([]) as noticed:
                comm.barrier()
                if comm.rank == late:
                    engine = state_of(comm).session._engine
                    wait_until(lambda: engine.lane(stream.name).group.links)  # noqa: B023
                assert_same(stream.all_reduce(inputs[comm.rank].copy()).wait(), reduced(inputs))
            noticed_count += bool(noticed)
    kinds = {link.kind for group in state_of(comm).session._engine.groups for link in group.links.values()}
    return kinds, noticed_count > 1


def test_a_brief_shortage_only_delays_a_link(cluster):
    job = start_settled(cluster, outlast_shortages, Setup(2))
    assert job.results() == [({"shm"}, False), ({"shm"}, True)]


def ignore_a_stray_caller(comm):
    settle(comm)
    if comm.rank == 0:
        return comm.all_reduce(1)
    with no_descriptors():
        tell(state_of(comm).session._member.peers.membership.members[1].data_port)
        hear()
        return comm.all_reduce(1)


def test_a_shortage_that_the_job_does_not_feel_is_no_error(cluster):
    job = start_settled(cluster, ignore_a_stray_caller, Setup(2), config={"liveness_timeout": 30})
    with socket.create_connection(("127.0.0.1", *job.hear([1])), 30) as stray:
        stray.sendall(bytes(52))
        assert stray.recv(1) == b""
    job.tell(ranks=[1])
    assert job.results() == [2, 2]


def fail_locally(comm):
    shared = comm.empty(10, np.uint8)
    settle(comm)
    if comm.rank == 1:
        calls = [lambda: comm.stream("side"), lambda: comm.empty(1, np.uint8), lambda: comm.one_sided.register(shared)]
        for call in (*calls, lambda: comm.send(shared, 0)):
            with limited(resource.RLIMIT_NOFILE, 0), raises(hcomm.ResourceError, "rank 1", "`ulimit -n`", ranks=[1]):
                call()
        with no_memory(), raises(hcomm.ResourceError, "run out of memory", "`ulimit -v` from", ranks=[1]):
            comm.empty(1 << 30, np.uint8)
        for call in (lambda: comm.send(shared, 0), lambda: comm.stream().wait(comm.stream().record())):
            with no_threads(), raises(hcomm.ResourceError, "run out of threads", "`ulimit -u`", ranks=[1]):
                call()
        with no_threads(), raises(hcomm.ResourceError, "run out of threads", ranks=[]):
            hcomm.comm_init_all(2)
    comm.batch_send_recv([hcomm.Send(np.full(10, 7, np.uint8), 1 - comm.rank), hcomm.Recv(shared, 1 - comm.rank)])
    return comm.stream("side").all_reduce(int(shared[0])).wait()


def test_a_call_that_nobody_waits_for_fails_alone_and_can_be_repeated(cluster):
    assert start_settled(cluster, fail_locally, Setup(2)).results() == [14, 14]


def queue_without_a_thread(comm):
    comm.barrier()
    with no_threads() if comm.rank == 1 else contextlib.nullcontext():
        comm.stream().barrier().wait()


def test_a_collective_that_cannot_be_queued_leaves_nobody_waiting(cluster):
    other, own = cluster.start(queue_without_a_thread, Setup(2)).outcomes()
    assert_all([own], hcomm.ResourceError, "rank 1 has run out of threads", ranks=[1])
    assert_all([other], hcomm.PeerLostError, "rank 1 has run out of threads", ranks=[1])


def join_with_ever_more_descriptors():
    for free in range(DESCRIPTORS_MAX):
        try:
            with no_descriptors(free), hcomm.comm_init_all(1, hcomm.Config(connect_timeout=5))[0] as comm:
                return free, comm.all_reduce(1)
        except hcomm.ResourceError as error:
            assert f"`ulimit -n` from {DESCRIPTORS_MAX}" in str(error)
    return None


def test_joining_names_the_limit_at_whichever_step_it_runs_out(cluster):
    free, total = cluster.call(join_with_ever_more_descriptors, fresh=True)
    assert free > 0 and total == 1
