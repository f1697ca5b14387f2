"""One rank of one communicator through all its epochs. It votes, hosts reunions, and attends them."""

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
from hcomm_service.net.dialing import Callee
from hcomm_service.reconfiguration.admission import AdmissionQueue
from hcomm_service.reconfiguration.coordinator import PATIENCE_S, Coordinator
from hcomm_service.reconfiguration.paxos import Proposer, Voter
from hcomm_service.reconfiguration.quorum import verb_of

# The host knows who is missing, so it calls the time. It may then still have a vote to hold.
_HOST_GRACE_S = 2.0
_ROUND_PAUSE_S = 0.05


class Participant:
    def __init__(self, secret: bytes, settings: Settings, rendezvous_client: RendezvousClient) -> None:
        self.id = secrets.token_hex(16)
        self.secret = secret
        self.settings = settings
        self.rendezvous_client = rendezvous_client
        self.peers: Peers | None = None
        # The same in every attempt at one epoch: what an earlier attempt proposed may yet be decided.
        self.next_member_id = secrets.token_hex(16)
        self.admissions = AdmissionQueue(self._is_waiting)
        self._voter, self._proposer = Voter(), Proposer(0)
        self._sealed = JoinReply()
        self._coordinator: Coordinator | None = None
        self._attending: int | None = None

    def install(self, peers: Peers) -> None:
        self.peers, self._sealed = peers, seal(self.secret, peers.membership)
        self.next_member_id = secrets.token_hex(16)
        self._voter, self._proposer = Voter(), Proposer(peers.rank)
        self.admissions.admit(peers.membership, self._sealed)
        if self._coordinator:
            self._coordinator.end(self._sealed)

    def close(self) -> None:
        self.admissions.close()
        if self._coordinator:
            self._coordinator.end(NotFoundError("the host has left"))

    def vote(self, request: VoteRequest) -> VoteReply:
        if not self.peers or self.peers.membership.epoch < request.epoch:
            return VoteReply()
        if self.peers.membership.epoch > request.epoch:
            return VoteReply(decided=self._sealed)
        if self.peers.membership.stamp != request.stamp:
            raise NotFoundError("that rank went on with others")
        reply = self._voter.vote(request)
        if self._attending is not None:
            reply.attending = self._attending
        return reply

    async def host(self, request: JoinRequest) -> JoinReply:
        """Serves a member that wants to meet again, or a newcomer."""
        peers, wish = self.peers, request.regrouping
        if not peers or peers.membership.epoch < wish.epoch:
            raise NotFoundError("that rank has yet to reach this epoch")
        if not request.HasField("regrouping"):
            if any(info.member_id == request.info.member_id for info in peers.membership.members):
                return self._sealed
            return await self.admissions.wait(peers, request)
        if (state := self.vote(VoteRequest(epoch=wish.epoch, stamp=wish.stamp))).HasField("decided"):
            return state.decided
        if state.attending > peers.rank:
            raise NotFoundError(f"the others meet at rank {state.attending}")
        if request.info.past.rank >= peers.size or wish.purpose not in Regrouping.Purpose.values():
            raise InvalidArgumentError("that is no member's request to meet again")
        if not self._coordinator or self._coordinator.is_over:
            self._coordinator = Coordinator(
                peers, self._proposer, lambda rank, vote: self._ask(peers, rank, vote), self._is_waiting
            )
        return await self._coordinator.attend(request)

    async def regroup(self, request: JoinRequest, timeout_s: float) -> Peers:
        """The next epoch, for `install`. Raises NotFoundError if the members stay in this one."""
        old = self.peers
        assert old
        request.info.member_id, request.info.participant_id, request.info.past.rank = (
            self.next_member_id,
            self.id,
            old.rank,
        )
        request.regrouping.epoch, request.regrouping.stamp = old.membership.epoch, old.membership.stamp
        try:
            async with asyncio.timeout(None if math.isinf(timeout_s) else timeout_s + _HOST_GRACE_S):
                new = Membership.FromString((await self._attend(old, request, timeout_s)).membership)
        except HcommError:
            raise
        except TimeoutError:
            host = self._attending or 0
            complaint = f"{verb_of(request.regrouping.purpose)} did not finish within {timeout_s:g} s"
            raise CommTimeoutError(f"{complaint}: {old.name(host)} hosted it, and gave no answer", [host]) from None
        finally:
            self._attending = None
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

    async def _attend(self, peers: Peers, request: JoinRequest, timeout_s: float) -> JoinReply:
        """At the first member that will host."""
        loop, wish = asyncio.get_running_loop(), request.regrouping
        deadline_s, suspects = loop.time() + timeout_s, set(wish.suspects)
        hosts = sorted(set(range(peers.size)).difference(wish.exclude))
        for host in itertools.cycle(hosts):
            self._attending, request.timeout = host, max(deadline_s - loop.time(), 0)
            try:
                if host == peers.rank:
                    return await self.host(request)
                # A frozen host shows only after liveness_timeout, which a caller in a hurry does not have.
                is_trusted = host not in suspects and timeout_s > 2 * self.settings.liveness_timeout
                if is_trusted or await self._answers_soon(peers, host, 0 if host in suspects else timeout_s / 4):
                    return await self.rendezvous_client.join(peers.participant_callee(host), request)
            except AbsentError as absence:
                if absence.is_silent:  # In a partition, each further one would cost a liveness_timeout too.
                    suspects.update(hosts)
            except NotFoundError:
                pass
            if host == hosts[-1]:
                self._attending = None
                await asyncio.sleep(_ROUND_PAUSE_S)
        raise AssertionError("a rank does not exclude itself")

    async def _answers_soon(self, peers: Peers, rank: int, timeout_s: float) -> bool:
        try:
            async with asyncio.timeout(max(timeout_s, PATIENCE_S)):
                await self._ask(peers, rank, VoteRequest())
        except TimeoutError:
            return False
        return True

    async def _ask(self, peers: Peers, rank: int, request: VoteRequest) -> VoteReply:
        request.epoch, request.stamp = peers.membership.epoch, peers.membership.stamp
        return (
            self.vote(request)
            if rank == peers.rank
            else await self.rendezvous_client.vote(peers.participant_callee(rank), request)
        )

    async def _is_waiting(self, newcomer: MemberInfo) -> bool:
        callee = Callee(
            Address(newcomer.host, newcomer.control_port), newcomer.participant_id, self.secret, self.settings
        )
        try:
            return not (await self.rendezvous_client.vote(callee, VoteRequest())).HasField("decided")
        except AbsentError:
            return False
