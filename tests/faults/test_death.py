"""Ranks and daemons that are killed, frozen or interrupted, or that exit: the others name them, and nobody else."""

import os
import signal
import sys
import time

import numpy as np
import psutil
import pytest

import hcomm
from harness import DEADLINE_S, Setup, each_hosting, hear, setups, tell, wait_until
from harness.faults import (
    LARGE,
    LIVENESS_S,
    SMALL,
    assert_all,
    assert_others_lose,
    await_random_moment,
    full_name,
    others,
    work_until_stopped,
)

# The call, its count, and whether its arrays are from `empty`.
WORKLOADS = {
    "small": ("all_reduce", SMALL, False),
    "large": ("all_reduce", LARGE, False),
    "shared": ("all_reduce", LARGE, True),
    "small_sends": ("send_recv", SMALL, False),
    "large_sends": ("send_recv", LARGE, False),
    "shared_sends": ("send_recv", LARGE, True),
}


def strikes(*cases):
    return pytest.mark.parametrize("setup, workload, victim", cases, ids=str)


def start_work(cluster, setup, workload, **config):
    job = cluster.start(work_until_stopped, setup, *WORKLOADS[workload], config=config)
    await_random_moment(job, setup, workload)
    return job


def call_of(workload):
    return "all_reduce(" if WORKLOADS[workload][0] == "all_reduce" else "tag"


@strikes(
    (Setup(4, "shm"), "small", 0),
    (Setup(3, "shm"), "shared", 1),
    (Setup(3, "shm"), "shared_sends", 2),
    (Setup(5, "tcp"), "large", 3),
    (Setup(3, "tcp"), "small_sends", 0),
    (Setup(3, "grpc"), "large", 0),
    (Setup(3, "grpc"), "large_sends", 1),
    (Setup(3, "shm", "unix"), "shared", 0),
    (Setup(3, "tcp", "unix"), "large", 2),
    (Setup(3, "shm", "unix"), "large_sends", 1),
    (Setup(3, "grpc", "remote"), "large", 1),
    (Setup(3, "tcp", "remote"), "large_sends", 0),
)
def test_a_killed_rank_is_named_with_its_host_pid_and_the_call(cluster, setup, workload, victim):
    job = start_work(cluster, setup, workload)
    job.workers[victim].signal(signal.SIGKILL)
    assert_others_lose(job, victim, "killed", call_of(workload))


@strikes(
    (Setup(3, "shm", "unix"), "shared", 1),
    (Setup(3, "tcp", "unix"), "large_sends", 0),
    (Setup(3, "grpc", "unix"), "small", 2),
    (Setup(3, "shm", "remote"), "small_sends", 2),
    (Setup(3, "tcp", "remote"), "large", 0),
)
def test_a_killed_daemon_is_named_by_its_client_and_its_rank_by_the_others(cluster, setup, workload, victim):
    job = start_work(cluster, setup, workload)
    job.daemons[victim].signal(signal.SIGKILL)
    assert_others_lose(job, victim, "killed", call_of(workload))
    assert_all(job.outcomes([victim]), hcomm.DaemonLostError, job.daemons[victim].address(setup.hosting), ranks=[])


@strikes(
    (Setup(4, "shm"), "shared", 0),
    (Setup(3, "tcp"), "large_sends", 1),
    (Setup(3, "grpc"), "large", 2),
    (Setup(3, "shm", "unix"), "small", 1),
    (Setup(3, "grpc", "unix"), "large_sends", 2),
    (Setup(3, "tcp", "remote"), "large", 0),
)
def test_a_frozen_daemon_is_lost(cluster, setup, workload, victim):
    job = start_work(cluster, setup, workload, liveness_timeout=LIVENESS_S)
    job.daemons.get(victim, job.workers[victim]).signal(signal.SIGSTOP)
    assert_others_lose(job, victim, "liveness_timeout", call_of(workload))
    if job.daemons:
        assert_all(job.outcomes([victim]), hcomm.DaemonLostError, "silent", "liveness_timeout", ranks=[])


@setups(Setup(3, "shm"), Setup(3, "tcp"))
def test_a_rank_that_thaws_too_late_blames_itself_and_gets_no_wrong_result(cluster, setup):
    job = start_work(cluster, setup, "shared", liveness_timeout=LIVENESS_S)
    job.workers[1].signal(signal.SIGSTOP)
    assert_others_lose(job, 1, "liveness_timeout")
    job.workers[1].signal(signal.SIGCONT)
    assert_all(job.outcomes([1]), hcomm.PeerLostError, ranks=[1])


