"""The health service follows gRPC's spec, and callers that have proved nothing can make it hold little."""

import asyncio
import contextlib
import signal
import socket

import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from harness import DEADLINE_S, hear, tell
from hcomm_proto.net import auth, rpc
from hcomm_service.net import health_service, strangers
from security.test_secrets_kept import count_open
from security.test_strangers import NO_WINDOW, control_port
from security.test_stray_traffic import HTTP2_OPENING, grpc_call, http2_frame

SERVING, NOT_SERVING = HealthCheckResponse.SERVING, HealthCheckResponse.NOT_SERVING
SERVICE_UNKNOWN = HealthCheckResponse.SERVICE_UNKNOWN
EMPTY_REQUEST = http2_frame(0, 1, 1, bytes(5))


def check_listed_and_unknown_names(address):
    def check(name):
        with grpc.insecure_channel(address, rpc.channel_options(30)) as channel:
            call = HealthStub(channel).Check.future(HealthCheckRequest(service=name), timeout=DEADLINE_S)
            return call.code().name if call.exception() else call.result().status

    with grpc.insecure_channel(address, rpc.channel_options(30)) as channel:
        database = ProtoReflectionDescriptorDatabase(channel)
        listed = list(database.get_services())
        assert all(database.FindFileContainingSymbol(name).service for name in listed)
    return {name: check(name) for name in ["", *listed, "hcomm.v1.Peer", "hcomm.v1", "nothing"]}


def test_a_check_knows_the_services_at_its_address_and_no_others(cluster):
    daemon = cluster.daemon()
    served = ["", "hcomm.v1.Daemon", "grpc.health.v1.Health", "grpc.reflection.v1alpha.ServerReflection"]
    unix = dict.fromkeys(served, SERVING) | dict.fromkeys(["hcomm.v1.Peer", "hcomm.v1", "nothing"], "NOT_FOUND")
    remote = unix | dict.fromkeys(["hcomm.v1.Peer", "hcomm.v1.Link", "hcomm.v1.Rendezvous"], SERVING)
    assert cluster.call(check_listed_and_unknown_names, daemon.address("unix")) == unix
    assert cluster.call(check_listed_and_unknown_names, daemon.address("remote")) == remote


def watch_to_the_end(address):
    with grpc.insecure_channel(address, rpc.channel_options(30)) as channel:
        names = ["", "", "hcomm.v1.Daemon", "nothing"]
        calls = [HealthStub(channel).Watch(HealthCheckRequest(service=name), timeout=DEADLINE_S) for name in names]
        first = [next(call).status for call in calls]
        calls.pop(0).cancel()
        tell(first)
        hear()
        return [[reply.status for reply in call] for call in calls]


def test_watches_hear_that_the_daemon_stops(cluster):
    daemon = cluster.daemon()
    earlier_log = daemon.stderr  # Other tests may have used this daemon.
    job = cluster.start_each(watch_to_the_end, [(daemon.address(hosting),) for hosting in ("unix", "remote")])
    assert job.hear() == [[SERVING, SERVING, SERVING, SERVICE_UNKNOWN]] * 2
    daemon.signal(signal.SIGTERM)
    job.tell()
    assert job.results() == [[[NOT_SERVING], [NOT_SERVING], []]] * 2
    assert daemon.wait() == 0
    assert daemon.stderr == earlier_log


@contextlib.asynccontextmanager
async def port_and_channel():
    async with (
        control_port(serves_clients=True) as address,
        grpc.aio.insecure_channel(str(address), rpc.channel_options(30)) as channel,
    ):
        yield address, channel


async def test_checks_that_come_together_are_each_read(monkeypatch):
    monkeypatch.setattr(health_service, "READ_S", DEADLINE_S)
    async with port_and_channel() as (_, channel):
        requests = [HealthCheckRequest(service=name).SerializeToString() for name in ("", "nothing")] + [b"\xff"]
        calls = [channel.unary_unary(rpc.HEALTH_METHOD)(request) for request in requests * 10]
        assert [(await call.code()).name for call in calls] == ["OK", "NOT_FOUND", "NOT_FOUND"] * 10


async def test_callers_that_send_no_request_hold_few_calls_and_deny_nobody_a_challenge(monkeypatch):
    monkeypatch.setattr(health_service, "READ_S", 10 * DEADLINE_S)
    async with port_and_channel() as (_, channel), asyncio.timeout(DEADLINE_S):
        stalled = [channel.stream_stream(rpc.HEALTH_WATCH_METHOD)() for _ in range(health_service.UNREAD_CALLS_MAX + 1)]
        codes = [asyncio.ensure_future(call.code()) for call in stalled]
        [refused], _ = await asyncio.wait(codes, return_when=asyncio.FIRST_COMPLETED)
        assert refused.result() is grpc.StatusCode.UNAVAILABLE
        check = HealthStub(channel).Check(HealthCheckRequest())
        assert (await check).status == SERVING
        assert rpc.metadata_value(await check.trailing_metadata(), auth.CHALLENGE_KEY)
        assert sum(call.cancel() for call in stalled) == health_service.UNREAD_CALLS_MAX
        unknown = HealthCheckRequest(service="nothing")
        while await HealthStub(channel).Check(unknown).code() is not grpc.StatusCode.NOT_FOUND:
            await asyncio.sleep(0.01)


async def test_a_read_that_is_given_up_frees_its_turn(monkeypatch):
    async with port_and_channel() as (_, channel), asyncio.timeout(DEADLINE_S):
        monkeypatch.setattr(health_service, "READ_S", 0.05)
        stalled = [channel.stream_stream(rpc.HEALTH_WATCH_METHOD)() for _ in range(health_service.READS_MAX + 1)]
        assert {await call.code() for call in stalled} == {grpc.StatusCode.UNAVAILABLE}
        monkeypatch.setattr(health_service, "READ_S", DEADLINE_S)
        assert (
            await HealthStub(channel).Check(HealthCheckRequest(service="nothing")).code() is grpc.StatusCode.NOT_FOUND
        )


async def test_the_oldest_watch_makes_way_for_a_new_one(monkeypatch):
    monkeypatch.setattr(health_service, "WATCHES_MAX", 2)
    async with port_and_channel() as (_, channel), asyncio.timeout(DEADLINE_S):
        watches = []
        for _ in range(4):
            watches.append(HealthStub(channel).Watch(HealthCheckRequest()))
            assert (await watches[-1].read()).status == SERVING
        for old in watches[:2]:
            with pytest.raises(grpc.RpcError, match="newest 2 watches"):
                await old.read()
        assert not any(new.done() for new in watches[2:])


async def test_a_watch_outlasts_the_limit_on_strangers_unless_it_takes_no_reply(monkeypatch):
    async with contextlib.AsyncExitStack() as held, asyncio.timeout(DEADLINE_S):
        port = await held.enter_async_context(contextlib.AsyncExitStack())
        address = await port.enter_async_context(control_port())
        channel = await held.enter_async_context(grpc.aio.insecure_channel(str(address), rpc.channel_options(30)))
        watch = HealthStub(channel).Watch(HealthCheckRequest())
        assert (await watch.read()).status == SERVING
        monkeypatch.setattr(strangers, "LOOK_S", 0.05)
        with socket.create_connection(address) as stuck:
            call = grpc_call(rpc.HEALTH_WATCH_METHOD).removeprefix(HTTP2_OPENING)
            stuck.sendall(HTTP2_OPENING + NO_WINDOW + call + EMPTY_REQUEST)
            while count_open([stuck]):
                await asyncio.sleep(0.02)
        await port.aclose()
        assert (await watch.read()).status == NOT_SERVING
