"""Making an authenticated gRPC call to another daemon."""

import asyncio
import contextlib
import logging
import math
import ssl
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import NamedTuple

import grpc

from hcomm_proto import clock
from hcomm_proto.config import routes
from hcomm_proto.config.settings import Settings
from hcomm_proto.ipc import forks
from hcomm_proto.limits import HANDSHAKE_S
from hcomm_proto.net import certificates, rpc
from hcomm_proto.net.address import Address
from hcomm_proto.net.tls import Tls
from hcomm_service.net.calls import reply_to
from hcomm_service.tasks import cancel_all, first_result

# The exceptions that a call to another daemon can fail with.
CALL_FAILURES = (grpc.aio.AioRpcError, OSError)
_STATE_POLL_S = 0.02
_LAST_PROBE_S = 0.5
_QUICK_FAILURES_MAX = 8
# A proxy in front of a dead rank accepts connections, and then closes them. Resets by chance do not come in such a row.
_HANG_UPS_MAX = 5
_HANG_UP_PAUSE_S, _OUTAGE_PAUSE_S = 0.01, 0.25
_FRESH_PROBE_S = 0.5

logger = logging.getLogger("hcomm")


class TlsComplaint(NamedTuple):
    """Why TLS fails with a callee. `text` calls the callee "it"."""

    text: str
    is_callers_fault: bool


@dataclass(frozen=True)
class Callee:
    """What is needed to call another daemon. `scope` names the rendezvous or member there that `secret` belongs to."""

    address: Address
    scope: str
    secret: bytes = field(repr=False)
    settings: Settings

    @contextlib.asynccontextmanager
    async def call(
        self, method: str, silence_s: float | None = None
    ) -> AsyncIterator[tuple[grpc.aio.Channel, rpc.Metadata]]:
        """Opens a new connection, and yields it with the metadata that authenticates one call of `method`.

        Calls on it fail if the callee is silent for `silence_s`, which defaults to `liveness_timeout`.
        """
        async with self._channel(silence_s or self.settings.liveness_timeout) as channel:
            yield channel, rpc.proof_metadata(await _check_health(channel), self.secret, method, self.scope)

    async def probe(self) -> None:
        """Returns once the callee's process has answered a new connection. That does not need its GIL."""
        async with self._channel(self.settings.liveness_timeout) as channel:
            # The connection's state tells that it is up. Only a call tells why it is not.
            checking = asyncio.ensure_future(_check_health(channel))
            try:
                while not checking.done() and channel.get_state() is not grpc.ChannelConnectivity.READY:
                    await asyncio.wait([checking], timeout=_STATE_POLL_S)
                if checking.done():
                    checking.result()
            finally:
                await cancel_all([checking])

    async def is_cut_off(self) -> bool:
        """Whether a new connection meets silence or has no route. A process that has ended gives a refusal."""
        try:
            async with asyncio.timeout(_LAST_PROBE_S):
                await self.probe()
        except CALL_FAILURES as failure:
            return rpc.classify(failure) in (rpc.TransportFailure.SILENCE, rpc.TransportFailure.UNREACHABLE)
        return False

    @contextlib.asynccontextmanager
    async def _channel(self, silence_s: float) -> AsyncIterator[grpc.aio.Channel]:
        address = Address(await routes.resolve(self.address.host, self.settings), self.address.port)
        target = f"{'ipv6' if ':' in address.host else 'ipv4'}:{address}"
        tls = self.settings.tls
        options = rpc.channel_options(min(silence_s, self.settings.liveness_timeout), ping_timeout_s=silence_s)
        with forks.parent_only_grpc(address.port):
            async with (
                grpc.aio.secure_channel(target, tls.channel_credentials(), options)
                if tls
                else grpc.aio.insecure_channel(target, options)
            ) as channel:
                yield channel

    async def tls_complaint(self) -> TlsComplaint | None:
        """Explains a failed call if TLS is the reason.

        gRPC's port closes the connection of a caller that it refuses, and sends no alert. So this makes a handshake of
        its own, to tell that from any other hang-up, and then looks for the fault in its own certificate.
        """
        tls, connected = self.settings.tls, False
        try:
            context = tls.ssl_context(server_side=False) if tls else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            context.set_alpn_protocols(["h2"])
            async with asyncio.timeout(HANDSHAKE_S):
                ip = await routes.resolve(self.address.host, self.settings)
                reader, writer = await asyncio.open_connection(
                    ip, self.address.port, ssl=context, server_hostname=certificates.CERTIFIED_NAME
                )
                connected = True
                try:
                    await reader.readexactly(1)  # An HTTP/2 server speaks first, if it has accepted us.
                finally:
                    writer.transport.abort()
        except ssl.SSLCertVerificationError as error:
            if not tls:
                return TlsComplaint("it uses TLS, and this rank does not; set `tls` here too", True)
            return TlsComplaint(certificates.explain_refusing(error.verify_message), False)
        except (OSError, EOFError, ValueError) as error:
            if tls and connected and not isinstance(error, TimeoutError):
                untrusted = TlsComplaint(certificates.explain_being_refused(certificates.NO_REASON), True)
                return evident_tls_complaint(tls) or untrusted
        return None


