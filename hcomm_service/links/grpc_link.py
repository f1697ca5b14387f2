"""The grpc link: each frame is one `Chunk` of a stream, which the control loop reads and writes."""

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol

import grpc
import numpy as np

from hcomm_proto.dtypes import BYTE, Array, DType
from hcomm_service.links.frames import HEADER_BYTES, PAYLOAD_OFFSET
from hcomm_service.links.link import Link, LinkClosedError

QUEUED_FRAMES_MAX = 4  # Each way.
EMPTY_CHUNK = b""  # Accepts the link, and later ends it.
_HEADER_FIELD = bytes([0x0A, HEADER_BYTES])
_HEADER = slice(len(_HEADER_FIELD), len(_HEADER_FIELD) + HEADER_BYTES)


class ChunkStream(Protocol):
    """Either end of `Link.Stream`, without protobuf: that would copy every payload twice more."""

    async def read(self) -> Any: ...

    async def write(self, chunk: bytes, /) -> None: ...


def encode_chunk(header: bytes, payload: Array | None) -> bytes:
    data = b"" if payload is None else payload.view(BYTE).data
    payload_field = bytes([0x12, *(len(data) >> shift & 0x7F | 0x80 for shift in (0, 7, 14, 21)), len(data) >> 28])
    return b"".join((_HEADER_FIELD, header, payload_field, data))


class GrpcLink(Link):
    kind = "grpc"

    def __init__(self, peer: int, backlog: set[Link], wake: Callable[[], None]) -> None:
        """Made on the control loop, which must then run `pump`."""
        super().__init__(peer, backlog)
        self._wake = wake
        self._loop = asyncio.get_running_loop()
        self._outgoing: asyncio.Queue[bytes] = asyncio.Queue()
        self._incoming: deque[bytes] = deque()
        self._has_room = asyncio.Event()
        self._stopped = asyncio.Event()
        # Each is written by one thread only.
        self._queued = self._written = 0
        self._ended = ""
        self._finishing = False

    async def pump(self, stream: ChunkStream, greeting: bytes | None = None) -> None:
        """Moves frames until the link ends."""
        reader = asyncio.create_task(self._read(stream))
        writer = asyncio.create_task(self._write(stream, greeting))
        try:
            await self._stopped.wait()
        finally:
            reader.cancel()
            writer.cancel()
            self._ended = self._ended or "its stream was closed"
            self._wake()

    async def _read(self, stream: ChunkStream) -> None:
        try:
            while isinstance(chunk := await stream.read(), bytes) and len(chunk) >= PAYLOAD_OFFSET:
                self._incoming.append(chunk)
                self._wake()
                while len(self._incoming) >= QUEUED_FRAMES_MAX and not self._finishing:
                    self._has_room.clear()
                    await self._has_room.wait()
        except grpc.aio.AioRpcError as error:
            self._ended = error.details() or ""
        finally:
            self._stopped.set()

    async def _write(self, stream: ChunkStream, greeting: bytes | None) -> None:
        # The reader meets the same end, after the frames that came before it.
        with suppress(grpc.RpcError, grpc.aio.BaseError, asyncio.InvalidStateError):
            if greeting is not None:
                await stream.write(greeting)
            while True:
                await stream.write(await self._outgoing.get())
                self._written += 1
                self._wake()

    def try_send(self, header: bytes, payload: Array | None, mode: int) -> bool:
        if self._ended:
            self.broken = self._ended
            raise LinkClosedError(self.peer, self.broken)
        if self._queued - self._written >= QUEUED_FRAMES_MAX:
            return False
        self._queued += 1
        self._loop.call_soon_threadsafe(self._outgoing.put_nowait, encode_chunk(header, payload))
        # Our caller could otherwise keep the GIL from the loop, and so keep the peer waiting.
        self._backlog.add(self)
        return True

    def flush(self) -> bool:
        if self._written < self._queued and not self._ended:
            return False
        self._backlog.discard(self)
        return True

    def peek(self, expected_payload_bytes: int = 0) -> bytes | None:
        ended = self._ended
        if self._incoming:
            return self._incoming[0][_HEADER]
        if ended:
            raise LinkClosedError(self.peer, ended)
        return None

    def view(self, dtype: DType, size_bytes: int) -> Array:
        if len(self._incoming[0]) != PAYLOAD_OFFSET + size_bytes:
            raise LinkClosedError(self.peer, "it sent a chunk whose length differs from its header")
        return np.frombuffer(self._incoming[0], dtype, offset=PAYLOAD_OFFSET)

    def release(self) -> None:
        self._incoming.popleft()
        if len(self._incoming) >= QUEUED_FRAMES_MAX - 1:
            self._loop.call_soon_threadsafe(self._has_room.set)

    def arm(self, *, reading: bool) -> tuple[int, int]:
        return -1, 0

    def poison(self) -> None:
        self._loop.call_soon_threadsafe(self._stopped.set)

    def finish(self) -> bool:
        # Cancelling a stream discards what the peer has not read, so the peer ends it once it has read this far.
        if not self._finishing:
            self._finishing = True
            self._loop.call_soon_threadsafe(self._outgoing.put_nowait, EMPTY_CHUNK)
            self._loop.call_soon_threadsafe(self._has_room.set)
        return bool(self._ended)

    def close(self) -> None:
        self.poison()
