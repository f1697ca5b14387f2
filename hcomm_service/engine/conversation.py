"""Sends and receives between this rank and one other, as frames.

A small message is sent at once, within a credit that the receiver renews. Any other is offered, and its data follows
when a receive has accepted it. Either way its first frame holds its place in line, so messages with one tag keep order.
"""

import hashlib
import itertools
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from hcomm_proto.call import SIGNATURE_BYTES
from hcomm_proto.dtypes import BYTE, Array
from hcomm_proto.errors import PeerLostError
from hcomm_proto.limits import EAGER_BYTES_MAX, PIECE_BYTES
from hcomm_proto.parts import Transfer, match_key, read_part, write_part
from hcomm_service.engine.context import Context
from hcomm_service.links.frames import HEADER, PURPOSE_SHIFT, TRANSFER_LANE_ID, Header, Kind
from hcomm_service.links.link import Link, LinkClosedError, Mode

CREDIT_BYTES = 1 << 20
MESSAGE_OVERHEAD_BYTES = 256  # Counted against the credit, so that empty messages are bounded too.
_FRAMES_PER_TURN = 16


@lru_cache(maxsize=256)
def dtype_signature(name: str) -> bytes:
    """The name itself where it fits, so that a mismatch can show it."""
    text = name.encode()
    if len(text) > SIGNATURE_BYTES:
        text = text[:5] + b"..." + hashlib.blake2b(text, digest_size=4).hexdigest().encode()
    return text.ljust(SIGNATURE_BYTES)


class Arrival(NamedTuple):
    """A message that has no receive yet. An offer has no data."""

    peer: int
    header: Header
    data: Array | None

    @property
    def key(self) -> int:
        return match_key(self.header.kind >> PURPOSE_SHIFT, self.header.tag)


@dataclass(slots=True)
class _Flow:
    """An accepted message."""

    number: int
    transfer: Transfer
    moved_bytes: int = 0


