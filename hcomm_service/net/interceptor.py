"""Authenticates incoming gRPC calls, and sends errors back to callers. v1/common.proto describes both."""

import array
import asyncio
import bisect
import functools
import hmac
import inspect
import itertools
import logging
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from typing import Any, NoReturn, TypeVar

import grpc

from hcomm_proto.errors import AuthError, HcommError, error_to_proto
from hcomm_proto.limits import HANDSHAKE_S
from hcomm_proto.net import auth, rpc
from hcomm_service.net.calls import shielded
from hcomm_service.net.strangers import Strangers

_REFLECTION_PREFIX = "/grpc.reflection."
_REFLECTIONS_MAX = 2
_REDEEMED_MAX = 1 << 14

RpcContext = grpc.aio.ServicerContext[Any, Any]
T = TypeVar("T")
Handler = Callable[[Any, Any, RpcContext], Awaitable[T]]
_Status = tuple[grpc.StatusCode, str, tuple[tuple[str, bytes], ...]]


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """Drops the traceback that grpcio logs if a caller hangs up just as its call ends, which is routine here."""
    start = "ExecuteBatchError raised in core by servicer method [/"
    return not record.getMessage().startswith((f"{start}hcomm.", f"{start}grpc.health."))


logging.getLogger("grpc._cython.cygrpc").addFilter(_is_worth_logging)


async def abort(context: RpcContext, error: HcommError) -> NoReturn:
    """Ends a call so that the caller can raise the same error."""
    await context.abort(*_status_of(error))


def _status_of(error: HcommError) -> _Status:
    message = error_to_proto(error)
    return rpc.status_code(error), message.message[:1000], ((rpc.ERROR_KEY, message.SerializeToString()),)


def carrying_errors(handler: Handler[T]) -> Handler[T]:
    """Decorates a gRPC handler, so that an HcommError that it raises is raised again by the caller."""

    @functools.wraps(handler)
    async def handle(self: Any, request: Any, context: RpcContext) -> T:
        try:
            return await handler(self, request, context)
        except HcommError as error:
            await abort(context, error)

    return handle


