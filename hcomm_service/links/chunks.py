"""The messages of a grpc link, and the counts that let it go on over a new stream. v1/link.proto describes both."""

import collections
import struct

from google.protobuf.message import DecodeError

from hcomm_proto.v1.link_pb2 import Chunk
from hcomm_service.links.frames import HEADER_BYTES

# What comes before a frame's payload. Frames are encoded by hand, since protobuf would copy each payload twice more.
_PREFIX = struct.Struct(f"<2s{HEADER_BYTES}sBQB5s")
_HEADER_KEY, _CONSUMED_KEY, _PAYLOAD_KEY = bytes([0x0A, HEADER_BYTES]), 0x11, 0x1A
# Roughly what Python needs to keep a frame, beside its payload.
_OVERHEAD_BYTES = 512

Frame = tuple[bytes, memoryview]  # A header and a payload.


class BadChunkError(Exception):
    """The peer has sent what no hcomm would."""


def encode_frame(header: bytes, payload: bytes | memoryview, consumed_count: int = 0) -> bytes:
    size_bytes = len(payload)
    varint = bytes([*(size_bytes >> shift & 0x7F | 0x80 for shift in (0, 7, 14, 21)), size_bytes >> 28])
    return b"".join((_PREFIX.pack(_HEADER_KEY, header, _CONSUMED_KEY, consumed_count, _PAYLOAD_KEY, varint), payload))


def decode_frame(chunk: bytes) -> tuple[Frame, int] | None:
    """The frame in a chunk, and its sender's `consumed_count`. None if it has no frame."""
    if len(chunk) < _PREFIX.size or not chunk.startswith(_HEADER_KEY):
        return None
    _, header, _, consumed_count, _, _ = _PREFIX.unpack_from(chunk)
    return (header, memoryview(chunk)[_PREFIX.size :]), consumed_count


def decode_notice(chunk: bytes) -> Chunk:
    try:
        notice = Chunk.FromString(chunk)
    except DecodeError:
        raise BadChunkError("it sent a chunk that cannot be parsed") from None
    if notice.header or notice.payload:
        raise BadChunkError("it sent a frame whose fields are out of place")
    return notice


class SendWindow:
    """The frames that the peer has yet to consume. They are kept, since a new stream may have to send them again."""

    def __init__(self, window_bytes: int) -> None:
        self.added_count = 0
        # How many the peer is known to have, and how many the current stream has been given.
        self.delivered_count = self.written_count = 0
        self._window_bytes = window_bytes
        self._kept_bytes = 0
        self._chunks: collections.deque[bytes] = collections.deque()

    @property
    def has_room(self) -> bool:
        return self._kept_bytes < self._window_bytes

    def add(self, chunk: bytes) -> None:
        self._chunks.append(chunk)
        self._kept_bytes += len(chunk) - _PREFIX.size + _OVERHEAD_BYTES
        self.added_count += 1

    def take_unwritten(self) -> bytes | None:
        """The next chunk for the current stream."""
        if self.written_count == self.added_count:
            return None
        self.written_count += 1
        return self._chunks[self.written_count - 1 - self.added_count]

    def acknowledge(self, consumed_count: int, received_count: int = 0) -> None:
        """Takes in the peer's counts. A frame that is sent again carries an old one, which changes nothing."""
        if consumed_count > self.written_count or received_count > self.added_count:
            raise BadChunkError("it acknowledged a frame that was never sent")
        self.delivered_count = max(self.delivered_count, consumed_count, received_count)
        while self.added_count - len(self._chunks) < consumed_count:
            self._kept_bytes -= len(self._chunks.popleft()) - _PREFIX.size + _OVERHEAD_BYTES

    def can_rewind(self, received_count: int) -> bool:
        return self.delivered_count <= received_count <= self.added_count

    def rewind(self, received_count: int) -> None:
        """Starts a new stream after the frames that the peer has. `can_rewind` must hold."""
        self.delivered_count = self.written_count = received_count

    def clear(self) -> None:
        self._chunks.clear()
        self.written_count = self.added_count


class ReceiveWindow:
    """The frames that have come, and that the engine has no room for yet.

    It holds all that the peer's `SendWindow` may send. So the stream is always read, and an acknowledgement is never
    stuck behind a frame.
    """

    def __init__(self, window_bytes: int) -> None:
        self.frames: collections.deque[Frame] = collections.deque()
        self.consumed_count = 0
        self._window_bytes = window_bytes
        self._kept_bytes = self._unacknowledged_bytes = 0

    @property
    def received_count(self) -> int:
        return self.consumed_count + len(self.frames)

    @property
    def is_acknowledgement_due(self) -> bool:
        return self._unacknowledged_bytes >= self._window_bytes // 4

    def add(self, frame: Frame) -> None:
        if self._kept_bytes >= self._window_bytes:
            raise BadChunkError("it sent more than its window")
        self.frames.append(frame)
        self._kept_bytes += len(frame[1]) + _OVERHEAD_BYTES

    def consume(self) -> None:
        """Drops the oldest frame."""
        cost_bytes = len(self.frames.popleft()[1]) + _OVERHEAD_BYTES
        self._kept_bytes -= cost_bytes
        self._unacknowledged_bytes += cost_bytes
        self.consumed_count += 1

    def acknowledge(self) -> int:
        """Returns `consumed_count`, for a chunk that is about to be sent."""
        self._unacknowledged_bytes = 0
        return self.consumed_count
