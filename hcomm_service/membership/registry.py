"""Finds the member or participant that an incoming call or link is for, by its id."""

import asyncio
import socket
from dataclasses import dataclass, field

from hcomm_proto.errors import AuthError, InvalidArgumentError, NotFoundError
from hcomm_proto.limits import HANDSHAKE_S
from hcomm_service.links.openssl import TlsContext
from hcomm_service.membership.member import Member
from hcomm_service.net import encryption, handshake
from hcomm_service.reconfiguration.participant import Participant


@dataclass
class Registration:
    """A member's id and secret, registered before it joins.

    A peer may get the membership first, and call before the member exists. That call waits for `settled`.
    """

    secret: bytes = field(repr=False)
    member_id: str
    member: Member | None = None
    # Set once the join has succeeded or failed.
    settled: asyncio.Event = field(default_factory=asyncio.Event)


class Registry:
    """All the members and participants of one daemon."""

    def __init__(self) -> None:
        self.participants: dict[str, Participant] = {}
        self._registrations: dict[str, Registration] = {}

    @property
    def members(self) -> list[Member]:
        """The members that have joined. Any thread may read it."""
        return [registration.member for registration in self._registrations.copy().values() if registration.member]

    def register(self, participant: Participant) -> Registration:
        """Registers the member that `participant` will have in its next epoch."""
        if participant.next_member_id in self._registrations:
            raise InvalidArgumentError("this rank is in a shrink, grow or resume already; wait for that")
        self.participants[participant.id] = participant
        registration = Registration(participant.secret, participant.next_member_id)
        self._registrations[registration.member_id] = registration
        return registration

    def participants_for(self, scope: str) -> list[Participant]:
        """The participant whose id is `scope`. Or, given a communicator's id, all its participants here."""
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
        """The member with that id, waiting for it if it is still joining. Raises NotFoundError."""
        registration = self._find(member_id)
        await registration.settled.wait()
        if not registration.member:
            raise NotFoundError("that rank is not here")
        return registration.member

    async def accept_link(self, accepted: socket.socket, context: TlsContext | None = None) -> bool:
        """Authenticates a new shm or tcp connection, and offers it to its member. Returns whether it was kept."""
        connection = encryption.wrap(accepted, context, is_dialler=False)
        async with asyncio.timeout(HANDSHAKE_S):
            try:
                hello = await handshake.read_hello(connection)
            except AuthError as error:
                await encryption.turn_away(accepted, error)
                return False
            await handshake.verify(connection, hello, self.secret_of(hello.member_id))
            resumption = None if accepted.family == socket.AF_UNIX else await handshake.Resumption.read(connection)
        return await (await self.member(hello.member_id)).broker.accept_socket(connection, hello, resumption)

    def _find(self, member_id: str) -> Registration:
        if member_id not in self._registrations:
            raise NotFoundError("that rank is not here")
        return self._registrations[member_id]
