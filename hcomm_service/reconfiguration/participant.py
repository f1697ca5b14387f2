"""A rank's part in reconfigurations: asking for one, voting in one, and coordinating one."""

import asyncio
import itertools
import math
import secrets

from hcomm_proto.config.settings import Settings
from hcomm_proto.errors import CommTimeoutError, HcommError, InvalidArgumentError, NotFoundError, PeerLostError
from hcomm_proto.net.address import Address
from hcomm_proto.v1.rendezvous_pb2 import (
    JoinReply,
    JoinRequest,
    MemberInfo,
    Membership,
    Regrouping,
    VoteReply,
    VoteRequest,
)
from hcomm_service.bootstrap.client import AbsentError, RendezvousClient, seal
from hcomm_service.bootstrap.peers import Peers
from hcomm_service.health.liveness import Liveness
from hcomm_service.health.view import LivenessView
from hcomm_service.net.dialing import Callee
from hcomm_service.reconfiguration.admission import AdmissionQueue
from hcomm_service.reconfiguration.coordinator import SUSPECT_GRACE_S, Coordinator
from hcomm_service.reconfiguration.paxos import Proposer, Voter
from hcomm_service.reconfiguration.quorum import verb_of

# Only the coordinator knows who is missing, so it is the one to time out, and may then still have a vote to hold.
# A member waits this much past its own deadline for that.
_COORDINATOR_GRACE_S = 2.0
_ROUND_PAUSE_S = 0.05


