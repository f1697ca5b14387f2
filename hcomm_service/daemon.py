"""The rank daemon's entry points: making root info, joining, and making sub-communicators.

`embedded` runs a daemon inside the user's process, and `server` runs one in a process of its own.
"""

import asyncio
import collections
import copy
import dataclasses
import functools
import itertools
import logging
import os
import secrets
import socket
from collections.abc import Iterator, Sequence
from contextlib import AsyncExitStack, contextmanager
from typing import NamedTuple

from hcomm_proto import clock
from hcomm_proto.config import routes
from hcomm_proto.config.settings import Settings
from hcomm_proto.errors import (
    CommTimeoutError,
    ConnectError,
    HcommError,
    InvalidArgumentError,
    MismatchError,
    PeerLostError,
    ResourceError,
    name_ranks,
    printable,
)
from hcomm_proto.ipc.cores import CpuShare, describe_cores
from hcomm_proto.limits import check_place
from hcomm_proto.net import auth, monitors
from hcomm_proto.net.address import LINK_SOCKET_SUFFIX, Address
from hcomm_proto.resources import current_shortage, reporting_shortage, resource_error, shortage_behind
from hcomm_proto.root_info import Root
from hcomm_proto.v1.rendezvous_pb2 import JoinRequest, MemberInfo, Past, TableClaim
from hcomm_service.bootstrap.client import RendezvousClient
from hcomm_service.bootstrap.first_join import (
    REDIAL_SUFFIX,
    HostedRendezvous,
    Retries,
    join_rendezvous,
    unreachable_root,
)
from hcomm_service.bootstrap.peers import Peers
from hcomm_service.bootstrap.rendezvous import Outcome
from hcomm_service.endpoints import placement
from hcomm_service.endpoints.endpoint import Endpoint, Endpoints
from hcomm_service.epochs import Epochs, LocalRank
from hcomm_service.membership.member import Member
from hcomm_service.membership.registry import Registry
from hcomm_service.net.dialing import Callee, reason_of
from hcomm_service.net.listener import Listener, listen_unix
from hcomm_service.observability import monitor
from hcomm_service.reconfiguration.admission import await_admission
from hcomm_service.reconfiguration.participant import Participant
from hcomm_service.tasks import Tasks

# Ranks that come just after a rendezvous has failed should hear why, not that their root info is used up.
_MISMATCH_LINGER_S = 2.0

logger = logging.getLogger("hcomm")


class Client(NamedTuple):
    """The process that a rank's calls come from."""

    host_name: str
    pid: int
    table: TableClaim | None
    # Whether it is another process on the daemon's machine.
    is_local: bool = False

    @classmethod
    def this_process(cls, table: TableClaim | None = None) -> "Client":
        return cls(socket.gethostname(), os.getpid(), table)


