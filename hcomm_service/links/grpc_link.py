"""The grpc link: each frame is one `Chunk` of a stream.

Only Python can read and write the stream. So the engine is given one end of a ring, as for a peer on this host, and a
pump on the control loop moves frames between the other end and the stream.
"""

import asyncio
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, Protocol, TypeVar

import grpc

from hcomm_proto.ipc import forks
from hcomm_proto.ipc.cores import CpuShare
from hcomm_proto.ipc.regions import mapped_only
from hcomm_proto.ipc.ring import RingEnd, create_ring
from hcomm_service.links.frames import HEADER_BYTES, Header
from hcomm_service.links.group import LinkGroup
from hcomm_service.links.link import LinkClosedError, Mode
from hcomm_service.links.shm import ShmLink

T = TypeVar("T")

# Accepts the link, and later ends it. To show that it has read all, the acceptor then ends the call, and the dialler
# sends one back: if it just hung up, that would look like a cut.
EMPTY_CHUNK = b""
_HEADER_FIELD = bytes([0x0A, HEADER_BYTES])
_HEADER = slice(len(_HEADER_FIELD), len(_HEADER_FIELD) + HEADER_BYTES)
_PAYLOAD_OFFSET = _HEADER.stop + 6


class ChunkStream(Protocol):
    """Either end of `Link.Stream`, without protobuf: that would copy every payload twice more."""

    async def read(self) -> Any: ...

    async def write(self, chunk: bytes, /) -> None: ...


def encode_chunk(header: bytes, payload: bytes | memoryview) -> bytes:
    size_bytes = len(payload)
    payload_field = bytes([0x12, *(size_bytes >> shift & 0x7F | 0x80 for shift in (0, 7, 14, 21)), size_bytes >> 28])
    return b"".join((_HEADER_FIELD, header, payload_field, payload))


class GrpcLink(ShmLink):
    """The engine's end of a grpc link: a ring in memory, whose other end is a `Pump`."""

    def __init__(self, peer: int, group: LinkGroup) -> None:
        """Made on the control loop, which must then run `pump.run`."""
        ours, theirs = map(forks.parent_only, socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        ring = mapped_only(create_ring()).as_array()
        super().__init__(peer, group, RingEnd(ours, ring, is_first=True), kind="grpc")
        self.pump = Pump(self, group, RingEnd(theirs, ring, is_first=False), theirs)

    def finish(self) -> bool:
        return self.pump.finish()

    def has_lost_frames(self) -> bool:
        return self.pump.has_lost_frames

    def cut_reason(self) -> str:
        return "" if self.pump.is_end_agreed else self.cause


class Pump:
    """Copies frames between a `GrpcLink`'s ring and its gRPC stream, in both directions, on the control loop."""

    def __init__(self, link: ShmLink, group: LinkGroup, end: RingEnd, connection: socket.socket) -> None:
        self._engine_end = link
        self._group = LinkGroup(
            group.epoch, group.lane_id, 2, group.frame_bytes_max, share=CpuShare(1, False), dial=None
        )
        self._link = ShmLink(0, self._group, end, kind="grpc")
        self._group.add(self._link)
        self._connection = connection
        self._loop = asyncio.get_running_loop()
        self._changed = asyncio.Event()
        self._stopped = asyncio.Event()
        self._is_finishing = self._has_ended = self._is_writing = self._has_written = self._has_sent_end = False
        self.is_end_agreed = False

    @property
    def has_lost_frames(self) -> bool:
        """A stream acknowledges nothing but its end, so after a cut any frame may be missing."""
        return self._has_written and not self.is_end_agreed

    async def run(self, stream: ChunkStream, greeting: bytes | None = None) -> None:
        """Moves frames until the link ends."""
        self._loop.add_reader(self._connection, self._notice)
        reading = self._read(stream, is_dialler=greeting is None)
        tasks = asyncio.create_task(reading), asyncio.create_task(self._write(stream, greeting))
        try:
            await self._stopped.wait()
        finally:
            for task in tasks:
                task.cancel()
            self._loop.remove_reader(self._connection)
            self._engine_end.cause = self._engine_end.cause or "its stream was closed"
            if self._is_writing and self.is_end_agreed:  # The peer may have read it before the write's end is seen.
                self._link.try_release()
            self._has_ended = True
            self._group.close()
            del self._engine_end  # It refers to us, and its memory should not have to wait for the collector.

    def finish(self) -> bool:
        """From any thread. Cancelling a stream discards what the peer has not read, so we ask the peer to end it."""
        if not self._is_finishing:
            self._is_finishing = True
            self._loop.call_soon_threadsafe(self._changed.set)
        return self._has_ended

    def _notice(self) -> None:
        if not self._link.read_socket():
            self._stopped.set()
        self._changed.set()

    async def _until(self, attempt: Callable[[], T | None]) -> T | None:
        """The result of `attempt`, or None if it has none and the link is finishing."""
        while not (result := attempt()):
            self._link.ask_for_wake_up()
            if (result := attempt()) or self._is_finishing:
                break
            self._changed.clear()
            await self._changed.wait()
        self._changed.set()  # The attempt may have read the socket, and so taken the other task's wake-up.
        return result or None

    async def _read(self, stream: ChunkStream, *, is_dialler: bool) -> None:
        try:
            while isinstance(chunk := await stream.read(), bytes) and len(chunk) >= _PAYLOAD_OFFSET:
                header, payload = chunk[_HEADER], memoryview(chunk)[_PAYLOAD_OFFSET:]
                if complaint := self._fault_in(Header.parse(header), len(payload)):
                    self._engine_end.cause = complaint
                    return
                await self._until(partial(self._link.try_send, header, payload, Mode.CAPTURE))
            self.is_end_agreed = chunk == EMPTY_CHUNK or (is_dialler and self._has_sent_end and chunk is grpc.aio.EOF)
            if is_dialler and chunk == EMPTY_CHUNK:
                self.finish()
                await stream.read()
        except grpc.aio.AioRpcError as error:
            self._engine_end.cause = error.details() or ""
        except LinkClosedError:
            pass
        finally:
            self._stopped.set()

    def _fault_in(self, header: Header, payload_bytes: int) -> str:
        """What a ring cannot carry, and so the engine could not check."""
        group = self._group
        if (header.epoch, header.lane_id) != (
            group.epoch,
            group.lane_id,
        ) or header.payload_bytes > group.frame_bytes_max:
            return "it sent a frame that does not belong on this link"
        return "it sent a chunk whose length differs from its header" if header.payload_bytes != payload_bytes else ""

    async def _write(self, stream: ChunkStream, greeting: bytes | None) -> None:
        # The reader meets the same end, after the frames that came before it.
        with suppress(grpc.RpcError, grpc.aio.BaseError, asyncio.InvalidStateError, LinkClosedError):
            if greeting is not None:
                await stream.write(greeting)
            while chunk := await self._until(partial(self._link.try_view, encode_chunk)):
                self._is_writing = self._has_written = True
                await stream.write(chunk)
                self._is_writing = False
                self._link.try_release()  # Only now, since the engine takes this to mean that the frame has gone.
            self._has_sent_end = True
            await stream.write(EMPTY_CHUNK)
