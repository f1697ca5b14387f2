"""A rank that has run out of descriptors, threads or memory says so, and no other rank is blamed."""

import contextlib
import glob
import os
import resource
import socket
import threading

import numpy as np
import psutil
import pytest

import hcomm
import hcomm.aio
from harness import TOKEN, Setup, assert_same, hear, raises, reduced, tell, values, wait_until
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


def abort_under_asyncio(blocking):
    comm = hcomm.aio.Communicator(blocking)
    with no_threads():
        before = comm.status
        comm.abort()
    return before, comm.status


def test_plain_calls_under_asyncio_need_no_thread(cluster):
    assert cluster.run(abort_under_asyncio, Setup(1, hosting="unix")) == [("ready", "closed")]


def exceed_the_file_size_limit(comm):
    def shared_files():
        return sum("memfd" in os.path.realpath(each) for each in glob.glob("/proc/self/fd/*"))

    before = shared_files()
    with limited(resource.RLIMIT_FSIZE, 1 << 30), raises(hcomm.HcommError, "`ulimit -f`"):
        comm.empty(2 << 30, np.uint8)
    assert shared_files() <= before


def test_an_array_that_cannot_be_sized_leaks_no_descriptor(cluster):
    cluster.run(exceed_the_file_size_limit, Setup(1))


def barrier_on_a_new_stream(comm):
    comm.stream("side").barrier().wait()


def first_transfer(comm):
    comm.send(np.ones(LARGE), 0) if comm.rank == 1 else comm.recv(np.ones(LARGE), 1)


def new_group(comm):
    comm.create_sub_comm([0, 1]).destroy()


def new_shared_array(comm):
    comm.all_reduce(comm.empty(LARGE, np.uint8))


def fail_and_resume(comm, call, shortage, *args):
    """Rank 1 is short, and stays so until both ranks have their error."""
    comm.stream("side")
    settle(comm)
    with shortage(*args) if comm.rank == 1 else contextlib.nullcontext():
        tell()
        hear()
        with pytest.raises(hcomm.HcommError) as caught:
            call(comm)
        tell(caught.value)
        hear()
    comm.resume()
    call(comm)


def assert_both_fail_and_resume(job, *words):
    job.hear()
    job.tell()
    errors = job.hear()
    job.tell()
    assert_all(errors, hcomm.ResourceError, *words, ranks=[1])
    job.results()


@pytest.mark.parametrize(
    ("hosting", "call", "shortage", "limit"),
    [
        ("embedded", barrier_on_a_new_stream, no_threads, "pids.max"),
        ("embedded", new_group, no_descriptors, "`ulimit -n`"),
        ("unix", barrier_on_a_new_stream, no_threads, "pids.max"),
        ("unix", barrier_on_a_new_stream, no_descriptors, "`ulimit -n`"),
        ("unix", first_transfer, no_threads, "pids.max"),
        ("unix", new_group, no_descriptors, "`ulimit -n`"),
        ("remote", first_transfer, no_threads, "pids.max"),
        ("remote", new_group, no_threads, "pids.max"),
    ],
)
def test_a_call_that_cannot_begin_fails_on_every_rank_until_they_resume(cluster, hosting, call, shortage, limit):
    job = start_settled(cluster, fail_and_resume, Setup(2, hosting=hosting), call, shortage, config=IMPATIENT)
    assert_both_fail_and_resume(job, "rank 1", "has run out of", limit)


# While the file that is its first argument exists, it asks for stacks that are too large to be had.
DAEMON_SHORT_OF_THREADS = """
import os, runpy, sys, threading

def start(thread, start=threading.Thread.start, flag=sys.argv.pop(1)):
    threading.stack_size(os.path.exists(flag) << 60)
    start(thread)

threading.Thread.start = start
runpy.run_module("hcomm", run_name="__main__")
"""


@contextlib.contextmanager
def existing(path):
    path.touch()
    yield
    path.unlink()


def test_a_daemon_that_cannot_start_a_thread_says_so(cluster, tmp_path):
    flag, path, address = tmp_path / "short", tmp_path / "s", cluster.free_address()
    flags = ["--socket", str(path), "--listen", address]
    cluster.python("-c", DAEMON_SHORT_OF_THREADS, str(flag), "daemon", *flags, env={"HCOMM_TOKEN": TOKEN})
    wait_until(path.exists)
    for daemon in (f"unix:{path}", address):
        for call in (barrier_on_a_new_stream, first_transfer):
            own = {1: {"daemon": daemon, "token": TOKEN}}
            job = start_settled(cluster, fail_and_resume, Setup(2), call, existing, flag, rank_config=own)
            assert_both_fail_and_resume(job, "the daemon of rank 1", "has run out of threads", "pids.max")


@contextlib.contextmanager
def no_descriptors_in(pid):
    before = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (0, before[1]))
    yield
    resource.prlimit(pid, resource.RLIMIT_NOFILE, before)


def test_a_daemon_that_cannot_take_a_shared_array_says_so(cluster):
    daemon = cluster.daemon()
    own = {1: {"daemon": daemon.address("unix")}}
    job = start_settled(
        cluster, fail_and_resume, Setup(2), new_shared_array, no_descriptors_in, daemon.pid, rank_config=own
    )
    assert_both_fail_and_resume(job, "rank 1", "has run out of file descriptors", "`ulimit -n`")


def join_with_ever_more_descriptors(config):
    for free in range(DESCRIPTORS_MAX):
        try:
            with no_descriptors(free), hcomm.comm_init_all(1, config)[0] as comm:
                return free, comm.all_reduce(1)
        except hcomm.ResourceError as error:
            assert f"`ulimit -n` from {DESCRIPTORS_MAX}" in str(error)
    return None


@pytest.mark.parametrize("hosting", ["embedded", "unix"])
def test_joining_names_the_limit_at_whichever_step_it_runs_out(cluster, hosting):
    (config,) = cluster.configs(Setup(1, hosting=hosting), connect_timeout=5)
    free, total = cluster.call(join_with_ever_more_descriptors, config, fresh=True)
    assert free > 0 and total == 1
