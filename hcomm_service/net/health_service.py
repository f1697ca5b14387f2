"""gRPC's health service, grpc.health.v1.Health, for callers that need not have proved anything.

grpcio's own servicer reads any number of requests at once, and keeps any number of watches for ever.
"""

import asyncio
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from hcomm_service.net.calls import shielded
from hcomm_service.tasks import Tasks

SERVICE_NAME = "grpc.health.v1.Health"
# gRPC takes in the whole of a message that is being read, so few are read at once, and few calls wait for their turn.
READS_MAX = 2
UNREAD_CALLS_MAX = 64
READ_S = 1.0
WATCHES_MAX = 16

_Context = grpc.aio.ServicerContext[Any, Any]


class HealthService:
    """Reports on one server. The empty name stands for the whole of it."""

    def __init__(
        self, names: Iterable[str], lasting: Callable[[str], AbstractContextManager[object]] = nullcontext
    ) -> None:
        """`names` are the server's other services. `lasting(peer)` is entered while a watch waits for a change."""
        self.names = {"", SERVICE_NAME, *names}
        self._lasting = lasting
        self._status: int = HealthCheckResponse.SERVING
        self._turns = asyncio.Semaphore(READS_MAX)
        self._reads = Tasks()
        self._unread_count = 0
        self._watches: list[asyncio.Event] = []  # Oldest first. Setting one ends its watch.

    def add_to(self, server: grpc.aio.Server) -> None:
        # With a stream of requests, gRPC leaves the reading to the handler.
        handlers: dict[str, Any] = {
            "Check": grpc.stream_unary_rpc_method_handler(self._check),
            "Watch": grpc.stream_stream_rpc_method_handler(self._watch),
        }
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE_NAME, handlers)])

    def report_stopping(self) -> None:
        """Makes every service NOT_SERVING, and ends the watches once they have said so."""
        self._status = HealthCheckResponse.NOT_SERVING
        for ending in self._watches:
            ending.set()

    async def _check(self, requests: Any, context: _Context) -> bytes:
        # Members come here for their challenges, and strangers must not be able to make them fail. So a check whose
        # request cannot be read in time is taken to be about the whole server.
        if await self._asks_for_known_name(context) is False:
            context.set_code(grpc.StatusCode.NOT_FOUND)
            context.set_details("this server has no service of that name; leave it empty to ask about the server")
        return _reply(self._status)

    async def _watch(self, requests: Any, context: _Context) -> None:
        if (is_known := await self._asks_for_known_name(context)) is None:
            _turn_away(context, "the request could not be read in time; try again")
            return
        reported = self._status
        await shielded(context.write(_reply(reported if is_known else HealthCheckResponse.SERVICE_UNKNOWN)))
        if self._status == HealthCheckResponse.SERVING:
            with self._lasting(context.peer()):
                await self._wait_among_watches()
        if self._status == HealthCheckResponse.SERVING:
            _turn_away(context, f"this server keeps only its newest {WATCHES_MAX} watches; try again")
        elif is_known and reported != self._status:
            await shielded(context.write(_reply(self._status)))

    async def _wait_among_watches(self) -> None:
        """The oldest makes way for a new one, or callers that have vanished would keep their places for ever."""
        self._watches.append(ending := asyncio.Event())
        for older in self._watches[:-WATCHES_MAX]:
            older.set()
        try:
            await ending.wait()
        finally:
            self._watches.remove(ending)

    async def _asks_for_known_name(self, context: _Context) -> bool | None:
        """Reads a call's request. Returns None if that cannot be done within the limits."""
        if self._unread_count == UNREAD_CALLS_MAX:
            return None
        self._unread_count += 1
        try:
            async with asyncio.timeout(READ_S):
                await self._turns.acquire()
                # gRPC would go on with a read that was cancelled, so this one keeps its turn until it really ends.
                return await asyncio.shield(self._reads.spawn(self._read(context)))
        except TimeoutError:
            return None
        finally:
            self._unread_count -= 1

    async def _read(self, context: _Context) -> bool | None:
        try:
            return HealthCheckRequest.FromString(await context.read() or b"").service in self.names
        except DecodeError:
            return False
        except (grpc.aio.BaseError, asyncio.InvalidStateError):  # The call has ended, or the server has.
            return None
        finally:
            self._turns.release()


def _reply(status: int) -> bytes:
    return HealthCheckResponse(status=status).SerializeToString()


def _turn_away(context: _Context, reason: str) -> None:
    context.set_code(grpc.StatusCode.UNAVAILABLE)
    context.set_details(reason)
