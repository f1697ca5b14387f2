"""One address that a daemon listens on: a gRPC server, and sockets that accept links."""

import asyncio
import logging
import secrets
import socket
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, aclosing
from functools import partial
from typing import Any

import grpc

from hcomm_proto import limits
from hcomm_proto.config import routes
from hcomm_proto.config.settings import Settings
from hcomm_proto.errors import ConnectError, NotFoundError, NotSupportedError, ResourceError
from hcomm_proto.ipc import forks
from hcomm_proto.net import rpc
from hcomm_proto.net.address import Address
from hcomm_proto.net.tls import Tls
from hcomm_proto.v1 import peer_pb2_grpc, rendezvous_pb2_grpc
from hcomm_proto.v1.peer_pb2 import ExchangeReply, ExchangeRequest, InspectRequest, RankReport, WatchRequest
from hcomm_proto.v1.rendezvous_pb2 import JoinRequest, VoteReply, VoteRequest
from hcomm_service.bootstrap.client import JOIN_METHOD, VOTE_METHOD
from hcomm_service.bootstrap.first_join import HostedRendezvous
from hcomm_service.membership.registry import Registry
from hcomm_service.net import encryption, interceptor
from hcomm_service.net.calls import shielded
from hcomm_service.net.health_service import HealthService
from hcomm_service.net.listener import BACKLOG, Listener, listen_unix
from hcomm_service.net.strangers import Strangers
from hcomm_service.tasks import Tasks, first_result

STOP_GRACE_S = 0.5
_DAEMON_SERVICE_PREFIX = "/hcomm.v1.Daemon/"
_MEMBER_SERVICE_NAMES = ("hcomm.v1.Rendezvous", "hcomm.v1.Peer", "hcomm.v1.Link")

# Adds the client-facing service to a server that has yet to start, and to the names that its health service knows.
ClientService = Callable[[grpc.aio.Server, HealthService], None]

logger = logging.getLogger("hcomm")


class Endpoint:
    """The servers at one address, which any number of members and rendezvous may share. `users` counts them."""

    def __init__(self, registry: Registry, tls: Tls | None, client_token: bytes | None) -> None:
        self.tls = tls
        self.users = 0
        self.address = Address("")
        self.data_port = 0
        self.shm_socket = f"@hcomm-{secrets.token_hex(16)}"
        # The rendezvous that are open here, by id.
        self.hosted: dict[str, HostedRendezvous] = {}
        self._strangers = Strangers()
        self.health = HealthService(_MEMBER_SERVICE_NAMES, self._strangers.letting_call_last)
        self._registry = registry
        self._client_token = client_token
        self._resources = AsyncExitStack()

    @property
    def local_address(self) -> Address:
        """The address at which this process can reach the endpoint."""
        return Address(routes.LOOPBACK, self.address.port) if self.address.is_wildcard else self.address

    async def open(
        self, address: Address, data_port: int, client_service: ClientService | None, client_liveness_s: float | None
    ) -> None:
        """Starts listening. The host of `address` must be an IP address. A port of 0 means any free one."""
        server = grpc.aio.server(
            interceptors=[interceptor.AuthInterceptor(self._find_secret, self._strangers)],
            options=rpc.server_options(client_liveness_s, serves_clients=bool(client_service)),
        )
        rendezvous_pb2_grpc.add_RendezvousServicer_to_server(_RendezvousService(self.hosted, self._registry), server)
        service = _MemberService(self._registry)
        peer_pb2_grpc.add_PeerServicer_to_server(service, server)
        handlers: dict[str, Any] = {"Stream": grpc.stream_stream_rpc_method_handler(service.Stream)}
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("hcomm.v1.Link", handlers)])
        self.health.add_to(server)
        if client_service:
            client_service(server, self.health)
        async with AsyncExitStack() as resources:
            if address.port:
                _listen_tcp(address).close()  # gRPC would not say why it cannot bind.
            if not self.tls:
                self._open_data_port(Address(address.host, data_port), resources)
            resources.push_async_callback(Listener(listen_unix(self.shm_socket), self._registry.accept_link).close)
            try:
                self.address = Address(address.host, self._bind(server, str(address)))
            except RuntimeError:
                raise ConnectError(f"cannot listen on {address}; choose another port") from None
            if self.tls:
                # A job with TLS may be set up for one port alone, with a `data_port` that is taken, even by the server.
                try:
                    self._open_data_port(Address(address.host, data_port), resources)
                except (ConnectError, NotSupportedError) as error:
                    logger.warning("there is no data port, so other hosts must use grpc, the slowest link: %s", error)
            resources.enter_context(forks.parent_only_grpc(self.address.port))
            await server.start()
            resources.push_async_callback(server.stop, STOP_GRACE_S)
            resources.push_async_callback((tasks := Tasks()).cancel)
            tasks.spawn(self._strangers.watch(self.address.port))
            self._resources = resources.pop_all()

    async def close(self) -> None:
        self.health.report_stopping()
        await self._resources.aclose()

    def _open_data_port(self, address: Address, resources: AsyncExitStack) -> None:
        context = encryption.context_for(self.tls) if self.tls else None
        listening = _listen_tcp(address)
        self.data_port = listening.getsockname()[1]
        resources.push_async_callback(Listener(listening, partial(self._registry.accept_link, context=context)).close)

    def _bind(self, server: grpc.aio.Server, address: str) -> int:
        return (
            server.add_secure_port(address, self.tls.server_credentials())
            if self.tls
            else server.add_insecure_port(address)
        )

    def _find_secret(self, method: str, scope: str) -> bytes:
        """The secret that a call of `method` must prove. Raises NotFoundError if `scope` names nothing here."""
        if method == JOIN_METHOD and scope in self.hosted:
            return self.hosted[scope].secret
        if method in (JOIN_METHOD, VOTE_METHOD):
            return self._registry.participants_for(scope)[0].secret
        if not method.startswith(_DAEMON_SERVICE_PREFIX):
            return self._registry.secret_of(scope)
        if self._client_token is None:
            raise NotFoundError("this port serves no clients; use the address that `hcomm daemon` printed")
        return self._client_token