class Daemon:
    """Runs any number of ranks, of any number of communicators.

    Call every method on the control loop: the asyncio loop that handles all but the data of calls.
    """

    def __init__(self, socket_path: str | None = None) -> None:
        self.registry = Registry()
        self.endpoints = Endpoints(self.registry)
        self.epochs = Epochs(self.registry, self.endpoints, self._note_joining, self._note_failure)
        self.failure_counts: collections.Counter[str] = collections.Counter()
        self._monitor: Listener | None = None
        self._socket_path = socket_path and os.path.abspath(socket_path)
        self._tasks = Tasks()
        self._stopping = asyncio.Event()

    async def get_root_info(self, settings: Settings, root_host: str = "") -> Root:
        """Opens a rendezvous, and returns the root info that ranks join it with."""
        secret = secrets.token_bytes(auth.SECRET_BYTES)
        async with AsyncExitStack() as held:
            held.enter_context(_explaining_shortage(None))
            settings = placement.with_interface(settings, Address(root_host) if root_host else None)
            endpoint = await placement.listen_as_root(
                self.endpoints, Address(root_host or routes.loopback(settings)), secret, settings
            )
            held.push_async_callback(self.endpoints.release, endpoint)
            host = endpoint.address.host
            if endpoint.address.is_wildcard:
                host = routes.default_address(settings) if settings.listen else root_host
            root = Root(placement.advertised(endpoint, host, settings), secrets.token_hex(16), secret)
            self._open_rendezvous(endpoint, root, settings)
        return root

    async def join(
        self, root: Root, rank: int, size: int, settings: Settings, client: Client, past: Past | None = None
    ) -> Member:
        """Joins a new communicator, and returns when all ranks have. `past` is for recovery from a snapshot."""
        check_place(rank, size)
        if root.members:
            raise InvalidArgumentError("this root info is a running communicator's; pass it to hcomm.join")
        placement.check_secret(root.address, root.secret)
        retries = Retries(settings.connect_timeout)
        async with AsyncExitStack() as held:
            held.enter_context(_explaining_shortage(rank))
            settings = placement.with_interface(settings, root.address)
            hosting = next((e for e in self.endpoints if not root.fixed and root.rendezvous_id in e.hosted), None)
            if hosting:
                hosting.users += 1
            elif root.fixed and rank == 0:
                hosting = await placement.listen_as_root(self.endpoints, root.address, root.secret, settings)
            if hosting:
                held.push_async_callback(self.endpoints.release, hosting)
                if root.fixed:
                    held.callback(self._open_rendezvous(hosting, root, settings).abandon)
            root_address = hosting.local_address if hosting else await _find_root(root, settings, retries)

            if hosting and hosting.tls == settings.tls and placement.serves(settings, hosting.address.port):
                endpoint, host = hosting, ""
            else:
                endpoint, host = await placement.listen_as_joiner(self.endpoints, root, root_address.host, settings)
                held.push_async_callback(self.endpoints.release, endpoint)
            info = self._info(endpoint, placement.advertised(endpoint, host, settings), client)
            local = LocalRank(endpoint, info, Participant(root.secret, settings, RendezvousClient()))
            partial_request = JoinRequest(size=size, root_ip=root_address.host, info=MemberInfo(rank=rank, past=past))
            with _explaining_shortage(rank):
                return await self._first_join(root, root_address, local, partial_request, retries)

    async def join_running(self, root: Root, settings: Settings, client: Client) -> Member:
        """Joins a running communicator as a newcomer, and returns when its members have admitted this rank."""
        if not root.members:
            raise InvalidArgumentError(
                "join takes the `root_info` of a running communicator; to form a new one, use comm_init_root_info"
            )
        for address in root.members:
            placement.check_secret(address, root.secret)
        with _explaining_shortage(None):
            nearest, ip = await _find_member(root, settings)
            settings = placement.with_interface(settings, nearest.address)
            endpoint, host = await placement.listen_as_joiner(self.endpoints, nearest, ip, settings)
        participant = Participant(root.secret, settings, RendezvousClient())
        members = [Callee(address, root.rendezvous_id, root.secret, settings) for address in root.members]

        async def agree(request: JoinRequest) -> Peers:
            membership = await await_admission(participant.rendezvous_client, members, request)
            rank = next(info.rank for info in membership.members if info.participant_id == participant.id)
            hosts = [info.host or membership.root_ip for info in membership.members]
            return Peers(rank, membership, hosts, root.secret, settings)

        try:
            with _explaining_shortage(None):
                address = placement.advertised(endpoint, host or nearest.address.host, settings)
                local = LocalRank(endpoint, self._info(endpoint, address, client), participant)
                return await self.epochs.enter(local, agree, settings.connect_timeout)
        finally:
            await self.endpoints.release(endpoint)

    async def create_sub(
        self, parent: Member, ranks: Sequence[int], settings: Settings, past: Past | None = None
    ) -> Member:
        """Makes a sub-communicator of some of `parent`'s ranks.

        The first of `ranks` hosts its rendezvous. Each rank derives the id and the secret of that from the parent's, so
        no root info need be exchanged.
        """
        peers = parent.peers
        _check_group(ranks, peers.rank, peers.size)
        if parent.engine.failure:
            raise copy.copy(parent.engine.failure)
        if settings.tls != peers.settings.tls:
            raise InvalidArgumentError(
                "a sub-communicator shares its parent's port, and so its `tls`; leave that unset"
            )
        local, group = self.epochs[parent], (tuple(ranks), settings.name)
        # Repeats of one group are numbered. Only successes count, so ranks agree even if one has failed before.
        number = next(
            number for number in itertools.count(local.groups_made[group]) if (group, number) not in local.forming
        )
        identity = ascii((peers.membership.comm_id, peers.membership.epoch, group, number)).encode()
        secret = auth.sign(peers.secret, b"secret" + identity)
        hosts_it = ranks[0] == peers.rank
        address = local.endpoint.local_address if hosts_it else peers.callee(ranks[0]).address
        root = Root(address, auth.sign(peers.secret, b"id" + identity)[:16].hex(), secret, fixed=True)
        view, rank = parent.liveness.view, ranks.index(peers.rank)

        def is_hopeless() -> bool:
            return any(map(view.is_gone, ranks)) or isinstance(parent.engine.failure, ResourceError)

        async with AsyncExitStack() as held:
            local.forming.add((group, number))
            held.callback(local.forming.discard, (group, number))
            if hosts_it:
                held.callback(self._open_rendezvous(local.endpoint, root, settings).abandon)
            retries = Retries(settings.connect_timeout)
            hosts = [peers.hosts[member] for member in ranks]
            sub_local = LocalRank(local.endpoint, local.info, Participant(secret, settings, RendezvousClient()))
            partial_request = JoinRequest(
                size=len(ranks), root_ip=peers.membership.root_ip, info=MemberInfo(rank=rank, past=past)
            )
            joining = asyncio.create_task(
                self._first_join(root, address, sub_local, partial_request, retries, hosts, peers.cpu_share)
            )
            held.callback(joining.cancel)
            hopeless = asyncio.create_task(parent.liveness.until(is_hopeless))
            held.callback(hopeless.cancel)
            held.enter_context(_sharing_shortage(parent, settings))
            await asyncio.wait([joining, hopeless], return_when=asyncio.FIRST_COMPLETED)
            # A member may leave the parent as soon as it has joined, while our own reply is still on its way.
            await asyncio.wait([joining], timeout=None if joining.done() else 1.0)
            if not joining.done():
                gone = list(filter(view.is_gone, ranks))
                raise PeerLostError(
                    f"{name_ranks(gone)} of {peers.membership.name} went before joining the group", gone
                )
            member = joining.result()
        local.groups_made[group] = max(local.groups_made[group], number + 1)
        return member

    async def stop(self, reason: str, error: HcommError | None = None) -> None:
        """Closes every rendezvous and aborts every member. `reason` is for other ranks, and `error` for calls here."""
        self._stopping.set()
        for endpoint in self.endpoints:
            for hosted in list(endpoint.hosted.values()):
                hosted.rendezvous.close(ConnectError(f"the rendezvous was closed: {reason}"))
        members = self.registry.members
        for member in members:
            member.abort(reason, error)
        for member in members:
            await member.ended.wait()
        await self._tasks.join()
        if self._monitor:
            await self._monitor.close()

    async def _first_join(
        self,
        root: Root,
        root_address: Address,
        local: LocalRank,
        partial_request: JoinRequest,
        retries: Retries,
        hosts: list[str] | None = None,
        parent_cpu_share: CpuShare | None = None,
    ) -> Member:
        """Enters an epoch through a rendezvous. `partial_request` has the fields that only the caller knows."""
        settings = local.participant.settings

        async def agree(request: JoinRequest) -> Peers:
            request.MergeFrom(partial_request)
            callee = Callee(root_address, root.rendezvous_id, root.secret, settings)
            membership = await join_rendezvous(root, callee, request, retries)
            found = hosts or [info.host or root_address.host for info in membership.members]
            return Peers(partial_request.info.rank, membership, found, root.secret, settings, parent_cpu_share)

        return await self.epochs.enter(local, agree, retries.remaining_s)

    def _note_joining(self, member: Member) -> None:
        if not self._monitor:
            try:
                listening = listen_unix(monitors.new_socket_name(), socket.SOCK_STREAM)
                self._monitor = Listener(listening, functools.partial(monitor.answer, self.registry))
            except OSError as error:  # The job can do without, and the next join tries again.
                logger.warning("`hcomm status` cannot see this process: %s", reason_of(error))
        logger.info("rank %d of %d joined %s", member.peers.rank, member.peers.size, member.peers.membership.name)

    def _note_failure(self, error: HcommError) -> None:
        self.failure_counts[type(error).__name__] += 1
        logger.warning("%s: %s", type(error).__name__, printable(str(error)))

    def _open_rendezvous(self, endpoint: Endpoint, root: Root, settings: Settings) -> HostedRendezvous:
        """Hosts a rendezvous, and keeps `endpoint` open until it has an outcome."""
        if root.rendezvous_id in endpoint.hosted:
            raise ConnectError(f"{root.address} is in use: another rank 0 is gathering its ranks there", [0])

        async def clear_away(linger_s: float) -> None:
            if linger_s:
                await asyncio.wait([stopping := asyncio.create_task(self._stopping.wait())], timeout=linger_s)
                stopping.cancel()
                del endpoint.hosted[root.rendezvous_id]
            await self.endpoints.release(endpoint)

        def decided(outcome: Outcome) -> None:
            lingers = isinstance(outcome, MismatchError) and not root.fixed
            if not lingers:
                del endpoint.hosted[root.rendezvous_id]  # At once: a fixed address may be needed again.
            self._tasks.spawn(clear_away(_MISMATCH_LINGER_S * lingers))
            # A rank whose connection fails just now will come back for the outcome.
            asyncio.get_running_loop().call_later(2 * settings.liveness_timeout, close_to_redials)

        def close_to_redials() -> None:
            if endpoint.hosted.get(redial_id) is hosted:
                del endpoint.hosted[redial_id]

        endpoint.users += 1
        redial_id = root.rendezvous_id + REDIAL_SUFFIX
        hosted = HostedRendezvous(root.secret, settings.connect_timeout, decided, settings)
        endpoint.hosted[root.rendezvous_id] = endpoint.hosted[redial_id] = hosted
        return hosted

    def _info(self, endpoint: Endpoint, address: Address, client: Client) -> MemberInfo:
        """What other ranks are told about a rank of this daemon."""
        named_sockets = [self._socket_path + LINK_SOCKET_SUFFIX] if self._socket_path else []
        return MemberInfo(
            host=address.host,
            control_port=address.port,
            data_port=endpoint.data_port,
            shm_sockets=[endpoint.shm_socket, *named_sockets],
            host_name=client.host_name,
            pid=client.pid,
            table=client.table,
            host_keys=routes.host_keys(self._socket_path and os.path.dirname(self._socket_path)),
            cores=describe_cores(has_local_client=client.is_local),
        )


