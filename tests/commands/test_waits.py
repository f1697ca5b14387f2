"""Following waits through sends and receives: deadlocks, stragglers, stacks, and the rank that a timeout blames."""

import functools
import logging.handlers
import queue
import signal
import threading
import time

import numpy as np
import pytest

import hcomm
from harness import TOKEN, Setup, hear, raises, setups, tell, wait_until
from harness.faults import LIVENESS_S, full_name
from hcomm.cli import status as status_command
from hcomm.cli.stragglers import find_straggler
from hcomm.cli.survey import Target, ask
from hcomm.cli.waits import Deadlock
from hcomm_proto.limits import RECORDS_MAX
from hcomm_proto.threads import FRAMES_MAX
from hcomm_proto.v1.peer_pb2 import CallRecord, RankReport, StreamReport, TransferReport
from hcomm_proto.v1.status_pb2 import RankStatus, StatusRequest

UNBUFFERED = 100_000  # Elements, so that a send waits for its receive.


def look(daemon, pid):
    question = StatusRequest(latest_calls=64, latest_transfers=RECORDS_MAX, threads=True, stacks=True)
    comms = ask(Target(daemon, pid, "watched"), question)
    return status_command.summarise(comms[0], with_stacks=True)


@pytest.fixture
def start(cluster):
    """Starts a job, and gives it with a function for its status. That runs in a worker, to save starting Python."""

    def start(function, setup, *args, **config):
        job = cluster.start(function, setup, *args, config={"name": "watched", **config})
        onlooker, daemon = cluster.start_each(int, [()]), job.daemons.get(0)
        onlooker.results()

        def status():
            onlooker.workers[0].start(look, None, (daemon or job.workers[0]).pid)
            return onlooker.results()[0]

        return job, status

    return start


def once_all_have_waited(status, ranks):
    """The first status in which those ranks have waited for long enough to be in a deadlock, and all have answered."""

    def settled():
        comm = status()
        waits_s = [[each.waited_s for each in comm.ranks[rank].activities if each.call] for rank in ranks]
        return all(min(each, default=0) > 1.2 for each in waits_s) and all(rank.stacks for rank in comm.ranks) and comm

    return wait_until(settled)


def block_in_a_cycle(comm):
    """0 waits for 1 in a collective, 1 for 2 in a send, and 2 for any rank. Rank 3 could end that, until it joins 0."""
    comm.barrier()
    with pytest.raises(hcomm.HcommError):
        if comm.rank == 3:
            hear()
            threading.Thread(target=lambda: (hear(), comm.abort()), name="bystander").start()
        tell()
        if comm.rank == 1:
            comm.send(np.ones(UNBUFFERED), 2, tag=1)
        if comm.rank == 2:
            comm.stream().recv(np.ones(1), None, tag=2).wait()
        comm.barrier()
    for thread in threading.enumerate():
        if thread.name == "bystander":
            thread.join()


@setups(Setup(4), Setup(4, "tcp", "unix"))
def test_a_cycle_is_a_deadlock_only_once_no_rank_can_end_it(start, setup):
    job, status = start(block_in_a_cycle, setup)
    job.hear([0, 1, 2])
    assert once_all_have_waited(status, [0, 1, 2]).deadlock is None
    job.tell(ranks=[3])
    job.hear([3])
    comm = once_all_have_waited(status, range(4))
    assert (comm.deadlock, comm.held_up_by) == (Deadlock([0, 1, 2, 3], [3]), [])
    assert [[stack.thread for stack in rank.stacks] for rank in comm.ranks] == [
        *[["MainThread"]] * 3,
        ["MainThread", "bystander"],
    ]
    job.tell(ranks=[3])
    job.results()


def receive_in_the_background(comm, other):
    """Ranks 0 and 1 each post a receive from the other, and then wait elsewhere."""
    with comm.create_sub_comm([0, 1, 2]) as elsewhere:
        work = comm.stream().recv(np.ones(1), 1 - comm.rank) if comm.rank < 2 else None
        tell()
        if comm.rank == 2 or other == "own code":
            hear()
        elsewhere.stream().barrier().wait()
        if work:
            comm.send(np.ones(1), 1 - comm.rank)
            work.wait()


@pytest.mark.parametrize("other", ["own code", "another communicator"])
def test_receives_in_the_background_are_no_deadlock(start, other):
    job, status = start(receive_in_the_background, Setup(3, "mixed", "mixed"), other)
    job.hear()
    assert once_all_have_waited(status, [0, 1]).deadlock is None
    job.tell(ranks=None if other == "own code" else [2])
    job.results()


def exchange_halos(comm):
    neighbours = [peer for peer in (comm.rank - 1, comm.rank + 1) if 0 <= peer < comm.size]
    halo = [kind(np.ones(9), peer) for peer in neighbours for kind in (hcomm.Send, hcomm.Recv)]
    for _ in range(10):
        time.sleep(0.08 * (comm.rank == 2))
        comm.batch_send_recv(halo)
        comm.all_reduce(1.0)
    tell()
    hear()
    if comm.rank == 1:
        comm.suspend()
    hear()


