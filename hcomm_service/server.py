"""A daemon in a process of its own, serving clients on a Unix socket, on TCP, or on both."""

import asyncio
import dataclasses
import os
import signal
import socket
from collections.abc import Callable
from contextlib import AsyncExitStack
from functools import partial

import grpc
from grpc_reflection.v1alpha import reflection

from hcomm_proto.config import routes
from hcomm_proto.config.settings import Settings
from hcomm_proto.errors import AuthError, ConnectError, DaemonLostError
from hcomm_proto.net import rpc
from hcomm_proto.net.address import CLIENT_SOCKET_SUFFIX, LINK_SOCKET_SUFFIX, UNIX_SCHEME, Address, socket_address
from hcomm_proto.v1 import daemon_pb2, daemon_pb2_grpc
from hcomm_service.daemon import Daemon
from hcomm_service.endpoints.endpoint import STOP_GRACE_S
from hcomm_service.frontend.leases import Leases
from hcomm_service.frontend.service import DaemonService
from hcomm_service.net.dialing import reason_of
from hcomm_service.net.health_service import HealthService
from hcomm_service.net.listener import Listener, claimed_socket_path, listen_unix

_OWN_USER_ONLY_UMASK = 0o077


async def serve(
    settings: Settings, socket_path: str | None, metrics_address: Address | None, ready: Callable[[list[str]], None]
) -> None:
    """Runs a daemon until SIGTERM or SIGINT. Once it is listening, `ready` is called with its addresses."""
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    os.umask(_OWN_USER_ONLY_UMASK)
    daemon = Daemon(socket_path)
    leases = Leases()
    unix_health = HealthService(())
    addresses = []
    async with AsyncExitStack() as held:
        try:
            if settings.listen:
                settings = await _serve_tcp(daemon, settings, settings.listen, leases, held)
                addresses.append(str(settings.listen))
            if socket_path:
                await _serve_unix(daemon, DaemonService(daemon, settings, leases, b""), unix_health, socket_path, held)
                addresses.insert(0, UNIX_SCHEME + socket_path)
        except OSError as error:
            raise ConnectError(f"cannot listen on {socket_path or settings.listen}: {reason_of(error)}") from None
        if metrics_address:
            from hcomm_service.observability import metrics  # Ranks and other daemons need not load an HTTP server.

            serving = metrics.serving(daemon.registry, daemon.failure_counts, metrics_address, settings.tls)
            addresses.append(held.enter_context(serving))
        ready(addresses)
        await stop.wait()
        for health in (unix_health, *(endpoint.health for endpoint in daemon.endpoints)):
            health.report_stopping()
        reason, error_here = "its daemon was stopped", DaemonLostError("the daemon was stopped")
        leases.abort_all(reason, error_here)
        await daemon.stop(reason, error_here)


async def _serve_tcp(
    daemon: Daemon, settings: Settings, listen: Address, leases: Leases, held: AsyncExitStack
) -> Settings:
    """Starts serving clients over TCP. Returns `settings` with `listen` set to the address that was bound."""
    if not settings.token:
        raise AuthError("--listen needs a secret for clients to prove: give --token-file, or set HCOMM_TOKEN")
    token = settings.token.encode()
    service = DaemonService(daemon, settings, leases, token)
    endpoint = await daemon.endpoints.acquire(
        Address(await routes.resolve(listen.host, settings), listen.port),
        settings,
        client_service=partial(_add_client_service, service),
        client_token=token,
    )
    held.push_async_callback(daemon.endpoints.release, endpoint)
    service.settings = dataclasses.replace(settings, listen=endpoint.address)
    return service.settings


async def _serve_unix(
    daemon: Daemon, service: DaemonService, health: HealthService, path: str, held: AsyncExitStack
) -> None:
    """Starts serving on three Unix sockets: for gRPC, for clients' shared memory, and for shm links."""
    held.enter_context(claimed_socket_path(path, socket.SOCK_STREAM))
    for suffix, adopt in (
        (CLIENT_SOCKET_SUFFIX, service.adopt_memory_socket),
        (LINK_SOCKET_SUFFIX, daemon.registry.accept_link),
    ):
        held.enter_context(claimed_socket_path(path + suffix, socket.SOCK_SEQPACKET))
        held.push_async_callback(Listener(listen_unix(path + suffix), adopt).close)
    server = grpc.aio.server(options=[*rpc.server_options(None), *rpc.UNIX_SOCKET_OPTIONS])
    health.add_to(server)
    _add_client_service(service, server, health)
    server.add_insecure_port(UNIX_SCHEME + held.enter_context(socket_address(path)))
    await server.start()
    held.push_async_callback(server.stop, STOP_GRACE_S)


def _add_client_service(service: DaemonService, server: grpc.aio.Server, health: HealthService) -> None:
    daemon_pb2_grpc.add_DaemonServicer_to_server(service, server)
    health.names |= {daemon_pb2.DESCRIPTOR.services_by_name["Daemon"].full_name, reflection.SERVICE_NAME}
    reflection.enable_server_reflection(sorted(filter(None, health.names)), server)
