"""The one way into an epoch: a registration, a membership, and a member that starts on it."""

import asyncio
import collections
import copy
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from hcomm_proto.errors import HcommError, InvalidArgumentError, NotFoundError, PeerLostError
from hcomm_proto.v1.daemon_pb2 import Standing
from hcomm_proto.v1.rendezvous_pb2 import JoinRequest, MemberInfo, Regrouping
from hcomm_service.bootstrap.peers import Peers
from hcomm_service.bootstrap.rendezvous import shared_settings
from hcomm_service.endpoints.endpoint import Endpoint, Endpoints
from hcomm_service.membership.member import Member
from hcomm_service.membership.registry import Registry
from hcomm_service.reconfiguration.participant import Participant
from hcomm_service.tasks import Tasks

_Group = tuple[tuple[int, ...], str]  # Ranks, and a name.


@dataclass
class LocalRank:
    """Where a member is reached. Its sub-communicators live there too."""

    endpoint: Endpoint
    info: MemberInfo
    participant: Participant
    groups_made: collections.Counter[_Group] = field(default_factory=collections.Counter)
    forming: set[tuple[_Group, int]] = field(default_factory=set)


class Epochs:
    def __init__(
        self,
        registry: Registry,
        endpoints: Endpoints,
        joined: Callable[[Member], None],
        broke: Callable[[HcommError], None],
    ) -> None:
        self._registry = registry
        self._endpoints = endpoints
        self._joined = joined
        self._broke = broke
        self._local_ranks: dict[Member, LocalRank] = {}
        self._retirements = Tasks()

    def __getitem__(self, member: Member) -> LocalRank:
        member.check_not_ending()
        return self._local_ranks[member]

    def standing(self, member: Member) -> Standing:
        newcomers = [info.participant_id for info in self[member].participant.admissions.infos]
        return Standing(status=member.status, past=member.past(), newcomers=newcomers)

    async def enter(
        self, local: LocalRank, meet: Callable[[JoinRequest], Awaitable[Peers]], timeout_s: float
    ) -> Member:
        """`meet` completes the request, and takes it to a rendezvous."""
        participant, settings, loop = local.participant, local.participant.settings, asyncio.get_running_loop()
        deadline_s = loop.time() + timeout_s
        registration = self._registry.register(participant)
        local.endpoint.users += 1

        async def unregister() -> None:
            if registration.member:
                del self._local_ranks[registration.member]
            if participant.peers is (
                registration.member.peers if registration.member else None
            ):  # It has no other epoch to live on in.
                del self._registry.participants[participant.id]
                participant.close()
            self._registry.unregister(registration)
            await self._endpoints.release(local.endpoint)

        request = JoinRequest(info=local.info, config=shared_settings(settings), timeout=timeout_s)
        request.info.member_id, request.info.participant_id, request.info.link = (
            registration.member_id,
            participant.id,
            settings.link,
        )
        try:
            peers = await meet(request)
            registration.member = member = Member(peers, unregister, self._broke)
        except BaseException:
            await unregister()
            raise
        if not peers.membership.members[peers.rank].HasField("table"):
            local.info = copy.deepcopy(local.info)  # Its relatives keep theirs.
            local.info.ClearField("table")
        self._local_ranks[member] = local
        participant.install(peers)
        self._joined(member)
        registration.settled.set()
        remaining_s = 0 if peers.has_met_before else deadline_s - loop.time()
        try:
            await member.start(max(remaining_s, settings.liveness_timeout))
        except BaseException as error:
            member.abort(f"it gave up joining: {error!r}")
            await member.ended.wait()
            raise
        return member

    async def regroup(self, old: Member, wish: Regrouping, timeout_s: float) -> Member:
        """Gives the successor. If it raises, `old` can try again."""
        local, is_growing = self[old], wish.purpose == Regrouping.GROW
        _check_wish(wish, old.peers)

        async def meet(request: JoinRequest) -> Peers:
            if not is_growing:
                await old.stand_down(is_resuming=wish.purpose == Regrouping.RESUME)
            view = old.liveness.view
            request.info.past.CopyFrom(old.past())
            request.regrouping.CopyFrom(
                Regrouping(
                    purpose=wish.purpose,
                    exclude=wish.exclude,
                    count=wish.count,
                    suspects=view.losses,
                    newcomers=local.participant.admissions.infos if is_growing else (),
                )
            )
            peers = await _unless(
                old, old.stopped if is_growing else old.ended, local.participant.regroup(request, timeout_s)
            )
            await old.stand_down()
            old.check_not_ending()
            self._retirements.spawn(old.leave())
            return peers

        try:
            return await self.enter(LocalRank(local.endpoint, local.info, local.participant), meet, timeout_s)
        except BaseException as error:
            # A vote may have begun, and then this epoch must not go on.
            if is_growing and not isinstance(error, NotFoundError | InvalidArgumentError):
                gave_up = PeerLostError(f"{old.peers.name(old.peers.rank)} gave up on grow", [old.peers.rank])
                old.break_everywhere(error if isinstance(error, HcommError) else gave_up)
            raise


async def _unless(member: Member, event: asyncio.Event, meeting: Awaitable[Peers]) -> Peers:
    """Raises the member's failure if `event` comes first."""
    attending, waiting = asyncio.ensure_future(meeting), asyncio.create_task(event.wait())
    try:
        await asyncio.wait([attending, waiting], return_when=asyncio.FIRST_COMPLETED)
    finally:
        attending.cancel()
        waiting.cancel()
        await asyncio.gather(attending, return_exceptions=True)
    if attending.cancelled():
        assert member.engine.failure
        raise copy.copy(member.engine.failure)
    return attending.result()


def _check_wish(wish: Regrouping, peers: Peers) -> None:
    if wish.purpose not in Regrouping.Purpose.values() or (wish.exclude and wish.purpose != Regrouping.SHRINK):
        raise InvalidArgumentError("purpose must be GROW, RESUME or SHRINK, and only SHRINK takes `exclude`")
    if peers.rank in wish.exclude:
        raise InvalidArgumentError(f"rank {peers.rank} excludes itself; to leave, call destroy")
