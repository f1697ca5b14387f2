"""The shm link: each frame is one cell of a ring in shared memory.

A small payload lies in its cell. For a larger one the cell says where to find it: in the lane's outbox, or in the
caller's own shared array. The peer can rewrite a cell at any time, so each field is copied out once, and then checked.

Writing to memory that another core has read takes several times as long as writing to memory that this core has just
read. So the ring has two buffers, each of which belongs to whichever end read it last. Ranks that answer each other
always have one to fill.
"""

from libc.stdint cimport uint64_t
from libc.string cimport memcpy

from hcomm_proto.ipc.copy cimport copy
from hcomm_proto.ipc.region_table cimport Place, locate
from hcomm_proto.ipc.ring cimport (
    BUFFER_BYTES,
    CELL_BODY_BYTES,
    CELL_HEAD_BYTES,
    IN_POLL,
    WANTS_CELLS,
    WANTS_ROOM,
    ring_arm,
    ring_body_to_read,
    ring_body_to_write,
    ring_consume,
    ring_count_freed,
    ring_peek,
    ring_publish,
    ring_reserve,
    ring_shares_core,
    snapshot,
)
from hcomm_proto.ipc.system cimport POLLIN
from hcomm_service.links.link cimport LEND, PENDING, READY, Header

INLINE_BYTES_MAX = CELL_BODY_BYTES

# The epoch and the lane are fixed when a link is made. Leaving them out makes room in a cell's head for a tiny payload.
cdef enum:
    TINY_BYTES_MAX = 8
    FIELDS_BYTES = CELL_HEAD_BYTES - TINY_BYTES_MAX
    LENT = -1
    BUFFERED_BYTES_MIN = 256

cdef const char* SOCKET_CLOSED = "its socket was closed"


# The body of a cell whose payload lies elsewhere.
cdef struct Reference:
    Place place
    uint64_t is_lent