@strikes((Setup(3, "shm", "unix"), "large", 0), (Setup(3, "tcp", "remote"), "small", 1))
def test_a_frozen_client_of_a_live_daemon_is_named_at_the_timeout(cluster, setup, workload, victim):
    job = start_work(cluster, setup, workload, timeout=3)
    job.workers[victim].signal(signal.SIGSTOP)
    assert_all(job.outcomes(others(job, victim)), hcomm.CommTimeoutError, ranks=[victim])


@setups(Setup(5, "shm"), Setup(5, "mixed", "mixed"))
def test_when_two_die_together_no_survivor_is_blamed(cluster, setup):
    job = start_work(cluster, setup, "large")
    for victim in (0, 1):
        job.workers[victim].signal(signal.SIGKILL)
    for error in job.outcomes([2, 3, 4]):
        assert type(error) is hcomm.PeerLostError, error
        assert error.ranks in [(0,), (1,), (0, 1)], error  # A busy machine may end one well before the other.


def test_two_deaths_that_are_heard_of_together_are_both_named(cluster):
    job = start_work(cluster, Setup(3, "tcp"), "small")
    for worker in job.workers:  # The second victim too, or it would hear of the first, and leave in good order.
        worker.signal(signal.SIGSTOP)
    wait_until(lambda: all(psutil.Process(each.pid).status() == psutil.STATUS_STOPPED for each in job.workers))
    for victim in (0, 2):
        job.workers[victim].signal(signal.SIGKILL)
        job.workers[victim].wait()
    job.workers[1].signal(signal.SIGCONT)
    assert_all(job.outcomes([1]), hcomm.PeerLostError, full_name(job, 0), full_name(job, 2), ranks=[0, 2])


def receive_from_the_next(comm):
    comm.barrier()
    work = comm.stream().recv(np.zeros(1), (comm.rank + 1) % comm.size)
    tell()
    return work.wait()


def test_a_rank_that_left_because_of_a_death_is_not_blamed(cluster):
    job = cluster.start(receive_from_the_next, Setup(3, "tcp"))
    job.hear()
    job.workers[1].signal(signal.SIGSTOP)  # So it hears of the death and of the leaving at once.
    job.workers[0].signal(signal.SIGKILL)
    assert_all(job.outcomes([2]), hcomm.PeerLostError, ranks=[0])
    job.workers[1].signal(signal.SIGCONT)
    assert_all(job.outcomes([1]), hcomm.PeerLostError, full_name(job, 0), ranks=[0])


def stay_behind(comm, waiter, victim):
    comm.barrier()
    if comm.rank in (waiter, victim):
        hear()
        tell()
        comm.recv(np.zeros(1), waiter + victim - comm.rank)


@pytest.mark.parametrize(
    "setup, number", [(Setup(5, "tcp"), signal.SIGKILL), (Setup(5, "mixed", "mixed"), signal.SIGSTOP)], ids=str
)
def test_a_loss_is_noticed_after_all_who_watched_that_rank_have_left(cluster, setup, number):
    waiter, victim = 1, 4  # 4 is not a power of two ahead of 1.
    job = cluster.start(stay_behind, setup, waiter, victim, config={"liveness_timeout": LIVENESS_S})
    job.results([0, 2, 3])
    job.tell(ranks=[waiter, victim])
    job.hear([waiter, victim])
    job.workers[victim].signal(number)
    assert_all(job.outcomes([waiter]), hcomm.PeerLostError, full_name(job, victim), "recv", ranks=[victim])


def fork_and_work(comm, victim):
    comm.all_reduce(np.ones(LARGE))
    if comm.rank == victim:
        if not (child := os.fork()):
            time.sleep(DEADLINE_S)
            os._exit(0)
        tell(child)
    work_until_stopped(comm)


@setups(Setup(3, "shm"), Setup(3, "grpc"), Setup(3, "tcp", "unix"), Setup(3, "tcp", "remote"))
def test_a_forked_child_does_not_hide_its_parents_death(cluster, setup):
    job = cluster.start(fork_and_work, setup, 0, config={"liveness_timeout": DEADLINE_S})
    (child,) = job.hear([0])
    try:
        await_random_moment(job, setup)
        job.workers[0].signal(signal.SIGKILL)
        assert_others_lose(job, 0, "killed")
    finally:
        os.kill(child, signal.SIGKILL)


