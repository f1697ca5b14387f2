"""Secrets stay out of sight, a token may come from a file, and callers that prove nothing get little."""

import base64
import contextlib
import io
import logging
import select
import socket
import threading
import time
import traceback
import urllib.parse
import urllib.request

import grpc
import numpy as np
import psutil
import pytest

import hcomm
import hcomm_proto.limits
from harness import TOKEN, hear, raises, tell, wait_until
from harness.cluster import Job
from harness.relay import HOST, Relay
from hcomm._communicator import state_of
from hcomm_proto.config.settings import Settings
from hcomm_proto.limits import HANDSHAKE_S
from hcomm_proto.net import rpc
from hcomm_proto.root_info import find_root
from hcomm_service.net.listener import UNPROVEN_CONNECTIONS_MAX
from hcomm_service.observability.metrics import REQUEST_BYTES_MAX, SCRAPES_MAX

NAME = "a-job-with-secrets"
REFLECTION_METHOD = "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"


def shows(seen, secret):
    """Whether any 9 bytes of it do, as they are or as programs print them."""
    pieces = [secret[start : start + 9] for start in range(len(secret) - 8)]
    spellings = (
        bytes,
        base64.b64encode,
        base64.urlsafe_b64encode,
        lambda p: p.hex().encode(),
        lambda p: repr(p)[2:-1].encode(),
    )
    return any(spell(piece) in seen for piece in pieces for spell in spellings)


def scrape(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=30) as reply:
        return reply.read().decode()


def write_all_that_a_user_sees(root_info, rank, config):
    log, logger = io.StringIO(), logging.getLogger("hcomm")
    logger.addHandler(logging.StreamHandler(log))
    logger.setLevel(logging.DEBUG)

    @contextlib.contextmanager
    def noting(error_type):
        with raises(error_type) as caught:
            yield
        print(repr(caught[0]), *traceback.format_exception(caught[0]), file=log)

    if isinstance(root_info, hcomm.RootInfo):
        text = str(root_info)
        for damaged in (*(text[start:] for start in range(1, 60)), text[:-1], f"{text}:80"):
            with noting(hcomm.InvalidArgumentError):
                hcomm.comm_init_root_info(2, damaged, rank, config)
    with noting(hcomm.InvalidArgumentError):
        hcomm.Config(token=TOKEN.encode())
    with hcomm.comm_init_root_info(2, root_info, rank, config) as comm:
        comm.all_reduce(np.ones(1000))
        with comm.create_sub_comm([1, 0], config=hcomm.Config(link="grpc")) as group:
            group.all_reduce(np.ones(1000))
            print(repr(root_info), config, Settings.resolve(config), comm, group, comm.describe(), file=log)
            tell(None if config.daemon else state_of(group).session._member.peers.secret)
            hear()
        with noting(hcomm.MismatchError):
            comm.all_reduce(np.ones(5 + rank))
    return log.getvalue()


@pytest.mark.parametrize("fixed", [False, True], ids=["root_info", "fixed"])
def test_no_secret_shows_in_any_output_or_on_the_wire(cluster, fixed):
    """Rank 0 is a client over TCP and rank 1 is embedded. Every connection goes through the relay."""
    ports = [int(cluster.free_address().rpartition(":")[2]) for _ in range(4)]
    flags = ["--listen", f"127.0.0.1:{ports[0]}", "--data-port", ports[1], "--advertise", HOST, "--log-level", "info"]
    daemon = cluster.daemon(*flags, "--metrics", "127.0.0.1:0", env={"HCOMM_TOKEN": TOKEN})
    shared = {"token": TOKEN, "link": "tcp", "name": NAME, "connect_timeout": 30, "timeout": 30}
    configs = [
        hcomm.Config(daemon=f"{HOST}:{ports[0]}", **shared),
        hcomm.Config(listen=f"127.0.0.1:{ports[2]}", data_port=ports[3], advertise=HOST, **shared),
    ]
    job = Job([cluster.worker(), cluster.worker()])
    with contextlib.closing(Relay()) as relay:
        relay.recordings = []
        for port in ports:
            relay.forward(port)
        _, metrics = daemon.addresses
        root_info = f"{HOST}:{ports[0]}" if fixed else cluster.call(hcomm.get_root_info, configs[0])
        for rank, worker in enumerate(job.workers):
            worker.reusable = False  # Its logging is changed.
            worker.start(write_all_that_a_user_sees, root_info, rank, configs[rank])
        secrets = [TOKEN.encode(), find_root(root_info, TOKEN, "").secret, job.hear()[1]]
        commands = [
            cluster.python("-m", "hcomm", *args, "--daemon", configs[0].daemon, env={"HCOMM_TOKEN": TOKEN})
            for args in ([["status"]] if fixed else [["status", "--json"], ["trace", "-o", "-"]])
        ]
        assert [command.wait() for command in commands] == [0] * len(commands)
        outputs = [scrape(metrics), *(command.stdout + command.stderr for command in commands)]
        job.tell()
        outputs += [*job.results(), daemon.stdout + daemon.stderr]
    for seen in [*map(str.encode, outputs), b"".join(relay.recordings)]:
        assert NAME.encode() in seen
        assert not any(shows(seen, secret) for secret in secrets), seen[:5000]
    assert fixed or shows(str(root_info).encode(), secrets[1])


RANK = """
import hcomm, os, sys, time
from hcomm_proto.config.settings import Settings
with hcomm.init() as comm:
    print("token", Settings.resolve(None).token, flush=True)
    while not os.path.exists(sys.argv[1]):
        time.sleep(0.01)
"""


