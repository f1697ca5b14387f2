"""Rare orders of events, in which a call could give a wrong result or none."""

import asyncio
import gc
import os
import resource
import signal
import time
import weakref

import numpy as np
import psutil
import pytest

import hcomm
from harness import Setup, each_hosting, raises, setups, wait_until
from hcomm._communicator import state_of
from hcomm_proto.limits import QUEUED_CALLS_MAX
from hcomm_service.net import handshake


def fail_before_the_call(comm, how):
    x = np.ones((2, 20 << 20), np.uint8)
    comm.all_to_all(x, out=x)
    limit, value = {
        "memory": (resource.RLIMIT_AS, psutil.Process().memory_info().vms + (20 << 20)),
        "descriptors": (resource.RLIMIT_NOFILE, 0),
    }[how]
    stream = comm.stream("side" if how == "descriptors" else "default")
    if how == "memory":
        stream.barrier().wait()  # Its thread needs memory too.
    if comm.rank == 0:
        before = resource.getrlimit(limit)
        resource.setrlimit(limit, (value, before[1]))
        try:
            with pytest.raises((MemoryError, hcomm.ResourceError)):
                stream.all_to_all(x, out=x).wait()
        finally:
            resource.setrlimit(limit, before)
    with pytest.raises((hcomm.MismatchError, hcomm.PeerLostError, hcomm.ClosedError, hcomm.ResourceError)):
        stream.all_to_all(x, out=x).wait()


@pytest.mark.parametrize("setup, how", [(Setup(2), "memory"), (Setup(2, hosting="unix"), "descriptors")], ids=str)
def test_a_call_that_never_started_is_not_matched_with_the_next(cluster, setup, how):
    cluster.run(fail_before_the_call, setup, how, env={"MALLOC_ARENA_MAX": "1"})


def pass_extremes(comm):
    assert comm.all_reduce(1, timeout=10**400) == comm.size
    with raises(hcomm.InvalidArgumentError, 2**62):
        comm.all_gather_v(np.ones(1), counts=[2**62] * comm.size)
    with raises(hcomm.InvalidArgumentError, "label"):
        comm.barrier(label="\udcff")
    with raises(hcomm.InvalidArgumentError, "timeout"):
        comm.stream().barrier().wait("1")
    assert comm.all_reduce(1) == comm.size


@each_hosting
def test_extreme_arguments_get_typed_errors(cluster, setup):
    cluster.run(pass_extremes, setup)


def destroy_in_a_handler(comm, receiving):
    comm.barrier()
    if comm.rank == 1:
        with raises(hcomm.PeerLostError, "signal handler", ranks=[0]):
            comm.stream("other").barrier().wait()
        return
    before = signal.signal(signal.SIGALRM, lambda *_: comm.destroy())
    signal.setitimer(signal.ITIMER_REAL, 0.2)
    with raises(hcomm.ClosedError):
        comm.recv(np.zeros(1), 1) if receiving else comm.barrier()
    signal.signal(signal.SIGALRM, before)


@pytest.mark.parametrize("receiving", [False, True])
@setups(Setup(2), Setup(2, hosting="unix"))
def test_destroy_in_a_signal_handler_ends_the_interrupted_call(cluster, setup, receiving):
    cluster.run(destroy_in_a_handler, setup, receiving)


def exchange_empty_messages(comm):
    peer, count = 1 - comm.rank, 5000  # More than the credit covers.
    sends = [comm.stream().send(np.empty(0), peer) for _ in range(count)]
    assert [comm.recv(np.empty(0), peer) for _ in range(count)] == [peer] * count
    assert [work.wait() for work in sends] == [None] * count


def test_empty_messages_arrive_past_the_credit(cluster):
    cluster.run(exchange_empty_messages, Setup(2))


def receive_over_a_slow_handshake(comm):
    readable = handshake.readable

    async def slowly(connection):
        await asyncio.sleep(0.4)
        await readable(connection)

    if comm.rank == 1:
        wait_until(lambda: comm.describe()["links"])
        return comm.send(np.full(3, 7), 0)
    handshake.readable = slowly
    try:
        comm.recv(out := np.zeros(3, int), 1)
    finally:
        handshake.readable = readable
    return out.tolist()