class Conversation:
    def __init__(
        self,
        peer: int,
        context: Context,
        arrive: Callable[[Arrival], None],
        settle: Callable[[Transfer, int | Exception], None],
    ) -> None:
        """`arrive` gets each message, whose data lasts only until it returns. `settle` gets each outcome."""
        self.peer = peer
        self.link: Link | None = None
        self.peer_is_leaving = False
        # Why the link ended, once every frame has been read.
        self.ended = ""
        self._epoch = context.epoch
        self._peer_name = context.name_rank(peer)
        self._arrive = arrive
        self._settle = settle
        self._credit_bytes = CREDIT_BYTES
        self._owed_bytes = 0
        self._numbers = itertools.count()
        self._eager = np.empty(PIECE_BYTES, BYTE)
        self._unlinked: list[Transfer] = []
        self._frames: deque[tuple[bytes, Array | None, Mode]] = deque()
        self._offered: dict[int, Transfer] = {}
        self._outflows: deque[_Flow] = deque()
        self._flushing: list[Transfer] = []
        self._inflows: dict[int, _Flow] = {}

    @property
    def has_frames_to_send(self) -> bool:
        return bool(self._frames) and not self.ended and not (self.link and self.link.is_broken)

    def unfinished(self) -> list[Transfer]:
        flows = [*self._outflows, *self._inflows.values()]
        return [*self._unlinked, *self._offered.values(), *self._flushing, *(flow.transfer for flow in flows)]

    def send(self, transfer: Transfer) -> None:
        if not self.link or self.link.is_broken or self.ended:
            self._unlinked.append(transfer)
            return
        size_bytes, signature = transfer.size_bytes, dtype_signature(transfer.dtype)
        purpose = transfer.purpose << PURPOSE_SHIFT
        if size_bytes > EAGER_BYTES_MAX or size_bytes + MESSAGE_OVERHEAD_BYTES > self._credit_bytes:
            number = next(self._numbers)
            self._offered[number] = transfer
            self._queue(Kind.OFFER | purpose, number, size_bytes, signature, transfer.tag)
            return
        self._credit_bytes -= size_bytes + MESSAGE_OVERHEAD_BYTES
        header = HEADER.pack(
            self._epoch, TRANSFER_LANE_ID, 0, signature, size_bytes, transfer.tag, size_bytes, Kind.EAGER | purpose
        )
        payload = _piece(transfer, 0, size_bytes)
        try:
            if self._frames or not self.link.try_send(header, payload, Mode.CAPTURE):
                self._frames.append((header, payload.copy(), Mode.CAPTURE))
        except LinkClosedError:
            self._unlinked.append(transfer)
        else:
            self._settle(transfer, self.peer)

    def receive(self, transfer: Transfer, arrival: Arrival) -> None:
        """The two match."""
        if arrival.data is None:
            self._inflows[arrival.header.sequence] = _Flow(arrival.header.sequence, transfer)
            self._queue(Kind.ACCEPT, arrival.header.sequence)
            return
        write_part(transfer.part, 0, arrival.data)
        self._settle(transfer, self.peer)
        self._owed_bytes += len(arrival.data) + MESSAGE_OVERHEAD_BYTES
        if self._owed_bytes >= CREDIT_BYTES // 4:
            self._queue(Kind.CREDIT, whole_bytes=self._owed_bytes)
            self._owed_bytes = 0

    def decline(self, arrival: Arrival) -> None:
        if arrival.data is None:
            self._queue(Kind.DECLINE, arrival.header.sequence)

    def say_leaving(self) -> None:
        self._queue(Kind.LEAVING)

    def start(self, link: Link) -> None:
        self.link = link
        waiting, self._unlinked = self._unlinked, []
        said, self._frames = self._frames, deque()
        for transfer in waiting:
            self.send(transfer)
        self._frames += said

    def abandon(self, error: Exception) -> None:
        """The peer has left, and nothing more will come."""
        for transfer in self.unfinished():
            self._settle(transfer, error)
        for collection in (self._unlinked, self._offered, self._outflows, self._flushing, self._inflows):
            collection.clear()

    def advance(self, link: Link) -> bool:
        """Does what can be done without waiting, and says whether that was anything."""
        progressed = False
        try:
            for _ in range(_FRAMES_PER_TURN):
                if not ((header := link.try_peek()) and self._take(link, Header.parse(header))):
                    break
                progressed = True
        except LinkClosedError as error:
            self.ended = str(error)
            progressed = True
        if self._frames or self._outflows or self._flushing:
            with suppress(LinkClosedError):  # What the peer sent before it went can still be read.
                progressed |= self._give(link)
        return progressed

    def _queue(self, kind: int, number: int = 0, whole_bytes: int = 0, signature: bytes = b"", tag: int = 0) -> None:
        header = HEADER.pack(self._epoch, TRANSFER_LANE_ID, number, signature, whole_bytes, tag, 0, kind)
        self._frames.append((header, None, Mode.CAPTURE))

    def _give(self, link: Link) -> bool:
        progressed = False
        for _ in range(_FRAMES_PER_TURN):
            if not self._frames and self._outflows:
                self._queue_piece(self._outflows[0])
            if not self._frames or not link.try_send(*self._frames[0]):
                break
            self._frames.popleft()
            progressed = True
        if self._flushing and not self._frames and link.try_flush() and not link.is_broken:
            for transfer in self._flushing:
                self._settle(transfer, self.peer)
            self._flushing.clear()
            progressed = True
        return progressed

    def _queue_piece(self, flow: _Flow) -> None:
        payload = _piece(flow.transfer, flow.moved_bytes, min(PIECE_BYTES, flow.transfer.size_bytes - flow.moved_bytes))
        flow.moved_bytes += len(payload)
        header = HEADER.pack(self._epoch, TRANSFER_LANE_ID, flow.number, b"", 0, 0, len(payload), Kind.DATA)
        self._frames.append(
            (header, payload, Mode.LEND if isinstance(flow.transfer.part, np.ndarray) else Mode.CAPTURE)
        )
        if flow.moved_bytes == flow.transfer.size_bytes:
            self._flushing.append(self._outflows.popleft().transfer)

    def _take(self, link: Link, header: Header) -> bool:
        """Acts on a frame, unless its payload has yet to come."""
        kind = header.kind % (1 << PURPOSE_SHIFT)
        if header.epoch != self._epoch or header.lane_id != TRANSFER_LANE_ID or header.payload_bytes > PIECE_BYTES:
            raise LinkClosedError(self.peer, "it sent a frame that does not belong on this link")
        if header.kind != Kind.DATA and header.payload_bytes != header.whole_bytes * (kind == Kind.EAGER):
            raise LinkClosedError(self.peer, "it sent a frame whose lengths disagree")
        if header.kind == Kind.DATA and header.sequence in self._inflows:
            return self._take_piece(link, self._inflows[header.sequence], header.payload_bytes)
        if kind == Kind.EAGER:
            if not link.try_read_into(data := self._eager[: header.payload_bytes]):
                return False
            self._arrive(Arrival(self.peer, header, data))
            return True
        if kind == Kind.OFFER:
            self._arrive(Arrival(self.peer, header, None))
        elif header.kind == Kind.ACCEPT and header.sequence in self._offered:
            self._outflows.append(_Flow(header.sequence, self._offered.pop(header.sequence)))
        elif header.kind == Kind.DECLINE and header.sequence in self._offered:
            transfer = self._offered.pop(header.sequence)
            self._settle(transfer, PeerLostError(f"{self._peer_name} left with no receive for {transfer}", [self.peer]))
        elif header.kind == Kind.CREDIT:
            self._credit_bytes += header.whole_bytes
        elif header.kind == Kind.LEAVING:
            self.peer_is_leaving = True
        else:
            raise LinkClosedError(self.peer, "it sent a frame that belongs to no message")
        link.try_release()
        return True

    def _take_piece(self, link: Link, flow: _Flow, size_bytes: int) -> bool:
        part, stop = flow.transfer.part, flow.moved_bytes + size_bytes
        if stop > flow.transfer.size_bytes:
            raise LinkClosedError(self.peer, "it sent more than it offered")
        if isinstance(part, np.ndarray):
            if not link.try_read_into(part[flow.moved_bytes : stop]):
                return False
        elif not link.try_read_into(data := self._eager[:size_bytes]):
            return False
        else:
            part.write(flow.moved_bytes, data)
        flow.moved_bytes = stop
        if stop == flow.transfer.size_bytes:
            self._settle(self._inflows.pop(flow.number).transfer, self.peer)
        return True


def _piece(transfer: Transfer, offset_bytes: int, size_bytes: int) -> Array:
    if isinstance(transfer.part, np.ndarray):
        return transfer.part[offset_bytes : offset_bytes + size_bytes]
    piece = np.empty(size_bytes, BYTE)
    read_part(transfer.part, offset_bytes, piece)
    return piece


def copy_transfer(send: Transfer, receive: Transfer) -> None:
    """For a rank that is its own peer."""
    for offset_bytes in range(0, send.size_bytes, PIECE_BYTES):
        write_part(
            receive.part, offset_bytes, _piece(send, offset_bytes, min(PIECE_BYTES, send.size_bytes - offset_bytes))
        )
