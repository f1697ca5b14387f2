"""The calls that members make to meet again. Tests put a simulated network in its place."""

import hmac
from collections.abc import Iterator
from contextlib import contextmanager

import grpc

from hcomm_proto.errors import AuthError, NotFoundError
from hcomm_proto.net import auth, rpc
from hcomm_proto.v1.rendezvous_pb2 import JoinReply, JoinRequest, Membership, VoteReply, VoteRequest
from hcomm_proto.v1.rendezvous_pb2_grpc import RendezvousStub
from hcomm_service.net.dialing import CALL_FAILURES, Callee, reason_of

JOIN_METHOD = "/hcomm.v1.Rendezvous/Join"
VOTE_METHOD = "/hcomm.v1.Rendezvous/Vote"


class AbsentError(Exception):
    """The callee is not there for this call. If it `is_dead`, it never will be."""

    def __init__(self, reason: str, *, is_dead: bool = False) -> None:
        super().__init__(reason)
        self.is_dead = is_dead
        self.is_silent = rpc.is_silence(reason)


def seal(secret: bytes, membership: Membership) -> JoinReply:
    encoded = membership.SerializeToString()
    return JoinReply(membership=encoded, seal=auth.sign(secret, encoded))


def is_sealed(secret: bytes, reply: JoinReply) -> bool:
    return hmac.compare_digest(reply.seal, auth.sign(secret, reply.membership))


class RendezvousClient:
    """Each call raises AbsentError, or the callee's own error."""

    async def join(self, callee: Callee, request: JoinRequest) -> JoinReply:
        with _translating_failures():
            async with callee.call(JOIN_METHOD) as (channel, metadata):
                replies: list[JoinReply] = [r async for r in RendezvousStub(channel).Join(request, metadata=metadata)]
        if not replies or not is_sealed(callee.secret, replies[-1]):
            raise AbsentError("whatever answers there does not know the secret")
        return replies[-1]

    async def vote(self, callee: Callee, request: VoteRequest) -> VoteReply:
        with _translating_failures():
            async with callee.call(VOTE_METHOD) as (channel, metadata):
                reply: VoteReply = await RendezvousStub(channel).Vote(request, metadata=metadata)
        if any(each.membership and not is_sealed(callee.secret, each) for each in (reply.accepted, reply.decided)):
            raise AbsentError("whatever answers there does not know the secret")
        return reply


@contextmanager
def _translating_failures() -> Iterator[None]:
    try:
        yield
    except CALL_FAILURES as failure:
        error = rpc.carried_error(failure) if isinstance(failure, grpc.aio.AioRpcError) else None
        if error and not isinstance(error, NotFoundError | AuthError):
            raise error from None
        reason = str(error or reason_of(failure))
        raise AbsentError(reason, is_dead=isinstance(error, NotFoundError) or "refused" in reason.lower()) from None
