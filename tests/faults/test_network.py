"""All traffic goes through a relay, which splits, stalls and cuts it."""

import contextlib
import logging
import time
from unittest import mock

import numpy as np
import pytest

import hcomm
from harness import Checker, Setup, hear, raises, setups, tell, wait_until
from harness.faults import (
    LARGE,
    LIVENESS_S,
    SMALL,
    assert_all,
    assert_others_lose,
    await_random_moment,
    work_until_stopped,
)
from harness.relay import Relay, Touching, start_behind
from hcomm._communicator import state_of


@pytest.fixture
def relay():
    with contextlib.closing(Relay()) as relay:
        yield relay


def check_everything(comm, counts):
    for count in counts:
        Checker(comm).check(count)


@pytest.mark.parametrize("piece_bytes_max, counts", [(9, (0, SMALL)), (5000, (20_001,))])
@setups(Setup(3, "tcp"), Setup(3, "grpc"))
def test_traffic_in_small_pieces_gives_the_same_results(cluster, setup, piece_bytes_max, counts):
    with contextlib.closing(Relay(piece_bytes_max)) as relay:
        start_behind(relay, cluster, check_everything, setup, counts).results()
        assert relay.carried_bytes > 4 * max(counts) * setup.size


def check_twice(comm):
    Checker(comm).check(SMALL)
    tell()
    hear()
    Checker(comm).check(100_000)


@setups(Setup(3, "tcp"), Setup(3, "grpc"))
def test_a_stall_shorter_than_the_liveness_timeout_harms_nothing(cluster, relay, setup):
    job = start_behind(relay, cluster, check_twice, setup)
    job.hear()
    relay.stall(lambda ports: True)
    job.tell()
    time.sleep(1.5)  # Long enough for ranks to inquire after one another, and get no answer.
    relay.heal()
    job.results()


@pytest.mark.parametrize("fault", ["stall", "cut"])
@pytest.mark.parametrize(
    "setup, call, victim",
    [
        (Setup(4, "tcp"), "all_reduce", 0),
        (Setup(3, "grpc"), "send_recv", 1),
        (Setup(2, "tcp", "remote"), "all_reduce", 1),
    ],
    ids=str,
)
def test_a_rank_whose_network_fails_is_lost(cluster, relay, setup, call, victim, fault):
    job = start_behind(relay, cluster, work_until_stopped, setup, call, LARGE, liveness_timeout=LIVENESS_S)
    await_random_moment(job, setup, fault)
    getattr(relay, fault)(Touching(job.daemons.get(victim, job.workers[victim]).pid))
    assert_others_lose(job, victim, "network")
    (own,) = job.outcomes([victim])
    assert type(own) is hcomm.PeerLostError and own.ranks and victim not in own.ranks, own


@pytest.mark.parametrize("call", ["all_reduce", "send_recv"])
def test_a_lasting_cut_between_live_ranks_is_no_loss(cluster, relay, call):
    job = start_behind(relay, cluster, work_until_stopped, Setup(2, "tcp"), call, LARGE, liveness_timeout=LIVENESS_S)
    await_random_moment(job, call)
    relay.cut(job.data_ports.intersection)
    for error in job.outcomes():
        assert type(error) is hcomm.ConnectError and error.ranks in [(0,), (1,)], error
        assert "which is alive" in str(error)


def test_a_stalled_link_between_live_ranks_blames_neither(cluster, relay):
    job = start_behind(relay, cluster, work_until_stopped, Setup(2, "tcp"), "all_reduce", LARGE, timeout=2)
    await_random_moment(job)
    relay.stall(job.data_ports.intersection)
    assert_all(job.outcomes(), hcomm.CommTimeoutError, "all_reduce(", ranks=[])


def resume_after_a_cut(comm):
    with raises(hcomm.ConnectError):
        work_until_stopped(comm, count=LARGE)
    tell()
    hear()
    comm.resume()
    Checker(comm).check(100_000)


def test_resume_mends_a_cut_link(cluster, relay):
    job = start_behind(relay, cluster, resume_after_a_cut, Setup(2, "tcp"), liveness_timeout=LIVENESS_S)
    await_random_moment(job)
    relay.cut(job.data_ports.intersection)
    job.hear()
    relay.cut(lambda ports: False)
    job.tell()
    job.results()


def send_and_leave(comm, call):
    x, member = np.ones(SMALL), state_of(comm).session._member

    def move():
        stream = comm.stream()
        return (
            stream.broadcast(x)
            if call == "broadcast"
            else (stream.recv if comm.rank else stream.send)(x, 1 - comm.rank)
        )

    tell()
    hear()
    move().wait()
    if comm.rank == 1:
        work = move() if call == "broadcast" else None
        tell()
        wait_until(lambda: member.liveness.view.goodbyes)
        tell()
        hear()
        return (work or move()).wait()
    if call == "broadcast":  # A root needs the header that comes against the flow of data.
        wait_until(member.engine.lane("default").group.links[1].try_peek)
    tell()
    hear()
    move().wait()
    with mock.patch.object(logging.getLogger("hcomm"), "warning") as warning:
        comm.destroy()
    return "".join(each.args[0] % each.args[1:] for each in warning.call_args_list)


def lose_data_as_its_sender_leaves(cluster, relay, link, call, **config):
    """Returns the job, its control connections, and those that have swallowed the data."""
    job = start_behind(relay, cluster, send_and_leave, Setup(2, link), call, **config)
    job.hear()
    control = relay.open_connections()
    job.tell()
    job.hear()
    links = relay.open_connections() - control
    relay.stall(links.__contains__)
    job.tell(ranks=[0])
    job.hear([1])
    return job, control, links


@pytest.mark.parametrize("link, call", [("tcp", "broadcast"), ("grpc", "broadcast"), ("grpc", "send")])
def test_data_that_is_lost_as_its_sender_leaves_is_blamed_on_the_link(cluster, relay, link, call):
    job, control, links = lose_data_as_its_sender_leaves(cluster, relay, link, call, liveness_timeout=LIVENESS_S)
    relay.cut(lambda ports: ports not in control if link == "grpc" else ports in links or job.data_ports & ports)
    (warnings,) = job.results([0])
    if call == "send":  # The receiver has yet to miss anything, so only the sender can tell.
        assert "may not have reached rank 1" in warnings
    job.tell(ranks=[1])
    assert_all(job.outcomes([1]), hcomm.ConnectError, "rank 0", "its link", ranks=[0])


@pytest.mark.parametrize("call", ["broadcast", "send"])
def test_a_leaving_rank_sends_again_what_its_grpc_stream_lost(cluster, relay, call):
    job, _, links = lose_data_as_its_sender_leaves(cluster, relay, "grpc", call)
    relay.cut(links.__contains__)
    assert job.results([0]) == [""]
    job.tell(ranks=[1])
    job.results([1])
