"""The `Rendezvous` service's calls as reconfiguration makes them, and the signing of memberships."""

import asyncio
import copy
import hmac
from collections.abc import Awaitable, Callable
from typing import TypeVar

import grpc

from hcomm_proto.errors import AuthError, NotFoundError
from hcomm_proto.net import auth, rpc
from hcomm_proto.v1.rendezvous_pb2 import JoinReply, JoinRequest, Membership, VoteReply, VoteRequest
from hcomm_proto.v1.rendezvous_pb2_grpc import RendezvousStub
from hcomm_service.bootstrap.round_trips import with_round_trip
from hcomm_service.net.calls import replies_to, reply_to
from hcomm_service.net.dialing import CALL_FAILURES, Callee, Redials, reason_of

T = TypeVar("T")

JOIN_METHOD = "/hcomm.v1.Rendezvous/Join"
VOTE_METHOD = "/hcomm.v1.Rendezvous/Vote"


class AbsentError(Exception):
    """The callee could not be reached, or does not have the member that the call was for.

    `is_dead` means that its host or process says that it has ended. That is no proof, since a firewall can say so too.
    `is_silent` means that the call timed out, as it does if the callee is frozen or the network is cut. With neither,
    the connection broke, and another try may work.
    """

    def __init__(self, reason: str, *, is_dead: bool = False, is_silent: bool = False) -> None:
        super().__init__(reason)
        self.is_dead = is_dead
        self.is_silent = is_silent


def seal(secret: bytes, membership: Membership) -> JoinReply:
    """Serialises and signs a membership, so that its reader can tell that it comes from a holder of the secret."""
    encoded = membership.SerializeToString()
    return JoinReply(membership=encoded, seal=auth.sign(secret, encoded))


def is_sealed(secret: bytes, reply: JoinReply) -> bool:
    """Whether the membership in `reply` was signed with `secret`."""
    return hmac.compare_digest(reply.seal, auth.sign(secret, reply.membership))


class RendezvousClient:
    """Calls other members. Each call raises AbsentError, or the callee's own error.

    Tests put a simulated network in its place.
    """

    async def join(self, callee: Callee, request: JoinRequest) -> JoinReply:
        """Asks to be in the next membership, and waits until that is decided."""
        loop, request = asyncio.get_running_loop(), copy.deepcopy(request)
        deadline_s = loop.time() + request.timeout

        async def join(stub: RendezvousStub, metadata: rpc.Metadata) -> list[JoinReply]:
            request.timeout = max(deadline_s - loop.time(), 0)  # A call that is repeated gets no more time.
            call = stub.Join(await with_round_trip(request, callee), metadata=metadata)
            return [reply async for reply in replies_to(call)]

        replies = await _call(callee, JOIN_METHOD, join)
        if not replies or not is_sealed(callee.secret, replies[-1]):
            raise AbsentError("whatever answers there does not know the secret")
        return replies[-1]

    async def vote(self, callee: Callee, request: VoteRequest) -> VoteReply:
        """Sends one Paxos message, or a probe."""
        reply: VoteReply = await _call(
            callee, VOTE_METHOD, lambda stub, proof: reply_to(stub.Vote(request, metadata=proof))
        )
        if any(each.membership and not is_sealed(callee.secret, each) for each in (reply.accepted, reply.decided)):
            raise AbsentError("whatever answers there does not know the secret")
        return reply


async def _call(callee: Callee, method: str, make: Callable[[RendezvousStub, rpc.Metadata], Awaitable[T]]) -> T:
    """Makes a call that is safe to repeat, and repeats it if its connection fails while the callee is there."""
    redials = Redials(callee)
    while True:
        try:
            async with callee.call(method) as (channel, metadata):
                redials.note_connected()
                return await make(RendezvousStub(channel), metadata)
        except CALL_FAILURES as failure:
            error = rpc.carried_error(failure) if isinstance(failure, grpc.aio.AioRpcError) else None
            if error and not isinstance(error, NotFoundError | AuthError):
                raise error from None
            if not await redials.is_worthwhile(failure):
                kind = rpc.classify(failure)
                may_be_refusal = callee.settings.tls and kind is rpc.TransportFailure.HUNG_UP
                complaint = await callee.tls_complaint() if may_be_refusal else None
                raise AbsentError(
                    complaint.text if complaint else str(error or reason_of(failure)),
                    is_dead=isinstance(error, NotFoundError) or kind is rpc.TransportFailure.REFUSED,
                    is_silent=kind in (rpc.TransportFailure.SILENCE, rpc.TransportFailure.UNREACHABLE),
                ) from None
