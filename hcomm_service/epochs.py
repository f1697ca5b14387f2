"""Takes a rank into a new epoch, whether by a rendezvous, by admission or by a reconfiguration.

An epoch is the life of a communicator under one membership. Every way in has the same steps: register the future
member, agree on the membership, and start a `Member` with it.
"""

import asyncio
import collections
import copy
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from hcomm_proto import garbage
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
    """What a rank carries from one epoch to the next. Its sub-communicators share its `endpoint` and `info`."""

    endpoint: Endpoint
    info: MemberInfo
    participant: Participant
    # How many sub-communicators have been made with each list of ranks and name, and those that are being made.
    groups_made: collections.Counter[_Group] = field(default_factory=collections.Counter)
    forming: set[tuple[_Group, int]] = field(default_factory=set)


class Epochs:
    """Creates a daemon's members. Indexing it with a member gives that member's `LocalRank`."""

    def __init__(
        self,
        registry: Registry,
        endpoints: Endpoints,
        joined: Callable[[Member], None],
        broke: Callable[[HcommError], None],
    ) -> None:
        """`joined` is told of each new member, and `broke` of each failure that breaks a communicator."""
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
        """A member's status, its progress, and the newcomers that wait at it."""
        newcomers = [info.participant_id for info in self[member].participant.admissions.infos]
        return Standing(status=member.status, past=member.past(), newcomers=newcomers)

    async def enter(
        self, local: LocalRank, agree: Callable[[JoinRequest], Awaitable[Peers]], timeout_s: float
    ) -> Member:
        """Creates and starts the rank's member for a new epoch.

        `agree` is the step that differs: it completes the request, sends it, and returns the membership.
        """
        participant, settings, loop = local.participant, local.participant.settings, asyncio.get_running_loop()
        deadline_s = loop.time() + timeout_s
        registration = self._registry.register(participant)
        local.endpoint.users += 1

        async def unregister() -> None:
            if registration.member:
                del self._local_ranks[registration.member]
            own_peers = registration.member.peers if registration.member else None
            if participant.peers is own_peers:  # The rank is in no other epoch, so it has left for good.
                del self._registry.participants[participant.id]
                participant.close()
            self._registry.unregister(registration)
            await self._endpoints.release(local.endpoint)
            loop.call_soon(garbage.note_epoch_end)

        request = JoinRequest(info=local.info, config=shared_settings(settings), timeout=timeout_s)
        request.info.member_id = registration.member_id
        request.info.participant_id = participant.id
        request.info.link = settings.link
        request.info.MergeFrom(MemberInfo(connections=settings.connections, round_trip=settings.round_trip))
        try:
            peers = await agree(request)
            registration.member = member = Member(peers, unregister, self._broke, participant.abstain)
        except BaseException:
            await unregister()
            raise
        if not peers.membership.members[peers.rank].HasField("table"):
            local.info = copy.deepcopy(local.info)  # Its parent and sub-communicators share it, and keep their table.
            local.info.ClearField("table")
        self._local_ranks[member] = local
        participant.install(peers, member.liveness)
        self._joined(member)
        registration.settled.set()
        remaining_s = 0 if peers.is_reconfigured else deadline_s - loop.time()
        try:
            await member.start(max(remaining_s, 2 * settings.liveness_timeout))  # A watch that fails says more.
        except BaseException as error:
            is_cancelled = isinstance(error, asyncio.CancelledError)  # Its caller has stopped waiting.
            member.abort(
                "it was killed or interrupted as it joined" if is_cancelled else f"it gave up joining: {error}"
            )
            await member.ended.wait()
            raise
        return member

    async def regroup(self, old: Member, regrouping: Regrouping, timeout_s: float) -> Member:
        """Shrinks, grows or resumes, and returns the member that replaces `old`. If it raises, `old` can try again."""
        local, is_growing = self[old], regrouping.purpose == Regrouping.GROW
        _check_regrouping(regrouping, old.peers)

        async def agree(request: JoinRequest) -> Peers:
            if not is_growing:
                await old.quiesce(is_resuming=regrouping.purpose == Regrouping.RESUME)
            request.info.past.CopyFrom(old.past())
            request.regrouping.CopyFrom(
                Regrouping(
                    purpose=regrouping.purpose,
                    exclude=regrouping.exclude,
                    count=regrouping.count,
                    newcomers=local.participant.admissions.infos if is_growing else (),
                )
            )
            peers = await _unless(
                old, old.stopped if is_growing else old.ended, local.participant.regroup(request, timeout_s)
            )
            await old.quiesce()
            old.check_not_ending()
            self._retirements.spawn(old.leave(is_replaced=True))
            return peers

        try:
            return await self.enter(LocalRank(local.endpoint, local.info, local.participant), agree, timeout_s)
        except BaseException as error:
            # A vote may have begun, and then this epoch must not go on.
            if is_growing and not isinstance(error, NotFoundError | InvalidArgumentError):
                gave_up = PeerLostError(f"{old.peers.name(old.peers.rank)} gave up on grow", [old.peers.rank])
                old.break_everywhere(error if isinstance(error, HcommError) else gave_up)
            raise


async def _unless(member: Member, event: asyncio.Event, agreement: Awaitable[Peers]) -> Peers:
    """Waits for `agreement`, but raises the member's failure if `event` is set first."""
    agreeing, waiting = asyncio.ensure_future(agreement), asyncio.create_task(event.wait())
    try:
        await asyncio.wait([agreeing, waiting], return_when=asyncio.FIRST_COMPLETED)
    finally:
        agreeing.cancel()
        waiting.cancel()
        await asyncio.gather(agreeing, return_exceptions=True)
    if agreeing.cancelled():
        assert member.engine.failure
        raise copy.copy(member.engine.failure)
    return agreeing.result()


def _check_regrouping(regrouping: Regrouping, peers: Peers) -> None:
    if regrouping.purpose not in Regrouping.Purpose.values() or (
        regrouping.exclude and regrouping.purpose != Regrouping.SHRINK
    ):
        raise InvalidArgumentError("purpose must be GROW, RESUME or SHRINK, and only SHRINK takes `exclude`")
    if peers.rank in regrouping.exclude:
        raise InvalidArgumentError(f"rank {peers.rank} excludes itself; to leave, call destroy")
