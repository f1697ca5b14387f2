"""Opens the links that the engine asks for: shm if it can, else tcp, else grpc."""

import asyncio
import logging
import socket
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import TypeVar

from hcomm_proto.errors import HcommError
from hcomm_proto.ipc.regions import Region, mapped_only
from hcomm_proto.ipc.ring import RingEnd, create_ring
from hcomm_proto.net.address import Address, socket_address
from hcomm_proto.ops import LINKS
from hcomm_proto.resources import check_descriptors, shortage_behind
from hcomm_service.bootstrap.peers import Peers
from hcomm_service.health.view import LivenessView
from hcomm_service.links.connection import Connection
from hcomm_service.links.group import LinkGroup
from hcomm_service.links.shm import ShmLink
from hcomm_service.membership.grpc_links import GrpcLinks, Offer, StreamKeeper, decline
from hcomm_service.membership.reconnections import Reconnections
from hcomm_service.membership.shortages import AbandonedError, Shortages
from hcomm_service.membership.tcp_links import TcpLinks
from hcomm_service.net import handshake, interceptor, sockets
from hcomm_service.net.dialing import CALL_FAILURES, reason_of
from hcomm_service.net.handshake import Decision, Hello, Resumption
from hcomm_service.tasks import Tasks

T = TypeVar("T")

logger = logging.getLogger("hcomm")


def link_kinds(*settings: str) -> tuple[str, ...]:
    """The kinds to try, fastest first, given ranks' `link` settings: the slowest that is named, or all if none is."""
    named = [kind for kind in LINKS if kind in settings]
    return (named[-1],) if named else LINKS


class Broker:
    """Dials and accepts one member's links, and adds each to the `LinkGroup` of its lane.

    Either rank of a pair may dial. If both do at once, the lower rank's attempt wins.

    Each step that takes a descriptor, a thread or memory can be repeated, so that a brief shortage only delays a link.
    A shortage is never a reason to use a slower kind of link.
    """

    def __init__(
        self,
        peers: Peers,
        find_group: Callable[[int], LinkGroup],
        view: LivenessView,
        break_everywhere: Callable[[HcommError], None],
    ) -> None:
        self._peers = peers
        self._find_group = find_group
        self._is_gone = view.is_gone
        self._shortages = Shortages(peers, break_everywhere)
        self.reconnections = Reconnections(peers, view, self._shortages)
        self._tcp = TcpLinks(peers, self.reconnections)
        self._grpc = GrpcLinks(peers, self.reconnections, self._shortages)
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

    def check_links(self) -> None:
        """Replaces the connections that have failed or stalled. Call it a few times a second."""
        self._tcp.check()

    async def accept_socket(self, connection: Connection, hello: Hello, resumption: Resumption | None) -> bool:
        """Answers a dialler that has proved the secret, and returns whether its connection is kept.

        `resumption` is None for a shm link.
        """

        async def answer() -> bool:
            if resumption and self._tcp.has_link(hello):  # Even as this rank leaves, since it may have more to deliver.
                return self._tcp.accept(connection, hello, resumption, None)
            if not (group := self._group_if_acceptable(hello.lane_id, hello.rank, hello.stamp)):
                connection.send_message((Decision.CLOSED if self._closed else Decision.DECLINED).value)
                return False
            if resumption:
                return self._tcp.accept(connection, hello, resumption, group)
            ring = create_ring()
            link = self._shm_link(group, hello.rank, connection.socket, mapped_only(ring), dialled=False)
            check_descriptors(1)  # The connection may have taken the listener's spare one, which it must get back.
            handshake.offer_ring(connection.socket, ring)
            group.add(link)
            return True

        with suppress(AbandonedError):
            return await self._retry(answer, hello.rank)
        connection.send_message(Decision.DECLINED.value)  # After a mere hang-up, the dialler would try a slower link.
        return False

    async def accept_stream(self, context: interceptor.RpcContext) -> None:
        """Accepts or declines a stream for a grpc link, and carries its data until it ends."""

        async def find_or_add(offer: Offer) -> StreamKeeper | None:
            if keeper := self._grpc.find(offer):  # Even as this rank leaves, since it may have more to deliver.
                return keeper
            group = self._group_if_acceptable(offer.lane_id, offer.rank, offer.stamp)
            return self._grpc.add_accepted(group, offer.rank) if group else None

        keeper = None
        if offer := Offer.of(context):
            with suppress(AbandonedError):
                keeper = await self._retry(partial(find_or_add, offer), offer.rank)
        await (keeper.answer(context, offer) if keeper and offer else decline(context, is_closed=self._closed))

    def stop_accepting(self) -> None:
        self._closed = True

    async def close(self) -> None:
        self.stop_accepting()
        await self._tasks.cancel()
        await self._tcp.close()
        await self._grpc.close()

    async def _retry(self, attempt: Callable[[], Awaitable[T]], peer: int, group: LinkGroup | None = None) -> T:
        """Repeats a step through a shortage, unless `peer` goes, or its own attempt gives `group` the link."""
        return await self._shortages.retry(
            attempt, lambda: not (self._closed or self._is_gone(peer) or (group and peer in group.links))
        )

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
        attempts = {"shm": self._dial_shm, "tcp": self._tcp.dial, "grpc": self._grpc.dial}
        failures: list[str] = []
        try:
            for kind in link_kinds(info.link, self._peers.settings.link):
                if self._is_gone(peer):
                    break
                if kind == "grpc" and failures:
                    logger.warning("using grpc, the slowest link, to %s: %s", self._peers.name(peer), failures[-1])
                try:
                    dial = partial(self.reconnections.dial, peer, uses_network=kind != "shm")
                    await self._retry(partial(dial, partial(attempts[kind], group, peer)), peer, group)
                except AbandonedError:
                    if self._is_gone(peer) and peer not in group.links:
                        break
                    return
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
                    return await self._dial_shm_at(group, peer, address)
            except OSError as error:
                if shortage_behind(error) or isinstance(error, ConnectionResetError | BrokenPipeError):
                    raise
                failure = error
        raise failure

    async def _dial_shm_at(self, group: LinkGroup, peer: int, address: str) -> None:
        membership = self._peers.membership
        hello = Hello.new(membership.members[peer].member_id, self._peers.rank, membership.stamp, group.lane_id)
        with ExitStack() as cleanup:
            connection = await sockets.connect(socket.AF_UNIX, socket.SOCK_SEQPACKET, address)
            cleanup.callback(connection.close)
            await handshake.introduce(connection, hello, self._peers.secret)
            if await handshake.is_ring_offered(connection.socket):
                # The peer has its end of the link and would decline another, so only this step may be repeated.
                await self._retry(partial(self._add_dialled_shm, group, peer, connection.socket), peer)
                cleanup.pop_all()

    async def _add_dialled_shm(self, group: LinkGroup, peer: int, connection: socket.socket) -> None:
        link = self._shm_link(group, peer, connection, handshake.offered_ring(connection), dialled=True)
        handshake.finish(connection)
        group.add(link)

    def _shm_link(
        self, group: LinkGroup, peer: int, connection: socket.socket, ring: Region, *, dialled: bool
    ) -> ShmLink:
        importer = self._shortages.importer(connection)
        return ShmLink(peer, group, RingEnd(connection, ring.as_array(), is_first=dialled, importer=importer))
