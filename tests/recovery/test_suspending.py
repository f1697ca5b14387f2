"""suspend, clean and resume."""

import contextlib
import gc
import os
import signal
import threading

import numpy as np
import psutil
import pytest

import hcomm
from harness import (
    Checker,
    Setup,
    assert_same,
    each_hosting,
    each_path,
    hear,
    raises,
    reduced,
    setups,
    tell,
    values,
    wait_until,
)
from harness.faults import LARGE, SMALL, assert_all, await_random_moment, work_until_stopped


def suspend_clean_resume(comm):
    for epoch in range(3):
        assert (comm.status, comm.describe()["epoch"]) == ("ready", epoch)
        Checker(comm, seed=epoch).check(SMALL)
        with raises(hcomm.NotSupportedError, "is ready", "suspend it"):
            comm.clean()
        comm.all_reduce(np.ones(LARGE))  # A rank that has finished it and suspends must not spoil it for the rest.
        finished = comm.describe()["streams"]["default"]["finished"]
        if comm.rank == epoch % comm.size:
            comm.suspend()
            comm.suspend()
        wait_until(lambda: comm.status == "suspended")
        for call in (comm.barrier, lambda: comm.send(np.ones(1), 0), lambda: comm.stream(f"{epoch}").barrier().wait()):  # noqa: B023
            with raises(hcomm.SuspendedError, "resume", ranks=[epoch % comm.size]):
                call()
        if epoch:
            comm.clean()
            comm.clean()
            assert (comm.status, comm.describe()["links"]) == ("cleaned", {})
        comm.resume()
        assert comm.describe()["streams"]["default"]["finished"] == finished
        assert comm.previous_ranks == list(range(comm.size))
        comm.stream(f"{epoch}").synchronize()
    comm.destroy()
    assert comm.status == "closed"


@each_path
def test_status_follows_suspend_clean_and_resume(cluster, setup):
    cluster.run(suspend_clean_resume, setup)


def work_through_a_suspension(comm, call):
    if comm.rank == 1:
        threading.Thread(target=lambda: (hear(), hcomm.suspend_all())).start()
    with raises(hcomm.SuspendedError, ranks=[1]):
        work_until_stopped(comm, call, LARGE)
    comm.resume()
    Checker(comm).check(100_000)


@each_path
@pytest.mark.parametrize("call", ["all_reduce", "send_recv"])
def test_another_thread_suspends_calls_in_flight(cluster, setup, call):
    job = cluster.start(work_through_a_suspension, setup, call)
    await_random_moment(job, setup, call)
    job.tell(ranks=[1])
    job.results()


def suspend_in_a_handler(comm):
    sub = comm.create_sub_comm(range(comm.size))
    old_handler = signal.signal(signal.SIGUSR1, lambda *_: hcomm.suspend_all())
    with raises(hcomm.SuspendedError, ranks=[0]):
        work_until_stopped(comm)
    signal.signal(signal.SIGUSR1, old_handler)
    wait_until(lambda: (comm.status, sub.status) == ("suspended" if comm.rank else "cleaned",) * 2)
    with sub:
        for each in (comm, sub):
            each.resume()
            Checker(each).check(SMALL)


@each_hosting
def test_a_signal_handler_suspends_every_communicator(cluster, setup):
    job = cluster.start(suspend_in_a_handler, setup)
    await_random_moment(job, setup)
    os.kill(job.workers[0].pid, signal.SIGUSR1)
    job.results()


def resume_after(comm, trouble):
    ahead, behind = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    comm.send(np.full(4, -1.0), ahead)  # Nobody receives it.
    comm.barrier()
    if trouble == "mismatch":
        with raises(hcomm.MismatchError):
            comm.all_reduce(np.ones(1000 + (comm.rank == 1)))
    elif comm.rank:
        with raises(hcomm.CommTimeoutError):
            comm.all_reduce(np.ones(1000), timeout=0.3)
    wait_until(lambda: comm.status == "broken")
    comm.resume()
    comm.batch_send_recv([hcomm.Send(values(comm.rank, 4, float), ahead), hcomm.Recv(out := np.empty(4), behind)])
    assert_same(out, values(behind, 4, float))
    inputs = [values(rank, 1000, float) for rank in range(comm.size)]
    assert_same(comm.all_reduce(inputs[comm.rank].copy()), reduced(inputs))