@pytest.mark.parametrize("from_file", [False, True])
def test_run_keeps_the_token_off_command_lines_and_honours_a_token_file(cluster, tmp_path, from_file):
    (tmp_path / "rank.py").write_text(RANK)
    (tmp_path / "token").write_text(TOKEN)
    env = {"HCOMM_TOKEN_FILE": str(tmp_path / "token")} if from_file else {}
    run = cluster.python("-m", "hcomm", "run", "-n", 1, "--daemons", tmp_path / "rank.py", tmp_path / "done", env=env)
    wait_until(lambda: run.stdout.endswith("\n") or not run.alive)
    command_lines = [" ".join(each.cmdline()) for each in psutil.Process(run.pid).children(recursive=True)]
    (tmp_path / "done").touch()
    assert run.wait() == 0, run.stderr
    token = run.stdout.split()[-1]
    assert token == TOKEN if from_file else len(token) == 64
    assert len(command_lines) >= 2
    assert token not in " ".join(command_lines)


def test_a_token_file_as_editors_save_it_and_a_bad_one(tmp_path):
    path = tmp_path / "token"

    def token(config=None, **variables):
        return Settings.resolve(config, {"HCOMM_TOKEN_FILE": str(path), **variables}).token

    with raises(hcomm.InvalidArgumentError, "HCOMM_TOKEN_FILE", path, "No such file"):
        token()
    for content in (TOKEN.encode(), f"{TOKEN}\n".encode(), f"{TOKEN}\r\n".encode("utf-8-sig")):
        path.write_bytes(content)
        assert token() == token(HCOMM_TOKEN="") == TOKEN
    assert (token(HCOMM_TOKEN="variable"), token(hcomm.Config(token="code"))) == ("variable", "code")
    for content, word in [(b" \n", "empty"), (TOKEN.encode("utf-16"), "UTF-8"), (TOKEN.encode() * 1000, "4096")]:
        path.write_bytes(content)
        with raises(hcomm.InvalidArgumentError, "HCOMM_TOKEN_FILE", word) as caught:
            token()
        assert TOKEN not in str(caught[0])


def test_health_needs_no_token_and_fails_when_nothing_serves(cluster):
    unix, remote = cluster.daemon().addresses
    checks = [
        cluster.python("-m", "hcomm", "health", env={"HCOMM_DAEMON": unix}),
        cluster.python("-m", "hcomm", "health", "--daemon", remote),
        cluster.python("-m", "hcomm", "health", "--daemon", cluster.free_address()),
    ]
    assert [(check.wait(), check.stdout) for check in checks] == [(0, "serving\n"), (0, "serving\n"), (1, "")]
    assert "no daemon answers" in checks[2].stderr


def count_open(connections):
    poller = select.poll()
    for connection in connections:
        poller.register(connection, select.POLLRDHUP)
    return len(connections) - len(poller.poll(0))


def hold_a_rendezvous(connections_max, ports):
    hcomm_proto.limits.CONNECTIONS_MAX = connections_max
    hcomm.get_root_info(hcomm.Config(listen=f"127.0.0.1:{ports[0]}", data_port=ports[1]))


def test_each_port_holds_a_limited_number_of_unproven_connections_for_a_limited_time(cluster):
    daemon = cluster.daemon("--listen", "127.0.0.1:0", "--metrics", "127.0.0.1:0", env={"HCOMM_TOKEN": TOKEN})
    control, data = ports = [int(cluster.free_address().rpartition(":")[2]) for _ in range(2)]
    job = cluster.start_each(hold_a_rendezvous, [[20, ports]])
    job.workers[0].reusable = False
    job.results()
    url = daemon.addresses[1]
    limits = {control: 20, data: UNPROVEN_CONNECTIONS_MAX, urllib.parse.urlsplit(url).port: SCRAPES_MAX}
    with contextlib.ExitStack() as held:
        crowds = []
        for port, limit in limits.items():
            start_s = time.monotonic()
            crowds.append([held.enter_context(socket.create_connection(("127.0.0.1", port))) for _ in range(limit + 9)])
            wait_until(lambda: count_open(crowds[-1]) <= limit)  # noqa: B023
            assert time.monotonic() - start_s < HANDSHAKE_S, "they were dropped for their age, not their number"
        assert "hcomm_communicators" in scrape(url)
        with pytest.raises(OSError):
            scrape(urllib.request.Request(url, headers={"padding": "x" * REQUEST_BYTES_MAX}))
        wait_until(lambda: not any(map(count_open, crowds)), 2 * HANDSHAKE_S + 4)
    assert daemon.stderr == ""


def call_without_proof(address):
    finished = threading.Event()

    def never_sending():
        finished.wait()
        yield from ()

    with grpc.insecure_channel(address, rpc.channel_options(30)) as channel, contextlib.ExitStack() as held:
        held.callback(finished.set)
        methods = ("/hcomm.v1.Daemon/GetRootInfo", rpc.HEALTH_METHOD, REFLECTION_METHOD)
        calls = [channel.stream_stream(method)(never_sending(), timeout=30) for method in methods]
        assert [len(list(call)) for call in calls[1:]] == [1, 0]
        oversized = channel.unary_unary(methods[0]).future(b"", metadata=[("padding", "x" * (257 << 10))], timeout=30)
        return [call.code().name for call in (*calls, oversized)]


def test_an_unproven_call_ends_without_its_message_and_has_limited_metadata(cluster):
    statuses = cluster.call(call_without_proof, cluster.daemon().address("remote"))
    assert statuses == ["UNAUTHENTICATED", "OK", "OK", "RESOURCE_EXHAUSTED"]
