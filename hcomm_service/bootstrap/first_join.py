"""The rendezvous over gRPC: the host's side, and a joining rank's."""

import asyncio
import collections
import copy
import math
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import replace

import grpc

from hcomm_proto.config.settings import Settings
from hcomm_proto.errors import AuthError, CommTimeoutError, ConnectError, HcommError, NotFoundError, PeerLostError
from hcomm_proto.limits import DATA_PROTOCOL_VERSION
from hcomm_proto.net import rpc
from hcomm_proto.net.address import Address
from hcomm_proto.root_info import Root
from hcomm_proto.v1 import rendezvous_pb2_grpc
from hcomm_proto.v1.rendezvous_pb2 import JoinReply, JoinRequest, Membership
from hcomm_service.bootstrap.client import JOIN_METHOD, is_sealed, seal
from hcomm_service.bootstrap.rendezvous import Outcome, Rendezvous
from hcomm_service.bootstrap.round_trips import with_round_trip
from hcomm_service.net.calls import replies_to
from hcomm_service.net.dialing import CALL_FAILURES, Callee, Redials, reason_of

_FIRST_RETRY_S, _RETRY_S_MAX = 0.005, 0.25
# Only the host knows which ranks are missing. A joiner waits this much past its own deadline, to get the host's error.
_HOST_GRACE_S = 1.0
# How long a rank whose connection has failed has to dial again, unless it is cut off.
_REDIAL_S = 1.0
# A rank that dials again adds this to the scope. The rendezvous answers to that for a while after it is over, when its
# own id may already belong to the next one.
REDIAL_SUFFIX = "-again"


class HostedRendezvous:
    """A rendezvous that this daemon hosts. It adds waiting and deadlines to the rules in `Rendezvous`."""

    def __init__(
        self, secret: bytes, idle_timeout_s: float, decided: Callable[[Outcome], None], settings: Settings | None = None
    ) -> None:
        """It expires if no rank joins within `idle_timeout_s`, and otherwise at the earliest joiner's deadline.

        With `settings`, it calls a rank whose connection has failed, to tell one that is cut off from one that is gone.
        """
        self.secret = secret
        self._settings = settings
        self.rendezvous = Rendezvous(self._decide)
        self._decided = decided
        self._done = asyncio.Event()
        self._reply = JoinReply()
        self._call_counts: collections.Counter[int] = collections.Counter()
        self._withdrawals: dict[int, asyncio.Task[None]] = {}
        self._loop = asyncio.get_running_loop()
        self._opened_s = self._loop.time()
        self._timer = self._loop.call_later(idle_timeout_s, self._expire)

    async def join(self, request: JoinRequest) -> AsyncGenerator[JoinReply, None]:
        """Serves one rank: yields an empty reply when it is accepted, and the membership when all ranks have joined."""
        rank = request.info.rank
        if not self.rendezvous.has_admitted(request):
            is_complete = isinstance(self.rendezvous.outcome, Membership)
            if is_complete or (self._done.is_set() and rank in self.rendezvous.requests):
                raise NotFoundError("the rendezvous is over")
            self.rendezvous.admit(request)
        elif withdrawal := self._withdrawals.pop(rank, None):
            withdrawal.cancel()
            self.rendezvous.reconnect(rank)
        self._call_counts[rank] += 1
        try:
            deadline_s = self._loop.time() + (request.timeout if request.timeout > 0 else 0)
            if not self._done.is_set() and (len(self.rendezvous.requests) == 1 or deadline_s < self._timer.when()):
                self._timer.cancel()
                self._timer = self._loop.call_at(deadline_s, self._expire)
            yield JoinReply()
            await self._done.wait()
        finally:
            self._call_counts[rank] -= 1
            if not self._call_counts[rank] and not self._done.is_set():
                self.rendezvous.disconnect(rank)
                self._withdrawals[rank] = self._loop.create_task(self._withdraw_in_time(request))
        if isinstance(self.rendezvous.outcome, HcommError):
            raise copy.copy(self.rendezvous.outcome)
        yield self._reply

    def abandon(self) -> None:
        """Fails the rendezvous because rank 0, its host, has given up. It does nothing once there is an outcome."""
        self.rendezvous.close(PeerLostError("rank 0, which hosts the rendezvous, gave up joining", [0]))

    async def _withdraw_in_time(self, request: JoinRequest) -> None:
        info, deadline_s = request.info, self._loop.time() + _REDIAL_S
        if self._settings:
            address = Address(info.host or request.root_ip, info.control_port)
            if await Callee(address, info.member_id, self.secret, self._settings).is_cut_off():
                deadline_s += self._settings.liveness_timeout
        await asyncio.sleep(deadline_s - self._loop.time())
        self.rendezvous.withdraw(info.rank)

    def _expire(self) -> None:
        self.rendezvous.expire(self._loop.time() - self._opened_s)

    def _decide(self, outcome: Outcome) -> None:
        if isinstance(outcome, Membership):
            self._reply = seal(self.secret, outcome)
        self._timer.cancel()
        for withdrawal in self._withdrawals.values():
            withdrawal.cancel()
        self._done.set()
        self._decided(outcome)


