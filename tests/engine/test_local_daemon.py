"""A client and a separate daemon on its machine: what the daemon spends, and what happens when the client falters."""

import ctypes
import os
import signal
import threading
import time
from unittest import mock

import numpy as np
import psutil
import pytest

import hcomm
from engine.test_signals import alarms
from harness import Setup, assert_same, hear, raises, reduced, setups, tell, values, wait_until
from hcomm_proto.collective.parts import StridedPart

SMALL, LARGE = 100, 300_000  # Elements of float32. A large message waits for its receive, and moves in pieces.
HUGE = 8_000_000  # More than all the rings and socket buffers between two clients hold.
IDLE_S = 3

each_pair = setups(Setup(2, "shm", "unix"), Setup(2, "tcp", "unix"))
each_trio = setups(Setup(3, "shm", "unix"), Setup(3, "tcp", "unix"))

# `hcomm daemon`, with a thread that holds the GIL from the first byte on a FIFO to the second, or for at most 15 s.
DAEMON_THAT_HOLDS_ITS_GIL = """
import ctypes, operator, os, select, struct, sys, threading
from functools import partial
from hcomm.cli import main

def hold(fifo):
    libc, watched = ctypes.PyDLL(None), ctypes.create_string_buffer(struct.pack("ihh", fifo, select.POLLIN, 0))
    os.read(fifo, 1)
    steps = [
        partial(libc.write, 1, b"held\\n", ctypes.c_size_t(5)),
        partial(libc.poll, watched, ctypes.c_ulong(1), 15_000),
        partial(libc.write, 1, b"let go\\n", ctypes.c_size_t(7)),
    ]
    list(map(operator.call, steps))

threading.Thread(target=hold, args=[os.open(sys.argv[1], os.O_RDWR)], daemon=True).start()
main(["daemon", "--socket", sys.argv[2]])
"""


def add_up(comm, turn, x):
    xs = [values(10 * turn + rank, len(x)) for rank in range(comm.size)]
    x[:] = xs[comm.rank]
    assert_same(comm.all_reduce(x), reduced(xs))


def exchange(comm, peer, turn, count, **keywords):
    out = np.zeros(count, np.float32)
    if comm.rank < peer:
        comm.send(values(10 * turn + comm.rank, count), peer, **keywords)
    assert comm.recv(out, peer, **keywords) == peer
    if comm.rank > peer:
        comm.send(values(10 * turn + comm.rank, count), peer, **keywords)
    assert_same(out, values(10 * turn + peer, count))


def pass_shared_array(comm, turn, x):
    x[:] = values(10 * turn + comm.rank, len(x))
    if comm.rank == turn % 2:
        comm.send(x, 1 - comm.rank)
    else:
        comm.recv(x, 1 - comm.rank)
    assert_same(x, values(10 * turn + turn % 2, len(x)))


def work_in_two_spells(comm, turn_count):
    """It waits for the test after each."""
    arrays = [np.empty(SMALL, np.float32), np.empty(LARGE, np.float32), comm.empty(LARGE, np.float32)]
    for turns in (range(3), range(3, 3 + turn_count)):
        for turn in turns:
            for x in arrays:
                add_up(comm, turn, x)
            for count in (SMALL, LARGE):
                exchange(comm, 1 - comm.rank, turn, count)
            pass_shared_array(comm, turn, arrays[-1])
        tell()
        hear()


@pytest.mark.parametrize("link", ["shm", "tcp"])
def test_repeated_calls_run_no_python_in_the_daemon(cluster, tmp_path_factory, link):
    directory = tmp_path_factory.mktemp("held")  # The path of a socket must be short.
    os.mkfifo(fifo := directory / "fifo")
    daemon = cluster.python("-c", DAEMON_THAT_HOLDS_ITS_GIL, fifo, directory / "d.sock")
    wait_until(lambda: "ready" in daemon.stdout or not daemon.alive)
    job = cluster.start(work_in_two_spells, Setup(2, link), 20, rank_config={0: {"daemon": f"unix:{directory}/d.sock"}})
    job.hear()
    with fifo.open("r+b", buffering=0) as commands:
        commands.write(b"1")
        wait_until(lambda: "held" in daemon.stdout)
        job.tell()
        job.hear()
        assert "let go" not in daemon.stdout, "the calls waited for the daemon's GIL"
        commands.write(b"2")
    job.tell()
    job.results()


