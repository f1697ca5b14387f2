"""The two ways a client's messages reach the thread that serves them: the memory socket, and a gRPC stream."""

import asyncio
import concurrent.futures
import socket
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any, Protocol, TypeVar

import grpc
import numpy as np
from google.protobuf.message import Message

from hcomm_proto.dtypes import BYTE, Array
from hcomm_proto.errors import InvalidArgumentError
from hcomm_proto.ipc.packets import PACKET_BYTES_MAX, PacketSocket
from hcomm_proto.v1.daemon_pb2 import Placement
from hcomm_service.frontend.errors import ClientGoneError, unmapped_error
from hcomm_service.net.calls import shielded
from hcomm_service.net.interceptor import RpcContext

M = TypeVar("M", bound=Message)


class Pipe(Protocol):
    """A blocking, two-way channel of messages between a client and the thread that serves it."""

    def receive(self, message_type: type[M]) -> M | None:
        """The client's next message, or None if there will be no more."""

    def send(self, message: Message) -> None: ...

    def find(self, placement: Placement, size_bytes: int) -> Array:
        """The bytes of the client's shared memory at `placement`."""

    def stop_receiving(self) -> None:
        """Makes `receive` return None from now on. Call it on the control loop."""


class MemoryPipe(PacketSocket):
    """A pipe over the memory socket, through which a client on this machine can also share its memory."""

    def find(self, placement: Placement, size_bytes: int) -> Array:
        if not size_bytes:
            return np.empty(0, BYTE)
        array = self.importer.find(placement.region_id, placement.offset_bytes, size_bytes)
        if array is None:
            raise unmapped_error()
        return array


async def first_message(connection: socket.socket, message_type: type[M]) -> M:
    """Reads a memory socket on the control loop, as far as its first message. It drops the regions that come before."""
    loop = asyncio.get_running_loop()
    while (packet := await loop.sock_recv(connection, PACKET_BYTES_MAX)).startswith(b"\0"):
        pass
    return message_type.FromString(packet)


class StreamPipe:
    """A pipe over a gRPC call. The control loop does its reading and writing, while the serving thread waits."""

    def __init__(self, context: RpcContext) -> None:
        self._context = context
        self._loop = asyncio.get_running_loop()
        self._stopped = self._is_closed = False
        self._loss: ClientGoneError | None = None
        self._reading: asyncio.Task[Any] | None = None
        self._writing: asyncio.Task[Any] | None = None

    def receive(self, message_type: type[M]) -> M | None:
        message = self._on_loop(self._read())
        if self._loss:
            raise self._loss
        return message if isinstance(message, message_type) else None

    def send(self, message: Message) -> None:
        self._on_loop(self._write(message))

    def find(self, placement: Placement, size_bytes: int) -> Array:
        raise InvalidArgumentError("placements need the memory socket; over gRPC, send the data")

    def stop_receiving(self) -> None:
        self._stopped = True
        if self._reading:
            self._reading.cancel()

    def close(self) -> None:
        """Call it before the call's handler returns. grpcio leaks every message that is written after that, twice."""
        self._is_closed = True
        self.stop_receiving()

    def abandon(self, loss: ClientGoneError) -> None:
        """Gives up on a client whose call is still open: `send` stops waiting for it, and `receive` raises `loss`."""
        self._loss = loss
        self.stop_receiving()
        if self._writing:
            self._writing.cancel()

    async def _write(self, message: Message) -> None:
        self._writing = asyncio.current_task()
        if not self._loss and not self._is_closed:
            await shielded(self._context.write(message))

    async def _read(self) -> Any:
        self._reading = asyncio.current_task()
        return None if self._stopped else await shielded(self._context.read())

    def _on_loop(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        with suppress(concurrent.futures.CancelledError, grpc.aio.BaseError):  # The client has gone.
            return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()
