"""The shm link: a ring of cells in shared memory, and a Unix socket for descriptors, the doorbell and death.

A small payload lies in its cell. For a larger one the cell says where to find it: in the lane's outbox, or in the
caller's own shared array. Semaphores count filled and freed cells, and order the memory on every architecture.
"""

import ctypes
import select
import socket
import struct
from collections import deque
from contextlib import suppress

from hcomm_proto.dtypes import Array, DType
from hcomm_proto.regions import Region, RegionExporter, RegionImporter, locate
from hcomm_service.links.frames import HEADER_BYTES, HEADER_OFFSET, PAYLOAD_OFFSET
from hcomm_service.links.link import LEND, REPEAT, Link, LinkClosedError

CELLS = 16
INLINE_BYTES_MAX = 8192
REFERENCES_MAX = 4  # Unread frames that lie outside their cell.
_CELL_BYTES = PAYLOAD_OFFSET + INLINE_BYTES_MAX
# Inline frames are freed this many at a time.
_CELLS_PER_RECEIPT = CELLS // 2
_REFERENCE = struct.Struct("<QQ?")  # Region, offset, whether lent.
_VIEWS_MAX = 256
_NO_SLOT, _LENT = -1, -2

# One direction's layout. Each of the first three has a cache line to itself.
_FILLED, _FREED, _READER_SLEEPS, _FIRST_CELL = 0, 128, 256, 384
_DIRECTION_BYTES = _FIRST_CELL + CELLS * _CELL_BYTES

_libc = ctypes.PyDLL(None)  # These calls never block, so they keep the GIL.
_post, _try_take = _libc.sem_post, _libc.sem_trywait


def create_ring() -> Region:
    ring = Region.create(2 * _DIRECTION_BYTES)
    for start in (0, _DIRECTION_BYTES):
        for semaphore in (_FILLED, _FREED):
            _libc.sem_init(ctypes.c_void_p(ring.address + start + semaphore), 1, 0)
    return ring


class _Views(dict[tuple[int, int, DType], Array]):
    """Parts of shared memory, by offset, bytes and dtype. Calls repeat, and making a view costs more than using it."""

    def __init__(self, memory: Array) -> None:
        self.memory = memory

    def __missing__(self, key: tuple[int, int, DType]) -> Array:
        if len(self) == _VIEWS_MAX:
            self.clear()
        start, size_bytes, dtype = key
        view = self[key] = self.memory[start : start + size_bytes].view(dtype)
        return view


class Outbox:
    """Where a lane stages payloads for its shm peers. It has a slot for every frame that can be unread."""

    def __init__(self, size: int, slot_bytes: int) -> None:
        self.region = Region.create(REFERENCES_MAX * size * slot_bytes)
        self.slot_bytes = slot_bytes
        self.readers = [0] * (REFERENCES_MAX * size)
        self._views = _Views(self.region.as_array())
        self._last_slot = 0

    def stage(self, payload: Array, mode: int) -> int:
        if not mode & REPEAT:
            self._last_slot = self.readers.index(0)  # The lowest is the likeliest to be in cache.
            self._views[self._last_slot * self.slot_bytes, payload.nbytes, payload.dtype][...] = payload
        self.readers[self._last_slot] += 1
        return self._last_slot