def cpu_time_s(pid):
    """Of all its threads. The times in /proc come in ticks, which are a third of what is allowed here."""
    clock = ctypes.c_int()
    assert ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)) == 0
    return time.clock_gettime(clock.value)


def test_an_idle_daemon_uses_under_1_percent_of_a_core(cluster):
    jobs = {link: cluster.start(work_in_two_spells, Setup(2, link, "unix"), 1) for link in ("shm", "tcp")}
    for job in jobs.values():
        job.hear()
    pids = {(link, rank): daemon.pid for link, job in jobs.items() for rank, daemon in job.daemons.items()}
    time.sleep(0.2)  # A thread spins for a while before it sleeps.
    start_s, used_s = time.monotonic(), {key: cpu_time_s(pid) for key, pid in pids.items()}
    time.sleep(IDLE_S)
    shares = {key: (cpu_time_s(pid) - used_s[key]) / (time.monotonic() - start_s) for key, pid in pids.items()}
    for job in jobs.values():
        job.tell()
        job.hear()
        job.tell()
        job.results()
    assert max(shares.values()) < 0.01, shares


def send_past_a_stopped_client(comm):
    if comm.rank == 1:
        out = np.zeros(HUGE, np.float32)
        receive = comm.stream().recv(out, 0, tag=1)
        exchange(comm, 0, 0, SMALL)  # This follows the receive to the daemon, which therefore has that.
        tell()
        assert receive.wait() == 0
        assert_same(out, values(7, HUGE))
        return
    if comm.rank == 0:
        exchange(comm, 1, 0, SMALL)
    tell()
    hear()
    if comm.rank == 0:
        send = comm.stream().send(values(7, HUGE), 1, tag=1)
    for turn in range(4):
        for count in (SMALL, LARGE):
            exchange(comm, 2 - comm.rank, turn, count, timeout=10)
        time.sleep(0.1)  # For the stuck message to fill every buffer on its way.
    if comm.rank == 0:
        assert not send.done()
        tell()
        assert send.wait() is None


@each_trio
def test_a_send_that_is_stuck_in_mid_message_holds_up_no_other_peer(cluster, setup):
    job = cluster.start(send_past_a_stopped_client, setup, config={"liveness_timeout": 30})
    job.hear()
    job.workers[1].signal(signal.SIGSTOP)
    try:
        wait_until(lambda: psutil.Process(job.workers[1].pid).status() == psutil.STATUS_STOPPED)
        job.tell(ranks=[0, 2])
        job.hear([0])
    finally:
        job.workers[1].signal(signal.SIGCONT)
    job.results()


def post_and_destroy(comm, peer_does_too):
    peer, counts = 1 - comm.rank, [LARGE if index % 50 == 7 else (SMALL, 16_384, 0)[index % 3] for index in range(300)]
    xs = [values(10 * index + comm.rank, count) for index, count in enumerate(counts)]
    outs = [np.zeros_like(x) for x in xs]
    if comm.rank == 0 or peer_does_too:
        stream = comm.stream()
        works = [(stream.send(x, peer), stream.recv(out, peer)) for x, out in zip(xs, outs, strict=True)]
        comm.destroy()
        assert all(send.done() and receive.done() for send, receive in works)
        assert [(send.wait(), receive.wait()) for send, receive in works] == [(None, peer)] * len(counts)
    else:
        for x, out in zip(xs, outs, strict=True):
            comm.batch_send_recv([hcomm.Send(x, peer), hcomm.Recv(out, peer)])
    for index, out in enumerate(outs):
        assert_same(out, values(10 * index + peer, len(out)))


@pytest.mark.parametrize("peer_does_too", [False, True], ids=["one rank", "both ranks"])
@each_pair
def test_transfers_posted_just_before_destroy_all_succeed(cluster, setup, peer_does_too):
    for _ in range(3):  # The destroy races with the transfers, since it goes to the daemon another way.
        cluster.run(post_and_destroy, setup, peer_does_too)


def press_ctrl_c_in_a_receive(comm):
    pressed = []

    def press(*_):
        if not pressed and comm._queue._mailbox.is_in_interrupted_call:
            pressed.append(True)
            signal.raise_signal(signal.SIGINT)

    for peer in [1, 2] if comm.rank == 0 else [0]:
        exchange(comm, peer, 0, SMALL)
    if comm.rank == 0:
        comm.barrier()
        with raises(KeyboardInterrupt), alarms(press, 0.02):
            comm.recv(np.zeros(1), 1)
        return
    with raises(hcomm.PeerLostError, "KeyboardInterrupt", ranks=[0]) as caught:
        comm.barrier()
        comm.recv(np.zeros(1), 0) if comm.rank == 1 else comm.barrier()
    assert "killed" not in str(caught[0])


