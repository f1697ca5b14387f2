"""Jobs on encrypted tcp links: resets, stray callers, a missing data port, and a certificate that expires."""

import contextlib
import datetime
import logging
import random
import signal
import socket
import ssl
import time
from unittest import mock

import pytest

import hcomm
from faults.test_resets import reset, work_until_file_exists
from harness import DEADLINE_S, Checker, Setup, hear, raises, tell
from harness.cluster import Job
from harness.faults import LARGE, SMALL, assert_others_lose, await_random_moment, work_until_stopped
from harness.relay import Relay, start_behind
from hcomm_service.membership import broker
from hcomm_service.net import encryption
from security.test_stray_traffic import STRAYS, check_streams_when_told, still_open
from security.test_tls import EXPIRED, OTHER_CA, certify, unchecked

# Long enough to join on a busy machine.
LIFETIME_S = 6


@pytest.fixture(scope="module")
def tls(tmp_path_factory):
    return certify(tmp_path_factory.mktemp("tls") / "good")


@pytest.fixture
def relay():
    with contextlib.closing(Relay()) as relay:
        yield relay


def check(comm, count):
    Checker(comm).check(count)
    return set(comm.describe()["links"].values()), comm.describe()["retries"]


def test_large_arrays_cross_with_no_retry(cluster, tls):
    assert cluster.run(check, Setup(2, "tcp"), LARGE, config={"tls": tls}) == [({"tcp"}, {})] * 2


def test_traffic_may_come_in_tiny_pieces(cluster, tls):
    with contextlib.closing(Relay(piece_bytes_max=40)) as relay:
        assert start_behind(relay, cluster, check, Setup(2, "tcp"), 100, tls=tls).results() == [({"tcp"}, {})] * 2


@pytest.mark.parametrize(
    ("setup", "config"),
    [
        (Setup(3, "tcp"), {}),
        (Setup(2, "tcp", "remote"), {}),
        (Setup(2, "grpc"), {}),
        (Setup(2, "tcp"), {"connections": 3, "round_trip": 0.1}),
    ],
    ids=["tcp", "remote", "grpc", "long and striped"],
)
def test_resets_in_the_middle_of_calls_are_unseen(cluster, relay, tls, setup, config, tmp_path):
    job = start_behind(relay, cluster, work_until_file_exists, setup, tmp_path / "stop", tls=tls, **config)
    job.hear()
    dice = random.Random(1)
    for turn in range(8):
        time.sleep(dice.uniform(0, 0.15))
        reset(relay, lambda ports: turn % 4 == 0 or dice.random() < 0.5)  # noqa: B023
    (tmp_path / "stop").touch()
    retries = job.results()
    assert all(any(counts.get(kind) for counts in retries) for kind in (setup.link, "control")), retries


def test_a_killed_rank_behind_a_proxy_is_not_taken_for_a_bad_certificate(cluster, relay, tls):
    job = start_behind(relay, cluster, work_until_stopped, Setup(3, "tcp"), "all_reduce", SMALL, tls=tls)
    await_random_moment(job)
    job.workers[1].signal(signal.SIGKILL)
    assert_others_lose(job, 1, "killed")


def test_strays_at_the_data_port_are_dropped_and_a_refused_caller_is_told_why(cluster, tls, tmp_path):
    address = "127.0.0.1", int(cluster.free_address().rpartition(":")[2])
    job = cluster.start(
        check_streams_when_told, Setup(2, "tcp"), config={"tls": tls}, rank_config={0: {"data_port": address[1]}}
    )
    job.hear()
    with contextlib.ExitStack() as held:
        strays = {}
        for name, stray in (STRAYS | {"half a TLS record": b"\x16\x03\x01\x02\x00\x01"}).items():
            strays[connection := held.enter_context(socket.create_connection(address, DEADLINE_S))] = name
            with contextlib.suppress(ConnectionError):  # It may be dropped before it has finished.
                connection.sendall(stray)
        for alert, options in {"CERTIFICATE_EXPIRED": EXPIRED, "UNKNOWN_CA": {"issuer": OTHER_CA}}.items():
            context = unchecked(certify(tmp_path / alert, **options)).ssl_context(server_side=False)
            caller = context.wrap_socket(socket.create_connection(address, DEADLINE_S), server_hostname="hcomm")
            with caller, pytest.raises(ssl.SSLError, match=alert):
                caller.sendall(b"a first message")
                caller.recv(1)
        job.tell("meanwhile")
        job.hear()
        assert not still_open(strays)
    job.tell(None)
    job.results()


