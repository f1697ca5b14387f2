"""Single-decree Paxos, so that each epoch has one membership even if a coordinator dies half-way."""

import asyncio
from collections.abc import Awaitable, Callable, Set

from hcomm_proto.limits import RANKS_MAX
from hcomm_proto.v1.rendezvous_pb2 import JoinReply, VoteReply, VoteRequest


class Voter:
    """A Paxos acceptor: one member's promise and accepted proposal, for the membership that follows this epoch."""

    def __init__(self) -> None:
        self._state = VoteReply()

    @property
    def has_voted(self) -> bool:
        return bool(self._state.promised)

    @property
    def has_accepted(self) -> bool:
        return bool(self._state.accepted_ballot)

    def vote(self, request: VoteRequest) -> VoteReply:
        """Handles "prepare", or "accept" if there is a proposal. The vote is granted if `promised` is the ballot."""
        if request.ballot > self._state.promised:
            self._state.promised = request.ballot
        if request.ballot == self._state.promised and request.HasField("proposal"):
            self._state.accepted_ballot = request.ballot
            self._state.accepted.CopyFrom(request.proposal)
        reply = VoteReply()
        reply.CopyFrom(self._state)
        return reply


class Proposer:
    """A Paxos proposer. Its ballots equal its rank modulo RANKS_MAX, so no two members use the same one."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._highest_ballot = 0

    async def propose(
        self,
        proposal: JoinReply,
        voters: Set[int],
        is_quorum: Callable[[Set[int]], bool],
        ask: Callable[[int, VoteRequest], Awaitable[VoteReply | None]],
    ) -> JoinReply | None:
        """Runs both phases. Returns the decision, which may be an earlier proposal, or None without a quorum."""

        async def poll(request: VoteRequest) -> list[VoteReply]:
            """The votes of the first quorum, if there is one."""
            asking = {asyncio.ensure_future(ask(rank, request)): rank for rank in voters}
            granted: dict[int, VoteReply] = {}
            try:
                while asking and not is_quorum(granted.keys()):
                    done, _ = await asyncio.wait(asking, return_when=asyncio.FIRST_COMPLETED)
                    for task in sorted(done, key=asking.__getitem__):
                        rank, reply = asking.pop(task), task.result() or VoteReply()
                        self._highest_ballot = max(self._highest_ballot, reply.promised)
                        if reply.promised == request.ballot:
                            granted[rank] = reply
            finally:
                for task in asking:
                    task.cancel()
            return list(granted.values()) if is_quorum(granted.keys()) else []

        ballot = self._highest_ballot = (self._highest_ballot // RANKS_MAX + 1) * RANKS_MAX + self._rank
        if not (promises := await poll(VoteRequest(ballot=ballot))):
            return None
        latest = max(promises, key=lambda promise: promise.accepted_ballot)
        choice = latest.accepted if latest.accepted_ballot else proposal
        return choice if await poll(VoteRequest(ballot=ballot, proposal=choice)) else None