cdef class ShmLink(Link):
    """A link to a process on this machine, over a ring in shared memory."""

    def __init__(self, int peer, group, RingEnd end not None, *, str kind="shm"):
        """A link of another `kind` leads to a pump in this process, and its frames are flushed only once read."""
        Link.__init__(self, peer, kind, group.backlog, group.frame_bytes_max)
        group.outbox.open()
        self._end, self._outbox, self._epoch, self._lane_id = end, group.outbox, group.epoch, group.lane_id
        self._confirms_every_frame = kind != "shm"
        self.ring, self.descriptor = &end.ring, end.ring.socket
        self._buffers[0], self._buffer_count = 1 + end.is_first, 1

    cdef Status send(self, const Header* header, const char* payload, Mode mode) noexcept nogil:
        cdef size_t size_bytes = header.payload_bytes
        cdef uint32_t buffer = 0
        cdef Status status
        cdef Cell* cell = ring_reserve(self.ring)
        if not cell:
            return self._window_full()
        if self._takes_buffer(payload, size_bytes, mode):
            self._buffer_count -= 1
            buffer = self._buffers[self._buffer_count]
            copy(self.ring.buffers + (buffer - 1) * BUFFER_BYTES, payload, size_bytes, False)
        elif size_bytes > CELL_BODY_BYTES:
            status = self._refer_to(payload, size_bytes, mode)
            if status != READY:
                return status
        elif size_bytes > TINY_BYTES_MAX:
            copy(ring_body_to_write(self.ring), payload, size_bytes, False)
        elif size_bytes:
            memcpy(cell.head + FIELDS_BYTES, payload, size_bytes)
        memcpy(cell.head, &header.sequence, FIELDS_BYTES)
        cell.buffer = buffer
        ring_publish(self.ring)
        if self._confirms_every_frame:
            self.set_backlogged(True)
        return READY

    cdef bint stages(self, const char* payload, size_t size_bytes) noexcept nogil:
        cdef Place place
        return not self._confirms_every_frame and not locate(payload, size_bytes, &place)

    cdef Status flush(self) noexcept nogil:
        self._collect_receipts()
        if self._lent_count or (self._confirms_every_frame and self.ring.freed != self.ring.written):
            if not self._end.has_ended:
                return PENDING
            return self.fail_sending(SOCKET_CLOSED)
        self.set_backlogged(False)
        return READY

    cdef Status peek(self, size_t expected_payload_bytes) noexcept nogil:
        if self._peeked:
            return READY
        cdef const Cell* cell = ring_peek(self.ring)
        if not cell:
            self.has_ended = self._end.has_ended
            return self.fail(SOCKET_CLOSED) if self.has_ended else PENDING
        self.header.epoch, self.header.lane_id = self._epoch, self._lane_id
        snapshot(&self.header.sequence, cell.head, FIELDS_BYTES)
        snapshot(&self._peeked_buffer, &cell.buffer, sizeof(uint32_t))
        if self.header.payload_bytes > self.frame_bytes_max or (
            self._peeked_buffer and (self._peeked_buffer > BUFFERS or self.header.payload_bytes > BUFFER_BYTES)
        ):
            return self.fail("it sent a frame that does not belong on this link")
        self._peeked = cell
        return READY

    cdef Status view(self, const char** payload) noexcept nogil:
        cdef Reference reference
        if self._peeked_buffer:
            payload[0] = self.ring.buffers + (self._peeked_buffer - 1) * BUFFER_BYTES
        elif self.header.payload_bytes <= TINY_BYTES_MAX:
            payload[0] = self._peeked.head + FIELDS_BYTES
        elif self.header.payload_bytes <= CELL_BODY_BYTES:
            payload[0] = ring_body_to_read(self.ring)
        else:
            snapshot(&reference, ring_body_to_read(self.ring), sizeof(Reference))
            payload[0] = self._viewed = self._end.resolve(reference.place, self.header.payload_bytes)
            self._is_viewing_lent = reference.is_lent != 0
            if not self._viewed:
                return self.fail("its shared memory could not be mapped (see `ulimit -n`)")
        return READY

    cdef void unview(self) noexcept nogil:
        self._viewed = NULL

    cdef Status release(self) noexcept nogil:
        cdef bint is_awaited = self._viewed or self._confirms_every_frame
        # A lender that fails hangs up before it lets its caller change the memory.
        if self._viewed and self._is_viewing_lent and self._end.is_hung_up():
            return self.fail("it withdrew its data")
        if self._peeked_buffer and self._buffer_count < BUFFERS:
            self._buffers[self._buffer_count] = self._peeked_buffer
            self._buffer_count += 1
        self._peeked, self._viewed = NULL, NULL
        ring_consume(self.ring, is_awaited)
        return READY

    cdef short arm(self, uint32_t wants) noexcept nogil:
        ring_arm(self.ring, wants)
        return POLLIN if wants & IN_POLL and not self._end.has_ended and not self._viewed else 0

    cdef void sleep(self, uint32_t wants, int64_t limit_ns) noexcept nogil:
        self._end.sleep(wants, limit_ns)

    cdef void woken(self) noexcept nogil:
        if not self._viewed:  # The peer could have us unmap what we are reading.
            self._end.read_socket()

    def ask_for_wake_up(self):
        """For an event loop: the socket turns readable once a frame or room has come."""
        ring_arm(self.ring, WANTS_CELLS | WANTS_ROOM | IN_POLL)

    def read_socket(self):
        """For an event loop, when the socket is readable. False once the other end has hung up."""
        self._end.read_socket()
        return not self._end.has_ended

    def is_withdrawn(self):
        """After `try_view`, returns whether the sender may have changed a lent payload while it was being read."""
        return self._is_viewing_lent and self._viewed != NULL and self._end.is_hung_up()

    def poison(self):
        self._end.hang_up()

    def close(self):
        """Closes this end. The peer can still read what was sent, since its own mappings keep that alive."""
        self._end.close()
        self._peeked, self._viewed, self.descriptor = NULL, NULL, -1

    def closed_error(self):
        # The pump of a grpc link knows why the socket was closed. What was wrong with a frame, only we know.
        if self.cause and (self.last_failure == SOCKET_CLOSED or self.last_failure == self.send_failure):
            self.last_failure = NULL
        return self._end.interruption or Link.closed_error(self)

    cdef bint _takes_buffer(self, const char* payload, size_t size_bytes, Mode mode) noexcept nogil:
        cdef Place place
        if not self._buffer_count or not BUFFERED_BYTES_MIN <= size_bytes <= BUFFER_BYTES:
            return False
        if size_bytes <= CELL_BODY_BYTES:
            return True
        return not self._outbox.is_shared and not (mode == LEND and locate(payload, size_bytes, &place))

    cdef Status _refer_to(self, const char* payload, size_t size_bytes, Mode mode) noexcept nogil:
        cdef Reference reference
        cdef int64_t slot = LENT
        self._collect_receipts()
        if self._unread_count == REFERENCES_MAX:
            return self._window_full()
        # If too many descriptors are on their way already, a copy will do.
        reference.is_lent = False
        if mode == LEND and locate(payload, size_bytes, &reference.place):
            reference.is_lent = self._end.export(reference.place.region_id)
        if reference.is_lent:
            self._lent_count += 1
            self.set_backlogged(True)
        elif self._end.interruption is None and self._end.export(self._outbox.region_id):
            slot = self._outbox.stage(payload, size_bytes, ring_shares_core(self.ring))
            reference.place = Place(self._outbox.region_id, <size_t>slot * self._outbox.slot_bytes)
        else:
            return self.fail_sending("its socket was closed, or takes no more descriptors (see `ulimit -n`)")
        self._unread[self._unread_count] = Unread(self.ring.written + 1, slot)
        self._unread_count += 1
        memcpy(ring_body_to_write(self.ring), &reference, sizeof(Reference))
        return READY

    cdef void _collect_receipts(self) noexcept nogil:
        cdef uint32_t index, kept = 0
        cdef Unread frame
        ring_count_freed(self.ring)
        for index in range(self._unread_count):
            frame = self._unread[index]
            if self.ring.written - frame.number < self.ring.written - self.ring.freed:
                self._unread[kept] = frame
                kept += 1
            elif frame.slot == <int64_t>LENT:
                self._lent_count -= 1
            else:
                self._outbox.forget_reader(frame.slot)
        self._unread_count = kept

    cdef Status _window_full(self) noexcept nogil:
        return self.fail_sending(SOCKET_CLOSED) if self._end.has_ended else PENDING
