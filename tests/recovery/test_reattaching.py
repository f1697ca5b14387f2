"""A client dies, and another takes its place in the separate daemon."""

import signal
import time

import numpy as np
import pytest

import hcomm
from harness import TOKEN, Checker, Setup, hear, raises, setups, tell
from harness.faults import SMALL, assert_all

CONFIG = {"name": "job", "reattach_timeout": 30}


def first_half(comm):
    sub = comm.create_sub_comm([1, 0], name="pair")
    memory, is_new = comm.workspace("state", 1 << 17)
    assert is_new
    memory[:] = np.arange(len(memory)) % 251 + comm.rank
    Checker(comm).check(SMALL)
    comm.stream("side").barrier().wait()
    tell(comm.describe()["streams"])
    hear()
    return second_half(comm, sub)


def second_half(comm, sub):
    Checker(comm, seed=1).check(1000)
    comm.stream("side").barrier().wait()
    with sub:
        assert sub.all_gather(comm.rank).tolist() == [1, 0]
        assert b"pair" in comm.snapshot(0)
    memory, is_new = comm.workspace("state", 1 << 17)
    kept = not is_new and (memory == np.arange(len(memory)) % 251 + comm.rank).all()
    comm.all_reduce(memory, op="max")
    return kept, int(memory[5])


def take_over(config, streams):
    with hcomm.attach("job", config) as comm:
        assert (comm.rank, comm.size, comm.status, comm.describe()["streams"]) == (1, 2, "ready", streams)
        sub = hcomm.attach("pair", config, rank=0)
        assert (sub.is_world, sub.rank_in_parent) == (False, 1)
        return second_half(comm, sub)


def config_of(job, setup):
    return hcomm.Config(daemon=job.daemons[1].address(setup.hosting), token=TOKEN)


@setups(Setup(2, "shm", "unix"), Setup(2, "tcp", "unix"), Setup(2, "grpc", "remote"))
def test_a_successor_finds_counters_and_workspace_and_peers_see_only_a_delay(cluster, setup):
    job = cluster.start(first_half, setup, config=CONFIG)
    streams = job.hear()[1]
    job.workers[1].signal(signal.SIGKILL)
    job.tell(ranks=[0])
    shares_memory = setup.hosting == "unix"
    assert cluster.call(take_over, config_of(job, setup), streams) == (shares_memory, 5 + shares_memory)
    assert job.results([0]) == [(True, 5 + shares_memory)]


def work_in_turns(comm):
    comm.barrier()
    tell()
    if hear() == "raise":
        raise RuntimeError("out of data")
    return comm.all_reduce(comm.rank + 1)


def finish(config):
    with hcomm.attach("job", config) as comm:
        return comm.all_reduce(comm.rank + 1)


def test_a_client_that_raised_can_be_replaced_too(cluster):
    job = cluster.start(work_in_turns, setup := Setup(2, hosting="unix"), config=CONFIG)
    job.hear()
    job.tell("raise", ranks=[1])
    job.tell(ranks=[0])
    assert type(job.outcomes([1])[0]) is RuntimeError
    assert [cluster.call(finish, config_of(job, setup))] == job.results([0]) == [3]


@pytest.mark.parametrize(
    "busy, timeout, words", [(False, 0.5, "reattach_timeout"), (True, 30, "middle of a call"), (False, 0, "killed")]
)
def test_a_client_is_lost_after_the_timeout_or_if_it_died_in_a_call(cluster, busy, timeout, words):
    setup = Setup(2, hosting="unix")
    job = cluster.start(wait_for_a_loss, setup, busy, config=CONFIG | {"reattach_timeout": timeout})
    job.hear()
    time.sleep(0.3)
    job.workers[1].signal(signal.SIGKILL)
    assert_all(job.outcomes([0]), hcomm.PeerLostError, words, ranks=[1])
    late = cluster.start_each(finish, [(config_of(job, setup),)])
    assert_all(late.outcomes(), hcomm.NotFoundError, "keeps no place", "reattach_timeout", ranks=[])


def wait_for_a_loss(comm, busy):
    comm.barrier()
    tell()
    if comm.rank == 0:
        comm.recv(np.empty(1), 1)
    comm.barrier() if busy else hear()


def test_a_running_client_cannot_be_displaced(cluster):
    job = cluster.start(work_in_turns, setup := Setup(2, hosting="unix"), config=CONFIG | {"liveness_timeout": 1.5})
    job.hear()
    intruder = cluster.start_each(finish, [(config_of(job, setup),)])
    assert_all(intruder.outcomes(), hcomm.InvalidArgumentError, "still running", ranks=[])
    job.tell()
    assert job.results() == [3, 3]


def test_attach_needs_a_separate_daemon():
    with raises(hcomm.InvalidArgumentError, "separate daemon", "HCOMM_DAEMON"):
        hcomm.attach("job")
    with raises(hcomm.InvalidArgumentError, "reattach_timeout=-1", "0 or more"):
        hcomm.Config(reattach_timeout=-1)
