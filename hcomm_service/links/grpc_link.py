"""The grpc link: each frame is one `Chunk` of a stream, which may be replaced without losing or repeating a frame.

Only Python can read and write the stream. So the engine is given one end of a ring, as for a peer on this host, and a
pump on the control loop moves frames between the other end and the stream.
"""

import asyncio
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol

import grpc

from hcomm_proto.ipc import forks
from hcomm_proto.ipc.cores import CpuShare
from hcomm_proto.ipc.regions import mapped_only
from hcomm_proto.ipc.ring import RingEnd, create_ring
from hcomm_proto.net import rpc
from hcomm_proto.resources import current_shortage, shortage_behind
from hcomm_proto.v1.link_pb2 import Chunk
from hcomm_service.links.chunks import (
    BadChunkError,
    Frame,
    ReceiveWindow,
    SendWindow,
    decode_frame,
    decode_notice,
    encode_frame,
)
from hcomm_service.links.frames import Header
from hcomm_service.links.group import LinkGroup
from hcomm_service.links.link import LinkClosedError, Mode
from hcomm_service.links.shm import ShmLink

STREAM_CLOSED = "its stream was closed"
_STREAM_FAILURES = (grpc.RpcError, grpc.aio.BaseError, asyncio.InvalidStateError)


class ChunkStream(Protocol):
    """Either end of `Link.Stream`, with its chunks as bytes."""

    async def read(self) -> Any: ...

    async def write(self, chunk: bytes, /) -> None: ...


