"""What a caller that has proved nothing can make a control port hold. The port runs on the test's own event loop."""

import asyncio
import contextlib
import resource
import socket
import struct

import grpc
import pytest

import hcomm
from harness import DEADLINE_S, TOKEN, hear, raises, tell, wait_until
from hcomm_proto.limits import CALLS_PER_CONNECTION_MAX, REQUEST_METADATA_BYTES_MAX
from hcomm_proto.net import rpc
from hcomm_proto.net.address import Address
from hcomm_service.endpoints.endpoint import Endpoint
from hcomm_service.membership.registry import Registry
from hcomm_service.net import strangers
from security.test_secrets_kept import count_open
from security.test_stray_traffic import HTTP2_OPENING, grpc_call, held, http2_frame  # noqa: F401

DATA, SETTINGS, PING = 0, 4, 6
NO_WINDOW = http2_frame(SETTINGS, 0, 0, struct.pack(">HI", 4, 0))
HEALTH_HEADERS = grpc_call(rpc.HEALTH_METHOD)[len(HTTP2_OPENING) + 9 :]
HOLD_METHOD = "/hcomm.v1.Daemon/Hold"


def health_checks(count):
    return b"".join(http2_frame(1, 5, 2 * number + 1, HEALTH_HEADERS) for number in range(count))


def await_frames(connection, kind, count=1, flags=0):
    while count:
        head = connection.recv(9, socket.MSG_WAITALL)
        assert head and head[3] != 3, "a call was dropped"
        connection.recv(int.from_bytes(head[:3]), socket.MSG_WAITALL)
        count -= (head[3], head[4]) == (kind, flags)


@contextlib.asynccontextmanager
async def control_port(*, serves_clients=False):
    async def hold(requests, context):
        await context.write(b"held")
        await context.write(await context.read())

    def add_service(server, health):
        handlers = {"Hold": grpc.stream_stream_rpc_method_handler(hold)}
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("hcomm.v1.Daemon", handlers)])

    endpoint = Endpoint(Registry(), None, TOKEN.encode())
    await endpoint.open(Address("127.0.0.1"), 0, add_service if serves_clients else None, None)
    try:
        yield endpoint.address
    finally:
        await endpoint.close()


async def test_calls_wait_for_a_rank_that_is_busy_however_many_there_are(held):  # noqa: F811
    """By default gRPC begins to drop them at 1,000. Nothing is awaited at first, so the port's Python cannot run."""
    async with control_port() as address:
        crowd = []
        for _ in range(2000 // CALLS_PER_CONNECTION_MAX):
            crowd.append(connection := held.enter_context(socket.create_connection(address, DEADLINE_S)))
            connection.sendall(
                HTTP2_OPENING + health_checks(CALLS_PER_CONNECTION_MAX) + http2_frame(PING, 0, 0, bytes(8))
            )
            await_frames(connection, PING, flags=1)
        await asyncio.to_thread(lambda: [await_frames(each, DATA, CALLS_PER_CONNECTION_MAX) for each in crowd])


async def test_a_connection_has_few_calls_and_little_metadata():
    async with control_port() as address, grpc.aio.insecure_channel(str(address), rpc.channel_options(30)) as channel:
        with pytest.raises(grpc.RpcError, match="RESOURCE_EXHAUSTED"):
            await channel.unary_unary(rpc.HEALTH_METHOD)(b"", metadata=[("padding", "x" * REQUEST_METADATA_BYTES_MAX)])
        with socket.create_connection(address, DEADLINE_S) as connection:
            connection.sendall(HTTP2_OPENING)
            await_frames(connection, SETTINGS, flags=1)
            connection.sendall(health_checks(CALLS_PER_CONNECTION_MAX + 1))
            with pytest.raises(AssertionError, match="dropped"):
                await_frames(connection, DATA)


async def test_only_a_connection_that_has_proved_the_secret_can_stay(monkeypatch):
    """The stranger that keeps calling is never idle. The other lets no reply through, so its call never ends."""
    monkeypatch.setattr(strangers, "LOOK_S", 0.05)
    async with (
        control_port(serves_clients=True) as address,
        grpc.aio.insecure_channel(str(address), rpc.channel_options(30)) as channel,
    ):
        check = channel.unary_unary(rpc.HEALTH_METHOD)
        proof = rpc.proof_metadata(await check(b"").trailing_metadata(), TOKEN.encode(), HOLD_METHOD, "")
        lease = channel.stream_stream(HOLD_METHOD)(metadata=proof)
        assert await lease.read() == b"held"
        await asyncio.gather(*(check(b"") for _ in range(2 * strangers.CALLS_MAX)))
        with socket.create_connection(address) as calling, socket.create_connection(address) as stuck:
            stuck.sendall(HTTP2_OPENING + NO_WINDOW + health_checks(1))
            calling.sendall(HTTP2_OPENING)
            async with asyncio.timeout(DEADLINE_S / 2):
                stream = 1
                while count_open([calling, stuck]):
                    with contextlib.suppress(OSError):
                        calling.sendall(http2_frame(1, 5, stream := stream + 2, HEALTH_HEADERS))
                    await asyncio.sleep(0.02)
        await lease.write(b"still there")
        assert await lease.read() == b"still there"


def host_with_1024_descriptors():
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    config = hcomm.Config(listen=hear())
    root_info = hcomm.get_root_info(config)
    with raises(hcomm.ResourceError, "1000 ranks", "ulimit -n", "1064"):
        hcomm.comm_init_root_info(1000, root_info, 0, config)
    tell()
    hear()
    with contextlib.ExitStack() as files:
        for _ in range(24):
            files.enter_context(open(__file__))


def test_a_full_control_port_leaves_the_process_descriptors_of_its_own(cluster, held):  # noqa: F811
    control = Address.parse(cluster.free_address())
    job = cluster.start_each(host_with_1024_descriptors, [()], fresh=True)
    job.workers[0].reusable = False
    job.tell(str(control))
    job.hear()
    crowd = [held.enter_context(socket.create_connection(control)) for _ in range(1100)]
    wait_until(lambda: count_open(crowd) < 1000)
    job.tell()
    job.results()
