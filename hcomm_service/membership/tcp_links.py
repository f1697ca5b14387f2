"""Gives a member's tcp links their connections: the first ones, and a new one whenever one fails.

Both go the same way. After the proofs, the dialler states how much of the stream it has, and the acceptor answers with
the same about itself. Either end may dial, since only one of them may know that the connection has failed.
"""

import asyncio
from collections.abc import Callable
from contextlib import ExitStack

from hcomm_proto.config import routes
from hcomm_proto.limits import CONNECTIONS_PER_LINK_MAX, HANDSHAKE_S
from hcomm_proto.resources import check_descriptors
from hcomm_service.bootstrap.peers import Peers
from hcomm_service.links.connection import Connection
from hcomm_service.links.group import LinkGroup
from hcomm_service.links.link import Backlog
from hcomm_service.links.striped import StripedLink
from hcomm_service.links.tcp import TcpLink
from hcomm_service.links.windows import connections_to_fill, stripe_window_bytes
from hcomm_service.membership.reconnections import (
    CONNECT_S,
    BusyError,
    ClosedLinkError,
    Reconnections,
    connect_timeouts_s,
)
from hcomm_service.net import encryption, handshake, sockets
from hcomm_service.net.handshake import Decision, Resumption
from hcomm_service.tasks import Tasks, poll_until


class TcpLinks:
    """One member's tcp links."""

    def __init__(self, peers: Peers, reconnections: Reconnections) -> None:
        self.peers = peers
        self.reconnections = reconnections
        self.tasks = Tasks()
        self._stripes: dict[tuple[int, int], list[_Stripe]] = {}

    async def dial(self, group: LinkGroup, peer: int) -> None:
        """Makes one attempt at a new link. It returns also if the peer declines, because its own attempt stands."""
        stripes, add = self._new_link(group, peer)
        with ExitStack() as cleanup:
            for stripe in stripes:
                cleanup.callback(stripe.link.close)
            connection = await self.connect(peer, CONNECT_S)
            cleanup.callback(connection.close)
            if await stripes[0].offer(connection) is Decision.ACCEPTED:
                cleanup.pop_all()
                add()
                for stripe in stripes[1:]:
                    stripe.redial("")

    def has_link(self, hello: handshake.Hello) -> bool:
        return hello.stamp == self.peers.membership.stamp and (hello.lane_id, hello.rank) in self._stripes

    def accept(
        self, connection: Connection, hello: handshake.Hello, resumption: Resumption, group: LinkGroup | None
    ) -> bool:
        """Answers a dialler, and returns whether the connection was kept. With `group`, the link is a new one."""
        stripes, add = self._new_link(group, hello.rank) if group else (self._stripes[hello.lane_id, hello.rank], None)
        check_descriptors(1)  # The connection may have taken the listener's spare one, which it must get back.
        if resumption.stripe >= len(stripes) or not stripes[resumption.stripe].answer(connection, resumption):
            return False
        if add:
            add()
        return True

    async def connect(self, peer: int, timeout_s: float) -> Connection:
        tls, port = self.peers.settings.tls, self.peers.membership.members[peer].data_port
        context = encryption.context_for(tls) if tls else None
        if not port:
            raise ConnectionRefusedError("it has no data port")
        ip = await routes.resolve(self.peers.hosts[peer], self.peers.settings)
        connected = await sockets.connect_tcp((ip, port), timeout_s)
        return encryption.wrap(connected.socket, context, is_dialler=True)

    def check(self) -> None:
        """Replaces connections that have failed or stalled while no thread was using them."""
        for stripes in self._stripes.values():
            for stripe in stripes:
                stripe.check()

    async def close(self) -> None:
        for stripes in self._stripes.values():
            for stripe in stripes:
                stripe.link.give_up("this rank has left")
        self._stripes.clear()
        await self.tasks.cancel()

    def _new_link(self, group: LinkGroup, peer: int) -> "tuple[list[_Stripe], Callable[[], None]]":
        """The stripes of a link that is not in use yet, and a function that puts it in use."""
        infos = self.peers.membership.members
        stated = min(max(infos[peer].connections, infos[self.peers.rank].connections), CONNECTIONS_PER_LINK_MAX)
        count = stated or (connections_to_fill(group.window_bytes) if self.peers.has_long_links else 1)
        backlog = Backlog() if count > 1 else group.backlog
        stripes = [_Stripe(self, group, peer, index, count, backlog) for index in range(count)]
        links = tuple(stripe.link for stripe in stripes)
        link = StripedLink(peer, group, links, backlog) if count > 1 else links[0]

        def add() -> None:
            if peer not in group.links:
                self._stripes[group.lane_id, peer] = stripes
            group.add(link)

        return stripes, add