@each_path
@pytest.mark.parametrize("trouble", ["mismatch", "timeout"])
def test_nothing_of_a_broken_epoch_is_read_after_resume(cluster, setup, trouble):
    cluster.run(resume_after, setup, trouble)


def keep_everything(comm):
    stream, x, total = comm.stream("side"), comm.empty(50_000), sum(range(comm.size))
    memory, _ = comm.workspace("notes", 8)
    memory[:] = 7
    exposed = [comm.empty(4), np.empty(4)]
    windows = [comm.one_sided.exchange(comm.one_sided.register(array)) for array in exposed]
    with comm.plan("step") as plan:
        plan.all_reduce(x)
        for turn in range(3):
            x[:] = comm.rank + turn
            plan.run(stream).wait()
            assert (x == total + turn * comm.size).all()
            for each in windows:
                comm.one_sided.put(np.full(4, 10.0 * turn + comm.rank), each[(comm.rank + 1) % comm.size])
            comm.barrier()
            assert (np.array(exposed) == 10 * turn + (comm.rank - 1) % comm.size).all()
            if turn:  # A healthy communicator may meet again too.
                comm.suspend()
                with raises(hcomm.SuspendedError):
                    comm.one_sided.wait(1)
            comm.resume()
    assert comm.workspace("notes", 8)[0].tolist() == [7] * 8


@each_hosting
def test_streams_plans_windows_and_workspaces_outlast_a_resume(cluster, setup):
    cluster.run(keep_everything, setup)


def resume_without(comm, absent):
    comm.barrier()
    comm.suspend()
    if comm.rank == absent:
        tell()
        hear()
    else:
        with raises(hcomm.CommTimeoutError, "did not call resume", ranks=[absent]):
            comm.resume(timeout=1)
        tell()
        hear()
    comm.resume()
    return comm.all_reduce(comm.rank)


@pytest.mark.parametrize("absent", [0, 2])
def test_a_resume_that_timed_out_names_the_late_rank_and_can_be_tried_again(cluster, absent):
    job = cluster.start(resume_without, Setup(3), absent)
    job.hear()
    job.tell()
    assert job.results() == [3] * 3


def resume_after_a_loss(comm):
    with raises(hcomm.PeerLostError):
        work_until_stopped(comm)
    comm.resume()


def test_resume_says_to_shrink_if_a_rank_is_dead(cluster):
    job = cluster.start(resume_after_a_loss, Setup(2))
    job.hear()
    job.workers[0].signal(signal.SIGKILL)
    assert_all(job.outcomes([1]), hcomm.PeerLostError, "cannot resume", "call shrink", ranks=[0])


def meet_again_and_again(comm):
    def meet(turns):
        nonlocal comm
        for turn in range(turns):
            if turn % 2:
                comm = comm.shrink()
            else:
                comm.resume()
            Checker(comm).check(SMALL, operations=["all_reduce", "send_recv"])
            # A rank that goes on to the next turn ends the calls that others are still in, so only this may be one.
            with contextlib.suppress(hcomm.SuspendedError, hcomm.PeerLostError):
                comm.barrier()

    def usage():
        return np.array([psutil.Process().num_fds(), threading.active_count()])

    meet(4)
    before = usage()
    comm.barrier()  # A peer that had gone on to resume would close this epoch's links while they are being counted.
    gc.disable()  # A program that makes little garbage may not collect for hours.
    try:
        meet(12)
        wait_until(lambda: (usage() <= before + 2).all(), 20)
    finally:
        gc.enable()
    comm.barrier()


@each_path
def test_epochs_leave_no_descriptor_or_thread_behind(cluster, setup):
    cluster.run(meet_again_and_again, setup)


def suspend_while_resuming(comm):
    comm.barrier()
    if comm.rank == 0:
        threading.Thread(target=lambda: (hear(), hcomm.suspend_all(), tell())).start()
    else:
        with raises(hcomm.SuspendedError, ranks=[0]):  # Rank 0 did not suspend before it called resume.
            comm.barrier()
        tell()
        hear()
    comm.resume()
    wait_until(lambda: comm.status == "suspended")
    comm.resume()
    return comm.all_reduce(1)


@setups(Setup(2), Setup(2, hosting="unix"))
def test_a_suspension_during_a_resume_is_not_lost(cluster, setup):
    job = cluster.start(suspend_while_resuming, setup)
    for rank in (1, 0):
        job.hear([rank])
        job.tell(ranks=[1 - rank])
    assert job.results() == [2, 2]
