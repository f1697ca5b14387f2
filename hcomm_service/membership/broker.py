"""Opens the links that the engine asks for: shm if it can, else tcp, else grpc."""

import asyncio
import logging
import socket
from collections.abc import Callable
from contextlib import ExitStack, suppress

import grpc

from hcomm_proto.config import routes
from hcomm_proto.errors import HcommError
from hcomm_proto.ipc import forks
from hcomm_proto.ipc.regions import Region
from hcomm_proto.ipc.ring import RingEnd, create_ring
from hcomm_proto.limits import HANDSHAKE_S
from hcomm_proto.net import rpc
from hcomm_proto.net.address import Address, socket_address
from hcomm_proto.ops import LINKS
from hcomm_service.bootstrap.peers import Peers
from hcomm_service.links.group import LinkGroup
from hcomm_service.links.grpc_link import EMPTY_CHUNK, GrpcLink
from hcomm_service.links.shm import ShmLink
from hcomm_service.links.tcp import TcpLink
from hcomm_service.net import handshake, interceptor
from hcomm_service.net.dialing import CALL_FAILURES, reason_of
from hcomm_service.tasks import Tasks

STREAM_METHOD = "/hcomm.v1.Link/Stream"
RANK_KEY, LANE_KEY, STAMP_KEY = "hcomm-rank", "hcomm-lane", "hcomm-stamp"
# A firewall that drops packets shows only as silence. The kernel times it, since our own loop may be the one held up.
_CONNECT_TIMEOUT_MS = 3000
_QUICK_REFUSALS_MAX = 5
_REDIAL_PAUSE_S = 0.02

logger = logging.getLogger("hcomm")


def link_kinds(*settings: str) -> tuple[str, ...]:
    """The kinds to try, fastest first, given ranks' `link` settings: the slowest that is named, or all if none is."""
    named = [kind for kind in LINKS if kind in settings]
    return (named[-1],) if named else LINKS