class ShmLink(Link):
    kind = "shm"

    def __init__(
        self, peer: int, backlog: set[Link], connection: socket.socket, ring: Region, outbox: Outbox, *, dialled: bool
    ) -> None:
        super().__init__(peer, backlog)
        self._connection = connection
        self._outbox = outbox
        self._exporter = RegionExporter(connection)
        self._importer = RegionImporter(connection, packet_bytes_max=64, own=False)
        self._hang_up = select.poll()
        self._hang_up.register(connection, select.POLLRDHUP)
        self._ended = False

        self._ring = ring.as_array()
        self._bytes = self._ring.data
        self._views = _Views(self._ring)
        outward, inward = (0, _DIRECTION_BYTES) if dialled else (_DIRECTION_BYTES, 0)
        self._out_filled, self._out_freed, self._in_filled, self._in_freed = (
            ctypes.byref(ctypes.c_char.from_address(ring.address + start + semaphore))
            for start in (outward, inward)
            for semaphore in (_FILLED, _FREED)
        )
        self._peer_sleeps, self._we_sleep = outward + _READER_SLEEPS, inward + _READER_SLEEPS
        self._out_headers, self._in_headers = (
            [start + _FIRST_CELL + cell * _CELL_BYTES + HEADER_OFFSET for cell in range(CELLS)]
            for start in (outward, inward)
        )
        self._in_header_bytes = [self._bytes[start : start + HEADER_BYTES] for start in self._in_headers]

        self._sent = self._freed = self._references = self._lent = 0
        # For each frame that the peer will answer: how many frames were sent by then, and its outbox slot.
        self._receipts: deque[tuple[int, int]] = deque()
        self._received = 0
        self._peeked = self._viewing_reference = self._viewing_lent = False

    def try_send(self, header: bytes, payload: Array | None, mode: int) -> bool:
        sent = self._sent
        if sent - self._freed == CELLS and not self._collect_receipts():
            return self._window_full()
        start = self._out_headers[sent % CELLS]
        slot = _NO_SLOT
        if payload is None:
            frame = header
        elif payload.nbytes <= INLINE_BYTES_MAX:
            frame = header + payload.tobytes()
        else:
            self._collect_receipts()
            if self._references == REFERENCES_MAX:
                return self._window_full()
            slot, reference = self._refer_to(payload, mode)
            frame = header + reference
        self._bytes[start : start + len(frame)] = frame
        self._sent = sent = sent + 1
        if slot != _NO_SLOT or not sent % _CELLS_PER_RECEIPT:
            self._receipts.append((sent, slot))
        _post(self._out_filled)
        if self._bytes[self._peer_sleeps]:
            self._ring_doorbell()
        return True

    def flush(self) -> bool:
        self._collect_receipts()
        if self._lent:
            if not self._ended:
                return False
            self.broken = "its socket was closed"
        self._backlog.discard(self)
        return True

    def peek(self, expected_payload_bytes: int = 0) -> bytes | None:
        if not self._peeked:
            if _try_take(self._in_filled):
                if self._ended:
                    raise LinkClosedError(self.peer, "its socket was closed")
                return None
            self._peeked = True
        return self._in_header_bytes[self._received % CELLS].tobytes()

    def view(self, dtype: DType, size_bytes: int) -> Array:
        start = self._in_headers[self._received % CELLS] + HEADER_BYTES
        if size_bytes > INLINE_BYTES_MAX:
            return self._follow_reference(start, size_bytes).view(dtype)
        return self._views[start, size_bytes, dtype]

    def release(self) -> None:
        self._peeked = False
        self._received += 1
        if self._viewing_reference:
            self._viewing_reference = False
            # A lender that fails hangs up before it lets its caller change the memory.
            if self._viewing_lent and self._hang_up.poll(0):
                raise LinkClosedError(self.peer, "it withdrew its data")
        elif self._received % _CELLS_PER_RECEIPT:
            return
        _post(self._in_freed)
        if self._bytes[self._peer_sleeps]:
            self._ring_doorbell()

    def arm(self, *, reading: bool) -> tuple[int, int]:
        self._bytes[self._we_sleep] = 1
        return self._connection.fileno(), 0 if self._ended else select.POLLIN

    def woken(self) -> None:
        while not self._ended:
            try:
                self._ended = not self._importer.receive()
            except BlockingIOError:
                return
            except ConnectionResetError:
                continue  # Reported once, ahead of packets that we still need.

    def disarm(self) -> None:
        self._bytes[self._we_sleep] = 0

    def poison(self) -> None:
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)

    def finish(self) -> bool:
        return True  # The peer's mappings keep the memory alive.

    def close(self) -> None:
        self.poison()
        self._connection.close()
        # At once, and not when the collector gets round to whatever still refers to this link.
        self._importer.arrays.clear()
        self.__dict__.pop("_outbox", None)

    def _window_full(self) -> bool:
        if self._ended:
            self.broken = "its socket was closed"
            raise LinkClosedError(self.peer, self.broken)
        return False

    def _refer_to(self, payload: Array, mode: int) -> tuple[int, bytes]:
        if mode & LEND and (place := locate(payload)):
            mode &= ~REPEAT  # The last peer may have been lent it.
            with suppress(OSError):  # Too many descriptors are on their way: a copy will do.
                self._exporter.export(place[0])
                self._references += 1
                self._lent += 1
                self._backlog.add(self)
                return _LENT, _REFERENCE.pack(place[0].id, place[1], True)
        outbox = self._outbox
        try:
            self._exporter.export(outbox.region)
        except OSError as error:
            self.broken = str(error)
            raise LinkClosedError(self.peer, self.broken) from None
        self._references += 1
        slot = outbox.stage(payload, mode)
        return slot, _REFERENCE.pack(outbox.region.id, slot * outbox.slot_bytes, False)

    def _follow_reference(self, start: int, size_bytes: int) -> Array:
        region_id, offset_bytes, self._viewing_lent = _REFERENCE.unpack_from(self._bytes, start)
        self._viewing_reference = True
        if region_id not in self._importer.arrays:
            self.woken()
        payload = self._importer.find(region_id, offset_bytes, size_bytes)
        if payload is None:
            raise LinkClosedError(self.peer, "its shared memory could not be mapped (see `ulimit -n`)")
        return payload

    def _collect_receipts(self) -> bool:
        freed = self._freed
        while self._receipts and not _try_take(self._out_freed):
            self._freed, slot = self._receipts.popleft()
            if slot == _LENT:
                self._lent -= 1
            elif slot != _NO_SLOT:
                self._outbox.readers[slot] -= 1
            self._references -= slot != _NO_SLOT
        return self._freed != freed

    def _ring_doorbell(self) -> None:
        with suppress(OSError):  # Full means that it has been rung; closed is noticed by whoever needs the peer.
            self._connection.send(b"\x01", socket.MSG_NOSIGNAL)