@contextmanager
def _explaining_shortage(rank: int | None) -> Iterator[None]:
    """Turns a failure to join into a ResourceError, if this process has run out of something.

    gRPC does not say that it found no descriptor free, so this looks. It must come before any clean-up that frees some.
    """
    with reporting_shortage(rank):
        try:
            yield
        except (ConnectError, CommTimeoutError) as error:
            if shortage := shortage_behind(error.__context__) or current_shortage():
                raise resource_error(shortage, rank) from None
            raise


@contextmanager
def _sharing_shortage(parent: Member, settings: Settings) -> Iterator[None]:
    """While a group forms, a shortage that lasts breaks `parent`, since the other members are waiting for this rank.

    If the group then fails to form, the shortage is given as the cause, whichever rank has it.
    """

    async def watch() -> None:
        # Dialling the rendezvous is repeated until `connect_timeout`, when the others would only find this rank late.
        patience_s, plenty_at_s = min(settings.liveness_timeout, settings.connect_timeout / 2), clock.running_s()
        while not (shortage := current_shortage()) or clock.running_s() - plenty_at_s < patience_s:
            plenty_at_s = plenty_at_s if shortage else clock.running_s()
            await asyncio.sleep(clock.TICK_S)
        parent.break_everywhere(resource_error(shortage, rank, parent.peers.name(rank)))

    rank, watching = parent.peers.rank, asyncio.create_task(watch())
    try:
        with _explaining_shortage(rank):
            yield
    except HcommError as error:
        if isinstance(error, ResourceError):
            parent.break_everywhere(error)
        if isinstance(parent.engine.failure, ResourceError):
            raise copy.copy(parent.engine.failure) from None
        raise
    finally:
        watching.cancel()


