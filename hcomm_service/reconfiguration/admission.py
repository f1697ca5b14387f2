"""How a newcomer, a rank that called `hcomm.join`, waits until the members admit it with `grow`."""

import asyncio
import copy
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field

from hcomm_proto.errors import CommTimeoutError, ConnectError, HcommError, MismatchError, NotFoundError, printable
from hcomm_proto.limits import DATA_PROTOCOL_VERSION, RANKS_MAX
from hcomm_proto.v1.rendezvous_pb2 import JoinReply, JoinRequest, MemberInfo, Membership
from hcomm_service.bootstrap.client import AbsentError, RendezvousClient
from hcomm_service.bootstrap.peers import Peers
from hcomm_service.bootstrap.rendezvous import SHARED_SETTINGS, data_protocol_mismatch
from hcomm_service.net.dialing import Callee
from hcomm_service.tasks import at_most, first_result

_PROBE_PAUSE_S = 1.0


@dataclass
class _Place:
    """A newcomer's place in the queue. It outlives a call whose connection fails, since the newcomer calls again."""

    info: MemberInfo
    # The signed membership that includes it, or why there will be none here.
    outcome: asyncio.Future[JoinReply | HcommError]
    call_count: int = 0
    call_ended: asyncio.Event = field(default_factory=asyncio.Event)


class AdmissionQueue:
    """The newcomers that wait at one member. `is_waiting` calls a newcomer back, to check that it is still there."""

    def __init__(self, is_waiting: Callable[[MemberInfo], Awaitable[bool]]) -> None:
        self._is_waiting = is_waiting
        self._places: dict[str, _Place] = {}  # By member id.
        self._watches: dict[str, asyncio.Task[None]] = {}

    @property
    def infos(self) -> list[MemberInfo]:
        """The newcomers that are still waiting, earliest first."""
        return [place.info for place in self._places.values()]

    async def wait(self, peers: Peers, request: JoinRequest) -> JoinReply:
        """Serves a newcomer's `Join` call: returns the signed membership once there is one that includes it."""
        _check_fits(peers, request)
        if not (place := self._places.get(member_id := request.info.member_id)):
            if peers.size + len(self._places) >= RANKS_MAX:
                raise ConnectError(f"{peers.membership.name} is full: it has {RANKS_MAX} ranks, with those that wait")
            place = self._places[member_id] = _Place(request.info, asyncio.get_running_loop().create_future())
            self._watches[member_id] = asyncio.create_task(self._watch(peers, place))
        place.call_count += 1
        try:
            outcome = await asyncio.shield(place.outcome)
        finally:
            place.call_count -= 1
            place.call_ended.set()
        if isinstance(outcome, HcommError):
            raise copy.copy(outcome)
        return outcome

    def admit(self, membership: Membership, sealed: JoinReply) -> None:
        """Answers the newcomers that are in a new membership."""
        for info in membership.members:
            self._answer(info.member_id, sealed)

    def close(self) -> None:
        """Tells the waiting newcomers that this member has left."""
        for member_id in list(self._places):
            self._answer(member_id, NotFoundError("that member has left"))

    def _answer(self, member_id: str, outcome: JoinReply | HcommError) -> None:
        if place := self._places.pop(member_id, None):
            place.outcome.set_result(outcome)
            self._watches.pop(member_id).cancel()

    async def _watch(self, peers: Peers, place: _Place) -> None:
        """Drops a newcomer that stops answering, or does not call again. It would hold up every `grow`."""
        info, loop = place.info, asyncio.get_running_loop()
        called_s = loop.time()
        while await self._is_waiting(info) or await self._is_waiting(info):  # One failure proves nothing.
            if place.call_count:
                called_s = loop.time()
            elif loop.time() - called_s > peers.settings.liveness_timeout + _PROBE_PAUSE_S:
                break
            await at_most(place.call_ended.wait(), _PROBE_PAUSE_S)
            place.call_ended.clear()
        complaint = (
            f"{peers.name(peers.rank)} cannot reach this process at {info.host}, port {info.control_port}; "
            "open that port, or set `listen` and `advertise` to an address that works"
        )
        self._answer(info.member_id, ConnectError(complaint))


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
