"""Ranks whose data protocols differ refuse each other by name."""

import contextlib
import os
from unittest import mock

import pytest

import hcomm
from harness import Setup, hear, raises, setups, tell
from harness.cluster import Job
from hcomm_proto.limits import DATA_PROTOCOL_VERSION, PROTOCOL_VERSION

other_versions = pytest.mark.parametrize("version", [DATA_PROTOCOL_VERSION - 1, DATA_PROTOCOL_VERSION + 1])


@contextlib.contextmanager
def speaking(version):
    """Makes this process's embedded daemon join as another release's would."""
    with (
        mock.patch("hcomm_service.bootstrap.first_join.DATA_PROTOCOL_VERSION", version),
        mock.patch("hcomm_service.reconfiguration.admission.DATA_PROTOCOL_VERSION", version),
    ):
        yield


def words_for(version, worker_pid):
    return f"pid {worker_pid}) speaks data protocol version {version}", f"speaks {DATA_PROTOCOL_VERSION};"


def join_first(version, *joining):
    tell(os.getpid())
    with speaking(version):
        hcomm.comm_init_root_info(*joining).destroy()


@other_versions
@setups(Setup(2), Setup(2, hosting="mixed"))
def test_a_first_join_fails_on_every_rank(cluster, setup, version):
    configs = cluster.configs(setup)
    job = Job([cluster.worker() for _ in configs])
    job.workers[0].start(hcomm.get_root_info, configs[0])
    (root_info,) = job.results([0])
    for rank, spoken in enumerate([DATA_PROTOCOL_VERSION, version]):
        job.workers[rank].start(join_first, spoken, 2, root_info, rank, configs[rank])
    _, pid = job.hear()
    for outcome in job.outcomes():
        with raises(hcomm.MismatchError, "rank 1 (host", *words_for(version, pid), ranks=[1]):
            raise outcome


def split_speaking(comm, version):
    pids = comm.all_gather_object(os.getpid())
    with (
        speaking(version if comm.rank else DATA_PROTOCOL_VERSION),
        raises(hcomm.MismatchError, *words_for(version, pids[1]), ranks=[1]),
    ):
        comm.split(0)
    return comm.all_reduce(comm.rank + 1)


def test_a_sub_communicator_is_checked_too(cluster):
    assert cluster.run(split_speaking, Setup(2), DATA_PROTOCOL_VERSION + 1) == [3, 3]


def go_on_without_the_newcomer(comm):
    tell(str(comm.root_info))
    hear()
    assert comm.grow() is comm
    return comm.all_reduce(comm.rank + 1)


def join_late(version, root_info):
    with speaking(version):
        hcomm.join(root_info).destroy()


@other_versions
def test_a_newcomer_is_refused_and_the_members_go_on(cluster, version):
    members = cluster.start(go_on_without_the_newcomer, Setup(2))
    root_info, _ = members.hear()
    (outcome,) = cluster.start_each(join_late, [(version, root_info)]).outcomes()
    with raises(hcomm.MismatchError, "the newcomer (host", f"data protocol version {version}, and rank "):
        raise outcome
    members.tell()
    assert members.results() == [3, 3]


def join_as_a_later_client(address):
    with mock.patch("hcomm._remote.session.PROTOCOL_VERSION", PROTOCOL_VERSION + 1):
        hcomm.init(hcomm.Config(daemon=address)).destroy()


def test_a_client_is_judged_by_its_own_protocol_and_not_by_the_data_protocol(cluster):
    (outcome,) = cluster.start_each(join_as_a_later_client, [(cluster.daemon().address("unix"),)]).outcomes()
    with raises(hcomm.MismatchError, "the client speaks protocol version 2, and this daemon 1"):
        raise outcome


def join_speaking(version, address):
    with mock.patch("hcomm._remote.session.DATA_PROTOCOL_VERSION", version):
        comm = hcomm.init(hcomm.Config(daemon=address))
    with comm:
        return comm.all_reduce(3)


@other_versions
def test_a_client_that_would_share_a_ring_with_its_daemon_needs_the_same_data_protocol(cluster, version):
    address = cluster.daemon().address("unix")
    (outcome,) = cluster.start_each(join_speaking, [(version, address)]).outcomes()
    words = f"speaks data protocol version {DATA_PROTOCOL_VERSION}, and this client {version};"
    with raises(hcomm.MismatchError, address.removeprefix("unix:"), words):
        raise outcome
    assert cluster.call(join_speaking, DATA_PROTOCOL_VERSION, address) == 3
