"""Mutual TLS: jobs work over it, nothing crosses in clear, and a bad certificate gets a prompt, clear error."""

import contextlib
import datetime
import re
import signal
import socket
import ssl
import subprocess
import urllib.parse
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import pytest
import trustme
from cryptography.hazmat.primitives import serialization

import hcomm
from harness import TOKEN, Checker, Setup, hear, raises, setups, tell
from harness.cluster import Job
from harness.relay import HOST, Relay
from hcomm_proto.limits import HANDSHAKE_S
from hcomm_proto.net import rpc
from hcomm_proto.net.tls import Tls
from hcomm_service.net.handshake import Hello

MANUAL = Path(__file__).parents[2] / "docs" / "howto" / "security.md"
CA, OTHER_CA = trustme.CA(), trustme.CA()
EXPIRED = {"not_before": datetime.datetime(2001, 1, 1), "not_after": datetime.datetime(2002, 1, 1)}
PAYLOAD, NAME = b"<the data of a job>", "the-name-of-a-job"
LINK_GREETING = Hello("00" * 16, 0, 0, 0, bytes(16)).pack()[:8]
EARLY = {"not_before": datetime.datetime(2201, 1, 1), "not_after": datetime.datetime(2202, 1, 1)}
# What an error must say of a certificate, and how to make one like that.
FAULTS = {
    "has expired": EXPIRED,
    "is not valid yet": EARLY,
    "is untrusted": {"issuer": OTHER_CA},
    "is misnamed": {"name": "another.example"},
}


def certify(directory, issuer=CA, trusted=(CA,), name="hcomm", **dates):
    directory.mkdir()
    leaf = issuer.issue_cert(name, **dates)
    (directory / "ca.crt").write_bytes(b"".join(ca.cert_pem.bytes() for ca in trusted))
    (directory / "tls.crt").write_bytes(b"".join(pem.bytes() for pem in leaf.cert_chain_pems))
    leaf.private_key_pem.write_to_path(directory / "tls.key")
    return directory


def unchecked(directory):
    """As a process has its files whose clock or CAs differ, or that loaded them long ago."""
    return Tls(directory, *((directory / name).read_bytes() for name in ("ca.crt", "tls.crt", "tls.key")))


@pytest.fixture(scope="module")
def tls(tmp_path_factory):
    return certify(tmp_path_factory.mktemp("tls") / "good")


def start_daemon(cluster, tls, *flags):
    return cluster.daemon(*flags, "--metrics", "127.0.0.1:0", *["--tls", tls] * bool(tls), env={"HCOMM_TOKEN": TOKEN})


@pytest.fixture(scope="module")
def daemon(pool, tls):
    """Its addresses are a Unix socket, a TCP port and the URL of its metrics."""
    cluster = pool.cluster()
    daemon = start_daemon(cluster, tls, "--socket", tls.parent / "d.sock", "--listen", "127.0.0.1:0")
    yield daemon
    cluster.close(passed=True)
    assert "Traceback" not in daemon.stderr


def work_in_groups(comm):
    Checker(comm).check(100_000)
    with comm.create_sub_comm([2, 1, 0]) as backwards, comm.split(comm.rank % 2) as half:
        Checker(backwards).check(10)
        Checker(half).check(10)
        tell({*comm.describe()["links"].values(), *backwards.describe()["links"].values()})
        hear()


@setups(Setup(3, "grpc"), Setup(3, "auto"), Setup(3, "tcp"), Setup(3, "grpc", "mixed"), Setup(3, "tcp", "mixed"))
def test_jobs_and_their_groups_work(cluster, daemon, tls, setup):
    unix, remote, _ = daemon.addresses
    clients = (
        {0: {"daemon": unix, "tls": ""}, 2: {"daemon": remote, "token": TOKEN}} if setup.hosting == "mixed" else {}
    )
    job = cluster.start(work_in_groups, setup._replace(hosting="embedded"), config={"tls": tls}, rank_config=clients)
    assert job.hear() == [{setup.link_between(0, 1)}] * 3
    job.tell()
    job.results()


