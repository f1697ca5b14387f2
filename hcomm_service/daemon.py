"""The rank daemon. `embedded` and `server` are the two ways of hosting it."""

import asyncio
import collections
import copy
import functools
import itertools
import logging
import os
import secrets
import socket
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from typing import NamedTuple

from hcomm_proto import auth, monitors, routes
from hcomm_proto.address import LINK_SOCKET_SUFFIX, Address
from hcomm_proto.config import Settings
from hcomm_proto.errors import (
    ConnectError,
    HcommError,
    InvalidArgumentError,
    MismatchError,
    PeerLostError,
    name_ranks,
    printable,
)
from hcomm_proto.limits import PROTOCOL_VERSION, check_place
from hcomm_proto.root_info import Root
from hcomm_proto.v1.rendezvous_pb2 import Card, JoinRequest, TableClaim
from hcomm_service.control import monitor, placement
from hcomm_service.control.dialing import Callee, reason_of
from hcomm_service.control.endpoint import Endpoint, Endpoints
from hcomm_service.control.listener import Listener, listen_unix
from hcomm_service.control.meeting import Meeting, Retries, join_meeting, unreachable_root
from hcomm_service.control.member import Member
from hcomm_service.control.peers import Peers
from hcomm_service.control.rendezvous import Outcome, shared_settings
from hcomm_service.control.seats import Seats
from hcomm_service.control.tasks import Tasks

# Ranks that come just after a rendezvous has failed should hear why, not that their root info is used up.
_MISMATCH_LINGER_S = 2.0

logger = logging.getLogger("hcomm")


_Group = tuple[tuple[int, ...], str]  # Ranks, and a name.


class Client(NamedTuple):
    """The process that a rank's calls come from."""

    host_name: str
    pid: int
    table: TableClaim | None

    @classmethod
    def this_process(cls, table: TableClaim | None = None) -> "Client":
        return cls(socket.gethostname(), os.getpid(), table)


@dataclass
class _Home:
    """Where a member is reached. Its sub-communicators live there too."""

    endpoint: Endpoint
    card: Card
    groups_made: collections.Counter[_Group] = field(default_factory=collections.Counter)
    forming: set[tuple[_Group, int]] = field(default_factory=set)