class Retries:
    """Paces attempts to reach a rendezvous that may not be open yet, up to a deadline."""

    def __init__(self, timeout_s: float) -> None:
        self._loop = asyncio.get_running_loop()
        self._timeout_s = timeout_s
        self._deadline_s = self._loop.time() + timeout_s
        self._pause_s = _FIRST_RETRY_S

    @property
    def remaining_s(self) -> float:
        return max(self._deadline_s - self._loop.time(), 0)

    async def pause(self, root: Root, reason: str) -> None:
        """Waits before the next attempt. After the deadline, raises CommTimeoutError, which quotes `reason`."""
        if not self.remaining_s:
            raise CommTimeoutError(
                f"rank 0 did not open the rendezvous at {root.address} within {self._timeout_s:g} s "
                f"({reason}); check that it started, that this host can reach that address, and that both have "
                "the same HCOMM_RUN_ID and `tls`, if any",
                [0],
            )
        await asyncio.sleep(min(self._pause_s, self.remaining_s))
        self._pause_s = min(self._pause_s * 1.5, _RETRY_S_MAX)


async def join_rendezvous(root: Root, host: Callee, request: JoinRequest, retries: Retries) -> Membership:
    """Joins a rendezvous, and returns the membership once all ranks have joined.

    At a fixed address, rank 0 may not have started yet, so this retries until the rendezvous opens. Generated root info
    names one that was open when it was made, so failing to reach that is an error at once.
    """
    request.protocol_version = DATA_PROTOCOL_VERSION
    # A call whose connection fails may have been accepted, and even have completed the rendezvous, without our knowing.
    accepted, may_be_accepted, redials = False, False, Redials(host)
    while True:
        callee = replace(host, scope=host.scope + REDIAL_SUFFIX) if may_be_accepted else host
        request.timeout = retries.remaining_s
        try:
            async with (
                asyncio.timeout(None if math.isinf(request.timeout) else request.timeout + _HOST_GRACE_S),
                callee.call(JOIN_METHOD) as (channel, metadata),
            ):
                may_be_accepted = True
                redials.note_connected()
                measured = await with_round_trip(request, callee)
                call = rendezvous_pb2_grpc.RendezvousStub(channel).Join(measured, metadata=metadata)
                async with aclosing(replies_to(call)) as replies:
                    async for reply in replies:
                        accepted = True
                        if reply.membership:
                            if not is_sealed(root.secret, reply):
                                break
                            membership = Membership.FromString(reply.membership)
                            if all(info.member_id != request.info.member_id for info in membership.members):
                                break  # A replay of the reply from an earlier run that had the same token.
                            return membership
            raise AuthError(f"whatever answers at {root.address} does not know the secret")
        except CALL_FAILURES as failure:
            error = rpc.carried_error(failure) if isinstance(failure, grpc.aio.AioRpcError) else None
            if isinstance(error, AuthError):
                outcome = (
                    "cannot be joined" if rpc.classify(failure) is rpc.TransportFailure.TLS else "refused this rank"
                )
                raise AuthError(f"the rendezvous at {root.address} {outcome}: {error}") from None
            if error and not isinstance(error, NotFoundError):
                raise error from None
            reason, kind = reason_of(failure), rpc.classify(failure)
            if retries.remaining_s and await redials.is_worthwhile(failure, retries.remaining_s):
                continue
            may_be_accepted = False
        if accepted:
            complaint = f"the host of the rendezvous at {root.address} went away while ranks were joining ({reason})"
            raise PeerLostError(complaint, [0] if root.fixed else [])
        if kind is rpc.TransportFailure.HUNG_UP and (refusal := await host.tls_complaint()):
            raise AuthError(f"the rendezvous at {root.address} refused this rank: {refusal.text}")
        if not root.fixed:
            raise ConnectError(unreachable_root(root, reason))
        await retries.pause(root, reason)


def unreachable_root(root: Root, reason: str) -> str:
    """The error message for generated root info whose rendezvous cannot be reached."""
    causes = "Root info serves one communicator, so it may be used up or expired, or its maker may have exited"
    if root.address.is_loopback:
        causes += ". It names loopback, which other hosts cannot reach: for them, give get_root_info a `listen` address"
    return f"no rendezvous is open at {root.address} ({reason}). {causes}"
