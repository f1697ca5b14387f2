"""Watching one peer, and deciding when it can no longer be reached.

A call that fails proves little: its connection may have been reset, the network may be back already, or this rank may
have been paused while gRPC's timer ran. So the watch always dials again, and only the new attempts decide.
"""

import asyncio
from collections.abc import Callable
from contextlib import aclosing
from enum import Enum, auto
from typing import NamedTuple

from hcomm_proto.limits import HANDSHAKE_S
from hcomm_proto.net.rpc import TransportFailure, classify
from hcomm_proto.resources import current_shortage
from hcomm_proto.v1.peer_pb2 import News
from hcomm_service.health.peer_client import PeerClient
from hcomm_service.net.dialing import CALL_FAILURES, is_absence, is_answer, reason_of
from hcomm_service.tasks import cancel_all

# A new attempt starts this often. One that began during an outage would wait for TCP's back-off after it.
PROBE_S = 0.25
# A proxy in front of a dead rank accepts connections, and then closes them. Resets by chance do not come in such a row.
# But the longer an attempt takes, the likelier it is to meet one. So a row that takes over `PROBE_S` must be longer.
_HANG_UPS_MAX, _SLOW_HANG_UPS_MAX = 5, 20
_HANG_UP_PAUSE_S = 0.01


class Absence(Enum):
    """The ways in which a watch can end."""

    # The peer's host or process says that it is not there.
    ENDED = auto()
    # Nothing came from the peer for `liveness_timeout`.
    SILENT = auto()
    # This rank has run out of something that it needs to call the peer, which may well be there.
    UNKNOWN = auto()


class Finding(NamedTuple):
    """Why a watch ended. `reason` is for an error message."""

    absence: Absence
    reason: str


def ping_timeout_s(liveness_timeout_s: float) -> float:
    """The first part of a silence, which gRPC times. The rest is timed on the control loop, which omits pauses."""
    return min(liveness_timeout_s / 2, HANDSHAKE_S)


class Watch:
    """Follows one peer's news, over as many connections as it takes."""

    def __init__(self, client: PeerClient, peer: int, liveness_timeout_s: float) -> None:
        self.has_opened = False
        # Whether its last call was cut short while the peer was answering, as happens when the peer is killed.
        self.was_hung_up_on = False
        # How a new connection last failed once it was made, as happens when a certificate is refused.
        self.rejection: BaseException | None = None
        self._client = client
        self._peer = peer
        self._liveness_timeout_s = liveness_timeout_s
        self._loop = asyncio.get_running_loop()

    async def run(self, heard: Callable[[News], None], reopened: Callable[[str, bool], None]) -> Finding:
        """Passes news to `heard` until the peer cannot be reached.

        `reopened` is told why each new call was needed, and whether the last one was reset.
        """
        silence_s, quick_failures, reason = ping_timeout_s(self._liveness_timeout_s), 0, ""
        failing_since_s = self._loop.time()
        while True:
            start_s, is_open, kind = self._loop.time(), False, TransportFailure.HUNG_UP
            try:
                async with aclosing(self._client.follow(self._peer, silence_s)) as stream:
                    async for news in stream:
                        if self.has_opened and not is_open:
                            reopened(reason, self.was_hung_up_on)
                        self.has_opened = is_open = True
                        self.rejection = None
                        heard(news)
                reason = "it stopped reporting"
            except CALL_FAILURES as failure:
                reason, kind = reason_of(failure), classify(failure)
                if is_answer(failure) and kind is not TransportFailure.TLS:  # A damaged record fails TLS too.
                    return Finding(Absence.ENDED, reason)
            is_silent = kind is TransportFailure.SILENCE
            self.was_hung_up_on = is_open and not is_silent
            if finding := await self._ask_again(self._liveness_timeout_s - silence_s * is_silent):
                return finding
            is_quick = not is_open and self._loop.time() - start_s < PROBE_S and not current_shortage()
            quick_failures = quick_failures + 1 if is_quick else 0
            failing_since_s = failing_since_s if is_quick else self._loop.time()
            # The peer has answered a probe each time, so these may be resets. They are borne as long as an outage is.
            if quick_failures >= _HANG_UPS_MAX and self._loop.time() - failing_since_s >= self._liveness_timeout_s:
                return Finding(Absence.ENDED, reason)
            await asyncio.sleep(min(_HANG_UP_PAUSE_S * quick_failures, PROBE_S))

    async def _ask_again(self, patience_s: float) -> Finding | None:
        """Probes the peer until it answers, which gives None. The last probe starts after `patience_s` are over."""
        start_s, hang_ups, finding = self._loop.time(), 0, Finding(Absence.SILENT, "no answer")
        attempts: list[asyncio.Task[BaseException | None]] = []
        try:
            while True:
                is_last = self._loop.time() >= start_s + patience_s
                # The oldest attempt goes on, since a long or busy link may need more time than one is given.
                await cancel_all(attempts[1:])
                attempts[1:] = [asyncio.create_task(self._probe())]
                done, _ = await asyncio.wait(attempts, timeout=PROBE_S, return_when=asyncio.FIRST_COMPLETED)
                failures = [attempt.result() for attempt in attempts if attempt in done]
                attempts = [attempt for attempt in attempts if attempt not in done]
                if None in failures:
                    return None
                for failure in filter(None, failures):
                    kind, reason = classify(failure), reason_of(failure)
                    hang_ups = hang_ups + 1 if kind is TransportFailure.HUNG_UP else 0
                    is_slow = self._loop.time() - start_s > PROBE_S
                    if is_absence(failure) or hang_ups == (_SLOW_HANG_UPS_MAX if is_slow else _HANG_UPS_MAX):
                        return Finding(Absence.ENDED, reason)
                    if shortage := current_shortage():
                        finding = Finding(Absence.UNKNOWN, shortage)
                    elif finding.absence is Absence.SILENT:
                        finding = Finding(Absence.SILENT, reason)
                if is_last:
                    return finding
                if failures:
                    await asyncio.sleep(_HANG_UP_PAUSE_S if hang_ups else PROBE_S)
        finally:
            await cancel_all(attempts)

    async def _probe(self) -> BaseException | None:
        try:
            await self._client.probe(self._peer)
        except CALL_FAILURES as failure:
            if classify(failure) in (TransportFailure.TLS, TransportFailure.HUNG_UP):
                self.rejection = failure
            return failure
        return None
