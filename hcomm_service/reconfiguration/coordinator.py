"""The coordinator's side of a reconfiguration: it collects requests, probes the missing, and runs the vote."""

import asyncio
import copy
import random
from collections.abc import Awaitable, Callable
from contextlib import suppress

from hcomm_proto.errors import HcommError, NotFoundError, PeerLostError
from hcomm_proto.limits import RANKS_MAX
from hcomm_proto.v1.rendezvous_pb2 import JoinReply, JoinRequest, MemberInfo, Regrouping, VoteReply, VoteRequest
from hcomm_service.bootstrap.client import AbsentError, seal
from hcomm_service.bootstrap.peers import Peers
from hcomm_service.health.liveness import Liveness
from hcomm_service.reconfiguration.paxos import Proposer
from hcomm_service.reconfiguration.quorum import Quorum, verb_of
from hcomm_service.tasks import Tasks

# How long a rank that was reported lost has to show that it is not.
SUSPECT_GRACE_S = 0.3
_FIRST_PROBE_S, _PROBE_PAUSE_S_MAX = 0.05, 0.25
_NEWCOMER_ANSWER_S = 1.0
_REVOTE_PAUSE_S_MAX = 0.05


class Coordinator:
    """One attempt, at one rank, to decide the next membership.

    It starts with the first member's request, and is over when there is an outcome or no member is waiting. Several
    ranks may coordinate at once, as in a partition. Paxos ensures that they cannot decide differently.
    """

    def __init__(
        self,
        peers: Peers,
        proposer: Proposer,
        ask: Callable[[int, VoteRequest], Awaitable[VoteReply]],
        is_waiting: Callable[[MemberInfo], Awaitable[bool]],
        liveness: Liveness,
    ) -> None:
        """`ask` sends a Paxos message or a probe to a rank. `is_waiting` checks that a newcomer is still there."""
        self.is_over = False
        # By rank, the attempts that were told to go on in this epoch, because a grow had too few newcomers.
        self.fruitless_attempts: dict[int, int] = {}
        self._peers = peers
        self._proposer = proposer
        self._ask_member = ask
        self._is_waiting = is_waiting
        self._liveness = liveness
        self._quorum = Quorum(peers.membership)
        self._answers: dict[int, asyncio.Future[JoinReply | HcommError]] = {}
        self._deadlines_s: dict[int, float] = {}
        self._probes: dict[int, asyncio.Task[None]] = {}
        self._changed = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self._grace_ends_s = self._loop.time() + SUSPECT_GRACE_S
        self._tasks = Tasks()
        self._tasks.spawn(self._run())

    async def join(self, request: JoinRequest) -> JoinReply:
        """Adds a member's request, and waits for the outcome. NotFoundError tells it to try the next coordinator."""
        rank = request.info.past.rank
        self._answer(rank, NotFoundError("it came again"))
        answer = self._answers[rank] = self._loop.create_future()
        self._quorum.requests[rank] = request
        self._quorum.learn(request.regrouping.abstainers, request.regrouping.is_confirmed)
        self._deadlines_s[rank] = self._loop.time() + max(SUSPECT_GRACE_S, request.timeout)
        self._note_reachability(rank, None)
        self._reject_other_purposes()
        try:
            outcome: JoinReply | HcommError = await answer
        finally:
            if self._answers.get(rank) is answer:
                self._answer(rank, NotFoundError("it withdrew"))
            if not self._answers:
                self.end(NotFoundError("nobody is left"))
        if isinstance(outcome, HcommError):
            raise copy.copy(outcome)
        return outcome

    def end(self, outcome: JoinReply | HcommError) -> None:
        """Gives `outcome` to every waiting member, and stops."""
        self.is_over = True
        for rank in list(self._answers):
            self._answer(rank, outcome)
        self._tasks.abandon()

    def _answer(self, rank: int, outcome: JoinReply | HcommError) -> None:
        """Ends one member's wait with `outcome`, and forgets its request."""
        if answer := self._answers.pop(rank, None):
            del self._quorum.requests[rank], self._deadlines_s[rank]
            self._changed.set()
            if not answer.done():
                answer.set_result(outcome)

    def _reject_other_purposes(self) -> None:
        """If members ask for different things, fails all but those whose purpose wins."""
        purpose, requests = self._quorum.purpose, self._quorum.requests
        leader = min(rank for rank, request in requests.items() if request.regrouping.purpose == purpose)
        complaint = f"{self._peers.name(leader)} has left to {verb_of(purpose)} instead; make that call here too"
        for rank in [rank for rank, request in requests.items() if request.regrouping.purpose != purpose]:
            self._answer(rank, PeerLostError(complaint, [leader]))

    async def _run(self) -> None:
        """Checks the quorum after every change, until a membership is decided or none can be."""
        quorum, view = self._quorum, self._liveness.view
        inquired: set[int] = set()
        while self._answers:
            self._changed.clear()
            quorum.learn(view.abstainers, view.is_confirmed)
            now_s, deadline_s = self._loop.time(), min(self._deadlines_s.values())
            in_grace, expired = now_s < self._grace_ends_s, now_s >= deadline_s
            self._probe_missing()
            if quorum.is_complete(in_grace=in_grace, expired=expired):
                if decided := await self._decide():
                    return self.end(decided)
                await asyncio.sleep(random.uniform(0, _REVOTE_PAUSE_S_MAX))  # Or two proposers could duel for ever.
            elif failure := quorum.failure(expired=expired):
                if quorum.purpose != Regrouping.SHRINK or quorum.dead <= inquired:
                    return self.end(failure)
                inquired |= quorum.dead  # They may have left in good order, with the news still on its way.
                await self._liveness.inquire(quorum.dead)
            else:
                with suppress(TimeoutError):
                    async with asyncio.timeout_at(self._grace_ends_s if in_grace else deadline_s):
                        await self._changed.wait()
        return None

    async def _decide(self) -> JoinReply | None:
        """Proposes the next membership, and returns the one that was decided, or None to try again.

        If a grow has too few newcomers, it returns the current membership, without a vote.
        """
        quorum, newcomers = self._quorum, []
        if quorum.purpose == Regrouping.GROW:
            count, candidates = next(iter(quorum.requests.values())).regrouping.count, quorum.newcomers()
            answered = await asyncio.gather(*map(self._answers_soon, candidates))
            newcomers = [info for info, is_there in zip(candidates, answered, strict=True) if is_there]
            del newcomers[min(count or RANKS_MAX, RANKS_MAX - self._peers.size) :]
            if len(quorum.requests) < self._peers.size or quorum.purpose != Regrouping.GROW:
                return None
            if len(newcomers) < max(count, 1):
                self.fruitless_attempts = {rank: each.regrouping.attempt for rank, each in quorum.requests.items()}
                return seal(self._peers.secret, self._peers.membership)
        quorum = quorum.frozen()
        proposal = seal(self._peers.secret, quorum.membership(newcomers))
        return await self._proposer.propose(proposal, quorum.present, quorum.is_quorum, self._ask)

    async def _answers_soon(self, newcomer: MemberInfo) -> bool:
        with suppress(TimeoutError):
            async with asyncio.timeout(_NEWCOMER_ANSWER_S):
                return await self._is_waiting(newcomer)
        return False

    def _probe_missing(self) -> None:
        """Keeps one probe running for each rank that has not sent its request."""
        missing, suspected = self._quorum.missing, self._quorum.suspected
        for rank in self._probes.keys() - missing:
            self._probes.pop(rank).cancel()
        for rank in sorted(missing - self._probes.keys()):
            self._probes[rank] = self._tasks.spawn(self._probe(rank, 0 if rank in suspected else _FIRST_PROBE_S))

    async def _probe(self, rank: int, pause_s: float) -> None:
        while True:
            await asyncio.sleep(pause_s)
            pause_s = min(pause_s + _FIRST_PROBE_S, _PROBE_PAUSE_S_MAX)
            reply = await self._ask(rank, VoteRequest())
            # Members try coordinators in ascending rank order, so following the highest brings all to the same one.
            if reply and reply.coordinator > self._peers.rank:
                self.end(NotFoundError(f"the others meet at rank {reply.coordinator}"))

    async def _ask(self, rank: int, request: VoteRequest, *, is_retry: bool = False) -> VoteReply | None:
        """Calls a rank, and records whether it could be reached. Returns None if not."""
        try:
            reply = await self._ask_member(rank, request)
        except AbsentError as absence:
            if not (absence.is_dead or absence.is_silent or is_retry):  # One broken connection proves nothing.
                return await self._ask(rank, request, is_retry=True)
            self._answer(rank, NotFoundError("the host cannot reach this rank"))
            self._note_reachability(rank, absence)
            return None
        self._note_reachability(rank, None)
        if reply.HasField("decided"):
            self.end(reply.decided)
        return reply

    def _note_reachability(self, rank: int, absence: AbsentError | None) -> None:
        quorum = self._quorum
        for ranks, belongs in (
            (quorum.absent_again, absence and rank in quorum.absent),
            (quorum.absent, absence),
            (quorum.dead, absence and absence.is_dead),
        ):
            (ranks.add if belongs else ranks.discard)(rank)
        self._changed.set()
