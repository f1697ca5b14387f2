"""What is not hcomm's arrives at a job's own ports and sockets, on loopback. It is dropped, and the job goes on."""

import asyncio
import contextlib
import functools
import itertools
import os
import random
import resource
import select
import socket
import struct
import time
from typing import NamedTuple

import psutil
import pytest

from harness import Checker, Setup, hear, setups, tell, wait_until
from hcomm_proto.limits import HANDSHAKE_S
from hcomm_proto.net.address import CLIENT_SOCKET_SUFFIX, socket_address
from hcomm_service.membership.registry import Registry
from hcomm_service.net import listener
from hcomm_service.net.handshake import Hello
from hcomm_service.net.listener import UNPROVEN_CONNECTIONS_MAX
from hcomm_service.observability import monitor

DROPPED_WITHIN_S = 2 * HANDSHAKE_S + 4
SPARE_MEMORY_BYTES = 512 << 20  # Mostly for the stacks of new threads.
GROWTH_BYTES_MAX = 96 << 20


def http2_frame(kind, flags, stream, payload, length=None):
    return (len(payload) if length is None else length).to_bytes(3) + struct.pack(">BBI", kind, flags, stream) + payload


def grpc_call(method):
    headers = {
        ":method": "POST",
        ":scheme": "http",
        ":path": method,
        ":authority": "localhost",
        "content-type": "application/grpc",
        "te": "trailers",
    }
    fields = (bytes([0, len(name), *name.encode(), len(value), *value.encode()]) for name, value in headers.items())
    return HTTP2_OPENING + http2_frame(1, 4, 1, b"".join(fields))


HTTP2_OPENING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + http2_frame(4, 0, 0, b"") + http2_frame(4, 1, 0, b"")
HUGE_MESSAGE = http2_frame(0, 0, 1, b"\x00\xff\xff\xff\xff" + bytes(100))
HELLO = Hello("00" * 16, 1, 0, 1, bytes(16)).pack()
STRAYS = {
    "nothing": b"",
    "one byte": b"h",
    "an HTTP request": b"GET /metrics HTTP/1.1\r\nHost: localhost\r\nUser-Agent: a-health-probe\r\n\r\n",
    "half a hello": HELLO[:30],
    "a hello to nobody": HELLO,
    "all ones": b"\xff" * 4096,
    "a protobuf field of 4 GiB": b"\x0a\xff\xff\xff\xff\x0f" + bytes(100),
    "half an HTTP/2 preface": HTTP2_OPENING[:12],
    "idle HTTP/2": HTTP2_OPENING,
    "an HTTP/2 frame of 16 MiB": HTTP2_OPENING + http2_frame(1, 4, 1, bytes(100), length=2**24 - 1),
    "cut-off HTTP/2 headers": grpc_call("/hcomm.v1.Peer/Watch")[:-20],
    "a link's chunk of 4 GiB": grpc_call("/hcomm.v1.Link/Stream") + HUGE_MESSAGE,
    "a health check of 4 GiB": grpc_call("/grpc.health.v1.Health/Check") + HUGE_MESSAGE,
    "a client's call of 4 GiB": grpc_call("/hcomm.v1.Daemon/GetRootInfo") + HUGE_MESSAGE,
    **{f"{size} random bytes": random.Random(size).randbytes(size) for size in (7, 52, 56, 1000, 100_000)},
    "random HTTP/2 frames": HTTP2_OPENING + random.Random(0).randbytes(1000),
}


class Endpoint(NamedTuple):
    family: int
    kind: int
    address: str | tuple[str, int]

    @property
    def is_patient(self):
        """Idle callers of the daemon's own user have OWN_USER_PATIENCE_S there."""
        return self.family == socket.AF_UNIX and (
            "monitor" in self.address or self.address.endswith(CLIENT_SOCKET_SUFFIX)
        )

    def connect(self):
        connection = socket.socket(self.family, self.kind)
        connection.settimeout(DROPPED_WITHIN_S)
        is_unix = self.family == socket.AF_UNIX
        with socket_address(self.address) if is_unix else contextlib.nullcontext(self.address) as address:
            connection.connect(address)
        return connection


def endpoints_of(process, directory):
    """All that the process listens on."""
    endpoints = set()
    for each in process.net_connections("all"):
        if each.status == psutil.CONN_LISTEN:
            assert each.laddr.ip in ("127.0.0.1", "::ffff:127.0.0.1")
            endpoints.add(Endpoint(socket.AF_INET, each.type, ("127.0.0.1", each.laddr.port)))
        elif each.family == socket.AF_UNIX and each.laddr:
            path = each.laddr if each.laddr.startswith("@") else str(directory / os.path.basename(each.laddr))
            endpoints.add(Endpoint(each.family, each.type, path))
    return endpoints