class Participant:
    """One rank of one communicator, through all its epochs.

    A `Member` lasts for one epoch. This outlives it, so that a rank can still vote after its epoch has broken, and can
    tell slower ranks what was decided after it has moved on.
    """

    def __init__(self, secret: bytes, settings: Settings, rendezvous_client: RendezvousClient) -> None:
        self.id = secrets.token_hex(16)
        self.secret = secret
        self.settings = settings
        self.rendezvous_client = rendezvous_client
        self.peers: Peers | None = None
        self._liveness: Liveness | None = None
        self._abstains = False
        self._attempt_count = 0
        # This rank's id in the next epoch. Retries keep it, since what an earlier attempt proposed may yet be decided.
        self.next_member_id = secrets.token_hex(16)
        self.admissions = AdmissionQueue(self._is_waiting)
        self._voter, self._proposer = Voter(), Proposer(0)
        # The current membership, for members that have yet to learn of it.
        self._sealed = JoinReply()
        self._coordinator: Coordinator | None = None
        # The rank whose coordinator this one is waiting at, during a reconfiguration.
        self._coordinator_rank: int | None = None

    def install(self, peers: Peers, liveness: Liveness) -> None:
        """Moves to a new epoch, and gives its membership to the members and newcomers that are waiting here."""
        self.peers, self._liveness, self._sealed = peers, liveness, seal(self.secret, peers.membership)
        self.next_member_id = secrets.token_hex(16)
        self._voter, self._proposer = Voter(), Proposer(peers.rank)
        self.admissions.admit(peers.membership, self._sealed)
        if self._coordinator:
            self._coordinator.end(self._sealed)
            self._coordinator = None

    def abstain(self) -> bool:
        """Gives up this rank's vote for good, unless it has voted in this epoch already. Returns whether it has."""
        self._abstains = not self._voter.has_voted
        return self._abstains

    def close(self) -> None:
        """Sends away those that are waiting here, because this rank has left."""
        self.admissions.close()
        if self._coordinator:
            self._coordinator.end(NotFoundError("the host has left"))

    def vote(self, request: VoteRequest) -> VoteReply:
        """Answers a Paxos message or a probe. A caller from an earlier epoch gets the current membership."""
        if not self.peers or self.peers.membership.epoch < request.epoch:
            return VoteReply()
        if self.peers.membership.epoch > request.epoch:
            return VoteReply(decided=self._sealed)
        if self.peers.membership.stamp != request.stamp:
            raise NotFoundError("that rank went on with others")
        if self._abstains and request.ballot:  # It answers probes, or it would seem dead before its news is out.
            raise NotFoundError("that rank has left")
        reply = self._voter.vote(request)
        if self._coordinator_rank is not None:
            reply.coordinator = self._coordinator_rank
        return reply

    async def serve_join(self, request: JoinRequest) -> JoinReply:
        """Serves a `Join` call: coordinates for a member that wants a reconfiguration, or queues a newcomer."""
        peers, regrouping = self.peers, request.regrouping
        if not peers or not self._liveness or peers.membership.epoch < regrouping.epoch:
            raise NotFoundError("that rank has yet to reach this epoch")
        if not request.HasField("regrouping"):
            if any(info.member_id == request.info.member_id for info in peers.membership.members):
                return self._sealed
            return await self.admissions.wait(peers, request)
        if (state := self.vote(VoteRequest(epoch=regrouping.epoch, stamp=regrouping.stamp))).HasField("decided"):
            return state.decided
        if self._abstains:
            raise NotFoundError("that rank has left")
        if state.coordinator > peers.rank:
            raise NotFoundError(f"the others meet at rank {state.coordinator}")
        if request.info.past.rank >= peers.size or regrouping.purpose not in Regrouping.Purpose.values():
            raise InvalidArgumentError("that is no member's request to meet again")
        fruitless_attempts = self._coordinator.fruitless_attempts if self._coordinator else {}
        if regrouping.attempt and fruitless_attempts.get(request.info.past.rank) == regrouping.attempt:
            return self._sealed  # Its answer was lost, and the others have gone on with theirs.
        if not self._coordinator or self._coordinator.is_over:
            self._coordinator = Coordinator(
                peers, self._proposer, lambda rank, vote: self._ask(peers, rank, vote), self._is_waiting, self._liveness
            )
        return await self._coordinator.join(request)

    async def regroup(self, request: JoinRequest, timeout_s: float) -> Peers:
        """Takes part in a reconfiguration, and returns the next epoch's membership, to be passed to `install`.

        Raises NotFoundError if a grow found nobody to admit, in which case the current epoch goes on.
        """
        old, liveness = self.peers, self._liveness
        assert old and liveness
        liveness.note_growing(request.regrouping.purpose == Regrouping.GROW)
        try:
            return await self._regroup(old, liveness.view, request, timeout_s)
        except BaseException:
            liveness.note_growing(False)
            raise

    async def _regroup(self, old: Peers, view: LivenessView, request: JoinRequest, timeout_s: float) -> Peers:
        request.regrouping.suspects[:], request.regrouping.abstainers[:] = view.losses, view.abstainers
        self._attempt_count += 1
        request.regrouping.is_confirmed, request.regrouping.attempt = view.is_confirmed, self._attempt_count
        request.info.member_id, request.info.participant_id = self.next_member_id, self.id
        request.info.past.rank = old.rank
        request.regrouping.epoch, request.regrouping.stamp = old.membership.epoch, old.membership.stamp
        try:
            async with asyncio.timeout(None if math.isinf(timeout_s) else timeout_s + _COORDINATOR_GRACE_S):
                new = Membership.FromString((await self._join_coordinator(old, request, timeout_s)).membership)
        except HcommError:
            raise
        except TimeoutError:
            coordinator = self._coordinator_rank or 0
            complaint = f"{verb_of(request.regrouping.purpose)} did not finish within {timeout_s:g} s"
            raise CommTimeoutError(
                f"{complaint}: {old.name(coordinator)} hosted it, and gave no answer", [coordinator]
            ) from None
        finally:
            self._coordinator_rank = None
        if new.epoch <= old.membership.epoch:
            if self._voter.has_accepted:  # It could yet be decided, so this epoch must not go on.
                raise PeerLostError("a newcomer went away during the vote on it; call shrink")
            raise NotFoundError("the newcomers went away before they could be admitted")
        rank = next((info.rank for info in new.members if info.member_id == self.next_member_id), None)
        if rank is None:
            raise PeerLostError(
                f"rank {old.rank} is excluded from {new.name}: {len(new.members)} ranks have gone on without it, in "
                f"epoch {new.epoch}. To come back, pass their `root_info` to hcomm.join",
                [old.rank],
            )
        hosts = [old.hosts[info.past.rank] if info.HasField("past") else info.host for info in new.members]
        return Peers(rank, new, hosts, self.secret, self.settings, old.parent_cpu_share)

    async def _join_coordinator(self, peers: Peers, request: JoinRequest, timeout_s: float) -> JoinReply:
        """Tries the members in rank order, round after round, until one of them coordinates to an outcome."""
        loop, regrouping = asyncio.get_running_loop(), request.regrouping
        deadline_s, suspects = loop.time() + timeout_s, set(regrouping.suspects)
        candidates = sorted({peers.rank} | set(range(peers.size)).difference(regrouping.exclude, regrouping.abstainers))
        for candidate in itertools.cycle(candidates):
            self._coordinator_rank, request.timeout = candidate, max(deadline_s - loop.time(), 0)
            try:
                if candidate == peers.rank:
                    return await self.serve_join(request)
                # A frozen rank shows only after liveness_timeout. If time is short, or it is a suspect, probe it first.
                is_trusted = candidate not in suspects and timeout_s > 2 * self.settings.liveness_timeout
                probe_s = 0 if candidate in suspects else timeout_s / 4
                if is_trusted or await self._answers_soon(peers, candidate, probe_s):
                    return await self.rendezvous_client.join(peers.participant_callee(candidate), request)
            except AbsentError as absence:
                if absence.is_silent:  # It may be a partition. Probe the rest, or each would be as slow to fail.
                    suspects.update(candidates)
            except NotFoundError:
                pass
            if candidate == candidates[-1]:
                self._coordinator_rank = None
                await asyncio.sleep(_ROUND_PAUSE_S)
        raise AssertionError("a rank does not exclude itself")

    async def _answers_soon(self, peers: Peers, rank: int, timeout_s: float) -> bool:
        try:
            async with asyncio.timeout(max(timeout_s, SUSPECT_GRACE_S)):
                await self._ask(peers, rank, VoteRequest())
        except TimeoutError:
            return False
        return True

    async def _ask(self, peers: Peers, rank: int, request: VoteRequest) -> VoteReply:
        request.epoch, request.stamp = peers.membership.epoch, peers.membership.stamp
        if rank != peers.rank:
            return await self.rendezvous_client.vote(peers.participant_callee(rank), request)
        try:
            return self.vote(request)
        except NotFoundError as error:
            raise AbsentError(str(error), is_dead=True) from None

    async def _is_waiting(self, newcomer: MemberInfo) -> bool:
        """Whether a newcomer answers, and has yet to be admitted."""
        callee = Callee(
            Address(newcomer.host, newcomer.control_port), newcomer.participant_id, self.secret, self.settings
        )
        try:
            return not (await self.rendezvous_client.vote(callee, VoteRequest())).HasField("decided")
        except AbsentError:
            return False