class Challenges:
    """The single-use challenges that callers sign to prove a secret.

    They are numbered and signed, so issuing one stores nothing. However many an outsider asks for, those of members
    stay valid.
    """

    def __init__(self) -> None:
        self._key = secrets.token_bytes(auth.SECRET_BYTES)
        self._numbers = itertools.count(1)
        # In ascending order. A set of this many numbers would take over 1 MiB.
        self._redeemed = array.array("Q")
        self._expired_through = 0

    def issue(self) -> str:
        return self._text(next(self._numbers))

    def redeem(self, challenge: str) -> bool:
        """Uses up a challenge. Returns False if it was not issued here, or has been used."""
        digits = challenge.partition("-")[0]
        number = int(digits) if digits.isdecimal() and len(digits) < 20 else 0
        index = bisect.bisect_left(self._redeemed, number)
        is_used = number <= self._expired_through or number in self._redeemed[index : index + 1]
        if is_used or not _equal(challenge, self._text(number)):
            return False
        self._redeemed.insert(index, number)
        if len(self._redeemed) > _REDEEMED_MAX:
            self._expired_through = self._redeemed[_REDEEMED_MAX // 2]
            del self._redeemed[: _REDEEMED_MAX // 2 + 1]
        return True

    def _text(self, number: int) -> str:
        return f"{number}-{auth.sign(self._key, str(number).encode())[:16].hex()}"


class AuthInterceptor(grpc.aio.ServerInterceptor):
    """Refuses every call that does not prove its secret, without reading the call's messages.

    Two services are open to all: health, whose checks hand out challenges and which has limits of its own, and
    reflection, which is limited in time and in the number of callers.
    """

    def __init__(self, find_secret: Callable[[str, str], bytes], strangers: Strangers) -> None:
        """`find_secret` takes a method and a scope and returns their secret, or raises if the scope is unknown."""
        self._challenges = Challenges()
        self._find_secret = find_secret
        self._strangers = strangers
        self._reflections = asyncio.Semaphore(_REFLECTIONS_MAX)

    async def intercept_service(
        self, continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]], details: grpc.HandlerCallDetails
    ) -> Any:
        if details.method == rpc.HEALTH_METHOD:
            handler = await continuation(details)
            return handler._replace(stream_unary=self._unproven(self._challenging(handler.stream_unary)))
        if details.method == rpc.HEALTH_WATCH_METHOD:
            handler = await continuation(details)
            return handler._replace(stream_stream=self._unproven(handler.stream_stream))
        if details.method.startswith(_REFLECTION_PREFIX):
            if not (handler := await continuation(details)):
                return self._refusing((grpc.StatusCode.UNIMPLEMENTED, "Method not found!", ()))
            return handler._replace(stream_stream=self._unproven(self._limited(handler.stream_stream)))
        try:
            self._check(details)
        except HcommError as error:
            return self._refusing(_status_of(error))
        handler = await continuation(details)
        kinds = ("unary_unary", "unary_stream", "stream_unary", "stream_stream")
        return handler and handler._replace(
            **{kind: self._proven(serve) for kind in kinds if (serve := getattr(handler, kind))}
        )

    def _challenging(self, check: Callable[[Any, RpcContext], Awaitable[T]]) -> Callable[..., Awaitable[T]]:
        async def check_and_challenge(requests: Any, context: RpcContext) -> T:
            reply = await check(requests, context)
            context.set_trailing_metadata(((auth.CHALLENGE_KEY, self._challenges.issue()),))
            return reply

        return check_and_challenge

    def _unproven(self, serve: Callable[[Any, RpcContext], Awaitable[T]]) -> Callable[..., Awaitable[T]]:
        async def serve_unproven(requests: Any, context: RpcContext) -> T:
            self._strangers.note_unproven_call(context.peer())
            return await serve(requests, context)

        return serve_unproven

    def _refusing(self, status: _Status) -> Any:
        async def refuse(requests: Any, context: RpcContext) -> None:
            _end_with(context, status)

        return grpc.stream_stream_rpc_method_handler(self._unproven(refuse))

    def _proven(self, serve: Callable[[Any, RpcContext], Awaitable[T]]) -> Callable[..., Awaitable[T]]:
        assert inspect.iscoroutinefunction(serve), "a handler writes its replies with `context.write`"

        async def serve_proven(request: Any, context: RpcContext) -> T:
            self._strangers.note_proven_call(context.peer())
            reply: T = await serve(request, context)
            return reply

        return serve_proven

    def _limited(self, reflect: Callable[[Any, RpcContext], AsyncIterator[Any]]) -> Callable[..., Awaitable[None]]:
        async def serve(requests: Any, context: RpcContext) -> None:
            if self._reflections.locked():  # While it waited, gRPC would buffer whatever it sent.
                _end_with(context, (grpc.StatusCode.RESOURCE_EXHAUSTED, "reflection is busy; try again", ()))
                return
            with suppress(TimeoutError):
                async with asyncio.timeout(HANDSHAKE_S), self._reflections:
                    async for reply in reflect(requests, context):
                        await shielded(context.write(reply))

        return serve

    def _check(self, details: grpc.HandlerCallDetails) -> None:
        scope = rpc.metadata_value(details.invocation_metadata, auth.SCOPE_KEY)
        proof = rpc.metadata_value(details.invocation_metadata, auth.PROOF_KEY)
        challenge = proof.partition(".")[0]
        expected = auth.proof(self._find_secret(details.method, scope), challenge, details.method, scope)
        if not _equal(proof, expected) or not self._challenges.redeem(challenge):
            raise AuthError("the secret is missing or wrong; use the same root info, or the same token, everywhere")


def _end_with(context: RpcContext, status: _Status) -> None:
    """Sets how a call will end. `context.abort` would keep the call and its buffers until the next collection."""
    code, details, metadata = status
    context.set_code(code)
    context.set_details(details)
    context.set_trailing_metadata(metadata)


def scope_of(context: RpcContext) -> str:
    """The id of the rendezvous, member or participant that an incoming call is for."""
    return str(rpc.metadata_value(context.invocation_metadata(), auth.SCOPE_KEY))


def _equal(given: str, expected: str) -> bool:
    return hmac.compare_digest(given.encode(), expected.encode())
