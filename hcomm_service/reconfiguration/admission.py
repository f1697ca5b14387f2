"""How a newcomer, a rank that called `hcomm.join`, waits until the members admit it with `grow`."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from hcomm_proto.errors import CommTimeoutError, ConnectError, MismatchError, NotFoundError, printable
from hcomm_proto.limits import DATA_PROTOCOL_VERSION, RANKS_MAX
from hcomm_proto.v1.rendezvous_pb2 import JoinReply, JoinRequest, MemberInfo, Membership
from hcomm_service.bootstrap.client import AbsentError, RendezvousClient
from hcomm_service.bootstrap.peers import Peers
from hcomm_service.bootstrap.rendezvous import SHARED_SETTINGS, data_protocol_mismatch
from hcomm_service.net.dialing import Callee
from hcomm_service.tasks import first_result

_PROBE_PAUSE_S = 1.0


class AdmissionQueue:
    """The newcomers that wait at one member. `is_waiting` calls a newcomer back, to check that it is still there."""

    def __init__(self, is_waiting: Callable[[MemberInfo], Awaitable[bool]]) -> None:
        self._is_waiting = is_waiting
        self._waiting: dict[asyncio.Future[JoinReply | None], MemberInfo] = {}

    @property
    def infos(self) -> list[MemberInfo]:
        """The newcomers that are still waiting, earliest first."""
        return [info for admission, info in self._waiting.items() if not admission.done()]

    async def wait(self, peers: Peers, request: JoinRequest) -> JoinReply:
        """Serves a newcomer's `Join` call: returns the signed membership once there is one that includes it."""
        _check_fits(peers, request)
        if peers.size + len(self._waiting) >= RANKS_MAX:
            raise ConnectError(f"{peers.membership.name} is full: it has {RANKS_MAX} ranks, with those that wait")
        admission: asyncio.Future[JoinReply | None] = asyncio.get_running_loop().create_future()
        self._waiting[admission] = request.info
        watch = asyncio.create_task(self._watch(request.info))
        either: list[asyncio.Future[Any]] = [admission, watch]
        try:
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        finally:
            watch.cancel()
            del self._waiting[admission]
        if not admission.done():
            raise ConnectError(
                f"{peers.name(peers.rank)} cannot reach this process at {request.info.host}, port "
                f"{request.info.control_port}; open that port, or set `listen` and `advertise` to an address that works"
            )
        if not (sealed := admission.result()):
            raise NotFoundError("that member has left")
        return sealed

    def admit(self, membership: Membership, sealed: JoinReply) -> None:
        """Answers the newcomers that are in a new membership."""
        member_ids = {info.member_id for info in membership.members}
        for admission, info in self._waiting.items():
            if info.member_id in member_ids and not admission.done():
                admission.set_result(sealed)

    def close(self) -> None:
        """Tells the waiting newcomers that this member has left."""
        for admission in self._waiting:
            if not admission.done():
                admission.set_result(None)

    async def _watch(self, info: MemberInfo) -> None:
        """Returns once a newcomer stops answering. Left in the queue, it would hold up every `grow`."""
        while await self._is_waiting(info) or await self._is_waiting(info):  # One failure proves nothing.
            await asyncio.sleep(_PROBE_PAUSE_S)


def _check_fits(peers: Peers, request: JoinRequest) -> None:
    """Raises MismatchError unless the newcomer's data protocol and shared settings are the members'."""
    if request.protocol_version != DATA_PROTOCOL_VERSION:
        newcomer = f"the newcomer (host {printable(request.info.host_name)}, pid {request.info.pid})"
        raise data_protocol_mismatch(request.protocol_version, newcomer, peers.name(peers.rank))
    for name in SHARED_SETTINGS:
        ours = peers.membership.name if name == "name" else getattr(peers.settings, name)
        if (theirs := getattr(request.config, name)) not in (ours, ""):
            raise MismatchError(f"the members have {name}={ours!r}, but this newcomer has {theirs!r}; give it theirs")


async def await_admission(
    rendezvous_client: RendezvousClient, members: Sequence[Callee], request: JoinRequest
) -> Membership:
    """The newcomer's side. It queues at all of `members`, so that it is enough for one of them to survive."""
    request.protocol_version = DATA_PROTOCOL_VERSION
    complaints: list[ConnectError] = []

    async def wait_at(member: Callee) -> Membership:
        try:
            membership = Membership.FromString((await rendezvous_client.join(member, request)).membership)
        except ConnectError as error:
            complaints.append(error)
            raise AbsentError(str(error)) from None
        if all(info.member_id != request.info.member_id for info in membership.members):
            raise AbsentError("its answer was for another newcomer")
        return membership

    try:
        async with asyncio.timeout(request.timeout):
            return await first_result(map(wait_at, members), despite=AbsentError)
    except TimeoutError:
        raise CommTimeoutError(
            f"nobody admitted this rank within {request.timeout:g} s; "
            "have the members call grow, or raise connect_timeout"
        ) from None
    except AbsentError as absence:
        addresses = ", ".join(str(member.address) for member in members)
        raise next(iter(complaints), None) or ConnectError(
            f"no member answers at {addresses} ({absence}); take `root_info` from one that is running, and give this "
            "rank the same `tls`, if any"
        ) from None