def link_between_hosts(root, rank, config, has_openssl):
    """Returns the kind of link that `auto` picks where memory cannot be shared, and the warnings."""
    with contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch.object(broker.Broker, "_dial_shm", side_effect=ConnectionRefusedError))
        warn = patches.enter_context(mock.patch.object(logging.getLogger("hcomm"), "warning"))
        if not has_openssl:
            failure = hcomm.NotSupportedError("no libssl")
            patches.enter_context(mock.patch.object(encryption, "context_for", side_effect=failure))
        with hcomm.comm_init_root_info(2, root, rank, config) as comm:
            assert comm.all_reduce(rank + 1) == 3
            return comm.describe()["links"][1 - rank], [each.args[0] % each.args[1:] for each in warn.call_args_list]


@pytest.mark.parametrize(
    ("obstacle", "words"), [(None, ""), ("closed", "tcp to 127.0.0.2"), ("taken", "in use"), ("openssl", "no libssl")]
)
def test_auto_picks_tcp_or_says_why_it_cannot(cluster, relay, tls, obstacle, words):
    addresses, workers = [cluster.free_address() for _ in range(2)], [cluster.worker() for _ in range(2)]
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for rank, worker in enumerate(workers):
            relay.forward(int(addresses[rank].rpartition(":")[2]))  # It is like a firewall with one port open.
            config = hcomm.Config(
                tls=tls,
                listen=addresses[rank],
                advertise="127.0.0.2" if obstacle == "closed" else None,
                data_port=taken.getsockname()[1] if obstacle == "taken" else None,
            )
            worker.start(link_between_hosts, addresses[0], rank, config, obstacle != "openssl")
        links, warnings = zip(*Job(workers).results(), strict=True)
    assert set(links) == {"grpc" if obstacle else "tcp"}
    assert any(words in line for lines in warnings for line in lines) == bool(obstacle), warnings


def outlive_a_certificate(comm):
    Checker(comm).check(SMALL, operations=("all_reduce",))
    tell()
    hear()
    Checker(comm).check(SMALL, operations=("all_reduce",))  # The connections that are open go on.
    tell()
    hear()
    with raises(hcomm.AuthError, "TLS certificate", "has expired", ranks=[1]):
        comm.barrier()
    tell()
    hear()


def test_a_certificate_that_has_expired_is_named_when_a_connection_must_be_replaced(cluster, relay, tls, tmp_path):
    """One job loses every connection, so its watches find the fault. The other loses only its links."""
    end = datetime.datetime.now(datetime.UTC) + datetime.timedelta(seconds=LIFETIME_S)
    ranks = {1: {"tls": certify(tmp_path / "brief", not_after=end)}}
    with contextlib.closing(Relay()) as other_relay:
        jobs = [
            start_behind(each, cluster, outlive_a_certificate, Setup(2, "tcp"), tls=tls, rank_config=ranks)
            for each in (relay, other_relay)
        ]
        for job in jobs:
            job.hear()
        time.sleep(max(end.timestamp() + 1 - time.time(), 0))
        for job in jobs:
            job.tell()
            job.hear()
        reset(relay)
        reset(other_relay, jobs[1].data_ports.intersection)
        for job in jobs:
            job.tell()
        for job in jobs:
            job.hear()
            job.tell()
            job.results()
