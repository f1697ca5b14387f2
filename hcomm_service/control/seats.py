"""The members that a daemon hosts, by id. A seat is taken before joining: a peer may get the table first."""

import asyncio
import secrets
import socket
from dataclasses import dataclass, field

from hcomm_proto.errors import NotFoundError
from hcomm_proto.limits import HANDSHAKE_S
from hcomm_service.control import handshake
from hcomm_service.control.member import Member


@dataclass
class Seat:
    secret: bytes = field(repr=False)
    member_id: str = field(default_factory=lambda: secrets.token_hex(16))
    member: Member | None = None
    settled: asyncio.Event = field(default_factory=asyncio.Event)


class Seats:
    def __init__(self) -> None:
        self._seats: dict[str, Seat] = {}

    @property
    def members(self) -> list[Member]:
        return [seat.member for seat in self._seats.copy().values() if seat.member]

    def take(self, secret: bytes) -> Seat:
        seat = Seat(secret)
        self._seats[seat.member_id] = seat
        return seat

    def vacate(self, seat: Seat) -> None:
        del self._seats[seat.member_id]
        seat.member = None
        seat.settled.set()

    def secret_of(self, member_id: str) -> bytes:
        return self._find(member_id).secret

    async def member(self, member_id: str) -> Member:
        await self._find(member_id).settled.wait()
        member = self._find(member_id).member
        assert member
        return member

    async def accept_link(self, connection: socket.socket) -> bool:
        async with asyncio.timeout(HANDSHAKE_S):
            hello = await handshake.read_hello(connection)
            await handshake.verify(connection, hello, self.secret_of(hello.member_id))
        return (await self.member(hello.member_id)).broker.accept_socket(connection, hello)

    def _find(self, member_id: str) -> Seat:
        if member_id not in self._seats:
            raise NotFoundError("that rank is not here")
        return self._seats[member_id]