async def _find_root(root: Root, settings: Settings, retries: Retries) -> Address:
    """Resolves the root's host. For a fixed address, it retries until the name exists."""
    while True:
        try:
            return Address(await routes.resolve(root.address.host, settings), root.address.port)
        except OSError as error:
            if not root.fixed:
                raise ConnectError(unreachable_root(root, reason_of(error))) from None
            await retries.pause(root, reason_of(error))  # A container has no name until it starts.


async def _find_member(root: Root, settings: Settings) -> tuple[Root, str]:
    """Picks a listed member whose host resolves, as a dead container's does not.

    Returns `root` pointed at that member, and the member's IP address. A newcomer chooses its own address by them.
    """
    for address in sorted(root.members, key=lambda address: address.is_loopback):
        try:
            return dataclasses.replace(root, address=address), await routes.resolve(address.host, settings)
        except OSError as error:
            reason = reason_of(error)
    raise ConnectError(f"no member's host has an address ({reason}); take `root_info` from one that is running")


def _check_group(ranks: Sequence[int], rank: int, size: int) -> None:
    if out_of_range := [member for member in ranks if not 0 <= member < size]:
        raise InvalidArgumentError(f"rank {out_of_range[0]} in `ranks` is out of range: ranks run from 0 to {size - 1}")
    if repeated := [member for member, count in collections.Counter(ranks).items() if count > 1]:
        raise InvalidArgumentError(f"rank {repeated[0]} is in `ranks` twice; list each member once")
    if rank not in ranks:
        raise InvalidArgumentError(f"rank {rank} is not in ranks={list(ranks)!r:.200}; only members make the call")