def exchange_payloads(comm):
    x = np.frombuffer(PAYLOAD * 10_000, np.uint8)
    assert comm.all_gather(x).tobytes() == x.tobytes() * 2
    with comm.create_sub_comm([1, 0]) as group:
        assert group.all_gather_object(PAYLOAD) == [PAYLOAD] * 2


@pytest.mark.parametrize("link", ["tcp", "grpc"])
@pytest.mark.parametrize("encrypted", [True, False])
def test_nothing_crosses_in_clear(cluster, tls, encrypted, link):
    """Rank 0 is embedded. Rank 1 is a client over TCP, and that connection goes through the relay too."""
    tls, addresses = tls if encrypted else "", [cluster.free_address() for _ in range(4)]
    ports = [int(address.rpartition(":")[2]) for address in addresses]
    assert start_daemon(cluster, tls, "--listen", addresses[1], "--advertise", HOST, "--data-port", ports[3]).addresses
    ranks = {
        0: {"listen": addresses[0], "advertise": HOST, "data_port": ports[2]},
        1: {"daemon": f"{HOST}:{ports[1]}", "token": TOKEN},
    }
    with contextlib.closing(Relay()) as relay:
        relay.recordings = []
        for port in ports:
            relay.forward(port)
        cluster.run(exchange_payloads, Setup(2, link), config={"tls": tls, "name": NAME}, rank_config=ranks)
    assert relay.carried_bytes > 5 * 10_000 * len(PAYLOAD)
    words = {PAYLOAD, NAME.encode(), b"hcomm-proof", b"PRI * HTTP/2.0", *[LINK_GREETING] * (link == "tcp")}
    seen = {word for word in words for recording in relay.recordings if word in recording}
    assert seen == (set() if encrypted else words)
    tls_handshake_record = b"\x16\x03"
    assert {each.startswith(tls_handshake_record) for each in relay.recordings if each} == {encrypted}


def scrape(url, ca=CA, leaf=None):
    context = ssl.create_default_context()
    context.check_hostname = False
    ca.configure_trust(context)
    if leaf:
        leaf.configure_cert(context)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context))
    with opener.open(url, timeout=30) as reply:
        return reply.read().decode()


def test_metrics_need_a_certificate(daemon):
    url = daemon.addresses[2]
    assert "hcomm_communicators" in scrape(url, leaf=CA.issue_cert("prometheus"))
    for leaf in (None, OTHER_CA.issue_cert("hcomm"), CA.issue_cert("hcomm", **EXPIRED)):
        with pytest.raises(OSError):
            scrape(url, leaf=leaf)
    with pytest.raises(OSError):
        scrape(url.replace("https", "http"))


def test_windows_files_work_and_a_silent_caller_holds_up_neither_metrics_nor_stopping(cluster, tmp_path):
    tls = certify(tmp_path / "tls", issuer=CA.create_child_ca(), trusted=(OTHER_CA, CA))
    for path in tls.iterdir():
        comment = "# Issued in Zürich\n" * (path.name == "ca.crt")
        path.write_text(comment + path.read_text().rstrip(), encoding="utf-8-sig", newline="\r\n")
    daemon = start_daemon(cluster, tls, "--listen", "127.0.0.1:0")
    address, url = daemon.addresses
    assert cluster.call(add_up_alone, hcomm.Config(daemon=address, token=TOKEN, tls=tls)) == 7
    cluster.run(exchange_payloads, Setup(2, "tcp"), config={"tls": tls})
    with socket.create_connection(("127.0.0.1", urllib.parse.urlsplit(url).port)):
        assert "hcomm_communicators" in scrape(url, leaf=CA.issue_cert("hcomm"))
        daemon.signal(signal.SIGTERM)
        assert (daemon.wait(), daemon.stderr) == (0, "")


