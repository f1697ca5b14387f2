"""Dialling a peer again after a connection has failed: for how long, and how it is logged and counted."""

import asyncio
import collections
import itertools
import logging
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress

from hcomm_proto.errors import AuthError, HcommError
from hcomm_proto.limits import HANDSHAKE_S
from hcomm_proto.net.rpc import TransportFailure, classify
from hcomm_proto.resources import current_shortage
from hcomm_service.bootstrap.peers import Peers
from hcomm_service.health.view import LivenessView
from hcomm_service.membership.shortages import AbandonedError, Shortages
from hcomm_service.net.dialing import CALL_FAILURES, is_absence, reason_of

# A firewall that drops packets shows only as silence. This lets the kernel send its SYN twice.
CONNECT_S = 1.5
_QUICK_CONNECT_S, _QUICK_CONNECTS_IN_A_ROW = 0.3, 3
_FIRST_PAUSE_S, _PAUSE_S_MAX = 0.005, 0.25
_HANG_UPS_MAX = 8
_SILENT_DIALS_MAX = 2
# A rank that has said goodbye may still be delivering. If it turns down this many attempts, it has closed.
_TRIES_AFTER_GOODBYE = 3

logger = logging.getLogger("hcomm")


class BusyError(Exception):
    """The peer's host has taken the connection, but the peer has not gone on with it yet."""


class ClosedLinkError(Exception):
    """The peer has closed its end of the link for good."""


def connect_timeouts_s() -> Iterator[float]:
    """The time for each attempt after a failure. Most get little: one begun in an outage waits for TCP's back-off."""
    return itertools.cycle([_QUICK_CONNECT_S] * _QUICK_CONNECTS_IN_A_ROW + [CONNECT_S])


class Reconnections:
    """One member's policy for dialling again, and its count of the connections that were replaced."""

    def __init__(self, peers: Peers, view: LivenessView, shortages: Shortages) -> None:
        # By what the connection was for: "control", "tcp" or "grpc".
        self.counts: collections.Counter[str] = collections.Counter()
        self._peers = peers
        self._view = view
        self._shortages = shortages
        self._loop = asyncio.get_running_loop()

    def note(self, kind: str, peer: int, reason: str, level: int = logging.WARNING) -> None:
        """Records that a connection has been replaced. `reason` is why the old one failed."""
        self.counts[kind] += 1
        peers = self._peers
        message = "rank %d of %s replaced its %s connection with %s (%s)"
        logger.log(level, message, peers.rank, peers.membership.name, kind, peers.name(peer), reason)

    async def dial(self, peer: int, attempt: Callable[[], Awaitable[None]], *, uses_network: bool) -> None:
        """Repeats the first dial of a link through resets and outages. Raises if this kind of link cannot be made.

        An acceptor also hangs up if it has too many new connections, or if either rank held its GIL through the
        handshake. Any other failure is an outage only if the peer's control port is out of reach too.
        """
        deadline_s, hang_ups, silences = self._loop.time() + self._peers.settings.liveness_timeout, 0, 0
        while True:
            start_s = self._loop.time()
            try:
                return await attempt()
            except CALL_FAILURES as failure:
                if is_absence(failure) or self._view.is_gone(peer) or current_shortage():
                    raise
                if classify(failure) is TransportFailure.HUNG_UP:
                    hang_ups += self._loop.time() - start_s < HANDSHAKE_S
                    is_in_doubt = hang_ups == _HANG_UPS_MAX and uses_network and start_s < deadline_s
                    if is_in_doubt and not await self._is_reachable(peer):  # Its other connections are reset too.
                        hang_ups = 0
                elif not uses_network:
                    raise
                elif start_s > deadline_s or await self._is_reachable(peer):
                    silences += 1
                else:
                    silences = 0
                if hang_ups == _HANG_UPS_MAX or silences == _SILENT_DIALS_MAX:
                    raise
            await asyncio.sleep(_FIRST_PAUSE_S * hang_ups)

    async def redial(self, peer: int, attempt: Callable[[], Awaitable[None]]) -> str:
        """Repeats `attempt` until it succeeds, and returns "". If the link must be given up, returns why.

        That is when every attempt has failed for `liveness_timeout`. A peer that is only busy, as when it holds its
        GIL, is waited for. If it is frozen, liveness will say so.
        """
        patience_s = self._peers.settings.liveness_timeout
        deadline_s, pause_s, tries_after_goodbye = self._loop.time() + patience_s, _FIRST_PAUSE_S, 0
        while peer not in self._view.losses:
            is_last = self._loop.time() >= deadline_s
            try:
                await self._shortages.retry(attempt, lambda: peer not in self._view.losses)
            except BusyError:
                if peer not in self._view.unanswering:
                    deadline_s = self._loop.time() + patience_s
                elif is_last:
                    return "it does not answer"
            except (ClosedLinkError, AbandonedError):
                return "the link was closed"
            except AuthError as refusal:
                return f"it could not be dialled again: {refusal}"
            except (*CALL_FAILURES, HcommError) as failure:
                tries_after_goodbye += self._view.is_gone(peer) and not isinstance(failure, TimeoutError)
                if tries_after_goodbye == _TRIES_AFTER_GOODBYE:
                    return f"it could not be dialled again: {reason_of(failure)}"
                if is_last:
                    return f"it could not be dialled again within {patience_s:g} s: {reason_of(failure)}"
            else:
                return ""
            await asyncio.sleep(pause_s)
            pause_s = min(2 * pause_s, _PAUSE_S_MAX)
        return "it is lost"

    async def _is_reachable(self, peer: int) -> bool:
        with suppress(*CALL_FAILURES):
            async with asyncio.timeout(CONNECT_S):
                await self._peers.callee(peer).probe()
            return True
        await asyncio.sleep(_PAUSE_S_MAX)  # With no route, attempts fail at once.
        return False
