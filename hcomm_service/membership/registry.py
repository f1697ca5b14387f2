"""The members that a daemon hosts, by id. A registration is taken before joining: a peer may get the table first."""

import asyncio
import socket
from dataclasses import dataclass, field

from hcomm_proto.errors import InvalidArgumentError, NotFoundError
from hcomm_proto.limits import HANDSHAKE_S
from hcomm_service.membership.member import Member
from hcomm_service.net import handshake
from hcomm_service.reconfiguration.participant import Participant


@dataclass
class Registration:
    secret: bytes = field(repr=False)
    member_id: str
    member: Member | None = None
    settled: asyncio.Event = field(default_factory=asyncio.Event)


class Registry:
    def __init__(self) -> None:
        self.participants: dict[str, Participant] = {}
        self._registrations: dict[str, Registration] = {}

    @property
    def members(self) -> list[Member]:
        return [registration.member for registration in self._registrations.copy().values() if registration.member]

    def register(self, participant: Participant) -> Registration:
        """For its next epoch."""
        if participant.next_member_id in self._registrations:
            raise InvalidArgumentError("this rank is in a shrink, grow or resume already; wait for that")
        self.participants[participant.id] = participant
        registration = self._registrations[participant.next_member_id] = Registration(
            participant.secret, participant.next_member_id
        )
        return registration

    def participants_for(self, scope: str) -> list[Participant]:
        """The one with that id; or, for newcomers, all those of a communicator."""
        if scope in self.participants:
            return [self.participants[scope]]
        if found := [
            each for each in self.participants.values() if each.peers and each.peers.membership.comm_id == scope
        ]:
            return found
        raise NotFoundError("no such rendezvous is open")

    def unregister(self, registration: Registration) -> None:
        del self._registrations[registration.member_id]
        registration.member = None
        registration.settled.set()

    def secret_of(self, member_id: str) -> bytes:
        return self._find(member_id).secret

    async def member(self, member_id: str) -> Member:
        registration = self._find(member_id)
        await registration.settled.wait()
        if not registration.member:
            raise NotFoundError("that rank is not here")
        return registration.member

    async def accept_link(self, connection: socket.socket) -> bool:
        async with asyncio.timeout(HANDSHAKE_S):
            hello = await handshake.read_hello(connection)
            await handshake.verify(connection, hello, self.secret_of(hello.member_id))
        return (await self.member(hello.member_id)).broker.accept_socket(connection, hello)

    def _find(self, member_id: str) -> Registration:
        if member_id not in self._registrations:
            raise NotFoundError("that rank is not here")
        return self._registrations[member_id]