class _RendezvousService(rendezvous_pb2_grpc.RendezvousServicer):
    """Routes the calls of v1/rendezvous.proto to an open rendezvous, or else to a participant."""

    def __init__(self, hosted: dict[str, HostedRendezvous], registry: Registry) -> None:
        self._hosted = hosted
        self._connections_max = limits.connections_max()
        self._registry = registry

    @interceptor.carrying_errors
    async def Join(self, request: JoinRequest, context: interceptor.RpcContext) -> None:
        if rendezvous := self._hosted.get(scope := interceptor.scope_of(context)):
            if self._connections_max < request.size <= limits.RANKS_MAX:
                raise ResourceError(
                    f"{request.size} ranks cannot meet at a port that holds {self._connections_max} connections; start "
                    f"the process that hosts the rendezvous with a `ulimit -n` well above "
                    f"{request.size + min(request.size, limits.SPARE_DESCRIPTORS)}"
                )
            async with aclosing(rendezvous.join(request)) as replies:
                async for reply in replies:
                    await shielded(context.write(reply))
        else:
            attempts = [participant.serve_join(request) for participant in self._registry.participants_for(scope)]
            await shielded(context.write(await first_result(attempts, despite=NotFoundError)))

    @interceptor.carrying_errors
    async def Vote(self, request: VoteRequest, context: interceptor.RpcContext) -> VoteReply:
        return self._registry.participants_for(interceptor.scope_of(context))[0].vote(request)


class _MemberService(peer_pb2_grpc.PeerServicer):
    """Routes the calls of v1/peer.proto and v1/link.proto to their member."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry

    @interceptor.carrying_errors
    async def Watch(self, request: WatchRequest, context: interceptor.RpcContext) -> None:
        await (await self._registry.member(interceptor.scope_of(context))).liveness.serve(request, context)

    @interceptor.carrying_errors
    async def Exchange(self, request: ExchangeRequest, context: interceptor.RpcContext) -> ExchangeReply:
        return (await self._registry.member(interceptor.scope_of(context))).liveness.exchange(request)

    @interceptor.carrying_errors
    async def Inspect(self, request: InspectRequest, context: interceptor.RpcContext) -> RankReport:
        return (await self._registry.member(interceptor.scope_of(context))).inspect(request)

    @interceptor.carrying_errors
    async def Stream(self, requests: Any, context: interceptor.RpcContext) -> None:
        await (await self._registry.member(interceptor.scope_of(context))).broker.accept_stream(context)


def _listen_tcp(address: Address) -> socket.socket:
    try:
        family = routes.family_of(address.host)
        return socket.create_server(address, family=family, backlog=BACKLOG, dualstack_ipv6=address.host == "::")
    except OSError as error:
        reason = (error.strerror or str(error)).partition(" (while")[0]
        raise ConnectError(f"cannot listen on {address}: {reason}; choose another address or port") from None


class Endpoints:
    """A daemon's endpoints. Each is opened when first needed, and closed when its last user releases it."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._open: dict[tuple[Address, int, Tls | None], Endpoint] = {}
        self._lock = asyncio.Lock()

    def __iter__(self) -> Iterator[Endpoint]:
        return iter(list(self._open.values()))

    async def acquire(
        self,
        address: Address,
        settings: Settings,
        *,
        client_service: ClientService | None = None,
        client_token: bytes | None = None,
        client_liveness_s: float | None = None,
    ) -> Endpoint:
        """An endpoint that listens on `address`, opened if there is none. Pass it to `release` afterwards."""
        async with self._lock:
            covering = (
                endpoint
                for endpoint in self._open.values()
                if endpoint.address.port == address.port and endpoint.tls == settings.tls
                if endpoint.address.host == address.host or endpoint.address.is_wildcard
            )
            key = address, settings.data_port, settings.tls
            endpoint = self._open.get(key) or next(covering, None)
            if not endpoint:
                endpoint = Endpoint(self._registry, settings.tls, client_token)
                await endpoint.open(address, settings.data_port, client_service, client_liveness_s)
                self._open[key] = endpoint
            endpoint.users += 1
            return endpoint

    async def release(self, endpoint: Endpoint) -> None:
        async with self._lock:
            endpoint.users -= 1
            if not endpoint.users:
                self._open = {key: kept for key, kept in self._open.items() if kept is not endpoint}
                await endpoint.close()