class GrpcLink(ShmLink):
    """The engine's end of a grpc link: a ring in memory, whose other end is a `Pump`."""

    def __init__(self, peer: int, group: LinkGroup) -> None:
        """Made on the control loop. It has no stream until `pump.carry` is called."""
        ours, theirs = map(forks.parent_only, socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        ring = mapped_only(create_ring()).as_array()
        super().__init__(peer, group, RingEnd(ours, ring, is_first=True), kind="grpc")
        self.pump = Pump(self, group, RingEnd(theirs, ring, is_first=False), theirs)

    def finish(self) -> bool:
        return self.pump.finish()

    def has_lost_frames(self) -> bool:
        return self.pump.has_lost_frames

    def cut_reason(self) -> str:
        return "" if self.pump.has_peer_finished else self.cause


class Pump:
    """Copies frames between a `GrpcLink`'s ring and its gRPC stream, in both directions, on the control loop.

    A frame stays in the ring until it has been written to a stream. The engine takes that to mean that it has gone, and
    may then keep the GIL from this loop.
    """

    def __init__(self, link: ShmLink, group: LinkGroup, end: RingEnd, connection: socket.socket) -> None:
        self.peer = link.peer
        # It takes no new stream. Frames that have come can still be read.
        self.is_closed = False
        self.has_peer_finished = False
        # Why the last stream failed.
        self.failure = STREAM_CLOSED
        self.was_silent = False
        self.report_shortage: Callable[[str], None] = lambda shortage: None
        self._engine_end: ShmLink | None = link
        self._group = LinkGroup(
            group.epoch, group.lane_id, 2, group.frame_bytes_max, share=CpuShare(1, False), dial=None
        )
        self._link = ShmLink(0, self._group, end, kind="grpc")
        self._group.add(self._link)
        self._connection = connection
        self._outgoing, self._incoming = SendWindow(group.window_bytes), ReceiveWindow(group.window_bytes)
        self._released_count = 0
        self._is_finishing = self._has_taken_last = self._has_left_frames = False
        self._stream: ChunkStream | None = None
        self._stream_tasks: tuple[asyncio.Future[None], ...] = ()
        self._changed = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(connection, self._on_wake_up)
        self._link.ask_for_wake_up()

    @property
    def needs_stream(self) -> bool:
        return not self._stream_tasks and not self.is_closed

    @property
    def has_lost_frames(self) -> bool:
        """A peer that has finished needs none, and so has lost none."""
        is_short = self._has_left_frames or self._outgoing.delivered_count < self._outgoing.added_count
        return is_short and not self.has_peer_finished

    def position(self) -> Chunk:
        """How far this end has come. Only a stream changes `received_count`."""
        return Chunk(
            consumed_count=self._incoming.consumed_count,
            received_count=self._incoming.received_count,
            is_closed=self.is_closed,
        )

    def can_resume(self, received_count: int, consumed_count: int = 0) -> bool:
        """Whether the peer can have received just that many frames, and consumed that many of them."""
        return consumed_count <= received_count and self._outgoing.can_rewind(received_count)

    async def carry(self, stream: ChunkStream, received_count: int, serial: int = 0, consumed_count: int = 0) -> None:
        """Uses `stream` in place of any other, until it fails or is not needed. `can_resume` must hold.

        `serial` goes in the first chunk. The caller must then end the call, since a read or write may still be waiting.
        `consumed_count` is from the peer's first chunk, if the caller has read that. The last stream may have lost the
        acknowledgements of a full window, and the peer sends none again.
        """
        self._detach()
        self._outgoing.rewind(received_count)
        self._outgoing.acknowledge(consumed_count)
        self._stream, self.failure, self.was_silent = stream, STREAM_CLOSED, False
        # grpcio leaks a frame whose read or write is cancelled. So each goes on, and then sees that its stream is old.
        tasks = self._stream_tasks = asyncio.shield(self._read(stream)), asyncio.shield(self._write(stream, serial))
        try:
            self._advance()
            await asyncio.wait(tasks[:1])
        finally:
            if self._stream_tasks is tasks:
                self._detach()

    def hear_closed(self, notice: Chunk) -> None:
        """Acts on a notice that the peer takes no more frames."""
        with suppress(BadChunkError):
            self._outgoing.acknowledge(0, notice.received_count)
        self.give_up(STREAM_CLOSED)

    def give_up(self, reason: str) -> None:
        """Closes the link, and drops its stream."""
        self._detach()
        self._close(reason)
        self._advance()

    def stop(self, reason: str = STREAM_CLOSED) -> None:
        """Frees everything, with the frames that the engine has yet to be given."""
        if self._engine_end:
            self._close(reason)
            self._free_ring()
        self._detach()

    def finish(self) -> bool:
        """From any thread. Ending a stream discards what the peer has not read, so we wait for it to say so."""
        if not self._is_finishing:
            self._is_finishing = True
            self._loop.call_soon_threadsafe(self._advance)
        return self.is_closed

    def _detach(self) -> None:
        tasks, self._stream_tasks, self._stream = self._stream_tasks, (), None
        for task in tasks:
            task.cancel()
        self._changed.set()  # So that the old stream's writer wakes, and ends.

    def _close(self, reason: str) -> None:
        if self.is_closed or not self._engine_end:
            return
        self._engine_end.cause = self._engine_end.cause or reason
        with suppress(LinkClosedError):
            self._release(self._outgoing.delivered_count)  # The peer may have it before the write's end is seen.
            if self._released_count == self._outgoing.added_count:
                self._has_left_frames = self._link.try_peek() is not None
        self._outgoing.clear()
        self.is_closed = True
        self._changed.set()

    def _free_ring(self) -> None:
        self._loop.remove_reader(self._connection)
        self._group.close()
        while self._incoming.frames:
            self._incoming.consume()
        self._engine_end = None  # It refers to us, and its memory should not have to wait for the collector.

    # The ring's side.

    def _on_wake_up(self) -> None:
        if self._link.read_socket():
            self._advance()
        else:
            self.stop()

    def _advance(self) -> None:
        """Moves what can be moved through the ring, and asks to be woken when there is more."""
        if not self._engine_end:
            return
        try:
            self._move_frames()
            self._link.ask_for_wake_up()
            while self._move_frames():  # That may have read the socket, and so taken the wake-up.
                self._link.ask_for_wake_up()
        except (LinkClosedError, MemoryError) as error:
            # Stopping frees descriptors, after which the shortage could not be found.
            if shortage := shortage_behind(error) or current_shortage():
                self.report_shortage(shortage)
            self.stop(str(error) or STREAM_CLOSED)
        else:
            if self.is_closed and not self._incoming.frames:
                self._free_ring()

    def _move_frames(self) -> bool:
        """Returns whether any frame has moved."""
        incoming, outgoing, is_finishing = self._incoming, self._outgoing, self._is_finishing
        count = incoming.consumed_count + outgoing.added_count
        while incoming.frames and (self._link.try_send(*incoming.frames[0], Mode.CAPTURE) or is_finishing):
            incoming.consume()
        if not self.is_closed and self._released_count == outgoing.added_count:
            if self._link.try_peek() is None:
                self._has_taken_last = is_finishing
            elif outgoing.has_room and (chunk := self._link.try_view(self._encode)):
                if self._link.is_withdrawn():
                    raise LinkClosedError(self.peer, "this rank withdrew its data")
                outgoing.add(chunk)
        if outgoing.written_count < outgoing.added_count or incoming.is_acknowledgement_due or self._has_taken_last:
            self._changed.set()
        return count != incoming.consumed_count + outgoing.added_count

    def _encode(self, header: bytes, payload: memoryview) -> bytes:
        return encode_frame(header, payload, self._incoming.acknowledge())

    def _release(self, gone_count: int) -> None:
        """Gives the newest frame's cell back to the engine, if it is among the first `gone_count`."""
        if self._released_count < gone_count == self._outgoing.added_count:
            self._released_count = gone_count
            self._link.try_release()

    # The stream's side.

    async def _read(self, stream: ChunkStream) -> None:
        try:
            while stream is self._stream:
                chunk = await stream.read()
                if stream is not self._stream or not isinstance(chunk, bytes):
                    return
                self._take_in(chunk)
                self._advance()
        except grpc.aio.AioRpcError as error:
            if stream is self._stream:
                self.failure = rpc.failure_reason(error)
                self.was_silent = rpc.classify(error) is rpc.TransportFailure.SILENCE
        except _STREAM_FAILURES:
            pass
        except BadChunkError as error:
            self.give_up(str(error))

    def _take_in(self, chunk: bytes) -> None:
        if decoded := decode_frame(chunk):
            frame, consumed_count = decoded
            if not self.is_closed:
                self._check(frame)
                self._outgoing.acknowledge(consumed_count)
                self._incoming.add(frame)
        elif (notice := decode_notice(chunk)).is_closed:
            self.hear_closed(notice)
        elif not self.is_closed:
            self._outgoing.acknowledge(notice.consumed_count, notice.received_count)
            if notice.is_last:
                self.has_peer_finished = True
                self._close(STREAM_CLOSED)

    def _check(self, frame: Frame) -> None:
        """Checks what a ring cannot carry, and so the engine could not check."""
        header, group = Header.parse(frame[0]), self._group
        is_foreign = (header.epoch, header.lane_id) != (group.epoch, group.lane_id)
        if is_foreign or header.payload_bytes > group.frame_bytes_max:
            raise BadChunkError("it sent a frame that does not belong on this link")
        if header.payload_bytes != len(frame[1]):
            raise BadChunkError("it sent a chunk whose length differs from its header")

    async def _write(self, stream: ChunkStream, serial: int) -> None:
        outgoing, has_written_last = self._outgoing, False
        # The reader meets the same end, after the frames that came before it.
        with suppress(*_STREAM_FAILURES):
            if stream is self._stream:
                await stream.write(self._notice(serial=serial))  # The last stream may have lost an acknowledgement.
            while stream is self._stream and not self.is_closed:
                if self._released_count < outgoing.written_count == outgoing.added_count:
                    with suppress(LinkClosedError):  # The engine has hung up, which its socket will show.
                        self._release(outgoing.written_count)
                    self._advance()
                elif chunk := outgoing.take_unwritten():
                    await stream.write(chunk)
                    del chunk
                elif self._has_taken_last and not has_written_last:
                    has_written_last = True
                    await stream.write(self._notice(is_last=True))
                elif self._incoming.is_acknowledgement_due:
                    await stream.write(self._notice())
                else:
                    self._changed.clear()
                    await self._changed.wait()
            if stream is self._stream:
                await stream.write(self._notice())

    def _notice(self, *, serial: int = 0, is_last: bool = False) -> bytes:
        self._incoming.acknowledge()
        notice = self.position()
        notice.serial, notice.is_last = serial, is_last
        return notice.SerializeToString()