class _Stripe:
    """Keeps one `TcpLink` connected."""

    def __init__(self, owner: TcpLinks, group: LinkGroup, peer: int, index: int, count: int, backlog: Backlog) -> None:
        loop = asyncio.get_running_loop()

        def interrupted(reason: str) -> None:
            loop.call_soon_threadsafe(self._on_interruption, reason)

        self.link = TcpLink(peer, group, interrupted, stripe_window_bytes(group, count), backlog)
        self._owner = owner
        self._lane_id = group.lane_id
        self._index = index
        # Each new connection gets a higher serial number. The peer has certainly seen the last that we dialled.
        self._serial = self._dialled_serial = 0
        self._is_offering = False
        self._timeouts_s = connect_timeouts_s()
        self._reason = ""
        self._redialling: asyncio.Task[None] | None = None

    def redial(self, reason: str) -> None:
        """Starts replacing the connection, unless that is under way."""
        if not self._redialling and not self.link.is_closed:
            self._reason, self._timeouts_s = reason, connect_timeouts_s()
            self._redialling = self._owner.tasks.spawn(self._redial())

    def check(self) -> None:
        if self._redialling or self.link.is_closed:
            return
        if not (connection := self.link.connection):
            self.redial("")
        elif sockets.is_stalled(connection.socket):
            self.redial("nothing that was sent got through")
        elif sockets.has_ended(connection.socket):
            self.link.read_to_end()

    async def offer(self, connection: Connection) -> Decision:
        """Runs the dialler's side of the handshake. If the peer accepts, the link has taken the connection."""
        peers, peer = self._owner.peers, self.link.peer
        member_id = peers.membership.members[peer].member_id
        hello = handshake.Hello.new(member_id, peers.rank, peers.membership.stamp, self._lane_id)
        await handshake.introduce(connection, hello, peers.secret)
        self._is_offering = True
        try:
            connection.send_message(Resumption(self._index, self._serial, *self.link.hold()).pack())
            if (decision := await handshake.read_decision(connection)) is Decision.ACCEPTED:
                answer = await Resumption.read(connection)
                self._attach(connection, answer)
                self._dialled_serial = answer.serial
            return decision
        finally:
            self._is_offering = False
            self.link.read_on()

    def answer(self, connection: Connection, resumption: Resumption) -> bool:
        """Runs the acceptor's side. If both ends have stated their position at once, the lower rank's attempt wins."""
        ours_wins = self._is_offering and self._owner.peers.rank < self.link.peer
        if self.link.is_closed or ours_wins or resumption.serial < self._dialled_serial:
            connection.send_message((Decision.CLOSED if self.link.is_closed else Decision.DECLINED).value)
            return False
        if self._redialling:
            self._redialling.cancel()
            self._redialling = None
        else:
            self._reason = "the other end dialled again"
        serial = (max(self._serial, resumption.serial) + 1) % 2**32
        try:
            connection.send_message(Decision.ACCEPTED.value + Resumption(self._index, serial, *self.link.hold()).pack())
            self._attach(connection, resumption._replace(serial=serial))
        except OSError:
            self.link.read_on()
            if self._serial:
                self.redial(self._reason)
            raise
        return True

    def _attach(self, connection: Connection, peer_side: Resumption) -> None:
        sockets.prepare_for_frames(connection.socket)
        if not self.link.attach(connection, peer_side.position):
            if self.link.is_closed:
                raise ConnectionAbortedError("the link was closed")
            raise ConnectionError("it asked for data that it had acknowledged, or that was never sent")
        if self._serial:
            self._owner.reconnections.note("tcp", self.link.peer, self._reason)
        self._serial = peer_side.serial
        self._owner.tasks.spawn(poll_until(self.link.pump))

    def _on_interruption(self, reason: str) -> None:
        if not self.link.is_connected:  # The peer may have replaced the connection meanwhile.
            self.redial(reason)

    async def _redial(self) -> None:
        if failure := await self._owner.reconnections.redial(self.link.peer, self._attempt):
            self.link.give_up(f"{self._reason}, and {failure}" if self._reason else failure)
        self._redialling = None

    async def _attempt(self) -> None:
        if self.link.is_closed:
            raise ClosedLinkError
        with ExitStack() as cleanup:
            connection = await self._owner.connect(
                self.link.peer, next(self._timeouts_s) if self._serial else CONNECT_S
            )
            cleanup.callback(connection.close)
            try:
                async with asyncio.timeout(HANDSHAKE_S) as timer:
                    decision = await self.offer(connection)
            except TimeoutError:
                if timer.expired():
                    raise BusyError from None
                raise
            if decision is not Decision.ACCEPTED:
                raise ClosedLinkError if decision is Decision.CLOSED else BusyError
            cleanup.pop_all()