class Daemon:
    """Every method runs on the control loop."""

    def __init__(self, socket_path: str | None = None) -> None:
        self.seats = Seats()
        self.endpoints = Endpoints(self.seats)
        self.failure_counts: collections.Counter[str] = collections.Counter()
        self._monitor: Listener | None = None
        self._socket_path = socket_path and os.path.abspath(socket_path)
        self._homes: dict[Member, _Home] = {}
        self._tasks = Tasks()
        self._stopping = asyncio.Event()

    async def get_root_info(self, settings: Settings, root_host: str = "") -> Root:
        settings = placement.with_interface(settings, Address(root_host) if root_host else None)
        secret = secrets.token_bytes(auth.SECRET_BYTES)
        endpoint = await placement.listen_as_root(
            self.endpoints, Address(root_host or routes.loopback(settings)), secret, settings
        )
        try:
            host = endpoint.address.host
            if endpoint.address.is_wildcard:
                host = routes.default_address(settings) if settings.listen else root_host
            root = Root(placement.advertised(endpoint, host, settings), secrets.token_hex(16), secret)
            self._open_meeting(endpoint, root, settings)
        finally:
            await self.endpoints.release(endpoint)
        return root

    async def join(self, root: Root, rank: int, size: int, settings: Settings, client: Client) -> Member:
        check_place(rank, size)
        placement.check_secret(root.address, root.secret)
        settings = placement.with_interface(settings, root.address)
        retries = Retries(settings.connect_timeout)
        async with AsyncExitStack() as held:
            hosting = next((e for e in self.endpoints if not root.fixed and root.rendezvous_id in e.meetings), None)
            if hosting:
                hosting.users += 1
            elif root.fixed and rank == 0:
                hosting = await placement.listen_as_root(self.endpoints, root.address, root.secret, settings)
            if hosting:
                held.push_async_callback(self.endpoints.release, hosting)
                if root.fixed:
                    held.callback(self._open_meeting(hosting, root, settings).abandon)
            root_address = hosting.local_address if hosting else await _find_root(root, settings, retries)

            if hosting and hosting.tls == settings.tls and placement.serves(settings, hosting.address.port):
                endpoint, host = hosting, ""
            else:
                endpoint, host = await placement.listen_as_joiner(self.endpoints, root, root_address.host, settings)
                held.push_async_callback(self.endpoints.release, endpoint)
            card = self._card(endpoint, placement.advertised(endpoint, host, settings), client)
            return await self._meet(root, root_address, _Home(endpoint, card), rank, size, settings, retries)

    async def create_sub(self, parent: Member, ranks: Sequence[int], settings: Settings) -> Member:
        peers = parent.peers
        _check_group(ranks, peers.rank, peers.size)
        if parent.engine.failure:
            raise copy.copy(parent.engine.failure)
        if settings.tls != peers.settings.tls:
            raise InvalidArgumentError(
                "a sub-communicator shares its parent's port, and so its `tls`; leave that unset"
            )
        home, group = self._homes[parent], (tuple(ranks), settings.name)
        # The lowest that is free: ranks agree on it even if one of them has failed at this before.
        number = next(
            number for number in itertools.count(home.groups_made[group]) if (group, number) not in home.forming
        )
        identity = ascii((peers.membership.comm_id, peers.membership.epoch, group, number)).encode()
        secret = auth.sign(peers.secret, b"secret" + identity)
        hosts_it = ranks[0] == peers.rank
        address = home.endpoint.local_address if hosts_it else peers.callee(ranks[0]).address
        root = Root(address, auth.sign(peers.secret, b"id" + identity)[:16].hex(), secret, fixed=True)
        roster, rank = parent.liveness.roster, ranks.index(peers.rank)

        async with AsyncExitStack() as held:
            home.forming.add((group, number))
            held.callback(home.forming.discard, (group, number))
            if hosts_it:
                held.callback(self._open_meeting(home.endpoint, root, settings).abandon)
            retries = Retries(settings.connect_timeout)
            hosts = [peers.hosts[member] for member in ranks]
            sub_home = _Home(home.endpoint, home.card)
            meeting = asyncio.create_task(
                self._meet(root, address, sub_home, rank, len(ranks), settings, retries, hosts)
            )
            held.callback(meeting.cancel)
            departure = asyncio.create_task(parent.liveness.until(lambda: any(map(roster.is_gone, ranks))))
            held.callback(departure.cancel)
            await asyncio.wait([meeting, departure], return_when=asyncio.FIRST_COMPLETED)
            # A member may leave the parent as soon as it has joined, while our own reply is still on its way.
            await asyncio.wait([meeting], timeout=None if meeting.done() else 1.0)
            if not meeting.done():
                gone = list(filter(roster.is_gone, ranks))
                raise PeerLostError(
                    f"{name_ranks(gone)} of {peers.membership.name} went before joining the group", gone
                )
            member = meeting.result()
        home.groups_made[group] = max(home.groups_made[group], number + 1)
        return member

    async def stop(self, reason: str, error: HcommError | None = None) -> None:
        """Aborts whatever has not left."""
        self._stopping.set()
        for endpoint in self.endpoints:
            for meeting in list(endpoint.meetings.values()):
                meeting.rendezvous.close(ConnectError(f"the rendezvous was closed: {reason}"))
        members = self.seats.members
        for member in members:
            member.abort(reason, error)
        for member in members:
            await member.ended.wait()
        await self._tasks.join()
        if self._monitor:
            await self._monitor.close()

    async def _meet(
        self,
        root: Root,
        root_address: Address,
        home: _Home,
        rank: int,
        size: int,
        settings: Settings,
        retries: Retries,
        hosts: list[str] | None = None,
    ) -> Member:
        """The one way into a communicator."""
        seat = self.seats.take(root.secret)
        home.endpoint.users += 1

        async def vacate() -> None:
            if seat.member:
                del self._homes[seat.member]
            self.seats.vacate(seat)
            await self.endpoints.release(home.endpoint)

        request = JoinRequest(
            protocol_version=PROTOCOL_VERSION,
            size=size,
            root_ip=root_address.host,
            card=home.card,
            config=shared_settings(settings),
        )
        request.card.rank, request.card.member_id, request.card.link = rank, seat.member_id, settings.link
        try:
            callee = Callee(root_address, root.rendezvous_id, root.secret, settings)
            membership = await join_meeting(root, callee, request, retries)
            hosts = hosts or [card.host or root_address.host for card in membership.cards]
            seat.member = member = Member(
                Peers(rank, membership, hosts, root.secret, settings), vacate, self._note_failure
            )
        except BaseException:
            await vacate()
            raise
        self._homes[member] = home
        self._monitor = self._monitor or self._open_monitor()
        logger.info("rank %d of %d joined %s", rank, size, membership.name)
        seat.settled.set()
        try:
            await member.start(max(retries.remaining_s, settings.liveness_timeout))
        except BaseException as error:
            member.abort(f"it gave up joining: {error!r}")
            await member.ended.wait()
            raise
        return member

    def _open_monitor(self) -> Listener:
        listening = listen_unix(monitors.new_socket_name(), socket.SOCK_STREAM)
        return Listener(listening, functools.partial(monitor.answer, self.seats))

    def _note_failure(self, error: HcommError) -> None:
        self.failure_counts[type(error).__name__] += 1
        logger.warning("%s: %s", type(error).__name__, printable(str(error)))

    def _open_meeting(self, endpoint: Endpoint, root: Root, settings: Settings) -> Meeting:
        if root.rendezvous_id in endpoint.meetings:
            raise ConnectError(f"{root.address} is in use: another rank 0 is gathering its ranks there", [0])

        async def clear_away(linger_s: float) -> None:
            if linger_s:
                await asyncio.wait([stopping := asyncio.create_task(self._stopping.wait())], timeout=linger_s)
                stopping.cancel()
                del endpoint.meetings[root.rendezvous_id]
            await self.endpoints.release(endpoint)

        def decided(outcome: Outcome) -> None:
            lingers = isinstance(outcome, MismatchError) and not root.fixed
            if not lingers:
                del endpoint.meetings[root.rendezvous_id]  # At once: a fixed address may be needed again.
            self._tasks.spawn(clear_away(_MISMATCH_LINGER_S * lingers))

        endpoint.users += 1
        meeting = endpoint.meetings[root.rendezvous_id] = Meeting(root.secret, settings.connect_timeout, decided)
        return meeting

    def _card(self, endpoint: Endpoint, address: Address, client: Client) -> Card:
        named_sockets = [self._socket_path + LINK_SOCKET_SUFFIX] if self._socket_path else []
        return Card(
            host=address.host,
            control_port=address.port,
            data_port=endpoint.data_port,
            shm_sockets=[endpoint.shm_socket, *named_sockets],
            host_name=client.host_name,
            pid=client.pid,
            table=client.table,
            host_keys=routes.host_keys(self._socket_path and os.path.dirname(self._socket_path)),
        )


async def _find_root(root: Root, settings: Settings, retries: Retries) -> Address:
    while True:
        try:
            return Address(await routes.resolve(root.address.host, settings), root.address.port)
        except OSError as error:
            if not root.fixed:
                raise ConnectError(unreachable_root(root, reason_of(error))) from None
            await retries.pause(root, reason_of(error))  # A container has no name until it starts.


def _check_group(ranks: Sequence[int], rank: int, size: int) -> None:
    if strangers := [member for member in ranks if not 0 <= member < size]:
        raise InvalidArgumentError(f"rank {strangers[0]} in `ranks` is out of range: ranks run from 0 to {size - 1}")
    if repeated := [member for member, count in collections.Counter(ranks).items() if count > 1]:
        raise InvalidArgumentError(f"rank {repeated[0]} is in `ranks` twice; list each member once")
    if rank not in ranks:
        raise InvalidArgumentError(f"rank {rank} is not in ranks={list(ranks)!r:.200}; only members make the call")