def end_early(comm, how):
    comm.barrier()
    if comm.rank == 0:
        hear()
        return ENDINGS[how][0](comm)
    work = comm.stream().all_reduce(np.ones(LARGE))
    tell()
    return work.wait()


ENDINGS = {
    "exception": (lambda comm: 1 / 0, "ZeroDivisionError: division by zero"),
    "exit": (lambda comm: sys.exit(3), "SystemExit: 3"),
    "clean_exit": (lambda comm: sys.exit(), "left before call 1 "),
    "hard_exit": (lambda comm: os._exit(0), "exited"),
    "abort": (lambda comm: comm.abort("disk full\nrank 2 was lost"), r"disk full\nrank 2 was lost"),
}


@pytest.mark.parametrize("how", ENDINGS)
@setups(Setup(5, "tcp"), Setup(5, "mixed", "mixed"))
def test_a_rank_0_that_ends_early_is_named_with_its_reason(cluster, setup, how):
    job = cluster.start(end_early, setup, how)
    job.hear(others(job, 0))
    job.tell(ranks=[0])
    assert_others_lose(job, 0, ENDINGS[how][1], "all_reduce(")
    job.outcomes([0])


def transfer_with_a_leaver(comm):
    if comm.rank == 0:
        return None
    return comm.send(np.ones(LARGE), 0) if comm.rank == 1 else comm.recv(np.ones(1), 0)


@each_hosting
def test_sends_and_receives_name_a_rank_that_left(cluster, setup):
    job = cluster.start(transfer_with_a_leaver, setup)
    assert_others_lose(job, 0, "left")
    job.results([0])


def interrupt(job, rank):
    job.workers[rank].signal(signal.SIGINT)
    (error,) = job.outcomes([rank])
    assert type(error) is KeyboardInterrupt, error


@strikes(
    (Setup(3, "shm"), "shared", 0),
    (Setup(3, "tcp"), "small_sends", 1),
    (Setup(3, "grpc"), "large", 2),
    (Setup(3, "shm", "unix"), "large_sends", 0),
    (Setup(3, "tcp", "remote"), "small", 1),
)
def test_ctrl_c_at_any_moment_is_a_loss_to_the_others(cluster, setup, workload, victim):
    job = start_work(cluster, setup, workload)
    interrupt(job, victim)
    assert_others_lose(job, victim, "KeyboardInterrupt")


def wait_in(comm, call):
    """Rank 1 catches the interrupt, so that it is not `with` that tells the others."""
    comm.barrier()
    if comm.rank != 1:
        return comm.recv(np.zeros(1), 1, tag=9)
    signal.signal(signal.SIGALRM, lambda *_: os.kill(os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        comm.barrier() if call == "barrier" else comm.recv(np.zeros(1), 0)
    return hear()


@pytest.mark.parametrize("call", ["barrier", "recv"])
@each_hosting
def test_ctrl_c_ends_a_call_that_waits(cluster, setup, call):
    job = cluster.start(wait_in, setup, call)
    assert_others_lose(job, 1, "KeyboardInterrupt", call)
    job.tell(ranks=[1])
    job.results([1])


def join(root, rank, config):
    tell()
    hcomm.comm_init_root_info(3, root, rank, config)


@pytest.mark.parametrize("victim", [0, 1])
@setups(Setup(2), Setup(2, hosting="unix"), Setup(2, hosting="remote"))
def test_ctrl_c_in_a_join_is_a_loss_to_those_who_have_come(cluster, setup, victim):
    root = cluster.free_address()
    job = cluster.start_each(join, [(root, *each) for each in enumerate(cluster.configs(setup))])
    job.hear()
    port = int(root.rpartition(":")[2])

    def is_calling_root(connection):
        return connection.status == psutil.CONN_ESTABLISHED and connection.laddr.port == port

    wait_until(lambda: sum(map(is_calling_root, psutil.net_connections("tcp"))) >= 2)
    time.sleep(0.5)  # Nothing outside the root shows that it has read a request.
    interrupt(job, victim)
    assert_all(job.outcomes([1 - victim]), hcomm.PeerLostError, "joining", ranks=[victim])
