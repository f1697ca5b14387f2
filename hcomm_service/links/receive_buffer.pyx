"""What a tcp link has received and not yet consumed.

Each record is checked once, as soon as all of it has come. Acknowledgements are taken out then, so only frames stay.
Usually the buffer holds one frame at most, and a large payload goes straight to its target. It grows only when the link
cannot send until it has read an acknowledgement, and that lies behind frames which are not wanted yet.
"""

from libc.stdint cimport int32_t
from libc.stdlib cimport malloc, realloc
from libc.string cimport memcpy, memmove

from hcomm_proto.ipc.copy cimport copy
from hcomm_service.links.link cimport CLOSED, PENDING, READY
from hcomm_service.links.pages cimport free_with_pages
from hcomm_service.links.records cimport ACKNOWLEDGEMENT, END, FRAME, Record

# Up to this size, reading a payload together with its header costs less than a second system call.
cdef size_t JOINED_BYTES = 16 << 10
JOINED_BYTES_MAX = JOINED_BYTES


cdef class ReceiveBuffer:
    """Its methods give what those of `Link` do. They take None for a connection that must not be read."""

    def __init__(self, size_t frame_bytes_max, size_t window_bytes):
        self._frame_bytes_max = frame_bytes_max
        self._capacity_bytes = sizeof(Record) + max(frame_bytes_max, JOINED_BYTES)
        self._capacity_bytes_max = self._capacity_bytes + window_bytes
        self._memory = <char*>malloc(self._capacity_bytes)
        if not self._memory:
            raise MemoryError

    def __dealloc__(self):
        free_with_pages(self._memory, self._capacity_bytes)

    cdef Status peek(self, Connection connection, size_t expected_payload_bytes, Header* header) noexcept nogil:
        # Reading ahead saves a system call for a small frame, but would cost a large one a copy.
        cdef size_t wanted_bytes = sizeof(Record) + (JOINED_BYTES if expected_payload_bytes <= JOINED_BYTES else 0)
        cdef Status status
        while not self.has_frame():
            self._make_room(wanted_bytes)
            status = self._read(connection, self._start + wanted_bytes - self._stop)
            if status != READY:
                return status
        memcpy(header, self._memory + self._start + sizeof(Record) - sizeof(Header), sizeof(Header))
        return READY

    cdef Status view(self, Connection connection, const char** payload) noexcept nogil:
        cdef size_t frame_bytes = self._first_frame_bytes()
        cdef Status status
        while self._stop - self._start < frame_bytes:
            self._make_room(frame_bytes)
            status = self._read(connection, self._start + frame_bytes - self._stop)
            if status != READY:
                return status
        payload[0], self.is_viewed = self._memory + self._start + sizeof(Record), True
        return READY

    cdef Status read_into(self, Connection connection, char* target) noexcept nogil:
        """Unlike `Link.read_into`, it does not release the frame."""
        cdef size_t size_bytes = self._first_frame_bytes() - sizeof(Record), earlier_bytes = self._delivered_bytes
        cdef size_t buffered_bytes = min(self._stop - self._start - sizeof(Record), size_bytes)
        cdef Status status = READY
        if earlier_bytes < buffered_bytes:
            copy(
                target + earlier_bytes,
                self._memory + self._start + sizeof(Record) + earlier_bytes,
                buffered_bytes - earlier_bytes,
                False,
            )
            self._delivered_bytes = buffered_bytes
        if buffered_bytes == size_bytes:
            return READY
        if connection is None:
            return PENDING
        self._make_room(sizeof(Record) + size_bytes)
        while status == READY and self._delivered_bytes < size_bytes:
            status = connection.read(
                target + self._delivered_bytes, size_bytes - self._delivered_bytes, &self._delivered_bytes
            )
        self._stop += self._delivered_bytes - buffered_bytes
        return status

    cdef size_t release(self) noexcept nogil:
        """Consumes the first frame, all of which must have come. Returns the size of its payload."""
        cdef size_t frame_bytes = self._first_frame_bytes()
        self._start += frame_bytes
        if self._start == self._stop:
            self._start = self._stop = self._unchecked = 0
        self._delivered_bytes, self.is_viewed = 0, False
        self.consumed_count += 1
        return frame_bytes - sizeof(Record)

    cdef Status read_ahead(self, Connection connection, size_t size_bytes) noexcept nogil:
        """Reads up to `size_bytes` of whatever comes next, for the sake of the acknowledgements in it."""
        cdef size_t held_bytes = self._stop - self._start
        cdef size_t capacity_bytes = min(2 * self._capacity_bytes, self._capacity_bytes_max)
        cdef char* memory
        if self.is_viewed or connection is None:
            return PENDING
        if 2 * held_bytes > self._capacity_bytes and capacity_bytes > self._capacity_bytes:
            memory = <char*>realloc(self._memory, capacity_bytes)
            if not memory:
                self.is_out_of_memory = True
                return self._refuse("this rank is out of memory")
            self._memory, self._capacity_bytes = memory, capacity_bytes
        if held_bytes == self._capacity_bytes:
            return self._refuse("it sent more than its window")
        self._make_room(held_bytes + 1)
        return self._read(connection, min(size_bytes, self._capacity_bytes - self._stop))

    cdef bint has_frame(self) noexcept nogil:
        """Whether the first frame's header has come."""
        return self._unchecked > self._start

    cdef Position position(self) noexcept nogil:
        return Position(self.consumed_count, self._started_count, self._unchecked - min(self._unchecked, self._stop))

    cdef void drop_partial_record(self) noexcept nogil:
        """Prepares for a new connection, on which the peer goes on from `position`."""
        self._stop = min(self._stop, self._unchecked)
        self.has_seen_end = False

    cdef size_t _first_frame_bytes(self) noexcept nogil:
        cdef Record record
        memcpy(&record, self._memory + self._start, sizeof(Record))
        return sizeof(Record) + record.header.payload_bytes

    cdef void _make_room(self, size_t size_bytes) noexcept nogil:
        """Makes `size_bytes` from `_start` on lie within the buffer."""
        if self._start + size_bytes > self._capacity_bytes:
            memmove(self._memory, self._memory + self._start, self._stop - self._start)
            self._start, self._stop, self._unchecked = 0, self._stop - self._start, self._unchecked - self._start

    cdef Status _read(self, Connection connection, size_t size_bytes) noexcept nogil:
        """Reads once, into room that the caller has made, and checks the records that are then whole."""
        cdef Record record
        cdef char* place
        if connection is None:
            return PENDING
        cdef Status status = connection.read(self._memory + self._stop, size_bytes, &self._stop)
        while self._unchecked + sizeof(Record) <= self._stop:
            place = self._memory + self._unchecked
            memcpy(&record, place, sizeof(Record))
            if record.kind == ACKNOWLEDGEMENT or record.kind == END:
                self.has_seen_end |= record.kind == END
                self._stop -= sizeof(Record)
                memmove(place, place + sizeof(Record), self._stop - self._unchecked)
            elif record.kind == FRAME and record.header.payload_bytes <= self._frame_bytes_max:
                self._unchecked += sizeof(Record) + record.header.payload_bytes
                self._started_count += 1
            else:
                self._stop = self._unchecked  # The frames before it can still be consumed.
                return self._refuse("it sent a frame that does not belong on this link")
            if <int32_t>(record.consumed_count - self.peer_consumed_count) > 0:
                self.peer_consumed_count = record.consumed_count
        return status

    cdef Status _refuse(self, const char* fault) noexcept nogil:
        self.fault = fault
        return CLOSED
