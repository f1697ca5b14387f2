"""The members that a daemon hosts, by id. A seat is taken before joining: a peer may get the table first."""

import asyncio
import socket
from dataclasses import dataclass, field

from hcomm_proto.errors import InvalidArgumentError, NotFoundError
from hcomm_proto.limits import HANDSHAKE_S
from hcomm_service.membership.member import Member
from hcomm_service.net import handshake
from hcomm_service.reconfiguration.participant import Lineage


@dataclass
class Seat:
    secret: bytes = field(repr=False)
    member_id: str
    member: Member | None = None
    settled: asyncio.Event = field(default_factory=asyncio.Event)


class Seats:
    def __init__(self) -> None:
        self.lineages: dict[str, Lineage] = {}
        self._seats: dict[str, Seat] = {}

    @property
    def members(self) -> list[Member]:
        return [seat.member for seat in self._seats.copy().values() if seat.member]

    def take(self, lineage: Lineage) -> Seat:
        """For its next epoch."""
        if lineage.next_member_id in self._seats:
            raise InvalidArgumentError("this rank is in a shrink, grow or resume already; wait for that")
        self.lineages[lineage.id] = lineage
        seat = self._seats[lineage.next_member_id] = Seat(lineage.secret, lineage.next_member_id)
        return seat

    def lineages_for(self, scope: str) -> list[Lineage]:
        """The one with that id; or, for newcomers, all those of a communicator."""
        if scope in self.lineages:
            return [self.lineages[scope]]
        if found := [each for each in self.lineages.values() if each.peers and each.peers.membership.comm_id == scope]:
            return found
        raise NotFoundError("no such rendezvous is open")

    def vacate(self, seat: Seat) -> None:
        del self._seats[seat.member_id]
        seat.member = None
        seat.settled.set()

    def secret_of(self, member_id: str) -> bytes:
        return self._find(member_id).secret

    async def member(self, member_id: str) -> Member:
        seat = self._find(member_id)
        await seat.settled.wait()
        if not seat.member:
            raise NotFoundError("that rank is not here")
        return seat.member

    async def accept_link(self, connection: socket.socket) -> bool:
        async with asyncio.timeout(HANDSHAKE_S):
            hello = await handshake.read_hello(connection)
            await handshake.verify(connection, hello, self.secret_of(hello.member_id))
        return (await self.member(hello.member_id)).broker.accept_socket(connection, hello)

    def _find(self, member_id: str) -> Seat:
        if member_id not in self._seats:
            raise NotFoundError("that rank is not here")
        return self._seats[member_id]