@each_trio
def test_ctrl_c_in_a_receive_is_named_to_the_peers(cluster, setup):
    for _ in range(3):  # The reason races with the closing of the client's link.
        cluster.run(press_ctrl_c_in_a_receive, setup)


def raise_in_a_handler(comm, count, is_repeated):
    """Rank 1 holds back until rank 0's call has been interrupted."""
    x, raised = np.empty(count, np.float32), []
    for _ in range(is_repeated):
        add_up(comm, 0, x)

    def handler(*_):
        if not raised and comm._queue.is_in_use_here:
            raised.append(True)
            raise hcomm.NotFoundError("the handler's own")

    comm.barrier()
    if comm.rank == 0:
        with raises(hcomm.NotFoundError, "the handler's own"), alarms(handler, 0.05):
            add_up(comm, 1, x)
        tell()
        for turn in (2, 3):
            with raises(hcomm.ClosedError):
                add_up(comm, turn, x)
        return
    hear()
    with raises(hcomm.PeerLostError, "rank 0", "the handler's own", ranks=[0]):
        add_up(comm, 1, x)  # This may succeed, since rank 0 had given its part.
        add_up(comm, 2, x)


@pytest.mark.parametrize("is_repeated", [False, True], ids=["first", "repeated"])
@pytest.mark.parametrize("count", [SMALL, LARGE])
@each_pair
def test_an_hcomm_error_from_a_handler_aborts_the_all_reduce_that_it_interrupts(cluster, setup, count, is_repeated):
    job = cluster.start(raise_in_a_handler, setup, count, is_repeated)
    job.hear([0])
    job.tell(ranks=[1])
    job.results()


def fail_to_copy(comm, error_type, good_bytes, peers_error_type):
    read, count = StridedPart.read, 4 * LARGE

    def read_or_fail(part, offset_bytes, into):
        if offset_bytes >= good_bytes:
            raise error_type("cannot copy")
        read(part, offset_bytes, into)

    exchange(comm, 1 - comm.rank, 0, SMALL)
    if comm.rank == 1:
        with raises(peers_error_type, "cannot copy", ranks=[0]):
            comm.recv(np.zeros(count, np.float32), 0, timeout=15)
        return
    with mock.patch.object(StridedPart, "read", read_or_fail):
        unmatched = comm.stream().recv(np.zeros(1), 1, tag=1)
        send = comm.stream().send(values(0, (count, 2))[:, 0], 1)
        for work in (send, unmatched):
            wait_until(work.done, 15)
            assert "cannot copy" in str(work.exception()), repr(work.exception())
    with pytest.raises(hcomm.HcommError, match="cannot copy"):
        comm.send(np.zeros(1), 1)


@pytest.mark.parametrize("good_bytes", [0, 2 << 20], ids=["at once", "in mid-message"])
@pytest.mark.parametrize("error_type", [MemoryError, EOFError, KeyboardInterrupt])
@setups(Setup(2, "shm", "unix"), Setup(2, "shm"))
def test_an_exception_while_a_queued_send_is_copied_hangs_nothing(cluster, setup, error_type, good_bytes):
    # The client of a separate daemon can only abort.
    is_shortage = error_type is MemoryError and setup.hosting == "embedded"
    cluster.run(
        fail_to_copy, setup, error_type, good_bytes, hcomm.ResourceError if is_shortage else hcomm.PeerLostError
    )


def destroy_once_the_daemon_has_died(comm):
    exchange(comm, 1 - comm.rank, 0, SMALL)
    if comm.rank:
        return hear()
    # The signal comes while destroy waits for the frozen daemon to confirm that it has all our transfers.
    tell()
    daemon_pid = hear()
    threading.Timer(0.2, os.kill, [daemon_pid, signal.SIGKILL]).start()
    comm.destroy()
    return comm.status


def test_destroy_returns_if_the_daemon_dies_meanwhile(cluster):
    job = cluster.start(destroy_once_the_daemon_has_died, Setup(2, "shm", "unix"))
    job.hear([0])
    job.daemons[0].signal(signal.SIGSTOP)
    job.tell(job.daemons[0].pid, ranks=[0])
    assert job.results([0]) == ["closed"]