def test_status_names_the_straggler_of_a_halo_exchange_and_then_shows_a_suspension(start):
    job, status = start(exchange_halos, Setup(4, "mixed", "mixed"))
    job.hear()
    assert status().straggler.rank == 2
    job.tell()
    wait_until(lambda: [rank.state for rank in status().ranks] == ["suspended"] * 4)
    job.tell()
    job.results()


def history(rank, waits_ms, *, barriers=0):
    """A rank that ends a receive every 40 ms, after these waits. Its clock is its own."""
    ends_ns = [(1000 * (rank + 1) + 40 * step) * 10**6 for step in range(len(waits_ms))]
    transfers = [
        TransferReport(start_ns=end - ms * 10**6, end_ns=end) for end, ms in zip(ends_ns, waits_ms, strict=True)
    ]
    calls = [
        CallRecord(sequence=step, description="barrier", algorithm="flat", start_ns=end_ns, end_ns=end_ns + 1)
        for step, end_ns in enumerate(ends_ns[:barriers])
    ]
    report = RankReport(ended_transfers=transfers, streams=[StreamReport(calls=calls)])
    return RankStatus(rank=rank, presence=RankStatus.PRESENT, report=report)


@pytest.mark.parametrize("barriers", [0, 20])
def test_a_straggler_waits_least_in_most_steps_and_not_just_in_one(barriers):
    def straggler(*waits_ms):
        return find_straggler([history(rank, each, barriers=barriers) for rank, each in enumerate(waits_ms)])

    slow = straggler([30] * 20, [0] * 20, [30] * 20)
    assert (slow.rank, slow.last_in_calls, slow.of_calls, slow.mean_delay_s) == (1, 20, 20, pytest.approx(0.03))
    assert straggler([0] * 10 + [39] + [0] * 9, [0] * 20) is None
    assert straggler([30] * 20, [0] * 20, [0] * 20) is None


def dawdle(depth):
    password = TOKEN
    return dawdle(depth - 1) if depth else (tell(), hear(), password)


def be_late_in_own_code(comm):
    comm.batch_send_recv([hcomm.Send(np.ones(1), 1 - comm.rank), hcomm.Recv(np.ones(1))])
    if comm.rank == 1:
        threading.current_thread().name = "\x1b[2J" + "x" * 1000 + "\n"
        try:
            dawdle(100)
        finally:
            threading.current_thread().name = "MainThread"
    comm.barrier()


@setups(Setup(2, "shm", "unix"))
def test_stacks_are_the_clients_and_bounded_and_a_frozen_client_is_said_to_be(cluster, start, setup):
    job, status = start(be_late_in_own_code, setup, liveness_timeout=60)
    job.hear([1])
    (stack,) = wait_until(lambda: status().ranks[1].stacks)
    assert len(stack.frames) == FRAMES_MAX and stack.omitted_frames > 100 - FRAMES_MAX
    assert stack.frames[0].endswith(f"test_waits.py:{dawdle.__code__.co_firstlineno + 2} in dawdle")
    assert stack.thread == "x" * 198 + r"\n"

    job.workers[1].signal(signal.SIGSTOP)
    wait_until(lambda: not status().ranks[1].stacks)
    command = cluster.python("-m", "hcomm", "status", "--stacks", "--pid", job.daemons[1].pid)
    assert command.wait() == 0
    assert "Rank 1 has no stack to show, since its client does not answer" in command.stdout
    assert "Rank 0, MainThread:" in command.stdout and "in be_late_in_own_code" in command.stdout
    job.workers[1].signal(signal.SIGCONT)
    job.tell(ranks=[1])
    job.results()


def wait_in_a_chain(comm, first_call):
    """0 waits for 1, and 1 in a receive for 2. That is in its own code, with a receive from 3 in the background."""
    comm.barrier()
    if comm.rank == 2:
        comm.stream().recv(np.ones(1), 3)
    if comm.rank == 1:
        with raises(hcomm.CommTimeoutError):
            comm.recv(np.ones(1), 2)
    if comm.rank == 3 and first_call == "barrier":
        with raises(hcomm.CommTimeoutError):
            comm.barrier()
    if comm.rank:
        return hear()
    records = queue.SimpleQueue()
    logging.getLogger("hcomm").addHandler(handler := logging.handlers.QueueHandler(records))
    try:
        call = comm.barrier if first_call == "barrier" else functools.partial(comm.send, np.ones(UNBUFFERED), 1)
        with raises(hcomm.CommTimeoutError) as caught:
            call(timeout=2.5 * LIVENESS_S)
        return caught[0], "" if records.empty() else records.get().getMessage()
    finally:
        logging.getLogger("hcomm").removeHandler(handler)


@pytest.mark.parametrize("setup, first_call", [(Setup(4), "barrier"), (Setup(4, "mixed", "mixed"), "send")], ids=str)
def test_the_warning_and_the_timeout_name_the_end_of_a_chain_of_transfers(cluster, setup, first_call):
    job = cluster.start(wait_in_a_chain, setup, first_call, config={"liveness_timeout": LIVENESS_S})
    ((error, warning),) = job.results([0])
    assert error.ranks == (2,)
    warning = job.daemons[0].new_stderr if job.daemons else warning
    assert f"for {full_name(job, 2)} in {first_call}" in warning
    job.tell(ranks=[1, 2, 3])
    job.results([1, 2, 3])
