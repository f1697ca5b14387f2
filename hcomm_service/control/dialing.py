"""Calling another daemon."""

import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

import grpc

from hcomm_proto import forks, rpc
from hcomm_proto.address import Address
from hcomm_proto.config import Settings
from hcomm_service.control import routes

# How a call can fail when the callee is not there.
CALL_FAILURES = (grpc.aio.AioRpcError, OSError)


@dataclass(frozen=True)
class Callee:
    address: Address
    scope: str
    secret: bytes = field(repr=False)
    settings: Settings

    @contextlib.asynccontextmanager
    async def call(self, method: str) -> AsyncIterator[tuple[grpc.aio.Channel, rpc.Metadata]]:
        """A connection of its own, and the metadata that is good for one call of `method`."""
        address = Address(await routes.resolve(self.address.host), self.address.port)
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


def reason_of(failure: BaseException) -> str:
    if isinstance(failure, grpc.aio.AioRpcError):
        return rpc.failure_reason(failure)
    return getattr(failure, "strerror", None) or str(failure) or "no answer"