def test_the_manuals_commands_make_certificates_that_work(cluster, tmp_path):
    (commands,) = re.findall("```sh\n(.*?)```", MANUAL.read_text(), re.DOTALL)
    subprocess.run(["sh", "-ec", commands], cwd=tmp_path, check=True, timeout=60)
    cluster.run(exchange_payloads, Setup(2, "tcp"), config={"tls": tmp_path / "tls"})


def test_a_caller_that_never_finishes_its_handshake_is_dropped(daemon):
    host, _, port = daemon.addresses[1].rpartition(":")
    with socket.create_connection((host, port), timeout=2 * HANDSHAKE_S + 4) as connection:
        connection.send(b"\x16\x03")
        assert connection.recv(1) == b""


def add_up_alone(config):
    with hcomm.init(config) as comm:
        return comm.all_reduce(7)


def check_health(address, ca, key, certificate):
    credentials = grpc.ssl_channel_credentials(ca, key, certificate)
    with grpc.secure_channel(address, credentials, rpc.channel_options(10)) as channel:
        call = channel.unary_unary(rpc.HEALTH_METHOD).future(b"", timeout=30)
        return call.code().name


def test_the_port_answers_only_a_valid_certificate_from_its_ca(cluster, daemon):
    def outcome(leaf):
        own = (leaf.private_key_pem.bytes(), leaf.cert_chain_pems[0].bytes()) if leaf else (None, None)
        return cluster.call(check_health, daemon.addresses[1], CA.cert_pem.bytes(), *own)

    assert outcome(CA.issue_cert("hcomm")) == "OK"
    refused = (None, OTHER_CA.issue_cert("hcomm"), CA.issue_cert("hcomm", **EXPIRED))
    assert [outcome(leaf) for leaf in refused] == ["UNAVAILABLE"] * 3


def dial_a_server_with(key, certificate, tls, fault):
    server = grpc.server(ThreadPoolExecutor(1))
    port = server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([(key, certificate)]))
    server.start()
    try:
        with raises(hcomm.AuthError, port, f"its TLS certificate {fault}"):
            hcomm.init(hcomm.Config(daemon=f"127.0.0.1:{port}", token=TOKEN, tls=tls))
        with raises(hcomm.AuthError, port, f"its TLS certificate {fault}"):
            hcomm.comm_init_root_info(2, f"127.0.0.1:{port}", 1, hcomm.Config(tls=tls, connect_timeout=20))
    finally:
        server.stop(None).wait()


@pytest.mark.parametrize("fault", FAULTS)
def test_a_server_with_a_bad_certificate_is_refused(cluster, tls, tmp_path, fault):
    bad = unchecked(certify(tmp_path / "bad", **FAULTS[fault]))
    cluster.call(dial_a_server_with, bad.key, bad.certificate, tls, fault)


def join_after_a_refusal(root, rank, config, wrong_config, words):
    """A wait for `connect_timeout` would end in another type of error."""
    if rank == 1:
        with raises(hcomm.AuthError, words, "`tls`"):
            hcomm.comm_init_root_info(2, root, rank, wrong_config)
    with hcomm.comm_init_root_info(2, root, rank, config) as comm:
        return comm.all_reduce(rank + 1)


@pytest.mark.parametrize("fixed", [True, False], ids=["fixed", "root_info"])
@pytest.mark.parametrize("case", ["another_ca", "untrusted_by_the_root", "only_the_root", "only_the_joiner"])
def test_a_rank_whose_tls_does_not_fit_is_told_so_and_the_job_goes_on(cluster, tls, tmp_path, case, fixed):
    right, wrong, words = {
        "another_ca": (tls, certify(tmp_path / "other", OTHER_CA, [OTHER_CA]), "its TLS certificate is untrusted"),
        "untrusted_by_the_root": (tls, certify(tmp_path / "both", OTHER_CA, [CA, OTHER_CA]), "which is untrusted"),
        "only_the_root": (tls, "", "it uses TLS"),
        "only_the_joiner": ("", tls, "TLS failed"),
    }[case]
    configs = [hcomm.Config(tls=each, connect_timeout=15) for each in (right, wrong)]
    job = Job([cluster.worker(), cluster.worker()])
    if fixed:
        root = cluster.free_address()
    else:
        job.workers[0].start(hcomm.get_root_info, configs[0])
        (root,) = job.results([0])
    for rank, worker in enumerate(job.workers):
        worker.start(join_after_a_refusal, root, rank, *configs, words)
    assert job.results() == [3, 3]


