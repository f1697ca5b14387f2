"""Waits for events that do not come: in `destroy`, and across a pause."""

import signal
import time

import numpy as np
import pytest

import hcomm
from harness import Setup, hear, raises, setups, tell


def hold_back(comm, source_rank, **keywords):
    """Makes the default stream wait until a number has come from `source_rank`."""
    (source := comm.stream("source")).recv(x := np.zeros(1), source_rank, timeout=float("inf"))
    return x, comm.stream().wait(source.record(), **{"timeout": float("inf")} | keywords)


def destroy_in_vain(comm, distance):
    source_rank = (comm.rank + distance) % comm.size
    x, waiting = hold_back(comm, source_rank)
    works = [waiting, comm.stream().all_reduce(x)]
    comm.destroy()
    for work in works:
        with raises(hcomm.PeerLostError, "cannot be matched", ranks=[source_rank]):
            work.wait(0)


@pytest.mark.parametrize("distance", [0, 1], ids=["from itself", "from a peer"])
@setups(Setup(2), Setup(2, hosting="unix"), Setup(2, hosting="remote"))
def test_destroy_does_not_wait_for_an_event_that_cannot_happen(cluster, setup, distance):
    cluster.run(destroy_in_vain, setup, distance)


def destroy_in_a_pipeline(comm):
    """Rank 1 has a send behind its event, and rank 2 only a collective."""
    if comm.rank == 0:
        hear()
        comm.send(x := np.ones(1), 1)
    else:
        x, _ = hold_back(comm, comm.rank - 1)
    if comm.rank == 1:
        comm.stream().send(x, 2)
    total = comm.stream().all_reduce(x, out=np.zeros(1))
    if comm.rank:
        tell()
    comm.destroy()
    return total.wait(0).item()


@setups(Setup(3), Setup(3, hosting="unix"), Setup(3, hosting="remote"))
def test_destroy_waits_for_an_event_that_can_still_happen(cluster, setup):
    job = cluster.start(destroy_in_a_pipeline, setup)
    job.hear([1, 2])
    job.tell(ranks=[0])
    assert job.results() == [3, 3, 3]


PATIENCE_S = 2


def wait_through_a_pause(comm):
    _, waiting = hold_back(comm, comm.rank, timeout=PATIENCE_S)
    time.sleep(0.1)  # For the worker to start its wait.
    tell()
    hear()
    time.sleep(0.1)  # For the worker to give up, if it has counted the pause.
    comm.stream("source").send(np.ones(1), comm.rank)
    waiting.wait()


def test_a_pause_does_not_count_against_a_wait(cluster):
    job = cluster.start(wait_through_a_pause, Setup(1))
    job.hear()
    job.workers[0].signal(signal.SIGSTOP)
    time.sleep(PATIENCE_S)
    job.workers[0].signal(signal.SIGCONT)
    job.tell()
    job.results()
