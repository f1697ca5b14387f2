"""Making an authenticated gRPC call to another daemon."""

import asyncio
import contextlib
import ssl
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

import grpc

from hcomm_proto.config import routes
from hcomm_proto.config.settings import Settings
from hcomm_proto.ipc import forks
from hcomm_proto.limits import HANDSHAKE_S
from hcomm_proto.net import rpc
from hcomm_proto.net.address import Address
from hcomm_proto.net.tls import CERTIFIED_NAME, ssl_context

# The exceptions that a call to another daemon can fail with.
CALL_FAILURES = (grpc.aio.AioRpcError, OSError)


@dataclass(frozen=True)
class Callee:
    """What is needed to call another daemon. `scope` names the rendezvous or member there that `secret` belongs to."""

    address: Address
    scope: str
    secret: bytes = field(repr=False)
    settings: Settings

    @contextlib.asynccontextmanager
    async def call(self, method: str) -> AsyncIterator[tuple[grpc.aio.Channel, rpc.Metadata]]:
        """Opens a new connection, and yields it with the metadata that authenticates one call of `method`."""
        address = Address(await routes.resolve(self.address.host, self.settings), self.address.port)
        target = f"{'ipv6' if ':' in address.host else 'ipv4'}:{address}"
        tls, options = self.settings.tls, rpc.channel_options(self.settings.liveness_timeout)
        with forks.parent_only_grpc(address.port):
            async with (
                grpc.aio.secure_channel(target, tls.channel_credentials(), options)
                if tls
                else grpc.aio.insecure_channel(target, options)
            ) as channel:
                health: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(rpc.HEALTH_METHOD)
                check = health(b"")
                await check
                yield channel, rpc.proof_metadata(await check.trailing_metadata(), self.secret, method, self.scope)

    async def tls_complaint(self) -> str:
        """Explains a hang-up if TLS is the reason, and otherwise returns "".

        A port with TLS closes the connection of a caller that it refuses, and gRPC does not say why. This makes a TLS
        handshake of its own to find out.
        """
        tls, connected = self.settings.tls, False
        try:
            context = ssl_context(tls.directory, server_side=False) if tls else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            context.set_alpn_protocols(["h2"])
            async with asyncio.timeout(HANDSHAKE_S):
                reader, writer = await asyncio.open_connection(
                    *self.address, ssl=context, server_hostname=CERTIFIED_NAME
                )
                connected = True
                try:
                    await reader.readexactly(1)  # An HTTP/2 server speaks first, if it has accepted us.
                finally:
                    writer.transport.abort()
        except ssl.SSLCertVerificationError:
            return "" if tls else "it uses TLS, and this rank does not; set `tls` here too"
        except (OSError, EOFError, ValueError) as error:
            if connected and not isinstance(error, TimeoutError):
                return "it does not accept this rank's TLS certificate; give both a `tls` from the same CA, in date"
        return ""


def reason_of(failure: BaseException) -> str:
    """Why a call failed, in a few words for an error message. To decide anything, use `rpc.classify`."""
    if isinstance(failure, grpc.aio.AioRpcError):
        return rpc.failure_reason(failure)
    return getattr(failure, "strerror", None) or str(failure) or "no answer"