def test_a_goodbye_does_not_overtake_a_message(cluster):
    assert cluster.run(receive_over_a_slow_handshake, Setup(2)) == [[7, 7, 7], None]


def expire_beside_traffic(comm):
    peer, flag = 1 - comm.rank, np.zeros(1)
    comm.batch_send_recv([hcomm.Send(flag, peer), hcomm.Recv(np.zeros(1), peer)])
    unmatched = comm.stream().recv(np.zeros(1), peer, tag=5, timeout=0.1)
    deadline_s = time.monotonic() + 20
    while not flag[0]:
        assert time.monotonic() < deadline_s
        if comm.rank == 0:
            comm.send(np.array([float(unmatched.done())]), peer)
        comm.recv(flag, peer)
        if comm.rank == 1:
            comm.send(flag, peer)
    with raises(hcomm.CommTimeoutError):
        unmatched.wait()
    comm.barrier()


def test_a_receive_expires_while_other_messages_flow(cluster):
    cluster.run(expire_beside_traffic, Setup(2))


async def make_twin_groups(comm):
    joins = [comm.create_sub_comm([0, 1]) for _ in range(3)]
    for number, sub in enumerate([await join for join in joins]):
        assert await sub.all_reduce(number) == 2 * number
        await sub.destroy()


def test_groups_asked_for_together_match_in_order(cluster):
    cluster.run(make_twin_groups, Setup(2))


def send_after_the_peer_left(comm):
    comm.batch_send_recv([hcomm.Send(np.zeros(1), 1 - comm.rank), hcomm.Recv(np.zeros(1), 1 - comm.rank)])
    if comm.rank == 0:
        wait_until(lambda: state_of(comm).session._member.liveness.view.goodbyes)
        with raises(hcomm.PeerLostError, ranks=[1]):
            comm.send(np.zeros(1), 1)


def test_a_small_send_to_a_rank_that_left_fails(cluster):
    cluster.run(send_after_the_peer_left, Setup(2))


def pile_up(comm):
    if comm.rank == 1:
        with raises(hcomm.PeerLostError):
            comm.recv(np.zeros(1), 0)
        return
    sends = [comm.stream().send(np.zeros(64 << 10, np.uint8), 0) for _ in range(40)]
    sends[0].wait()
    comm.recv(np.zeros(64 << 10, np.uint8), 0)
    assert not sends[-1].done()
    with raises(hcomm.InvalidArgumentError, QUEUED_CALLS_MAX):
        for _ in range(QUEUED_CALLS_MAX + 1):
            comm.stream().barrier()
    comm.abort()


def test_queued_calls_and_sends_to_oneself_are_bounded(cluster):
    cluster.run(pile_up, Setup(2), fresh=True)


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_multiprocessing_workers_leave_quietly_without_destroy(cluster, tmp_path, method):
    (script := tmp_path / "job.py").write_text(f"""
import multiprocessing, hcomm

def work(rank):
    print(hcomm.init(rank=rank, size=2, root={cluster.free_address()!r}).all_reduce(rank + 1))

if __name__ == "__main__":
    for rank in range(2):
        multiprocessing.get_context({method!r}).Process(target=work, args=(rank,)).start()
""")
    process = cluster.python(script)
    assert (process.wait(), process.stdout.count("3"), process.stderr) == (0, 2, "")


class Cycle:
    def __init__(self):
        self.itself = self


def collect_in_a_child(comm):
    cycle = Cycle()
    gc.collect()  # It is now too old for a chance collection to find.
    garbage = weakref.ref(cycle)
    del cycle
    if (pid := os.fork()) == 0:
        gc.collect()
        os._exit(0 if garbage() and gc.isenabled() else 1)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), gc.isenabled()


def test_a_forked_child_finalises_none_of_its_parents_garbage(cluster):
    assert cluster.run(collect_in_a_child, Setup(1)) == [(0, True)]