def still_open(connections):
    """Waits for the other end to close each, and gives the names of those that it did not."""
    waiting = {connection.fileno(): name for connection, name in connections.items()}
    poller = select.poll()
    for descriptor in waiting:
        poller.register(descriptor, select.POLLRDHUP)
    deadline = time.monotonic() + DROPPED_WITHIN_S
    while waiting and time.monotonic() < deadline:
        for descriptor, _ in poller.poll(100):
            poller.unregister(descriptor)
            del waiting[descriptor]
    return sorted(set(waiting.values()))


def check_streams_when_told(comm):
    """A stream's first call makes its links."""
    tell()
    while stream := hear():
        Checker(comm, via=comm.stream(stream)).check(20_000, operations=("all_reduce", "all_gather", "send_recv"))
        tell()


class Target:
    """A running job, and the process that hosts rank 0's daemon, with little memory to spare."""

    def __init__(self, cluster, directory, setup):
        self.job = cluster.start(check_streams_when_told, setup)
        self.job.hear()
        host = self.job.daemons.get(0, self.job.workers[0])
        host.reusable = False
        self.process = psutil.Process(host.pid)
        self.process.rlimit(resource.RLIMIT_DATA, (self.process.memory_info().data + SPARE_MEMORY_BYTES,) * 2)
        self.endpoints = endpoints_of(self.process, directory)
        # Control, data, shm and monitor; and a separate daemon's PATH, PATH.client and PATH.link.
        assert len(self.endpoints) == (7 if self.job.daemons else 4), self.endpoints
        self._memory_bytes = self.process.memory_info().rss

    def check_stream(self, name):
        self.job.tell(name)
        self.job.hear()
        assert self.process.memory_info().rss - self._memory_bytes < GROWTH_BYTES_MAX

    def finish(self):
        self.job.tell(None)
        self.job.results()


@pytest.fixture
def held():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limits[1], limits[1]))
    with contextlib.ExitStack() as connections:
        yield connections
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@setups(Setup(2, "tcp", "embedded"), Setup(2, "shm", "unix"))
def test_strays_are_dropped_and_the_job_goes_on(cluster, pool, held, setup):
    target = Target(cluster, pool.directory, setup)
    connections = {}
    for endpoint, (name, stray), hangs_up in itertools.product(target.endpoints, STRAYS.items(), (False, True)):
        connection = held.enter_context(endpoint.connect())
        with contextlib.suppress(ConnectionError):  # It may be dropped before it has finished.
            if stray:
                connection.sendall(stray)
        if hangs_up:
            connection.close()
        elif stray or not endpoint.is_patient:
            connections[connection] = f"{name} at {endpoint.address}"
    target.check_stream("meanwhile")
    assert not (kept := still_open(connections)), "\n".join(kept)
    target.check_stream("afterwards")
    target.finish()


@pytest.mark.parametrize(
    ("name", "kind"), [("monitor", socket.SOCK_STREAM), ("daemon" + CLIENT_SOCKET_SUFFIX, socket.SOCK_SEQPACKET)]
)
async def test_patience_with_idle_callers_runs_out(monkeypatch, tmp_path, name, kind):
    monkeypatch.setattr(listener, "OWN_USER_PATIENCE_S", 0.05)
    adopt = functools.partial(monitor.answer, Registry()) if name == "monitor" else lambda _: asyncio.Future()
    endpoint = Endpoint(socket.AF_UNIX, kind, str(tmp_path / name))
    listening = listener.Listener(listener.listen_unix(endpoint.address, kind), adopt)
    with endpoint.connect() as connection:
        kept = await asyncio.to_thread(still_open, {connection: name})
    await listening.close()
    assert not kept


@setups(Setup(2, "shm", "embedded"), Setup(2, "grpc", "embedded"), Setup(2, "tcp", "unix"))
def test_links_are_made_through_a_crowd_of_idle_connections(cluster, pool, held, setup):
    target = Target(cluster, pool.directory, setup)
    descriptors, threads = target.process.num_fds(), target.process.num_threads()
    for endpoint in target.endpoints:
        for _ in range(2 * UNPROVEN_CONNECTIONS_MAX):
            held.enter_context(endpoint.connect())
    target.check_stream("meanwhile")
    assert target.process.num_threads() < threads + 32
    held.close()
    wait_until(lambda: target.process.num_fds() < descriptors + 32)
    target.finish()