class Broker:
    """Dials and accepts one member's links, and adds each to the `LinkGroup` of its lane.

    Either rank of a pair may dial. If both do at once, the lower rank's attempt wins.
    """

    def __init__(
        self,
        peers: Peers,
        find_group: Callable[[int], LinkGroup],
        is_gone: Callable[[int], bool],
        break_everywhere: Callable[[HcommError], None],
    ) -> None:
        self._peers = peers
        self._find_group = find_group
        self._is_gone = is_gone
        self._break_everywhere = break_everywhere
        self._loop = asyncio.get_running_loop()
        self._tasks = Tasks()
        self._dialling: set[tuple[int, int]] = set()
        self._declined: dict[int, list[LinkGroup]] = {}
        self._closed = False

    def request(self, group: LinkGroup, peer: int) -> None:
        """Starts opening a link to `peer`. The link, or the failure, is given to `group`. Any thread may call it."""
        self._loop.call_soon_threadsafe(self._start_dialling, group, peer)

    def peer_gone(self, peer: int) -> None:
        """Stops waiting for links that `peer` was expected to dial."""
        for group in self._declined.pop(peer, []):
            group.give_up(peer, "it has gone")

    def accept_socket(self, connection: socket.socket, hello: handshake.Hello) -> bool:
        """Accepts or declines a shm or tcp link whose dialler has proved the secret. Returns True if it is accepted."""
        group = self._group_if_acceptable(hello.lane_id, hello.rank, hello.stamp)
        if not group:
            handshake.decline(connection)
            return False
        ring = handshake.accept(connection, create_ring() if connection.family == socket.AF_UNIX else None)
        self._add_socket_link(group, hello.rank, connection, ring, dialled=False)
        return True

    async def accept_stream(self, context: interceptor.RpcContext) -> None:
        """Accepts or declines a grpc link, and carries its data until it closes."""
        numbers = [rpc.metadata_value(context.invocation_metadata(), key) for key in (LANE_KEY, RANK_KEY)]
        numbers.append(rpc.metadata_value(context.invocation_metadata(), STAMP_KEY) or "0")
        group = self._group_if_acceptable(*map(int, numbers)) if all(map(str.isdecimal, numbers)) else None
        if not group:
            await context.abort(grpc.StatusCode.ALREADY_EXISTS, "this rank's own attempt at the link stands")
        link = GrpcLink(int(numbers[1]), group)
        group.add(link)
        await link.pump.run(context, greeting=EMPTY_CHUNK)

    def stop_accepting(self) -> None:
        self._closed = True

    async def close(self) -> None:
        self.stop_accepting()
        await self._tasks.cancel()

    def _group_if_acceptable(self, lane_id: int, peer: int, stamp: int) -> LinkGroup | None:
        """The group that an incoming link belongs in, or None if the link must be declined."""
        if (
            self._closed
            or peer >= self._peers.size
            or peer == self._peers.rank
            or stamp != self._peers.membership.stamp
        ):
            return None
        group = self._find_group(lane_id)
        ours_wins = (lane_id, peer) in self._dialling and self._peers.rank < peer
        return None if peer in group.links or ours_wins else group

    def _start_dialling(self, group: LinkGroup, peer: int) -> None:
        if self._closed:
            group.give_up(peer, "this rank is leaving")
        elif peer not in group.links:
            self._dialling.add((group.lane_id, peer))
            self._tasks.spawn(self._dial(group, peer))

    async def _dial(self, group: LinkGroup, peer: int) -> None:
        """Tries each kind of link in turn, and tells `group` why if none works."""
        info = self._peers.membership.members[peer]
        attempts = {"shm": self._dial_shm, "tcp": self._dial_tcp, "grpc": self._dial_grpc}
        failures: list[str] = []
        try:
            for kind in link_kinds(info.link, self._peers.settings.link):
                if kind == "tcp" and self._peers.settings.tls:
                    continue
                if self._is_gone(peer):
                    break
                if kind == "grpc" and failures and not self._peers.settings.tls:
                    logger.warning("using grpc, the slowest link, to %s: %s", self._peers.name(peer), failures[-1])
                try:
                    await attempts[kind](group, peer)
                except (*CALL_FAILURES, HcommError) as failure:
                    failures.append(f"{kind} {self._where(kind, peer)} failed ({reason_of(failure)})")
                else:
                    if self._is_gone(peer):
                        break
                    # If the peer declined, its own attempt is coming. Should it go first, `peer_gone` ends the wait.
                    self._declined.setdefault(peer, []).append(group)
                    return
            group.give_up(peer, "; ".join(failures) or "it has gone")
        finally:
            self._dialling.discard((group.lane_id, peer))

    def _where(self, kind: str, peer: int) -> str:
        info = self._peers.membership.members[peer]
        port = info.data_port if kind == "tcp" else info.control_port
        return "(same machine only)" if kind == "shm" else f"to {Address(self._peers.hosts[peer], port)}"

    async def _dial_shm(self, group: LinkGroup, peer: int) -> None:
        failure: OSError = ConnectionError("it offers no socket")
        for path in self._peers.membership.members[peer].shm_sockets:
            try:
                with socket_address(path) as address:
                    return await self._dial_socket(group, peer, socket.AF_UNIX, socket.SOCK_SEQPACKET, address)
            except OSError as error:
                failure = error
        raise failure

    async def _dial_tcp(self, group: LinkGroup, peer: int) -> None:
        port = self._peers.membership.members[peer].data_port
        if not port:
            raise ConnectionError("it has no data port")
        ip = await routes.resolve(self._peers.hosts[peer], self._peers.settings)
        await self._dial_socket(group, peer, routes.family_of(ip), socket.SOCK_STREAM, (ip, port))

    async def _dial_socket(
        self, group: LinkGroup, peer: int, family: int, kind: int, address: str | tuple[str, int]
    ) -> None:
        """Dials, and retries after a hang-up.

        The acceptor hangs up if it has too many new connections, or if either rank held its GIL through the handshake.
        """
        quick_refusals = 0
        while True:
            start_s = self._loop.time()
            try:
                return await self._dial_socket_once(group, peer, family, kind, address)
            except (ConnectionResetError, BrokenPipeError):
                quick_refusals += self._loop.time() - start_s < HANDSHAKE_S
                if quick_refusals == _QUICK_REFUSALS_MAX or self._is_gone(peer):
                    raise
            await asyncio.sleep(_REDIAL_PAUSE_S * quick_refusals)

    async def _dial_socket_once(
        self, group: LinkGroup, peer: int, family: int, kind: int, address: str | tuple[str, int]
    ) -> None:
        membership = self._peers.membership
        hello = handshake.Hello.new(
            membership.members[peer].member_id, self._peers.rank, membership.stamp, group.lane_id
        )
        with ExitStack() as cleanup:
            connection = cleanup.enter_context(forks.parent_only(socket.socket(family, kind)))
            connection.setblocking(False)
            if kind == socket.SOCK_STREAM:
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _CONNECT_TIMEOUT_MS)
            await self._loop.sock_connect(connection, address)
            if kind == socket.SOCK_STREAM:
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 0)
            accepted, ring = await handshake.introduce(connection, hello, self._peers.secret)
            if accepted and family == socket.AF_UNIX and not ring:
                raise ConnectionError("no descriptor is free (see `ulimit -n`)")
            if accepted:
                self._add_socket_link(group, peer, connection, ring, dialled=True)
                cleanup.pop_all()

    def _add_socket_link(
        self, group: LinkGroup, peer: int, connection: socket.socket, ring: Region | None, *, dialled: bool
    ) -> None:
        if ring:
            group.add(ShmLink(peer, group, RingEnd(connection, ring.as_array(), is_first=dialled)))
        else:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            group.add(TcpLink(peer, group, connection))

    async def _dial_grpc(self, group: LinkGroup, peer: int) -> None:
        opened = self._loop.create_future()

        async def carry() -> None:
            try:
                async with self._peers.callee(peer).call(STREAM_METHOD) as (channel, metadata):
                    metadata += ((RANK_KEY, str(self._peers.rank)), (LANE_KEY, str(group.lane_id)))
                    metadata += ((STAMP_KEY, str(self._peers.membership.stamp)),)
                    open_stream: grpc.aio.StreamStreamMultiCallable[bytes, bytes] = channel.stream_stream(STREAM_METHOD)
                    stream = open_stream(metadata=metadata)
                    if await stream.read() != EMPTY_CHUNK:
                        raise ConnectionError("it ended the stream")
                    link = GrpcLink(peer, group)
                    group.add(link)
                    opened.set_result(None)
                    await link.pump.run(stream)
            except CALL_FAILURES as failure:
                with suppress(asyncio.InvalidStateError):
                    opened.set_exception(failure)

        self._tasks.spawn(carry())
        try:
            await opened
        except grpc.aio.AioRpcError as failure:
            if failure.code() != grpc.StatusCode.ALREADY_EXISTS:
                raise