def use_daemons(secure, plain, tls, other):
    for address, own, error_type, word in [
        (secure[1], other, hcomm.AuthError, "same CA"),
        (secure[1], "", hcomm.ConnectError, "set `tls`"),
        (plain[1], tls, hcomm.AuthError, "both ends need `tls`"),
        (plain[0], tls, hcomm.InvalidArgumentError, "--tls"),
    ]:
        with raises(error_type, word):
            hcomm.init(hcomm.Config(daemon=address, token=TOKEN, tls=own))
    with raises(hcomm.AuthError, "token"):
        hcomm.init(hcomm.Config(daemon=secure[1], token="not the token", tls=tls))
    for config, change in [({"tls": tls}, {"tls": ""}), ({}, {"tls": tls})]:
        with hcomm.init(hcomm.Config(**config)) as comm, raises(hcomm.InvalidArgumentError, "tls"):
            comm.create_sub_comm([0], config=hcomm.Config(**change))


def test_settings_that_would_drop_tls_are_refused(cluster, daemon, tls, tmp_path):
    other = certify(tmp_path / "other", OTHER_CA, [OTHER_CA])
    cluster.call(use_daemons, daemon.addresses, cluster.daemon().addresses, tls, other)


def test_health_takes_tls_from_the_environment(cluster, daemon, tls):
    command = ["-m", "hcomm", "health", "--daemon", daemon.addresses[1]]
    with_tls, without = cluster.python(*command, env={"HCOMM_TLS": str(tls)}), cluster.python(*command)
    assert (with_tls.wait(), without.wait()) == (0, 1)
    assert "`tls`" in without.stderr


@pytest.mark.parametrize("fault", FAULTS)
def test_a_certificate_that_peers_would_refuse_is_refused_at_once(tmp_path, fault):
    with raises(hcomm.InvalidArgumentError, tmp_path, "tls.crt", fault):
        hcomm.Config(tls=certify(tmp_path / "tls", **FAULTS[fault]))


def with_passphrase(pem):
    key, encryption = serialization.load_pem_private_key(pem, None), serialization.BestAvailableEncryption(b"phrase")
    return key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, encryption)


DAMAGE = {
    "empty": lambda pem: b"",
    "cut": lambda pem: pem[: len(pem) // 2],
    "binary": lambda pem: bytes(range(256)),
    "utf16": lambda pem: pem.decode().encode("utf-16"),
}


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        *(pytest.param(n, f, id=f"{n}-{how}") for n in ("ca.crt", "tls.crt", "tls.key") for how, f in DAMAGE.items()),
        ("tls.key", with_passphrase),
        ("tls.key", lambda pem: CA.issue_cert("hcomm").private_key_pem.bytes()),
    ],
)
def test_a_bad_or_missing_file_is_named(tmp_path, name, damage):
    path = certify(tmp_path / "tls") / name
    key_line = (path.parent / "tls.key").read_text().splitlines()[1]
    path.write_bytes(damage(path.read_bytes()))
    with raises(hcomm.InvalidArgumentError, tmp_path, name, "PEM") as caught:
        hcomm.Config(tls=path.parent)
    assert key_line not in str(caught[0])
    path.unlink()
    with raises(hcomm.InvalidArgumentError, f"{name} gave: No such file"):
        hcomm.Config(tls=path.parent)