def evident_tls_complaint(tls: Tls, failure: BaseException | None = None) -> TlsComplaint | None:
    """What can be said without calling: this rank's certificate is out of date, or `failure` blames the callee's."""
    with contextlib.suppress(OSError):
        if fault := tls.own_fault():
            return TlsComplaint(certificates.explain_being_refused(fault), True)
    if failure and rpc.classify(failure) is rpc.TransportFailure.TLS:
        return TlsComplaint(str(rpc.carried_error(failure)), False)
    return None


class Redials:
    """Decides whether to repeat a call whose connection has failed."""

    def __init__(self, callee: Callee) -> None:
        self._callee = callee
        self._called_at_s = time.monotonic()
        self._quick_failures = 0

    def note_connected(self) -> None:
        """Records that the callee has answered a call's health check, so that a reset from now on is only chance."""
        self._quick_failures = 0

    async def is_worthwhile(self, failure: BaseException, patience_s: float = math.inf) -> bool:
        """Whether the callee answers a new connection within `patience_s`, after a reset, a silence or an outage.

        The network may be back although TCP has yet to try again. And if this process was paused, gRPC's timer ran
        on, so the callee is given its whole time again.
        """
        kind, is_quick = rpc.classify(failure), time.monotonic() - self._called_at_s < _LAST_PROBE_S
        self._quick_failures = self._quick_failures + 1 if is_quick else 0
        if not may_pass(failure) or self._quick_failures > _QUICK_FAILURES_MAX:
            return False
        was_paused = bool(clock.paused_since_s(self._called_at_s))
        has_had_its_time = kind is rpc.TransportFailure.SILENCE and not was_paused
        limit_s = _LAST_PROBE_S if has_had_its_time else self._callee.settings.liveness_timeout
        with contextlib.suppress(*CALL_FAILURES):
            async with asyncio.timeout(min(limit_s, patience_s)):
                await first_result([self._probe_until_answered(), self._probe_afresh()], despite=TimeoutError)
            level = logging.INFO if was_paused else logging.WARNING  # A pause is no fault of the network.
            message = "a call to %s for joining or regrouping is being repeated (%s)"
            logger.log(level, message, self._callee.address, reason_of(failure))
            self._called_at_s = time.monotonic()
            return True
        return False

    async def _probe_afresh(self) -> None:
        """Makes brief probes, since a patient one that began in an outage waits for TCP's back-off."""
        while True:
            await asyncio.sleep(_OUTAGE_PAUSE_S)
            with contextlib.suppress(*CALL_FAILURES):
                async with asyncio.timeout(_FRESH_PROBE_S):
                    return await self._callee.probe()

    async def _probe_until_answered(self) -> None:
        hang_ups = 0
        while True:
            try:
                return await self._callee.probe()
            except CALL_FAILURES as failure:
                hang_ups = hang_ups + 1 if rpc.classify(failure) is rpc.TransportFailure.HUNG_UP else 0
                if not may_pass(failure) or hang_ups == _HANG_UPS_MAX:
                    raise
            await asyncio.sleep(_HANG_UP_PAUSE_S if hang_ups else _OUTAGE_PAUSE_S)


async def _check_health(channel: grpc.aio.Channel) -> grpc.aio.Metadata:
    """Returns the reply's trailing metadata, which has the callee's challenge."""
    health: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(rpc.HEALTH_METHOD)
    await reply_to(check := health(b""))
    return await check.trailing_metadata()


def is_answer(failure: BaseException) -> bool:
    """Whether the callee itself turned the call down, so that another try would fare no better."""
    return isinstance(failure, grpc.aio.AioRpcError) and rpc.carried_error(failure) is not None


def is_absence(failure: BaseException) -> bool:
    """Whether the callee's host or process says that it is not there. A firewall that rejects calls says so too."""
    return is_answer(failure) or rpc.classify(failure) is rpc.TransportFailure.REFUSED


def may_pass(failure: BaseException) -> bool:
    """Whether a reset or an outage could have caused this failure."""
    kinds = rpc.TransportFailure
    return rpc.classify(failure) in (kinds.SILENCE, kinds.HUNG_UP, kinds.UNREACHABLE)


def reason_of(failure: BaseException) -> str:
    """Why a call failed, in a few words for an error message. To decide anything, use `rpc.classify`."""
    if isinstance(failure, grpc.aio.AioRpcError):
        return rpc.failure_reason(failure)
    return getattr(failure, "strerror", None) or str(failure) or "no answer"
